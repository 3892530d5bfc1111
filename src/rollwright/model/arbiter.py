"""Decides who computes next on a worker's device: the sampler, the learner, or a call from another thread.

All torch work of a worker runs on one thread, the device thread. Two threads with an OpenMP team each would make a CPU
several times slower. It also means that the sampler cannot run in the middle of anything that the learner does.

The sampler goes first, since episodes wait for it. The learner fills the gaps, one micro-batch at a time, and has the
device to itself once its step is complete.

A worker that samples also has an event loop. Whichever of the two runs on the main thread keeps the heartbeat's
deadline, and `watch_thread` watches the other.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NoReturn, Protocol, TypeVar

from rollwright.model.startup import PASS_SECONDS
from rollwright.workers import heartbeat

# A shorter pause of the sampler is agents preparing their next turn. Waiting it out gives the learner a bigger tree.
_IDLE_SECONDS = 0.05
# Requests come in bursts. A forward pass that leaves without the rest of a burst costs a whole pass more.
_BURST_GAP_SECONDS = 0.003
_LONGEST_BURST_SECONDS = 0.05
_PING_SECONDS = 1.0

Result = TypeVar("Result")


class Sampling(Protocol):
    @property
    def busy(self) -> bool: ...

    def step(self) -> None:
        """Runs one decoding step."""


class Learning(Protocol):
    @property
    def urgent(self) -> bool:
        """Whether the driver waits for it, so that it goes before the sampler."""

    @property
    def has_work(self) -> bool:
        """Whether it could use an idle device."""

    def work(self) -> None:
        """Runs one micro-batch or one order. With no work it is still called, at least once in `PASS_SECONDS`."""


class DeviceArbiter:
    def __init__(self, *, keeps_deadline: bool = True) -> None:
        """With `keeps_deadline`, each turn renews the heartbeat's deadline, so a worker stuck in one is killed."""
        self._keeps_deadline = keeps_deadline
        self.sampler: Sampling | None = None
        self.learner: Learning | None = None
        # Not a SimpleQueue, whose `get` can wait for ever if a short timeout runs out as the wait begins.
        self._calls: queue.Queue[Callable[[], object]] = queue.Queue()

    def post(self, call: Callable[[], object]) -> None:
        """From any thread. Calls run in order, between passes of the model. If one raises, so does `serve`."""
        self._calls.put(call)

    def wake(self) -> None:
        """From any thread: makes the arbiter look at its sampler and its learner again."""
        self.post(lambda: None)

    async def run(self, call: Callable[[], Result]) -> Result:
        """Like `post`, but the caller gets the result or the exception."""
        outcome: Future[Result] = Future()

        def report() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except Exception as error:
                    outcome.set_exception(error)

        self.post(report)
        return await asyncio.wrap_future(outcome)

    def serve(self) -> NoReturn:
        """Makes the calling thread the device thread."""
        while True:
            self._renew_deadline()
            called = self._run_calls(self._patience())
            if self.learner and self.learner.urgent:
                self.learner.work()
            elif self.sampler and self.sampler.busy:
                self.sampler.step()
            elif self.learner and not called:
                self.learner.work()

    def _patience(self) -> float:
        """How long to wait for a call before the next turn."""
        if (self.sampler and self.sampler.busy) or (self.learner and self.learner.urgent):
            return 0.0
        if self.learner and self.learner.has_work:
            return _IDLE_SECONDS if self.sampler else 0.0
        return PASS_SECONDS / 2

    def _run_calls(self, patience: float) -> bool:
        """Runs the calls that have come and, after a wait, the rest of their burst. False if there were none."""
        gap = _BURST_GAP_SECONDS if patience and self.sampler else 0.0
        if not self._run_next(patience):
            return False
        deadline = time.monotonic() + _LONGEST_BURST_SECONDS
        while time.monotonic() < deadline and self._run_next(gap):
            pass
        return True

    def _run_next(self, timeout: float) -> bool:
        try:
            call = self._calls.get(timeout=timeout)
        except queue.Empty:
            return False
        self._renew_deadline()
        call()
        return True

    def _renew_deadline(self) -> None:
        if self._keeps_deadline:
            heartbeat.set_deadline(PASS_SECONDS)


@contextmanager
def watch_thread(
    post: Callable[[Callable[[], None]], object], seconds: float, on_stuck: Callable[[], object]
) -> Iterator[None]:
    """Pings the thread that runs what `post` is given. Calls `on_stuck`, on another, if a ping waits `seconds`."""
    answered, ended = threading.Event(), threading.Event()

    def watch() -> None:
        post(answered.set)
        waited = 0.0  # Counted, not read from a clock: time for which the whole job was suspended is nobody's fault.
        while not ended.wait(_PING_SECONDS):
            if answered.is_set():
                answered.clear()
                post(answered.set)
                waited = 0.0
                continue
            waited += _PING_SECONDS
            if waited >= seconds:
                on_stuck()
                return

    watcher = threading.Thread(target=watch, name="watchdog", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
