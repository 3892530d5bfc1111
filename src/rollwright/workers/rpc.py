"""Messages between our own processes: pickles with a length prefix, over a socket.

A parent and its child share a socket pair. Other processes use `listen` and `connect`, whose TCP socket opens only to
a caller that has the key.
"""

import os
import pickle
import pkgutil
import select
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from secrets import token_bytes
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from rollwright.utils.machine import report_if_out_of_files

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_ROLLWRIGHT = Path(__file__).parents[1]
_LENGTH = struct.Struct("!Q")
_CONNECT_SECONDS = 10.0
_HANDSHAKE_SECONDS = 10.0
_ACCEPT_AGAIN_SECONDS = 0.1
# A peer that vanishes, as in a network partition, closes nothing. With these, Linux ends its connection in 60 s.
# It also ends that of a live peer which has read nothing for as long, once the buffers are full.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}


class Address(Struct, frozen=True):
    """Where a process listens, and the key that it asks for."""

    host: str
    port: int
    key: bytes


class Closed:
    """Delivered last, when the other end has gone or this one was closed."""


class Channel:
    """One end of a connection. Messages arrive whole and in order."""

    def __init__(self, descriptor: int, *, carries_code: bool = True) -> None:
        """Without `carries_code`, messages hold no function or class of the user's, and pickle several times faster."""
        self._dumps: Callable[[object], bytes] = pickle.dumps
        if carries_code:
            from rollwright.workers import pickling  # slow to import

            self._dumps = pickling.dumps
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


def python_command(function: str, *arguments: str | int) -> list[str]:
    """Calls "module:function" in a fresh interpreter, which has our `sys.path` and never imports the main script."""
    module, name = function.split(":")
    path = [os.fspath(entry) for entry in sys.path]
    found = PathFinder.find_spec("rollwright", path)
    if found and found.origin and Path(found.origin).parent.resolve() != _ROLLWRIGHT.resolve():
        path.insert(0, str(_ROLLWRIGHT.parent))  # A folder of the user's holds another Rollwright than this one.
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = {path!a}; from {module} import {name}; {name}{arguments!a}",
    ]


def start_helper(entry: str, **options: Any) -> tuple[subprocess.Popen[bytes], Channel]:
    """Starts a child that calls "module:function" with its end of the channel. `options` are `Popen`'s.

    Unlike a worker, a helper has no reaper and no heartbeat. It decides for itself how to end when it gets `Closed`.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = python_command(f"{__name__}:_run_helper", entry, theirs.fileno())
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], **options)
        return child, Channel(ours.detach(), carries_code=False)


def _run_helper(entry: str, descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    pkgutil.resolve_name(entry)(Channel(descriptor, carries_code=False))


def own_host() -> str:
    """Where this process listens for other workers. On a cluster it is the node's address."""
    return os.environ.get("ROLLWRIGHT_HOST") or "127.0.0.1"  # An empty host would mean every interface.


def listen(accept: Callable[[Channel], object], *, keepalive: bool = True) -> Address:
    """Calls `accept`, on another thread, for each caller that has the key. Nothing is unpickled before that.

    Without `keepalive`, a connection outlasts a silent peer, so its owner must find out whether that has vanished.
    """
    host = own_host()
    server = socket.create_server((host, 0), backlog=1024)
    address = Address(host, server.getsockname()[1], token_bytes(32))

    def admit(end: socket.socket) -> None:
        with suppress(OSError):
            accept(_shake_hands(end, address.key, (deliver_challenge, answer_challenge), keepalive))

    def serve() -> None:
        while True:
            try:
                threading.Thread(target=admit, args=(server.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError) as error:  # Descriptors or threads have run out. Callers try again.
                report_if_out_of_files(error)
                time.sleep(_ACCEPT_AGAIN_SECONDS)

    threading.Thread(target=serve, daemon=True).start()
    return address


def connect(address: Address, peer: str = "the sampler", *, keepalive: bool = True) -> Channel:
    """Blocks. Raises ConnectionError if the peer is not there, or does not answer in time."""
    try:
        end = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
        return _shake_hands(end, address.key, (answer_challenge, deliver_challenge), keepalive)
    except OSError as error:
        report_if_out_of_files(error)
        raise ConnectionError(f"Cannot reach {peer} at {address.host}:{address.port}: {error}") from error


def _shake_hands(
    end: socket.socket, key: bytes, challenges: Sequence[Callable[[Connection, bytes], object]], keepalive: bool
) -> Channel:
    """Raises OSError if it fails."""
    late = threading.Event()

    def give_up() -> None:
        late.set()
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    # `Connection` ignores a socket's timeout, and a timeout on each read would let a peer drip bytes for ever.
    deadline = threading.Timer(_HANDSHAKE_SECONDS, give_up)
    deadline.daemon = True
    with end:
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if keepalive:
            _enable_keepalive(end)
        deadline.start()
        try:
            with Connection(end.dup().detach()) as connection:
                for challenge in challenges:
                    challenge(connection, key)
        except (OSError, EOFError, AuthenticationError, AssertionError) as error:  # Python 3.11 asserts the protocol.
            if late.is_set():
                raise TimeoutError(f"the handshake did not end within {_HANDSHAKE_SECONDS:g} s") from None
            if isinstance(error, OSError):
                raise
            raise ConnectionError(f"the handshake failed with {error!r}") from None
        finally:
            deadline.cancel()
        return Channel(end.detach(), carries_code=False)


def _enable_keepalive(end: socket.socket) -> None:
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
