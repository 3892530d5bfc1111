"""The driver's side of a reward pool that runs elsewhere. It has the methods of `RewardPool`.

The scoring service retries functions that fail. This side retries only the request, and an outage fails the episode.
"""

import asyncio
import io
import random
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from rollwright.config.foreign_arguments import Decode
from rollwright.config.foreign_rewards import ForeignReward
from rollwright.config.task import TaskCode
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored
from rollwright.remote import wire
from rollwright.rollout.scoring import decoder
from rollwright.rollout.service import episodes_of, failure
from rollwright.types.errors import SettingsError
from rollwright.utils import http
from rollwright.utils.redaction import without_secrets
from rollwright.workers.jobs import LoadTasks, RolloutDone, ScoreGroup
from rollwright.workers.local import Launcher
from rollwright.workers.worker import Workers

T = TypeVar("T")

REQUESTS_PER_REPLICA = 8
_TRIES = 9
"""With the pauses below, an outage of about two minutes is ridden out."""
_FIRST_PAUSE = 0.5
_MAX_PAUSE = 60.0
_MAX_PAUSE_IF_BUSY = 4.0
_SLACK_SECONDS = 300.0
"""For a cold start, and for the pauses between a function's own tries."""
_CLOSE_SECONDS = 10.0
_OUTLINE_PAUSES = (0.5, 1.0, 2.0, 4.0)
_OUTLINE_SECONDS = 300.0
_ADVICE = {
    401: f"Set {wire.TOKEN_VARIABLE} to the handler's token.",
    403: f"Set {wire.TOKEN_VARIABLE} to the handler's token, and let the platform pass the Authorization header on.",
    413: "Make the examples smaller, or use a pool with no `url`.",
    **dict.fromkeys((301, 302, 303, 307, 308), "Redirects are not followed. Set `url` to the final address."),
}
_jitter = random.Random()


class Transport(Protocol):
    """Carries bytes to a `ScoringService` and back. A call that fails raises `http.Failure`."""

    where: str
    """Follows the pool's name in messages."""
    pickle_examples: bool

    async def connect(self, packed_tasks: list[bytes]) -> bytes:
        """Starts the service if that is the run's job, and returns its outline. May raise `SettingsError`."""

    async def send(self, request: bytes) -> bytes:
        """One try."""

    def close(self) -> None: ...


def open_remote_pool(
    workers: Workers, launcher: Launcher, name: str, tasks: Mapping[str, TaskCode], emit: Callable[[Event], None]
) -> "RemoteRewardPool":
    """For a pool that has a `url`, or the backend "serve"."""
    pool = launcher.pools[name]
    transport: Transport
    if pool.url:
        transport = UrlTransport(pool.url, wire.read_token(None, f"The reward pool {name!r}"))
    else:
        from rollwright.remote.serve import ServeTransport  # slow to import

        transport = ServeTransport(launcher, name, REQUESTS_PER_REPLICA)
    return RemoteRewardPool(workers, transport, name, pool.replicas, tasks, emit)


class RemoteRewardPool:
    """Its requests run on a thread of its own, and its events are emitted on the driver's."""

    def __init__(
        self,
        workers: Workers,
        transport: Transport,
        name: str,
        replicas: int,
        tasks: Mapping[str, TaskCode],
        emit: Callable[[Event], None],
    ) -> None:
        """`tasks` are those that this pool has to score."""
        self.ready = False
        """Whether the service has loaded the tasks. If it cannot, `workers.handle_next` raises."""
        self.transport = transport
        self._workers, self._name, self._emit = workers, name, emit
        self._tasks = {task.name: task for task in tasks.values() if task.rewards or task.group_rewards}
        self._decode: Decode | None = None
        self._max_requests = REQUESTS_PER_REPLICA * replicas
        self._slots = asyncio.Semaphore(self._max_requests)
        self._loaded = asyncio.Event()
        self._max_silence = 0.0
        self._answered_at = 0.0
        self._down = False
        """A request has used up its tries, and nothing has been answered since it began."""
        self._closed = False
        self._running: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def load(self, setup: LoadTasks) -> None:
        self._decode = decoder(setup.model)
        self._start(partial(self._load, setup))

    def submit(self, work: RolloutDone | ScoreGroup) -> None:
        self._start(partial(self._score, work))

    def close(self) -> None:
        """Work that is still open is dropped."""

        async def drop() -> None:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

        if self._closed:
            return
        self._closed = True
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(drop(), self._loop).result(_CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()
        self.transport.close()

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs it on the pool's thread. What it raises is raised again on the driver's."""

        def reraise(error: BaseException) -> None:
            raise error

        def ended(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._on_driver(partial(reraise, error))

        def begin() -> None:
            task = self._loop.create_task(work())
            self._running.add(task)
            task.add_done_callback(ended)

        self._loop.call_soon_threadsafe(begin)

    def _on_driver(self, action: Callable[[], None]) -> None:
        def unless_closed() -> None:
            if not self._closed:
                action()

        self._workers.call_soon(unless_closed)

    async def _load(self, setup: LoadTasks) -> None:
        label = f"The reward pool {self._name!r}"
        try:
            theirs = _read(wire.read_outlines, await self.transport.connect(setup.tasks))
        except http.Failure as error:
            advice = "" if error.status in _ADVICE else " Check its `url`, and that the handler is running."
            raise SettingsError(f"{label} {self._describe(error)}{advice}") from None
        ours = {name: wire.outline(task) for name, task in self._tasks.items()}
        _check_same_tasks(label, ours, theirs)
        longest = (_longest_job(outlines[name]) for outlines in (ours, theirs) for name in ours)
        self._max_silence = _SLACK_SECONDS + max(longest, default=0.0)
        self._loaded.set()
        self._on_driver(partial(setattr, self, "ready", True))

    async def _score(self, work: RolloutDone | ScoreGroup) -> None:
        await self._loaded.wait()
        episodes = episodes_of(work)
        result: EpisodeScored | GroupScored
        async with self._slots:  # Held between tries too, so that a busy server gets no more load.
            request = wire.write_request(self._with_text(work), pickle_examples=self.transport.pickle_examples)
            try:
                scores = await self._within_deadline(self._send_with_retries(request, len(episodes)))
                scored = list(map(wire.with_score, episodes, scores))
                result = GroupScored(scored) if isinstance(work, ScoreGroup) else EpisodeScored(scored[0])
            except http.Failure as error:
                reason = f"The episode could not be scored: the reward pool {self._name!r} {error}"
                # Only long replies make a request too large.
                result = failure(work, reason, "error" if error.status == 413 else "unavailable")
        self._on_driver(partial(self._emit, result))

    def _with_text(self, work: RolloutDone | ScoreGroup) -> RolloutDone | ScoreGroup:
        """TRL's and verl's functions want each reply as its tokens spell it, and the service has no tokenizer."""
        episodes = episodes_of(work)
        task = self._tasks[episodes[0].task]
        functions = task.group_rewards if isinstance(work, ScoreGroup) else task.rewards
        if not (self._decode and any(isinstance(function, ForeignReward) for function in functions.values())):
            return work
        replies = [turn.token_ids for episode in episodes for turn in episode.turns if turn.train]
        return replace(work, written={tuple(ids): self._decode(ids) for ids in replies})

    async def _within_deadline(self, request: Coroutine[Any, Any, T]) -> T:
        """A request may be queued behind all our others, so each of their answers restarts its clock."""
        started = time.monotonic()
        last_restart = started + self._max_silence * self._max_requests
        sending = asyncio.create_task(request)
        try:
            while not sending.done():
                deadline = min(max(started, self._answered_at), last_restart) + self._max_silence
                if (left := deadline - time.monotonic()) <= 0:
                    raise http.Failure(f"was silent or too busy for {time.monotonic() - started:.0f} s.")
                await asyncio.wait([sending], timeout=left)
            return sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _send_with_retries(self, request: bytes, count: int) -> list[wire.Score]:
        started = time.monotonic()
        faults = refusals = 0
        busy = False

        async def attempt() -> list[wire.Score]:
            nonlocal faults, refusals, busy
            try:
                scores = _read(partial(wire.read_scores, count=count), await self.transport.send(request))
            except http.Failure as error:
                busy = error.status == 429
                if busy:
                    refusals += 1
                else:
                    faults += 1
                raise http.Failure(self._describe(error), retry_after=error.retry_after, status=error.status) from None
            self._answered_at = time.monotonic()
            self._down = False
            return scores

        def pauses() -> Iterator[float]:
            # Once the service is known to be down, the queued requests get one try each, and the run hears soon.
            while busy or (faults < _TRIES and not self._down):
                yield _backoff(refusals, _MAX_PAUSE_IF_BUSY) if busy else _backoff(faults, _MAX_PAUSE)
            if self._answered_at < started:
                self._down = True

        return await http.with_retries(attempt, pauses())

    def _describe(self, error: http.Failure) -> str:
        return f"{self.transport.where} {error}".lstrip().rstrip(". ") + "."


def _read(read: Callable[[bytes], T], response: bytes) -> T:
    try:
        return read(response)
    except wire.Unreadable as error:
        raise http.Failure(f"gave an answer that cannot be read. {error}") from None


def _check_same_tasks(label: str, ours: dict[str, wire.TaskOutline], theirs: dict[str, wire.TaskOutline]) -> None:
    fix = "Give the handler the same tasks as the run, and deploy it again."
    for name, outline in ours.items():
        if name not in theirs:
            raise SettingsError(f"{label} has to score task {name!r}, but its handler has {list(theirs)}. {fix}")
        for key in ("rewards", "group_rewards", "reward_weights"):
            here, there = getattr(outline, key), getattr(theirs[name], key)
            if here != there:
                raise SettingsError(f"{label}: task {name!r} has the {key} {here}, but its handler {there}. {fix}")


def _longest_job(task: wire.TaskOutline) -> float:
    return (task.retries + 1) * task.timeout * max(len(task.rewards), len(task.group_rewards))


def _backoff(failures: int, longest: float) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 16), longest) * _jitter.uniform(0.75, 1.25)


class UrlTransport:
    """To a `reward_handler` that the user has deployed."""

    pickle_examples = False

    def __init__(self, url: str, token: str) -> None:
        self.where = without_secrets(f"at {url}")
        self._url, self._token = url, token

    async def connect(self, packed_tasks: list[bytes]) -> bytes:
        try:
            return await http.with_retries(partial(self._request, "GET", _OUTLINE_SECONDS), _OUTLINE_PAUSES)
        except TimeoutError:
            raise http.Failure(f"did not answer within {_OUTLINE_SECONDS:g} s.") from None

    async def send(self, request: bytes) -> bytes:
        # A server that refuses a large request may hang up before it has been sent, which would look like an outage.
        if len(request) > wire.MAX_BYTES:
            message = f"takes {wire.MAX_BYTES} bytes in a request, not {len(request)}. {_ADVICE[413]}"
            raise http.Failure(message, status=413)
        return await self._request("POST", None, io.BytesIO(request))

    def close(self) -> None:
        """No connection is kept between requests."""

    async def _request(self, method: str, seconds: float | None, body: io.BytesIO | None = None) -> bytes:
        headers = {"Content-Type": wire.MEDIA_TYPE, "Accept": wire.MEDIA_TYPE}
        response = await http.request(
            method, self._url, token=self._token, seconds=seconds, most_bytes=wire.MAX_BYTES, headers=headers, data=body
        )
        if response.status == 200:
            return response.data
        said = response.data.decode(errors="replace").strip()[:2000]
        wait = f"It asks for a wait of {response.retry_after:.0f} s." if response.retry_after else ""
        raise response.failure(f"answered {response.status}: {said} {_ADVICE.get(response.status, wait)}")
