"""Runs comparisons in a child process, which the kernel ends when one has used up its time.

An alarm in this process would work on the main thread only, and could not stop a long call into C.
The child speaks lines of JSON and not `workers.rpc`, since the algorithms import this and lie below the workers.
"""

import atexit
import json
import logging
import os
import resource
import selectors
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from rollwright.types.errors import ToolUnavailable

SECONDS = 2.0
"""Of processor time for one answer, so that a busy machine turns no right answer into a wrong one."""
_MEMORY = 2 * 1024**3
_DEADLINE = 90
"""Seconds on the clock. Only a child that gets no processor time reaches this."""

_lock = threading.Lock()
_child: subprocess.Popen[bytes] | None = None


def first_equal(answer: str, golds: list[str]) -> int | None:
    """As `math_compare.first_equal`. Raises TimeoutError if the answer exhausts the child's time or memory."""
    with _lock:
        try:
            child = _child if _child is not None and _child.poll() is None else _start()
            assert child.stdin
            child.stdin.write(json.dumps([answer, golds, SECONDS]).encode() + b"\n")
            child.stdin.flush()
            if not (line := _read_line(child)):
                raise TimeoutError
        except BaseException:
            _stop()  # Or else the next caller would read this one's verdict.
            raise
    index: int | None = json.loads(line)
    return index


def _start() -> subprocess.Popen[bytes]:
    """The child has seen no reply yet, so a failure here is never the model's doing."""
    global _child
    _stop()
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    try:
        _child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except OSError as error:
        raise ToolUnavailable(f"The process that compares maths answers could not start: {error}") from None
    if not _read_line(_child):
        raise ToolUnavailable("The process that compares maths answers could not start. Any error of its is above.")
    return _child


def _read_line(child: subprocess.Popen[bytes]) -> bytes:
    assert child.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ)
        return child.stdout.readline() if selector.select(_DEADLINE) else b""


def serve() -> None:
    """Ends when its input does, and so with its parent."""
    verdicts = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be read as a verdict.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limit is off.
    from rollwright.rewards import math_compare

    with suppress(ValueError, OSError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    os.write(verdicts, b"ready\n")
    for line in sys.stdin:
        answer, golds, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        index = math_compare.first_equal(answer, golds)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(verdicts, json.dumps(index).encode() + b"\n")


@atexit.register
def _stop() -> None:
    global _child
    child, _child = _child, None
    if child is not None:
        with suppress(BrokenPipeError), child:
            child.kill()


def _forget() -> None:
    """A fork must not share its parent's child."""
    global _child, _lock
    _child, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
