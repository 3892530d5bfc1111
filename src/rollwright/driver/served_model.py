"""The sampler service in a model worker of its own, for `rollwright serve`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec.structs import replace

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.sampler.client import SamplerClient
from rollwright.sampler.messages import MODEL_WORKER, LoadSampler, SamplerLoaded
from rollwright.sampler.protocol import Routes
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec, Generate
from rollwright.utils.model_source import pin_model
from rollwright.workers.local import LocalLauncher
from rollwright.workers.process import MODEL_ENVIRONMENT
from rollwright.workers.worker import Died


@asynccontextmanager
async def served_model(model: str, *, trust_remote_code: bool = False) -> AsyncIterator[tuple[ChatSpec, Generate]]:
    """If the model is lost, its requests fail, and the block is cancelled and raises the cause."""
    loop = asyncio.get_running_loop()
    values: dict[str, Any] = {"model": pin_model(model), "tasks": [], "trust_remote_code": trust_remote_code}
    failure: asyncio.Future[Exception] = loop.create_future()
    inbox: asyncio.Queue[object] = asyncio.Queue()

    client = SamplerClient()

    def receive(message: object) -> None:
        inbox.put_nowait(message)
        if isinstance(message, Died | Exception) and not failure.done():
            failure.set_result(_failure(message))
            client.fail(failure.result())

    def deliver(message: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(receive, message)

    launcher = LocalLauncher({"model": Pool(kind="learner")})
    launcher.plan()
    worker = launcher.launch_for("model", MODEL_WORKER, MODEL_ENVIRONMENT)(deliver)
    try:
        worker.send(LoadSampler(Settings.model_construct(None, **values), launcher.pools["model"]))
        if not isinstance(spec := await inbox.get(), ChatSpec):
            raise _failure(spec)
        if not isinstance(loaded := await inbox.get(), SamplerLoaded):
            raise _failure(loaded)
        client.update(Routes({"": loaded.address}))
        async with _until(failure):
            yield replace(spec, context=loaded.context), client.session("").generate
    finally:
        worker.kill()


@asynccontextmanager
async def _until(failure: asyncio.Future[Exception]) -> AsyncIterator[None]:
    def cancel(_: object) -> None:
        with suppress(RuntimeError):  # The block has ended.
            scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            failure.add_done_callback(cancel)
            yield
    except TimeoutError:
        if scope.expired():
            raise failure.result() from None
        raise


def _failure(message: object) -> Exception:
    assert isinstance(message, Died | Exception)
    return RunError(f"The model worker {message.cause}") if isinstance(message, Died) else message
