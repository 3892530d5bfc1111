"""A model in its own process, for sampling only."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec.structs import replace

from rollwright._config.settings import Settings
from rollwright._records.sampling import ChatSpec, Generate
from rollwright._runtime.channel import Channel
from rollwright._runtime.messages import LoadModel, ModelLoaded
from rollwright._runtime.process import MODEL_ENVIRONMENT, WorkerProcess
from rollwright._runtime.sampler_client import SamplerClient


@asynccontextmanager
async def served_model(model: str, *, precision: str | None = None) -> AsyncIterator[tuple[ChatSpec, Generate]]:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[object] = asyncio.Queue()

    def deliver(_worker: WorkerProcess, message: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(inbox.put_nowait, message)

    ours, theirs = socket.socketpair()
    worker = WorkerProcess("model", deliver, [theirs], MODEL_ENVIRONMENT)
    client = SamplerClient(Channel(ours.detach()))
    try:
        values: dict[str, Any] = {"model": model, "precision": precision, "tasks": []}
        worker.channel.send(LoadModel(Settings.model_construct(None, **values), steps=0))
        if not isinstance(spec := await inbox.get(), ChatSpec):
            raise worker.failure(spec)
        if not isinstance(loaded := await inbox.get(), ModelLoaded):
            raise worker.failure(loaded)
        yield replace(spec, context=min(spec.context, loaded.cache_tokens)), client.generate
    finally:
        worker.kill()
