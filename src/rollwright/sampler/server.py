"""Serves agent workers' requests from a `Backend`."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NoReturn, cast

from rollwright.model.images import ImageMismatch
from rollwright.sampler.backend import Backend
from rollwright.sampler.engine import Sampler
from rollwright.sampler.protocol import (
    ADVANCE_SECONDS,
    Abort,
    Advanced,
    Rejected,
    Sampled,
    SampleRequest,
    listen,
    read_requests,
)
from rollwright.types.errors import RunError
from rollwright.types.tokens import Tokens
from rollwright.workers.rpc import Channel, Closed


class BackendServer:
    def __init__(self, backend: Backend, on_idle: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._backend, self._on_idle = backend, on_idle
        self._open: dict[tuple[Channel, int], asyncio.Task[None]] = {}
        self._gained: defaultdict[Channel, dict[int, Tokens]] = defaultdict(dict)
        self._counts: Counter[str] = Counter()
        self._error: Exception | None = None

        def deliver(connection: Channel, message: object) -> None:
            loop.call_soon_threadsafe(self._handle, connection, message)

        self.address = listen(partial(read_requests, deliver=deliver))

    def take_counts(self) -> dict[str, int]:
        """The tokens sampled for each task since the last call."""
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    async def watch(self) -> NoReturn:
        """Passes on the tokens of unfinished replies, and raises what has broken the back end."""
        while not self._error:
            await asyncio.sleep(ADVANCE_SECONDS)
            for connection, replies in self._gained.items():
                if replies:
                    connection.send(Advanced(replies))
            self._gained.clear()
        raise self._error

    def _handle(self, connection: Channel, message: object) -> None:
        match message:
            case SampleRequest(number):
                self._open[connection, number] = asyncio.create_task(self._answer(connection, message))
            case Abort(number):
                self._abort(connection, number)
            case Closed():
                for number in [number for other, number in self._open if other is connection]:
                    self._abort(connection, number)
                connection.close()

    def _abort(self, connection: Channel, number: int) -> None:
        if task := self._open.pop((connection, number), None):
            task.cancel()
            self._gained[connection].pop(number, None)

    async def _answer(self, connection: Channel, sample: SampleRequest) -> None:
        def progress(tokens: Tokens) -> None:
            self._counts[sample.task] += len(tokens.token_ids)
            self._gained[connection].setdefault(sample.id, Tokens([], [], [])).extend(tokens)

        try:
            answer: object = Sampled(sample.id, await self._backend.generate(sample.request, progress))
        except ImageMismatch as error:
            answer = Rejected(sample.id, str(error.in_task(sample.task)))
        except RunError as error:
            answer = Rejected(sample.id, str(error))
        except Exception as error:  # The request stays open, and goes on at another sampler.
            self._error = error
            return
        self._open.pop((connection, sample.id), None)
        self._gained[connection].pop(sample.id, None)
        if not self._open:
            self._on_idle()
        connection.send(answer)


# The sampler's end of its lines to the agent workers.


_Key = tuple[Channel, int]


class SamplerServer:
    def __init__(self, sampler: Sampler, deliver: Callable[[Channel, object], object]) -> None:
        """`deliver` is called from other threads, and must get each message to `handle`."""
        self.address = listen(partial(read_requests, deliver=deliver))
        self._sampler = sampler
        self._open: defaultdict[Channel, set[int]] = defaultdict(set)
        self._reported_at = 0.0

    def handle(self, connection: Channel, message: object) -> None:
        match message:
            case SampleRequest(number, request, task):
                try:
                    self._sampler.add((connection, number), request)
                    self._open[connection].add(number)
                except ImageMismatch as error:
                    connection.send(Rejected(number, str(error.in_task(task))))
            case Abort(number):
                self._open[connection].discard(number)
                self._sampler.abort((connection, number))
            case Closed():
                for number in self._open.pop(connection, ()):
                    self._sampler.abort((connection, number))
                connection.close()

    def step(self) -> None:
        for key, completion in self._sampler.step().items():
            connection, number = cast(_Key, key)
            self._open[connection].discard(number)
            connection.send(Sampled(number, completion))
        if time.monotonic() - self._reported_at >= ADVANCE_SECONDS:
            self._reported_at = time.monotonic()
            gained: defaultdict[Channel, dict[int, Tokens]] = defaultdict(dict)
            for key, tokens in self._sampler.gained().items():
                connection, number = cast(_Key, key)
                gained[connection][number] = tokens
            for connection, replies in gained.items():
                connection.send(Advanced(replies))
