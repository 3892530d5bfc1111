"""The scoring service, and two of its hosts: an ASGI application, and the same as an AWS Lambda function.

The service runs an ordinary reward pool, so functions get their own process, the main thread, timeouts and retries,
exactly as they do beside the driver.
"""

import asyncio
import base64
import hmac
import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rollwright.config.loading import read_config
from rollwright.config.settings import parse_tasks
from rollwright.config.task import Task
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored, Restarted
from rollwright.remote import wire
from rollwright.rollout.pools import RewardPool
from rollwright.rollout.service import episodes_of
from rollwright.rollout.task_code import load_code
from rollwright.types.episode import Episode
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.request import Endpoint
from rollwright.utils.checks import brief
from rollwright.utils.machine import usable_cpus
from rollwright.workers.jobs import REWARD_WORKER, LoadTasks, RolloutDone, ScoreGroup
from rollwright.workers.pickling import pack_task
from rollwright.workers.process import WorkerProcess
from rollwright.workers.worker import Launch, Workers

T = TypeVar("T")
AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
_WorkKey = tuple[bool, tuple[str, ...]]

_NO_MODEL = Endpoint(base_url="", model="")
"""The workers need no tokenizer, since a request brings the text of its replies."""
_CLOSE_SECONDS = 60.0
_REQUESTS_PER_WORKER = 32
_BODY_SECONDS = 120.0
_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 405: {"allow": "GET, POST"}, 429: {"retry-after": "1"}}


class UnknownTask(Exception):
    pass


class ScoringService:
    """Answers in the format of `wire`, on any event loop. If its workers cannot start, each call tries anew."""

    def __init__(
        self,
        pack_tasks: Callable[[], list[bytes]],
        workers: int,
        *,
        memory_limit: int | None = None,
        pickle_examples: bool = False,
    ) -> None:
        """Nothing starts before the first call, since the workers may import the module that makes the service."""
        self._pack_tasks = pack_tasks
        self._workers = workers
        self._launch = partial(WorkerProcess, REWARD_WORKER, memory_limit=memory_limit)
        self._pickle_examples = pickle_examples
        self._lock = threading.Lock()
        self._pool: _PoolThread | None = None

    async def outline(self) -> bytes:
        """Describes the tasks, once the workers have loaded them."""
        return wire.write_outlines(await asyncio.wrap_future(self._running_pool().outlines))

    async def score(self, request: bytes) -> bytes:
        """Raises `Unreadable` or `UnknownTask` for a bad request. Any other error is a fault of the service."""
        work = wire.read_request(request, pickle_examples=self._pickle_examples)
        task = episodes_of(work)[0].task
        pool = self._running_pool()
        if task not in await asyncio.wrap_future(pool.outlines):
            raise UnknownTask(f"The handler has no task {brief(task)}.")
        episodes = await asyncio.wrap_future(pool.submit(work))
        return wire.write_scores([wire.score_of(episode) for episode in episodes])

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _running_pool(self) -> "_PoolThread":
        with self._lock:
            if self._pool is None or self._pool.error:
                self._pool = _PoolThread(self._pack_tasks(), self._launch, self._workers)
            return self._pool


class _PoolThread:
    """A `RewardPool` behind futures. It ends if its workers cannot start, and all its futures then hold the error."""

    def __init__(self, packed_tasks: list[bytes], launch: Launch, workers: int) -> None:
        self.outlines: Future[dict[str, wire.TaskOutline]] = uncancellable_future()
        """Resolved once the workers have loaded the tasks."""
        self.error: Exception | None = None
        self._workers = Workers()
        self._lock = threading.Lock()
        self._open: dict[_WorkKey, deque[tuple[RolloutDone | ScoreGroup, Future[list[Episode]]]]] = {}
        """The pool's results are told apart by their episodes' ids, so requests with equal ids queue up."""
        self._thread = threading.Thread(target=self._run, args=(packed_tasks, launch, workers), daemon=True)
        self._thread.start()

    def submit(self, work: RolloutDone | ScoreGroup) -> Future[list[Episode]]:
        future: Future[list[Episode]] = uncancellable_future()
        with self._lock:
            if self.error:
                raise self.error
            queue = self._open.setdefault(_key(isinstance(work, ScoreGroup), episodes_of(work)), deque())
            queue.append((work, future))
            if len(queue) == 1:
                self._start(work)
        return future

    def close(self) -> None:
        def stop() -> None:
            raise RunError("The reward handler is shutting down.")

        self._workers.call_soon(stop)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self, packed_tasks: list[bytes], launch: Launch, workers: int) -> None:
        try:
            # These come from whoever made the service, never from a request.
            code = {task.name: task for task in (load_code(pickle.loads(packed)) for packed in packed_tasks)}
            self._pool = RewardPool(self._workers, launch, workers, code, self._on_event)
            self._pool.load(LoadTasks(packed_tasks, _NO_MODEL))
            while not self._pool.ready:
                self._workers.handle_next(60)
            self.outlines.set_result({name: wire.outline(task) for name, task in code.items()})
            while True:
                self._workers.handle_next(60)
        except Exception as error:
            with self._lock:
                self.error = error
            if not self.outlines.done():
                self.outlines.set_exception(error)
            for queue in self._open.values():
                for _, future in queue:
                    future.set_exception(error)
        finally:
            self._workers.close()

    def _start(self, work: RolloutDone | ScoreGroup) -> None:
        self._workers.call_soon(lambda: self._pool.submit(work))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Restarted):
            logging.getLogger("rollwright").warning(event.cause)
            return
        assert isinstance(event, EpisodeScored | GroupScored)
        episodes = event.episodes if isinstance(event, GroupScored) else [event.episode]
        key = _key(isinstance(event, GroupScored), episodes)
        with self._lock:
            queue = self._open[key]
            _, future = queue.popleft()
            if queue:
                self._start(queue[0][0])
            else:
                del self._open[key]
        future.set_result(episodes)


def _key(group: bool, episodes: list[Episode]) -> _WorkKey:
    return group, tuple(episode.id for episode in episodes)


def uncancellable_future() -> Future[T]:
    """For a thread's result, which it must still be able to set after the caller has given up."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def reward_handler(
    tasks: Task | Sequence[Task] | str | os.PathLike[str], *, token: str | None = None, workers: int | None = None
) -> "RewardHandler":
    """Makes an ASGI application that runs the tasks' reward functions, for a reward pool that has a `url`.

    `tasks` may be the path of a config file. Their data and their agents are never loaded. `token` defaults to the
    variable ROLLWRIGHT_REWARD_TOKEN. `workers` is the number of processes: by default one for each core, up to 8.
    """
    token = wire.read_token(token, "A reward handler")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise SettingsError(f"`workers` must be a whole number of at least 1, but it is {brief(workers)}.")
    parsed = parse_tasks(read_config(tasks).get("tasks") if isinstance(tasks, str | os.PathLike) else tasks)
    rewarded = [task for task in parsed if task.reward or task.group_reward]
    if not rewarded:
        raise SettingsError("None of the reward handler's tasks has a `reward` or a `group_reward`. Give one.")
    if len({task.name for task in rewarded}) < len(rewarded):
        raise SettingsError("Two of the reward handler's tasks have the same name. Give each task its own `name`.")
    workers = workers or min(8, usable_cpus())
    service = ScoringService(lambda: [pack_task(replace(task, agent=None)) for task in rewarded], workers)
    return RewardHandler(service, token, _REQUESTS_PER_WORKER * workers)


class _HttpAnswer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        headers = {"content-type": "text/plain; charset=utf-8"} | _REFUSAL_HEADERS.get(status, {})
        self.answer = _HttpAnswer(status, headers, reason.encode(errors="replace"))


class RewardHandler:
    """Puts the service behind HTTP: a token, limits, and a status for each error."""

    def __init__(self, service: ScoringService, token: str, max_requests: int) -> None:
        self._service = service
        self._token = token.encode()
        self._slots = threading.Semaphore(max_requests)

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
            status, extra, body = await self._answer(scope["method"], headers, receive)
            pairs = [(name.encode(), value.encode()) for name, value in extra.items()]
            pairs.append((b"content-length", b"%d" % len(body)))
            await send({"type": "http.response.start", "status": status, "headers": pairs})
            await send({"type": "http.response.body", "body": body})

    def aws_lambda(self, event: Mapping[str, Any], context: object = None) -> dict[str, Any]:
        """The handler for the events of a function URL or of API Gateway."""

        async def receive() -> AsgiMessage:
            text = event.get("body") or ""
            try:
                body = base64.b64decode(text) if event.get("isBase64Encoded") else text.encode()
            except ValueError:
                raise _Refusal(400, "The body is not base64.") from None
            return {"type": "http.request", "body": body}

        method = event.get("httpMethod") or event.get("requestContext", {}).get("http", {}).get("method", "")
        headers = {name.lower(): value for name, value in (event.get("headers") or {}).items()}
        status, extra, body = asyncio.run(self._answer(method, headers, receive))
        text = base64.b64encode(body).decode()
        return {"statusCode": status, "headers": extra, "body": text, "isBase64Encoded": True}

    async def _answer(self, method: str, headers: Mapping[str, str], receive: Receive) -> _HttpAnswer:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(token.encode(errors="replace"), self._token) or scheme.lower() != "bearer":
            return _Refusal(401, "The token is missing or wrong.").answer
        if method not in ("GET", "POST"):
            return _Refusal(405, "Use GET or POST.").answer
        if not self._slots.acquire(blocking=False):
            return _Refusal(429, "The handler is full.").answer
        try:
            if method == "GET":
                body = await self._service.outline()
            else:
                body = await self._service.score(await _read_body(headers, receive))
            return _HttpAnswer(200, {"content-type": wire.MEDIA_TYPE}, body)
        except _Refusal as refusal:
            return refusal.answer
        except wire.Unreadable as error:
            return _Refusal(400, f"The request cannot be read. {error}").answer
        except UnknownTask as error:
            return _Refusal(404, str(error)).answer
        except Exception as error:
            return _Refusal(503, f"The handler cannot run its reward functions. {error}").answer
        finally:
            self._slots.release()

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self._service.outline()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await asyncio.to_thread(self._service.close)
        await send({"type": "lifespan.shutdown.complete"})


async def _read_body(headers: Mapping[str, str], receive: Receive) -> bytes:
    too_large = _Refusal(413, f"The request is over {wire.MAX_BYTES / 2**20:g} MiB.")
    declared = headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > wire.MAX_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > wire.MAX_BYTES:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        pass
    raise _Refusal(408, "The request did not arrive whole.")
