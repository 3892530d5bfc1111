"""Keeps a second run out of a folder. The lock of a run that was killed keeps nobody out."""

import fcntl
import time
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

_LOCK_NAME = ".rollwright.lock"
_LEASE_NAME = ".rollwright.lease"
LOCK_PREFIXES = (_LOCK_NAME, _LEASE_NAME)
"""How the names of the lock's files begin."""
_LEASE_SECONDS = 30.0
_HEARTBEAT_SECONDS = 1.0
_READER_SECONDS = 10.0
"""How long a run waits for others to finish their look at the lock."""


class Locked(Exception):
    """A live run holds the folder."""


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: ExitStack | None = None

    @property
    def held(self) -> bool:
        return self._held is not None

    def check_free(self) -> None:
        """An early look, which changes nothing. Only `acquire` is sure to notice another run."""
        if not self.held and (self._folder / _LOCK_NAME).exists():
            with FileIO(self._folder / _LOCK_NAME, "rb") as file:
                _flock(file, fcntl.LOCK_SH)

    def acquire(self) -> None:
        with ExitStack() as stack:
            file = stack.enter_context(FileIO(self._folder / _LOCK_NAME, "ab"))
            # A run on another machine may hold the lease, if its mount has no flock.
            if not _flock_alone(file) or (self._folder / _LEASE_NAME).exists():
                _take_lease(self._folder / _LEASE_NAME, stack)
            self._held = stack.pop_all()

    def release(self) -> None:
        if self._held:
            self._held.close()
            self._held = None


def is_held(folder: Path) -> bool | None:
    """Whether a live run holds the folder, or None if that cannot be told. It changes nothing, and keeps no run out."""
    try:
        FolderLock(folder).check_free()
        touched_at = _touched_at(folder / _LEASE_NAME)
    except Locked:
        return True
    except OSError:
        return None
    return touched_at is not None and time.time() - touched_at / 1e9 < _LEASE_SECONDS


def _flock_alone(file: FileIO) -> bool:
    """Whoever looks at the lock shares it for a moment, and is waited for. Only a run holds it alone."""
    deadline = time.monotonic() + _READER_SECONDS
    while True:
        try:
            return _flock(file, fcntl.LOCK_EX)
        except Locked:
            if time.monotonic() > deadline:
                raise
        with FileIO(file.name, "rb") as reader:
            _flock(reader, fcntl.LOCK_SH)  # Raises if it is a run that has the lock.
        time.sleep(0.01)


def _flock(file: FileIO, operation: int) -> bool:
    """False if the file system has no flock, as some mounts of NFS, Lustre and object stores do not."""
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Locked from None
    except OSError:
        return False
    return True


def _take_lease(path: Path, stack: ExitStack) -> None:
    """A lease is a file that its holder keeps touching.

    It is taken over at once from a dead process of this machine, and otherwise once it has not been touched for
    `_LEASE_SECONDS`.
    """
    from filelock import SoftFileLease, Timeout  # slow to import

    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS)
    first_seen = _touched_at(path)
    try:
        lease.acquire(timeout=2 * _LEASE_SECONDS, cancel_check=lambda: _touched_at(path) not in (first_seen, None))
    except Timeout:
        raise Locked from None
    stack.callback(lease.release)


def _touched_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
