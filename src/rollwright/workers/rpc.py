"""Messages between our own processes, over sockets that nothing else can reach."""

import os
import pickle
import select
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from rollwright.workers import pickling

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_LENGTH = struct.Struct("!Q")


class Closed:
    """Delivered last, when the other end has gone or this one was closed."""


class Channel:
    def __init__(self, descriptor: int, *, carries_code: bool = True) -> None:
        """Messages that hold no function or class of the user's are pickled several times faster."""
        self._dumps: Callable[[object], bytes] = pickling.dumps if carries_code else pickle.dumps
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._unsent: deque[memoryview] = deque()
        self._received = bytearray()
        self._sending = threading.Condition()
        # Only when no thread can be using the descriptor any more.
        weakref.finalize(self, self._socket.close).atexit = False

    def send(self, message: object) -> None:
        """Never blocks, and is safe from any thread. If the other end has gone, the listener says so."""
        self.send_pickled(self._dumps(message))

    def send_pickled(self, data: bytes) -> None:
        frame = memoryview(_LENGTH.pack(len(data)) + data)
        with self._sending:
            if self._unsent:
                self._unsent.append(frame)
            elif rest := self._write(frame):
                self._unsent.append(rest)
                threading.Thread(target=self._write_unsent, daemon=True).start()

    def flush(self, timeout: float) -> None:
        """Waits until what was sent would outlive this process."""
        with self._sending:
            self._sending.wait_for(lambda: not self._unsent, timeout)

    def close(self) -> None:
        """Both ends' listeners get `Closed`. What is still unsent is dropped."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def listen(self, deliver: Callable[[object], object], *, pickled: bool = False) -> None:
        """Reads on a thread. A message that cannot be unpickled is delivered as the exception.

        With `pickled`, messages are delivered as the bytes that they came in.
        """
        threading.Thread(target=self._read_all, args=(deliver, bytes if pickled else unpickle), daemon=True).start()

    def listen_on(self, loop: "AbstractEventLoop", deliver: Callable[[object], object]) -> None:
        """Reads on the running event loop, which saves two switches between threads for each message."""

        def read() -> None:
            if not self._read(deliver, unpickle):
                loop.remove_reader(self._socket)
                deliver(Closed())

        loop.add_reader(self._socket, read)

    def _write(self, data: memoryview) -> memoryview:
        """Returns what did not fit."""
        try:
            return data[self._socket.send(data, getattr(socket, "MSG_NOSIGNAL", 0)) :]
        except BlockingIOError:
            return data
        except OSError:
            return data[:0]

    def _write_unsent(self) -> None:
        while True:
            self._wait(select.POLLOUT)
            with self._sending:
                while self._unsent and not (rest := self._write(self._unsent[0])):
                    self._unsent.popleft()
                if not self._unsent:
                    self._sending.notify_all()
                    return
                self._unsent[0] = rest

    def _read_all(self, deliver: Callable[[object], object], decode: Callable[[bytearray], object]) -> None:
        while self._read(deliver, decode):
            self._wait(select.POLLIN)
        deliver(Closed())

    def _read(self, deliver: Callable[[object], object], decode: Callable[[bytearray], object]) -> bool:
        """Delivers the messages that have arrived. False once the connection has ended."""
        try:
            # A large read, because each one may have to wait for the interpreter's lock.
            chunk = self._socket.recv(1 << 18)
        except BlockingIOError:
            return True
        except OSError:
            return False
        received = self._received
        received += chunk
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            data = received[_LENGTH.size : end]
            del received[:end]
            deliver(decode(data))
        return bool(chunk)

    def _wait(self, event: int) -> None:
        poll = select.poll()
        poll.register(self._socket, event)
        poll.poll()


def unpickle(data: bytes | bytearray) -> object:
    try:
        return pickle.loads(data)
    except Exception as error:
        return error


def own_host() -> str:
    """Where this process listens for other workers. On a cluster it is the node's address."""
    return os.environ.get("ROLLWRIGHT_HOST") or "127.0.0.1"  # An empty host would mean every interface.
