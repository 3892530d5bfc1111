"""Reward functions behind a URL: an ASGI application, and the same as an AWS Lambda function."""

import asyncio
import base64
import hmac
import os
import threading
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from rollwright.config.loading import read_config
from rollwright.config.settings import _parse_tasks
from rollwright.config.task import Task
from rollwright.remote import wire
from rollwright.remote.scorer import Scorer
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief
from rollwright.utils.machine import usable_cpus
from rollwright.workers.pickling import pack_task

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Answer = tuple[int, dict[str, str], bytes]

_REQUESTS_PER_WORKER = 32
_BODY_SECONDS = 120.0
_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 405: {"allow": "GET, POST"}, 429: {"retry-after": "1"}}


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        headers = {"content-type": "text/plain; charset=utf-8"} | _REFUSAL_HEADERS.get(status, {})
        self.answer: Answer = (status, headers, reason.encode(errors="replace"))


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
    parsed = _parse_tasks(read_config(tasks).get("tasks") if isinstance(tasks, str | os.PathLike) else tasks)
    rewarded = [task for task in parsed if task.reward or task.group_reward]
    if not rewarded:
        raise SettingsError("None of the reward handler's tasks has a `reward` or a `group_reward`. Give one.")
    if len({task.name for task in rewarded}) < len(rewarded):
        raise SettingsError("Two of the reward handler's tasks have the same name. Give each task its own `name`.")
    return RewardHandler(rewarded, token, workers or min(8, usable_cpus()))


class RewardHandler:
    def __init__(self, tasks: list[Task], token: str, workers: int) -> None:
        self._tasks, self._token, self._workers = tasks, token.encode(), workers
        self._launcher = threading.Semaphore(_REQUESTS_PER_WORKER * workers)
        self._starting = threading.Lock()
        self._scorer: Scorer | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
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

        async def receive() -> Message:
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

    async def _answer(self, method: str, headers: Mapping[str, str], receive: Receive) -> Answer:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(token.encode(errors="replace"), self._token) or scheme.lower() != "bearer":
            return _Refusal(401, "The token is missing or wrong.").answer
        if method not in ("GET", "POST"):
            return _Refusal(405, "Use GET or POST.").answer
        if not self._launcher.acquire(blocking=False):
            return _Refusal(429, "The handler is full.").answer
        try:
            order = wire.read_order(await _body(headers, receive)) if method == "POST" else None
            return 200, {"content-type": wire.MEDIA_TYPE}, await self._serve(order)
        except wire.Unreadable as error:
            return _Refusal(400, f"The request cannot be read. {error}").answer
        except _Refusal as refusal:
            return refusal.answer
        finally:
            self._launcher.release()

    async def _serve(self, order: wire.Order | None) -> bytes:
        try:
            scorer = self._started()
            tasks = await asyncio.wrap_future(scorer.tasks)
            if order is None:
                return wire.write_outlines(tasks)
            if order.episodes[0].task in tasks:
                return wire.write_scores(await asyncio.wrap_future(scorer.score(order)))
        except Exception as error:
            raise _Refusal(503, f"The handler cannot run its reward functions. {error}") from None
        raise _Refusal(404, f"The handler has no task {brief(order.episodes[0].task)}.")

    def _started(self) -> Scorer:
        """Not before it is needed: the workers may import the very module that makes the handler."""
        with self._starting:
            if self._scorer is None or self._scorer.error:
                self._scorer = Scorer([pack_task(replace(task, agent=None)) for task in self._tasks], self._workers)
            return self._scorer

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await asyncio.wrap_future(self._started().tasks)
        except Exception as error:
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        await send({"type": "lifespan.startup.complete"})
        await receive()
        if self._scorer:
            await asyncio.to_thread(self._scorer.close)
        return await send({"type": "lifespan.shutdown.complete"})


async def _body(headers: Mapping[str, str], receive: Receive) -> bytes:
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
