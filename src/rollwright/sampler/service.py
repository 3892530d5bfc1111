"""One replica of a sampler pool. It goes on sampling while it pulls a version, and pauses only to swap."""

import asyncio
import os
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from traceback import format_exc
from typing import NoReturn

from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright.model.startup import FILE_SECONDS, check_shared, hide_progress_bars, send_chat_spec, with_model_folder
from rollwright.model.vision import VisionOptions
from rollwright.sampler.backend import Backend, EngineLost, Usage
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.messages import (
    Asleep,
    LoadSampler,
    PullFailed,
    Report,
    SamplerLoaded,
    Sleep,
    Update,
    Updated,
    Wake,
    probe_requests,
    probe_turn,
)
from rollwright.sampler.remote import open_engine
from rollwright.sampler.server import BackendServer
from rollwright.types.errors import RunError
from rollwright.types.request import Request
from rollwright.weights.store import open_weight_store
from rollwright.weights.sync import Subscriber, Superseded
from rollwright.workers import heartbeat
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel
from rollwright.workers.worker import OWN_FOLDER_VARIABLE, Died

# Past these the worker counts as stuck.
_PULL_SECONDS, _SWAP_SECONDS, _SILENT_SECONDS = 1800.0, 1800.0, 600.0
_REPORT_SECONDS = 1.0


def serve(driver: Channel) -> None:
    asyncio.run(_serve(driver))


async def _serve(driver: Channel) -> None:
    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[object]()
    heartbeat.set_deadline(FILE_SECONDS)
    listen_to_driver(driver, lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message))
    setup = await inbox.get()
    assert isinstance(setup, LoadSampler), setup
    check_shared(setup.shared)
    hide_progress_bars(keep_downloads=False)
    chat = send_chat_spec(driver, setup.settings)
    setup = replace(setup, settings=with_model_folder(setup.settings))
    async with _open(setup) as backend:
        probe = probe_requests(Tokenizer.from_str(chat.tokenizer_json), backend.context, setup.settings.temperature)
        replica = _SamplerService(driver, backend, setup, probe)
        jobs = [replica.obey(inbox), replica.update(), replica.report(), replica.server.watch(), backend.watch()]
        try:
            await asyncio.gather(*jobs)
        except Exception as error:
            # Said here, because closing may wait for a thread that is stuck. The driver then kills this process.
            cause = f"lost its engine: {error}" if isinstance(error, EngineLost) else f"failed:\n{format_exc()}"
            driver.send(error if isinstance(error, RunError) else Died(cause=cause))


def _open(setup: LoadSampler) -> AbstractAsyncContextManager[Backend]:
    run, pool = setup.settings, setup.pool
    if pool.backend != "vllm" and pool.backend != "sglang":
        return open_builtin(
            model=run.model,
            precision=run.precision,
            lora=run.lora,
            seed=run.seed,
            cache_tokens=run.cache_tokens,
            vision=VisionOptions.of(run, setup.scratch),
        )
    return open_engine(
        pool.backend,
        model=run.model,
        folder=setup.folder or Path(os.environ[OWN_FOLDER_VARIABLE]),
        precision=run.precision,
        lora=run.lora,
        gpus=pool.gpus,
        url=pool.url,
        python=pool.python,
        engine_args=pool.engine_args,
        sleeps=pool.takes_turns and setup.weight_store is not None,
        read_only=setup.weight_store is None,  # No learner will send weights.
    )


class _SamplerService:
    def __init__(self, driver: Channel, backend: Backend, setup: LoadSampler, probe: list[Request]) -> None:
        self._driver, self._backend, self._probe = driver, backend, probe
        self._subscriber = setup.weight_store and Subscriber(open_weight_store(setup.weight_store))
        self._wanted = self._version = 0
        self._asked, self._awake, self._swapping = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._awake.set()
        self._reported = Usage()
        self.server = BackendServer(backend, on_idle=self._send_report)
        driver.send(SamplerLoaded(self.server.address, backend.context))

    async def obey(self, inbox: asyncio.Queue[object]) -> NoReturn:
        while True:
            match message := await inbox.get():
                case Update(version):
                    self._wanted = max(self._wanted, version)
                    self._asked.set()
                case Sleep():
                    async with asyncio.timeout(2 * _SWAP_SECONDS), self._swapping:
                        self._awake.clear()
                        await self._backend.sleep()
                    self._driver.send(Asleep())
                case Wake():
                    await asyncio.wait_for(self._backend.wake(), _SWAP_SECONDS)
                    self._awake.set()
                case Exception():
                    raise message

    async def update(self) -> NoReturn:
        """Versions that come while one is on its way are skipped, but for the last."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            if (version := self._wanted) <= self._version:
                continue
            assert self._subscriber
            started = time.monotonic()
            try:
                weights = await asyncio.to_thread(self._subscriber.pull, version, _PULL_SECONDS)
            except Superseded:
                continue
            except RunError as error:
                self._driver.send(PullFailed(str(error)))
                continue
            await asyncio.wait_for(self._backend.stage(version, weights), _SWAP_SECONDS)
            await self._swap(version, time.monotonic() - started)

    async def report(self) -> NoReturn:
        while True:
            heartbeat.set_deadline(_SILENT_SECONDS)
            await asyncio.sleep(_REPORT_SECONDS)
            self._send_report()

    async def _swap(self, version: int, transfer_seconds: float) -> None:
        while True:
            await self._awake.wait()
            async with self._swapping:
                if not self._awake.is_set():
                    continue
                started = time.monotonic()
                await asyncio.wait_for(self._backend.swap(), _SWAP_SECONDS)
                self._version, pause = version, time.monotonic() - started
                got = await asyncio.gather(*(self._backend.generate(ask, lambda _: None) for ask in self._probe))
                probe = list(map(probe_turn, self._probe, got))
                self._driver.send(
                    Updated(version=version, probe=probe, transfer_seconds=transfer_seconds, pause_seconds=pause)
                )
                return

    def _send_report(self) -> None:
        before, now = self._reported, self._backend.usage()
        if (tokens := self.server.take_counts()) or now != before:
            self._reported = now
            work = now.prefill_tokens - before.prefill_tokens, now.decoded_tokens - before.decoded_tokens
            self._driver.send(Report(now.busy_seconds - before.busy_seconds, *work, tokens))
