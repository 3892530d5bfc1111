"""Runs reward functions, on the main thread so that they may use signals."""

import asyncio
from collections.abc import Callable
from functools import partial

from rollwright._agent.lifetime import Lifetime
from rollwright._agent.scoring import decoder, score, score_group, unscored
from rollwright._agent.values import user_traceback
from rollwright._config.foreign_arguments import Decode
from rollwright._control.ports import EpisodeScored, GroupScored
from rollwright._records.episode import Cause, Episode
from rollwright._runtime.tasks.messages import Played, Ready, Result, Score, ScoreGroup
from rollwright._runtime.tasks.task_serving import Jobs, serve_tasks
from rollwright._runtime.workers.channel import Channel

OVERDUE = "A reward function ran past the task's `timeout` and was killed."
# Lets a function that awaits meet its own timeout first, which names it.
_SLACK_SECONDS = 0.5


def serve(driver: Channel) -> None:
    def make_handler(jobs: Jobs) -> Callable[[Score], None]:
        decode = decoder(jobs.model)
        return lambda message: jobs.start(message.ticket, partial(score_work, jobs, message.work, decode))

    serve_tasks(driver, make_handler)


def episodes_of(work: Played | ScoreGroup) -> list[Episode]:
    return [work.episode] if isinstance(work, Played) else work.episodes


def failure(work: Played | ScoreGroup, reason: str, cause: Cause) -> EpisodeScored | GroupScored:
    failed = unscored(episodes_of(work), reason, cause)
    return EpisodeScored(failed[0]) if isinstance(work, Played) else GroupScored(failed)


async def score_work(jobs: Jobs, work: Played | ScoreGroup, decode: Decode | None) -> Result:
    task = jobs.tasks[episodes_of(work)[0].task]
    functions = task.rewards if isinstance(work, Played) else task.group_rewards
    lifetime = Lifetime(task.timeout * len(functions) + _SLACK_SECONDS)

    async def run() -> Result:
        try:
            if isinstance(work, Played):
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
