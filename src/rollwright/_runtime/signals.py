"""Turns the first SIGINT or SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """After a signal, the block ends in KeyboardInterrupt or SystemExit. A second Ctrl-C ends it at once."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if signal.SIGINT in received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        request_stop()

    # Python delivers signals to the main thread only. One that the caller ignores stays ignored.
    on_main = threading.current_thread() is threading.main_thread()
    wanted = [number for number in _SIGNALS if on_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
