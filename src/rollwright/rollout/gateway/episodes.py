"""The server behind `policy.base_url`. It serves a whole process from its own thread, and a key names the episode."""

import asyncio
import contextvars
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.request import getproxies_environment
from weakref import WeakKeyDictionary, WeakValueDictionary

from aiohttp import web

from rollwright.rollout.attempt import Lifetime, background_loop
from rollwright.rollout.gateway.api import ApiError, ApiRequest
from rollwright.rollout.gateway.conversations import Conversations
from rollwright.rollout.gateway.routes import Access, T, keys_of, start_routes
from rollwright.rollout.gateway.seat import Seat
from rollwright.rollout.recorder import Recorder
from rollwright.utils.machine import allow_many_open_files

_POLL_SECONDS = 0.05
# A wait for a program or a thread looks like slow code, which is given some time to finish.
_OWN_BLOCK_SECONDS = 10.0
_ANY_BLOCK_SECONDS = 120.0
_DEADLOCK_MESSAGE = (
    "An `async def` agent is blocking the event loop that has to answer this request. Make the agent a plain `def`, "
    "or await an async client such as `openai.AsyncOpenAI`."
)

_episodes: WeakValueDictionary[str, Recorder] = WeakValueDictionary()
_seats: WeakValueDictionary[str, Seat] = WeakValueDictionary()
_conversations: WeakKeyDictionary[Recorder, Conversations] = WeakKeyDictionary()
_lock = threading.Lock()


def base_url() -> str:
    with _lock:
        return _start()


def admit(key: str, recorder: Recorder) -> None:
    """Sends the requests that have this API key to this episode."""
    _episodes[key] = recorder


def admit_seat(recorder: Recorder, *, player: str | None, train: bool) -> Seat:
    seat = Seat(player=player, train=train)
    _seats[seat.api_key] = seat
    admit(seat.api_key, recorder)
    return seat


@cache
def _start() -> str:
    allow_many_open_files()  # Each episode holds both ends of its connections.
    # Else a client sends the episode's key and prompts to the proxy, which cannot even reach this server.
    if getproxies_environment().keys() & {"http", "all"}:
        known = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if known != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{known},127.0.0.1" if known else "127.0.0.1"
    listener = socket.create_server(("127.0.0.1", 0))
    loop = background_loop("rollwright-gateway")
    starting = start_routes(listener, "policy", _authorise)
    # In no episode's context, or what the server logs would count as that episode's output.
    contextvars.Context().run(asyncio.run_coroutine_threadsafe, starting, loop).result(timeout=60)
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def _authorise(http: web.Request) -> Access:
    for key in keys_of(http):
        if (recorder := _episodes.get(key)) and not recorder.lifetime.over:
            return _EpisodeAccess(recorder, _seats.get(key), http.get_extra_info("peername"))
    raise _no_episode()


def _no_episode() -> ApiError:
    message = "This key belongs to no running episode. Use `policy.api_key`, which is new for each episode."
    return ApiError(401, message, code="invalid_api_key")


class _EpisodeAccess(Access):
    def __init__(self, recorder: Recorder, seat: Seat | None, client: object) -> None:
        """`client` is the address of the client's socket."""
        self.conversations = _conversations.setdefault(recorder, Conversations())
        self._recorder, self._seat, self._client = recorder, seat, client

    async def run(self, request: ApiRequest, work: Callable[[Recorder], Awaitable[T]]) -> T:
        """Hands the work to the episode's own event loop, where everything else about the episode happens."""
        lifetime, taken = self._recorder.lifetime, threading.Event()
        request.seat = self._seat

        async def take() -> T:
            taken.set()
            return await work(self._recorder)

        relayed: asyncio.Future[T] = asyncio.ensure_future(lifetime.call(take))
        try:
            await _watch_for_deadlock(lifetime, self._client, relayed, taken)
            if not taken.is_set() and lifetime.over:
                raise _no_episode()
            await asyncio.wait([relayed])
            if relayed.cancelled():
                raise _no_episode()
            return relayed.result()
        finally:
            relayed.cancel()


async def _watch_for_deadlock(
    lifetime: Lifetime, client: object, relayed: asyncio.Future[Any], taken: threading.Event
) -> None:
    """Returns when the episode's loop has `taken` the request of the socket at address `client`, or never will.

    A blocking client inside an `async def` waits for the very event loop that has to answer it. That ends the episode.
    """
    start = last_free = time.monotonic()
    while True:
        await asyncio.wait([relayed], timeout=_POLL_SECONDS)
        if taken.is_set() or relayed.done() or lifetime.over:
            return
        now = time.monotonic()
        if not lifetime.holds_loop():
            last_free = now
        blocked_for_long = now - last_free > _OWN_BLOCK_SECONDS or now - start > _ANY_BLOCK_SECONDS
        if blocked_for_long or _waits_on(lifetime.thread_id, client):
            lifetime.end_from_thread(_DEADLOCK_MESSAGE)
            raise ApiError(400, _DEADLOCK_MESSAGE, code="blocked_event_loop")


def _waits_on(thread_id: int, address: object) -> bool:
    """Whether the function that the thread is in holds a blocking socket with this address."""
    frame = sys._current_frames().get(thread_id)
    names = dict(frame.f_locals) if frame else {}
    for value in [*names.values(), *getattr(names.get("self"), "__dict__", {}).values()]:
        with suppress(OSError):  # It may have been closed.
            if isinstance(value, socket.socket) and value.getblocking() and value.getsockname() == address:
                return True
    return False
