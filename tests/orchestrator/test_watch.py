"""The cause that a finding quotes for failed and retried episodes."""

import asyncio

import pytest

from rollwright.orchestrator.watch import FIRST_WAIT_SECONDS, StepWatch
from rollwright.types.episode import Episode
from rollwright.types.observation import Commonest
from rollwright.utils.user_code import user_traceback


async def connect():
    raise ConnectionError("refused")


async def connect_in_a_task_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(connect())


@pytest.mark.parametrize("code", [connect, connect_in_a_task_group])
def test_the_cause_is_the_exception_that_the_users_code_raised(code):
    with pytest.raises((ConnectionError, ExceptionGroup)) as raised:
        asyncio.run(code())
    reason = user_traceback(raised.value)
    failed = Episode(id="g1.0", group="g1", task="t", example={}, status="failed", reason=reason)
    watch = StepWatch([], iter([0.0, FIRST_WAIT_SECONDS]).__next__)
    watch.retried(failed)
    watch.finished(failed)
    seen = watch.long_wait("episodes", "train", 1, []).tasks["t"]
    assert seen.failures == seen.retries == Commonest(1, "ConnectionError: refused", 1)
