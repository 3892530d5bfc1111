"""Agent workers and reward workers: they load the tasks, and run a coroutine for each job."""

import asyncio
import contextvars
import gc
import os
import queue
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollwright.config.foreign_arguments import Decode
from rollwright.config.task import TaskCode
from rollwright.orchestrator.ports import Cancelled, EpisodeScored, GroupScored
from rollwright.rollout.attempt import Lifetime, current
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import run_episode
from rollwright.rollout.episode_log import tap_streams
from rollwright.rollout.loop_watch import LoopWatch, Watched, import_one_at_a_time
from rollwright.rollout.memory_gate import MemoryGate, wait_for_memory
from rollwright.rollout.scoring import decoder, scorable, score, score_group, unscored
from rollwright.rollout.task_code import load_code, load_reward_models
from rollwright.sampler.client import SamplerClient
from rollwright.sampler.protocol import Routes
from rollwright.types.episode import Cause, Episode, EpisodeJob
from rollwright.types.request import ChatSpec, Endpoint, Generate
from rollwright.types.turn import Turn, TurnWriter
from rollwright.utils.user_code import user_traceback
from rollwright.workers import heartbeat
from rollwright.workers.jobs import (
    Cancel,
    JobResult,
    LoadTasks,
    MemoryGranted,
    Prepare,
    Prepared,
    Ready,
    ReportMemory,
    Result,
    RolloutDone,
    ScoreEpisode,
    ScoreGroup,
    StartRollout,
    TurnDone,
)
from rollwright.workers.pickling import unpack_task
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel
from rollwright.workers.worker import NeedsRecycle

_LOAD_SECONDS = 600.0
_WIND_DOWN_SECONDS = 1.0
# A `prepare` that hangs must not keep its place from the others for ever.
_PREPARE_SECONDS = 3600.0
# At Python's 700, the collector walks every open episode's tokens many times a second.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_FLUSH_SECONDS = 1.0
# Lets a reward function that awaits meet its own timeout first, which names it.
_SLACK_SECONDS = 0.5

OVERDUE = "A reward function ran past the task's `timeout` and was killed."


class Jobs:
    """The open jobs of a worker. Each is answered once, in whatever order they finish."""

    def __init__(self, driver: Channel, setup: LoadTasks, tasks: dict[str, TaskCode]) -> None:
        self.driver, self.model, self.tasks = driver, setup.model, tasks
        self._watch = LoopWatch(max((task.timeout for task in tasks.values()), default=0.0))
        self._open: dict[int, asyncio.Task[None]] = {}
        self._needs_recycle = False
        self.error: Exception | None = None
        """A fault of the worker itself, which no other worker would escape."""

    def start(self, job_id: int, work: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        self._open[job_id] = asyncio.create_task(self._answer(Watched(self._watch, job_id), work))

    def start_background(self, job_id: int, work: Coroutine[Any, Any, None]) -> None:
        """Runs what belongs to no episode. It is watched as one is, so no episode is blamed for what it does."""
        context = contextvars.copy_context()
        context.run(current.set, Watched(self._watch, job_id))
        self._open[job_id] = asyncio.create_task(work, context=context)
        self._open[job_id].add_done_callback(lambda _: self._open.pop(job_id))

    def cancel(self, job_id: int) -> bool:
        """False if it has been answered."""
        if task := self._open.get(job_id):
            # Not at once, because a task that has yet to start could not answer.
            asyncio.get_running_loop().call_soon(task.cancel)
        return task is not None

    def fail(self, error: Exception) -> None:
        self.error = error
        asyncio.get_running_loop().stop()

    async def _answer(self, attempt: Watched, work: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        current.set(attempt)
        try:
            result = await work()
            blocked = attempt.clock is not None and attempt.blocked > attempt.clock.seconds / 2
            self.driver.send(JobResult(attempt.job_id, result, attempt.retryable, blocked))
        except Exception as error:
            self.fail(error)
            return
        except BaseException:  # The user's code has cancelled a task of ours.
            traceback.print_exc()
            os._exit(1)
        del self._open[attempt.job_id]
        attempt.answered = True
        if attempt.clock and attempt.still_runs:
            deadline = time.monotonic() + max(attempt.clock.left, 0)
            asyncio.get_running_loop().call_later(_WIND_DOWN_SECONDS, self._check_ended, attempt, deadline)

    def _check_ended(self, attempt: Watched, deadline: float) -> None:
        """Asks for a new worker if an answered job's code still runs at its deadline.

        It checks often, since one timer for the deadline would keep every episode in memory until then.
        """
        if self._needs_recycle or not attempt.still_runs:
            return
        if time.monotonic() < deadline:
            asyncio.get_running_loop().call_later(_WIND_DOWN_SECONDS, self._check_ended, attempt, deadline)
        else:
            self._needs_recycle = True
            self.driver.send(NeedsRecycle())


def serve_tasks(driver: Channel, make_handler: Callable[[Jobs], Callable[[Any], None]]) -> None:
    """Loads the tasks, and then gives the handler each message from the driver, on an event loop."""
    with suppress(OSError):  # When memory runs out, the system should take this process and not the model's.
        Path("/proc/self/oom_score_adj").write_text("1000")
    loop = asyncio.new_event_loop()
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    serving = False

    def deliver(message: object) -> None:
        inbox.put(message)
        if serving:
            loop.call_soon_threadsafe(handle_inbox)

    def handle_inbox() -> None:
        try:
            while not inbox.empty():
                if isinstance(message := inbox.get(), Exception):
                    raise message
                handle(message)
        except Exception as error:
            jobs.fail(error)

    async def begin(setup: LoadTasks) -> tuple[Jobs, Callable[[Any], None]]:
        tasks = [load_code(unpack_task(packed)) for packed in setup.tasks]
        jobs = Jobs(driver, setup, {task.name: task for task in tasks})
        return jobs, make_handler(jobs)

    listen_to_driver(driver, deliver)
    setup = None
    while setup is None:
        with suppress(queue.Empty):
            setup = inbox.get(timeout=1)
        heartbeat.set_deadline(_LOAD_SECONDS)
    assert isinstance(setup, LoadTasks), setup
    asyncio.set_event_loop(loop)
    jobs, handle = loop.run_until_complete(begin(setup))
    import_one_at_a_time()
    tap_streams()  # After the tasks' code, which may have replaced a stream.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    driver.send(Ready(_node()))
    serving = True
    loop.call_soon(handle_inbox)
    while jobs.error is None:  # The user's code may stop the loop, but its neighbours still need it.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    raise jobs.error


def _node() -> str:
    """Both variables are set on Ray alone, where several nodes may share an address."""
    return f"{os.environ.get('ROLLWRIGHT_HOST', '')} {os.environ.get('ROLLWRIGHT_RAY_FOLDER', '')}".strip()


def serve_agents(driver: Channel) -> None:
    """Plays episodes, one coroutine each. Their requests go straight to a sampler, not through the driver."""
    serve_tasks(driver, lambda jobs: _Agents(jobs).handle)


class _Agents:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._samplers = SamplerClient()
        self._player = player_for(jobs.model)
        self._gate = MemoryGate(jobs.driver)
        self._cancelled: set[int] = set()
        self._memories: dict[tuple[str, str], bytes | None] = {}

    def handle(self, message: StartRollout | Cancel | Routes | MemoryGranted | ReportMemory | Prepare) -> None:
        match message:
            case StartRollout(job_id, job):
                if message.same_memory:
                    message.job = replace(job, memory=self._memories[job.task, job.info.split])
                self._memories[job.task, job.info.split] = message.job.memory
                self._jobs.start(job_id, partial(self._play, message))
            case Cancel(job_id) if self._jobs.cancel(job_id):
                self._cancelled.add(job_id)
            case Routes():
                self._samplers.update(message)
            case MemoryGranted(job_id):
                self._gate.grant(job_id)
            case ReportMemory():
                self._gate.start_reporting()
            case Prepare(job_id):
                self._jobs.start_background(job_id, self._prepare(message))

    async def _prepare(self, order: Prepare) -> None:
        agent: Any = self._jobs.tasks[order.task].agent
        try:
            with suppress(Exception):  # The episode meets the same error, and reports it.
                async with asyncio.timeout(_PREPARE_SECONDS):
                    await agent.prepare(order.example)
        finally:
            self._jobs.driver.send(Prepared(order.job_id))

    async def _play(self, order: StartRollout) -> Result:
        task, session = self._jobs.tasks[order.job.task], self._samplers.session(order.route, order.job.task)
        attempt = current.get()
        assert attempt
        if order.job.info.attempt >= task.retries:
            attempt.save_turn = partial(self._send_turn, order.job_id, TurnWriter(), set())
        gate = nullcontext() if order.asks == "never" else self._gate.ticket(order.job_id, task.name, attempt)
        try:
            with gate as ticket:
                if order.asks == "before it starts":
                    await wait_for_memory()
                episode = await self._player(order.job, task, session.generate)
            if ticket and ticket.sent_back:
                return Cancelled(session.tokens)
        except asyncio.CancelledError:
            if order.job_id not in self._cancelled:
                raise
            return Cancelled(session.tokens)
        finally:
            self._cancelled.discard(order.job_id)
            self._samplers.end(session)
        # Reward functions may block, so they run in other processes than the episodes.
        return RolloutDone(episode) if task.rewards and scorable(episode) else EpisodeScored(await score(episode, task))

    def _send_turn(
        self, job_id: int, writer: TurnWriter, digests: set[str], turn: Turn, images: dict[str, bytes]
    ) -> None:
        """`writer` and `digests` know what the driver has been sent of this episode."""
        new_images = {digest: images[digest] for digest in images.keys() - digests}
        self._jobs.driver.send(TurnDone(job_id, writer.entry(turn), new_images))
        digests.update(images)
        self._jobs.driver.flush(_FLUSH_SECONDS)


def player_for(model: ChatSpec | Endpoint) -> Callable[[EpisodeJob, TaskCode, Generate], Awaitable[Episode]]:
    if isinstance(model, Endpoint):
        from rollwright.rollout.endpoint import run_on_endpoint  # slow to import

        return lambda job, task, _: run_on_endpoint(job, task, model)
    chat = ChatFormat(model)
    return lambda job, task, generate: run_episode(job, task, chat, generate)


def serve_rewards(driver: Channel) -> None:
    """Runs reward functions, on the main thread so that they may use signals."""

    def make_handler(jobs: Jobs) -> Callable[[ScoreEpisode], None]:
        load_reward_models(jobs.tasks.values())
        decode = decoder(jobs.model)
        return lambda message: jobs.start(message.job_id, partial(score_work, jobs, message.work, decode))

    serve_tasks(driver, make_handler)


def episodes_of(work: RolloutDone | ScoreGroup) -> list[Episode]:
    return [work.episode] if isinstance(work, RolloutDone) else work.episodes


def failure(work: RolloutDone | ScoreGroup, reason: str, cause: Cause) -> EpisodeScored | GroupScored:
    failed = unscored(episodes_of(work), reason, cause)
    return EpisodeScored(failed[0]) if isinstance(work, RolloutDone) else GroupScored(failed)


async def score_work(jobs: Jobs, work: RolloutDone | ScoreGroup, decode: Decode | None) -> Result:
    task = jobs.tasks[episodes_of(work)[0].task]
    functions = task.rewards if isinstance(work, RolloutDone) else task.group_rewards
    lifetime = Lifetime(task.timeout * len(functions) + _SLACK_SECONDS)

    def look_up(ids: list[int]) -> str:
        return work.written[tuple(ids)]

    if work.written:
        decode = look_up

    async def run() -> Result:
        try:
            if isinstance(work, RolloutDone):
                return EpisodeScored(await score(work.episode, task, decode))
            return GroupScored(await score_group(work.episodes, task, decode))
        except (KeyboardInterrupt, asyncio.CancelledError) as error:
            return failure(work, f"A reward function was interrupted:\n{user_traceback(error)}", "error")
        finally:
            lifetime.end()

    scoring = lifetime.start(run())
    # Asks for the next job once this one has ended or awaits something.
    asyncio.get_running_loop().call_soon(jobs.driver.send, Ready())
    await lifetime.wait()
    if lifetime.fault:
        timed_out = lifetime.cause == "timeout"
        lifetime.attempt.retryable = not timed_out
        return failure(work, OVERDUE if timed_out else f"A reward function raised:\n{lifetime.fault}", lifetime.cause)
    return scoring.result()
