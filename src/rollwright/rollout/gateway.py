"""The servers that offer a model through OpenAI's API.

The one behind `policy.base_url` serves a whole process from its own thread, and a key names the episode. That of
`rollwright serve` has a model that is not in training, and each request is an episode of its own.
"""

import asyncio
import itertools
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from typing import Any
from urllib.request import getproxies_environment
from weakref import WeakValueDictionary

from aiohttp import web

from rollwright.config.task import TaskCode
from rollwright.rollout.attempt import Lifetime, background_loop
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.gateway_api import (
    CONTEXT_CODE,
    MAX_CHOICES,
    ApiError,
    ChatRequest,
    Complete,
    answer,
    bearer,
    start_routes,
)
from rollwright.rollout.recorder import Recorder, TokenRecorder
from rollwright.rollout.reply import Reply
from rollwright.types.episode import EpisodeInfo, EpisodeJob
from rollwright.types.request import Generate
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
_lock = threading.Lock()


def base_url() -> str:
    with _lock:
        return _start()


def admit(key: str, recorder: Recorder) -> None:
    """Sends the requests that have this API key to this episode."""
    _episodes[key] = recorder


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
    asyncio.run_coroutine_threadsafe(start_routes(listener, "policy", _authorise), loop).result(timeout=60)
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def _authorise(http: web.Request) -> Complete:
    recorder = _episodes.get(bearer(http))
    if recorder is None or recorder.lifetime.over:
        raise _no_episode()
    return partial(_relay, recorder, http.get_extra_info("peername"))


def _no_episode() -> ApiError:
    message = "This key belongs to no running episode. Use `policy.api_key`, which is new for each episode."
    return ApiError(401, message, code="invalid_api_key")


async def _relay(recorder: Recorder, client: object, request: ChatRequest) -> list[Reply]:
    """Hands a request to the episode's own event loop, where everything else about the episode happens."""
    taken = threading.Event()

    async def work() -> list[Reply]:
        taken.set()
        return await _answer(recorder, request)

    relayed: asyncio.Future[list[Reply]] = asyncio.ensure_future(recorder.lifetime.call(work))
    try:
        await _watch_for_deadlock(recorder.lifetime, client, relayed, taken)
        if not taken.is_set() and recorder.lifetime.over:
            raise _no_episode()
        await asyncio.wait([relayed])
        if relayed.cancelled():
            raise _no_episode()
        return relayed.result()
    finally:
        relayed.cancel()


async def _answer(recorder: Recorder, request: ChatRequest) -> list[Reply]:
    recorder.last_call_overflowed = False
    try:
        replies = await answer(recorder, request)
    except ApiError as error:
        if error.code == CONTEXT_CODE:
            recorder.overflow = str(error)
            recorder.last_call_overflowed = True
        raise
    if notice := _notice(recorder, request):
        for reply in replies:
            reply.info["notice"] = notice
    return replies


def _notice(recorder: Recorder, request: ChatRequest) -> str | None:
    """Says which of the client's settings are ignored. It names no values, so that the log has it only once."""
    differs = {
        "temperature": request.temperature not in (None, recorder.job.temperature),
        **dict.fromkeys(request.unmet_sampling(), True),
        "seed": request.seed is not None,
        "chat_template_kwargs": any(
            recorder.task.template_args.get(name, value) != value
            for name, value in request.chat_template_kwargs.items()
        ),
    }
    names = ", ".join(f"`{name}`" for name, overridden in differs.items() if overridden)
    if not names:
        return None
    return f"The run's settings override what the OpenAI client of task {recorder.job.task!r} sends as {names}."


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


@asynccontextmanager
async def serving(
    listener: socket.socket, model: str, chat: ChatFormat, generate: Generate, api_key: str
) -> AsyncIterator[None]:
    def authorise(http: web.Request) -> Complete:
        if not secrets.compare_digest(bearer(http).encode(errors="replace"), api_key.encode()):
            message = (
                "The API key is wrong. Send the one that `rollwright serve` was given, or the one that it printed."
            )
            raise ApiError(401, message, code="invalid_api_key")
        return partial(_complete, chat, generate)

    runner = await start_routes(listener, model, authorise)
    try:
        yield
    finally:
        await runner.cleanup()


async def _complete(chat: ChatFormat, generate: Generate, request: ChatRequest) -> list[Reply]:
    if unmet := request.unmet_sampling():
        message = f"`{unmet[0]}` is not supported: only `temperature` shapes the distribution. Leave it out."
        raise ApiError(400, message, code="unsupported_parameter", param=unmet[0])
    seed = secrets.randbits(63) if request.seed is None else request.seed
    info = EpisodeInfo(episode_id="", seed=seed, group_seed=seed, index=0, split="eval")
    temperature = 1.0 if request.temperature is None else request.temperature
    # Dividing by a temperature near 0 overflows the logits, which would stop the sampler for every client.
    job = EpisodeJob(info=info, task="", group="", example={}, temperature=temperature if temperature >= 1e-4 else 0.0)
    task = TaskCode(name="", max_tokens=chat.context)
    recorder = TokenRecorder(job, task, chat, generate)
    # Tool calls are named after these numbers, and must not share a name within a conversation.
    recorder.numbers = itertools.count(len(request.messages) * MAX_CHOICES)
    try:
        return await answer(recorder, request)
    except asyncio.CancelledError:
        if recorder.lifetime.fault:
            raise ApiError(500, f"The sampler failed: {recorder.lifetime.fault.splitlines()[-1]}") from None
        raise
    finally:
        recorder.lifetime.end()
        await recorder.lifetime.wait()
