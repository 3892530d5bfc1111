"""Asks samplers for replies, from an event loop. A reply whose sampler is lost goes on at the next one."""

import asyncio
import contextvars
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from rollwright.sampler.protocol import (
    Abort,
    Address,
    Advanced,
    ConnectionImages,
    Rejected,
    Routes,
    Sampled,
    SampleRequest,
    connect,
)
from rollwright.types.errors import RunError
from rollwright.types.request import Completion, Request, Tokens
from rollwright.workers.rpc import Channel, Closed

# The driver withdraws a dead sampler's address well within this. After it, the fault is in the network.
_UNREACHABLE_SECONDS = 120.0
_RECONNECT_SECONDS = 0.5
# One try can outlast the deadline by this process's own fault, if an agent holds the interpreter's lock meanwhile.
_FEWEST_TRIES = 3


@dataclass
class _Call:
    session: "Session"
    request: Request
    done: asyncio.Future[Completion]
    line: Channel | None = None


class SamplerClient:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._ids = count()
        self._routes = Routes({})
        self._lines: dict[Address, Channel | None] = {}
        """None while it is being connected."""
        self._images: WeakKeyDictionary[Channel, ConnectionImages] = WeakKeyDictionary()
        self._calls: dict[int, _Call] = {}
        self._error: Exception | None = None

    def update(self, routes: Routes) -> None:
        self._routes = routes
        for address in self._lines.keys() - routes.addresses.values():
            if line := self._lines.pop(address):
                line.close()
        self._place_all()

    def fail(self, error: Exception) -> None:
        """For when no sampler will come back: ends all calls, now and later."""
        self._error = self._error or error
        for call in self._calls.values():
            if not call.done.done():
                call.done.set_exception(self._error)

    def session(self, route: str, task: str = "") -> "Session":
        return Session(self, route, task)

    async def complete(self, session: "Session", request: Request) -> Completion:
        if self._error:
            raise self._error
        number = next(self._ids)
        begun = Tokens([], [], [])
        begun.extend(request.begun)
        call = self._calls[number] = _Call(session, replace(request, begun=begun), self._loop.create_future())
        self._place(number, call)
        try:
            completion = await call.done
        except asyncio.CancelledError:
            session.tokens += len(begun.token_ids)
            if call.line:
                call.line.send(Abort(number))
            raise
        finally:
            del self._calls[number]
        session.tokens += len(completion.token_ids)
        return completion

    def _place_all(self) -> None:
        for number, call in self._calls.items():
            self._place(number, call)

    def _place(self, number: int, call: _Call) -> None:
        address = self._routes.find(call.session.route)
        if address and address not in self._lines:
            self._lines[address] = None
            threading.Thread(target=self._connect, args=(address,), daemon=True).start()
        line = self._lines[address] if address else None
        if line is not call.line and not call.done.done():
            if call.line:
                call.line.send(Abort(number))
            call.line = line
            if line:
                request = self._images.setdefault(line, ConnectionImages()).to_send(call.request)
                line.send(SampleRequest(number, request, call.session.task))

    def _connect(self, address: Address) -> None:
        deadline = time.monotonic() + _UNREACHABLE_SECONDS
        tries = 0
        while address in self._lines:
            tries += 1
            try:
                line = connect(address)
            except ConnectionError as error:
                if time.monotonic() > deadline and tries >= _FEWEST_TRIES:
                    return self._deliver(address, None, error)
                time.sleep(_RECONNECT_SECONDS)
            else:
                self._deliver(address, line, None)
                return line.listen(lambda message: self._deliver(address, line, message))  # noqa: B023
        return None

    def _deliver(self, address: Address, line: Channel | None, message: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._receive, address, line, message, context=self._context)

    def _receive(self, address: Address, line: Channel | None, message: object) -> None:
        match message:
            case None if line:
                if self._lines.get(address, line) is None:
                    self._lines[address] = line
                    self._place_all()
                else:
                    line.close()
            case Advanced(gained):
                for number, tokens in gained.items():
                    if call := self._open_call(number, line):
                        call.request.begun.extend(tokens)
            case Sampled(number, completion) if call := self._open_call(number, line):
                call.done.set_result(completion)
            case Rejected(number, reason) if call := self._open_call(number, line):
                call.done.set_exception(RunError(reason))
            case Closed() if self._lines.get(address) is line:
                del self._lines[address]
                self._place_all()
            case ConnectionError():
                self._lines.pop(address, None)
                for call in self._calls.values():
                    if self._routes.find(call.session.route) == address and not call.done.done():
                        call.done.set_exception(RunError(str(message)))

    def _open_call(self, number: int, line: Channel | None) -> _Call | None:
        call = self._calls.get(number)
        return call if call and call.line is line and not call.done.done() else None


@dataclass
class Session:
    """One episode's use of its sampler."""

    client: SamplerClient
    route: str
    task: str
    tokens: int = 0
    """Sampled so far, those of cancelled replies included."""

    async def generate(self, request: Request) -> Completion:
        return await self.client.complete(self, request)
