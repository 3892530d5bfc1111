"""The sampler service: answers agent workers' requests from a `Backend`, and obeys the driver.

A replica of a sampler pool runs it alone, and goes on sampling while it pulls a version. It pauses only to swap. The
model worker runs it beside the learner service, which hands it the weights directly: see `learner.colocated`.
"""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from traceback import format_exc
from typing import Any, NoReturn

from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright.model.images import ImageMismatch
from rollwright.model.startup import FILE_SECONDS, check_shared, hide_progress_bars, send_chat_spec, with_model_folder
from rollwright.model.vision import VisionOptions
from rollwright.sampler.backend import Backend, EngineLost, Usage, probe_requests, probe_turn
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.cache_size import cache_share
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
)
from rollwright.sampler.protocol import (
    ADVANCE_SECONDS,
    Abort,
    Advanced,
    Outbox,
    Rejected,
    Sampled,
    SampleRequest,
    read_requests,
)
from rollwright.types.errors import RunError
from rollwright.types.request import Request
from rollwright.types.tokens import Tokens
from rollwright.weights.store import open_weight_store
from rollwright.weights.sync import Subscriber, Superseded
from rollwright.workers import heartbeat
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel, Closed, listen
from rollwright.workers.worker import OWN_FOLDER_VARIABLE, Died

# Past these the worker counts as stuck.
_PULL_SECONDS = 1800.0
_SWAP_SECONDS = 1800.0
_SILENT_SECONDS = 600.0
_REPORT_SECONDS = 1.0


class SamplerService:
    """The sampler's end of its connections to the agent workers."""

    def __init__(self, backend: Backend) -> None:
        self.on_idle: Callable[[], None] = lambda: None
        """Called when the last open request has been answered."""
        self._loop = asyncio.get_running_loop()
        self._backend = backend
        self._outbox = Outbox()
        self._open: dict[tuple[Channel, int], asyncio.Task[None]] = {}
        self._gained: defaultdict[Channel, dict[int, Tokens]] = defaultdict(dict)
        self._any_gained = asyncio.Event()
        self._counts: Counter[str] = Counter()
        self._failure: asyncio.Future[NoReturn] = self._loop.create_future()
        self.address = listen(partial(read_requests, deliver=self._deliver))

    async def run(self, driver: Channel, *jobs: Coroutine[Any, Any, NoReturn]) -> None:
        """Serves until the backend or one of `jobs` fails, and tells the driver why."""
        try:
            await asyncio.gather(self._failure, self._send_progress(), self._backend.watch(), *jobs)
        except Exception as error:
            # Said here, because closing may wait for a thread that is stuck. The driver then kills this process.
            cause = f"lost its engine: {error}" if isinstance(error, EngineLost) else f"failed:\n{format_exc()}"
            driver.send(error if isinstance(error, RunError) else Died(cause=cause))

    def take_counts(self) -> dict[str, int]:
        """The tokens sampled for each task since the last call."""
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    def _deliver(self, connection: Channel, batch: list[object]) -> None:
        def receive_all() -> None:
            for message in batch:
                self._receive(connection, message)

        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(receive_all)

    def _receive(self, connection: Channel, message: object) -> None:
        match message:
            case SampleRequest(number):
                self._open[connection, number] = asyncio.create_task(self._answer(connection, message))
            case Abort(number):
                self._abort(connection, number)
            case Closed():
                for number in [number for other, number in self._open if other is connection]:
                    self._abort(connection, number)
                self._gained.pop(connection, None)
                connection.close()

    def _abort(self, connection: Channel, number: int) -> None:
        if task := self._open.pop((connection, number), None):
            task.cancel()
            self._gained[connection].pop(number, None)

    async def _answer(self, connection: Channel, sample: SampleRequest) -> None:
        def progress(tokens: Tokens) -> None:
            self._counts[sample.task] += len(tokens)
            if earlier := self._gained[connection].get(sample.id):
                earlier.extend(tokens)
            else:
                self._gained[connection][sample.id] = tokens
                self._any_gained.set()

        try:
            answer: object = Sampled(sample.id, await self._backend.generate(sample.request, progress))
        except ImageMismatch as error:
            answer = Rejected(sample.id, str(error.in_task(sample.task)))
        except RunError as error:
            answer = Rejected(sample.id, str(error))
        except Exception as error:  # The request stays open, and goes on at another sampler.
            if not self._failure.done():
                self._failure.set_exception(error)
            return
        self._open.pop((connection, sample.id), None)
        self._gained[connection].pop(sample.id, None)
        if not self._open:
            self.on_idle()
        self._outbox.send(connection, answer)

    async def _send_progress(self) -> NoReturn:
        """Passes on the tokens of unfinished replies, so that they outlive this sampler."""
        while True:
            await self._any_gained.wait()
            await asyncio.sleep(0)  # Replies that have just ended are answered first, and need no progress.
            self._any_gained.clear()
            gained, self._gained = self._gained, defaultdict(dict)
            for connection, replies in gained.items():
                if replies:
                    self._outbox.send(connection, Advanced(replies))
            if any(gained.values()):
                await asyncio.sleep(ADVANCE_SECONDS)


class _PoolDuties:
    """What a replica of a pool does for the driver: it pulls weights, sleeps, and reports its work for routing."""

    def __init__(self, driver: Channel, backend: Backend, service: SamplerService, probe: list[Request]) -> None:
        self._driver, self._backend, self._service, self._probe = driver, backend, service, probe
        self._wanted = self._version = 0
        self._asked = asyncio.Event()
        self._awake = asyncio.Event()
        self._awake.set()
        self._swapping = asyncio.Lock()
        self._reported = Usage()
        service.on_idle = self._send_report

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

    async def follow(self, subscriber: Subscriber) -> NoReturn:
        """Loads new versions. Those that come while one is on its way are skipped, but for the last."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            if (version := self._wanted) <= self._version:
                continue
            started = time.monotonic()
            try:
                weights = await asyncio.to_thread(subscriber.pull, version, _PULL_SECONDS)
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
                replies = [self._backend.generate(request, lambda _: None) for request in self._probe]
                probe = list(map(probe_turn, self._probe, await asyncio.gather(*replies)))
                self._driver.send(
                    Updated(version=version, probe=probe, transfer_seconds=transfer_seconds, pause_seconds=pause)
                )
                return

    def _send_report(self) -> None:
        before, now = self._reported, self._backend.usage()
        if (tokens := self._service.take_counts()) or now != before:
            self._reported = now
            report = Report(
                busy_seconds=now.busy_seconds - before.busy_seconds,
                prefill_tokens=now.prefill_tokens - before.prefill_tokens,
                decoded_tokens=now.decoded_tokens - before.decoded_tokens,
                tokens_by_task=tokens,
            )
            self._driver.send(report)


def serve(driver: Channel) -> None:
    """The process of one replica of a sampler pool."""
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
    notes: list[str] = []
    async with _open(setup, notes.extend) as backend:
        probe = probe_requests(Tokenizer.from_str(chat.tokenizer_json), backend.context, setup.settings.temperature)
        service = SamplerService(backend)
        duties = _PoolDuties(driver, backend, service, probe)
        # Before `SamplerLoaded`, so that a replica that cannot open the store is one that could not start.
        subscriber = Subscriber(open_weight_store(setup.weight_store)) if setup.weight_store else None
        jobs = [duties.obey(inbox), duties.report()]
        if subscriber:
            jobs.append(duties.follow(subscriber))
        driver.send(SamplerLoaded(service.address, backend.context, notes=notes))
        await service.run(driver, *jobs)


def _open(
    setup: LoadSampler, on_notes: Callable[[list[str]], object] = lambda _: None
) -> AbstractAsyncContextManager[Backend]:
    settings, pool = setup.settings, setup.pool
    if pool.backend != "vllm" and pool.backend != "sglang":
        return open_builtin(
            model=settings.model,
            precision=settings.precision,
            lora=settings.lora,
            seed=settings.seed,
            cache_tokens=settings.cache_tokens,
            cache_share=cache_share(settings),
            compile=settings.compile,
            vision=VisionOptions.of(settings, setup.scratch),
            on_notes=on_notes,
        )
    from rollwright.sampler.remote import open_engine  # slow to import

    trains = setup.weight_store is not None
    token_filters = [settings.token_filter] if trains else []
    if settings.held_out_temperature:
        token_filters.append(settings.held_out_token_filter)
    return open_engine(
        pool.backend,
        model=settings.model,
        folder=setup.folder or Path(os.environ[OWN_FOLDER_VARIABLE]),
        precision=settings.precision,
        lora=settings.lora,
        gpus=pool.gpus,
        url=pool.url,
        python=pool.python,
        engine_args=pool.engine_args,
        sleeps=pool.takes_turns and trains,
        read_only=not trains,
        token_filters=tuple(token_filters),
        record_kept=settings.token_filter is not None,
    )
