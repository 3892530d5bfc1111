"""Asks the model's process for replies, from an event loop."""

import asyncio
from contextlib import suppress
from itertools import count

from rollwright._records.errors import RunError
from rollwright._records.sampling import Completion, Request
from rollwright._runtime.channel import Channel, Closed
from rollwright._runtime.messages import Abort, Sample, Sampled

_GONE = "The model's process has ended."


class SamplerClient:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ids = count()
        self._closed = False
        self._open: dict[int, asyncio.Future[Completion]] = {}
        self._loop = asyncio.get_running_loop()
        channel.listen(self._deliver)

    async def generate(self, request: Request) -> Completion:
        if self._closed:
            raise RunError(_GONE)
        request_id = next(self._ids)
        self._open[request_id] = self._loop.create_future()
        self._channel.send(Sample(request_id, request))
        try:
            return await self._open[request_id]
        except asyncio.CancelledError:
            self._channel.send(Abort(request_id))
            raise
        finally:
            del self._open[request_id]

    def _deliver(self, message: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._receive, message)

    def _receive(self, message: object) -> None:
        if isinstance(message, Closed):
            self._closed = True
            for waiting in self._open.values():
                if not waiting.done():
                    waiting.set_exception(RunError(_GONE))
        elif isinstance(message, Sampled) and (future := self._open.get(message.id)) and not future.done():
            future.set_result(message.completion)
