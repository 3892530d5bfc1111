"""Messages between our own processes, over socket pairs that nothing else can reach."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle


class Closed:
    """Delivered last, when the other end has gone."""


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        """If the other end has gone, the listener says so."""
        data = cloudpickle.dumps(message)
        with suppress(ConnectionError):
            self._connection.send_bytes(data)

    def listen(self, deliver: Callable[[object], object]) -> None:
        """Reads on a thread, so that two processes that send to each other at once cannot block each other.

        A message that cannot be unpickled is delivered as the exception.
        """
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def _read(self, deliver: Callable[[object], object]) -> None:
        with suppress(EOFError, OSError):
            while True:
                data = self._connection.recv_bytes()
                try:
                    message = pickle.loads(data)
                except Exception as error:
                    message = error
                deliver(message)
        deliver(Closed())
