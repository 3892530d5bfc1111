"""Runs comparisons in a child process, which the kernel ends when one has used up its time.

An alarm in this process would work on the main thread only, and could not stop a long call into C.
"""

import atexit
import logging
import os
import queue
import resource
import signal
import threading
from contextlib import suppress
from typing import Any

from rollwright.types.errors import ToolUnavailable
from rollwright.workers.rpc import Channel, Closed, start_helper

SECONDS = 2.0
"""Of processor time for one answer, so that a busy machine turns no right answer into a wrong one."""
_MEMORY = 2 * 1024**3
_DEADLINE = 90
"""Seconds on the clock. Only a child that gets no processor time reaches this."""


class _Child:
    def __init__(self) -> None:
        self.process, self.channel = start_helper(f"{__name__}:serve")
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.channel.listen(self._inbox.put)

    def receive(self) -> Any:
        """Raises TimeoutError if the child has ended or says nothing."""
        with suppress(queue.Empty):
            message = self._inbox.get(timeout=_DEADLINE)
            if not isinstance(message, Closed):
                return message
        raise TimeoutError


_lock = threading.Lock()
_child: _Child | None = None


def first_equal(answer: str, golds: list[str]) -> int | None:
    """As `math_compare.first_equal`. Raises TimeoutError if the answer exhausts the child's time or memory."""
    with _lock:
        try:
            child = _child if _child and _child.process.poll() is None else _start()
            # A subclass of `str` may be one that the child cannot import.
            child.channel.send((str(answer), [str(gold) for gold in golds], SECONDS))
            index: int | None = child.receive()
        except BaseException:
            _stop()  # Or else the next caller would read this one's verdict.
            raise
    return index


def serve(parent: Channel) -> None:
    """The child. It ends when its parent does."""
    os.dup2(2, 1)  # What a library prints must not mix with the parent's output.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limit is off.
    from rollwright.rewards import math_compare

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent.listen(inbox.put)
    with suppress(ValueError, OSError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    parent.send("ready")
    while not isinstance(request := inbox.get(), Closed):
        answer, golds, seconds = request
        signal.setitimer(signal.ITIMER_PROF, seconds)
        index = math_compare.first_equal(answer, golds)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(index)


def _start() -> _Child:
    """The child has seen no reply yet, so a failure here is never the model's doing."""
    global _child
    _stop()
    failure = "The process that compares maths answers could not start"
    try:
        _child = _Child()
        _child.receive()
    except TimeoutError:
        raise ToolUnavailable(f"{failure}. Any error of its is above.") from None
    except OSError as error:
        raise ToolUnavailable(f"{failure}: {error}") from None
    return _child


@atexit.register
def _stop() -> None:
    global _child
    child, _child = _child, None
    if child:
        child.process.kill()
        child.process.wait()


def _forget() -> None:
    """A fork must not share its parent's child."""
    global _child, _lock
    _child = None
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)
