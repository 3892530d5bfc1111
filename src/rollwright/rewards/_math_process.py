"""Lends other threads the main thread of a child process. Without one, a comparison would have no time limit."""

import atexit
import json
import os
import selectors
import subprocess
import sys
import threading

_DEADLINE = 90
"""Seconds. The child's own limits are far shorter, so only a child that is stuck reaches this."""

_lock = threading.Lock()
_child: subprocess.Popen[bytes] | None = None


def compare(answer: str, gold: str, prose: bool) -> bool:
    global _child
    with _lock:
        if _child is None or _child.poll() is not None:
            _stop()
            start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
            _child = subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert _child.stdin and _child.stdout
        _child.stdin.write(json.dumps([answer, gold, prose]).encode() + b"\n")
        _child.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(_child.stdout, selectors.EVENT_READ)
            verdict = _child.stdout.read(1) if selector.select(_DEADLINE) else b""
        if not verdict:
            _stop()
            raise RuntimeError("The process that compares maths answers gave no verdict. Any error of its is above.")
        return verdict == b"1"


def serve() -> None:
    """Ends when its input does, and so with its parent."""
    verdicts = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be read as a verdict.
    from rollwright.rewards._math_compare import compare

    for line in sys.stdin:
        os.write(verdicts, b"1" if compare(*json.loads(line)) else b"0")


@atexit.register
def _stop() -> None:
    global _child
    if _child is not None:
        with _child:
            _child.kill()
        _child = None


def _forget() -> None:
    """A fork must not share its parent's child."""
    global _child, _lock
    _child, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
