"""A reward pool that is a handler behind a URL."""

import io
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from rollwright.config.pools import Pool
from rollwright.config.task import TaskCode
from rollwright.orchestrator.ports import Event
from rollwright.remote import wire
from rollwright.remote.pool import RemoteRewards
from rollwright.types.errors import SettingsError
from rollwright.utils import http
from rollwright.utils.redaction import without_secrets
from rollwright.workers.jobs import LoadTasks
from rollwright.workers.worker import Workers

T = TypeVar("T")

_START_PAUSES = (0.5, 1.0, 2.0, 4.0)
_START_SECONDS = 300.0
_ADVICE = {
    401: f"Set {wire.TOKEN_VARIABLE} to the handler's token.",
    403: f"Set {wire.TOKEN_VARIABLE} to the handler's token, and let the platform pass the Authorization header on.",
    413: "Make the examples smaller, or use a pool with no `url`.",
    **dict.fromkeys((301, 302, 303, 307, 308), "Redirects are not followed. Set `url` to the final address."),
}


class UrlRewards(RemoteRewards):
    def __init__(
        self, workers: Workers, name: str, pool: Pool, tasks: Mapping[str, TaskCode], emit: Callable[[Event], None]
    ) -> None:
        assert pool.url
        self._token = wire.read_token(None, f"The reward pool {name!r}")
        self._url = pool.url
        self._where = without_secrets(f"at {pool.url}")
        super().__init__(workers, name, pool, tasks, emit)

    async def _connect(self, setup: LoadTasks) -> Iterable[wire.TaskOutline]:
        label = f"The reward pool {self._name!r}"
        try:
            theirs = await http.with_retries(partial(self._ask, None, wire.read_outlines), _START_PAUSES)
        except http.Failure as failure:
            advice = "" if failure.status in _ADVICE else " Check its `url`, and that the handler is running."
            raise SettingsError(f"{label} {failure}{advice}") from None
        fix = "Give the handler the same tasks as the run, and deploy it again."
        for name, task in self._tasks.items():
            if name not in theirs:
                raise SettingsError(f"{label} has to score task {name!r}, but its handler has {list(theirs)}. {fix}")
            for key in ("rewards", "group_rewards", "reward_weights"):
                here, there = getattr(wire.outline(task), key), getattr(theirs[name], key)
                if here != there:
                    raise SettingsError(f"{label}: task {name!r} has the {key} {here}, but its handler {there}. {fix}")
        return [theirs[name] for name in self._tasks]

    async def _send(self, order: wire.Order) -> list[wire.Score]:
        body = wire.write_order(order)
        # A server that refuses a large request may hang up before it has been sent, which would look like an outage.
        if len(body) > wire.MAX_BYTES:
            message = f"takes {wire.MAX_BYTES} bytes in a request, not {len(body)}. {_ADVICE[413]}"
            raise http.Failure(message, status=413)
        return await self._ask(body, partial(wire.read_scores, count=len(order.episodes)))

    async def _ask(self, body: bytes | None, read: Callable[[bytes], T]) -> T:
        try:
            response = await http.request(
                "POST" if body else "GET",
                self._url,
                token=self._token,
                seconds=None if body else _START_SECONDS,
                most_bytes=wire.MAX_BYTES,
                headers={"Content-Type": wire.MEDIA_TYPE, "Accept": wire.MEDIA_TYPE},
                data=io.BytesIO(body) if body else None,
            )
            if response.status == 200:
                return read(response.data)
            said = response.data.decode(errors="replace").strip()[:2000]
            wait = f"It asks for a wait of {response.retry_after:.0f} s." if response.retry_after else ""
            failure = response.failure(f"answered {response.status}: {said} {_ADVICE.get(response.status, wait)}")
        except TimeoutError:
            failure = http.Failure(f"did not answer within {_START_SECONDS:g} s.")
        except wire.Unreadable as error:
            failure = http.Failure(f"gave an answer that cannot be read. {error}")
        except http.Failure as error:
            failure = error
        message = f"{self._where} {failure}".rstrip(". ") + "."
        raise http.Failure(message, retry_after=failure.retry_after, status=failure.status)
