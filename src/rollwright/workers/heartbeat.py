"""Shared memory on which a worker says what it is running. It can be read when the worker is stuck or dead."""

import faulthandler
import mmap
import os
import re
import signal
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import psutil

from rollwright.utils.machine import oom_kills
from rollwright.utils.user_code import describe
from rollwright.workers.reaper import ReapedProcess

PULSE_SECONDS = 0.2
_START_SECONDS = 600.0
_PROMISE = struct.Struct("qdq")
# The board in 8-byte cells: the promise, the pulse, and a ticket for each listed thread.
_PULSE, _THREADS, _CELLS = 3, 4, 16384
SIZE = 8 * _CELLS


class Deadline(NamedTuple):
    serial: int
    """0 until the first promise."""
    seconds: float
    job_id: int


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")

    @property
    def deadline(self) -> Deadline:
        made = Deadline(*_PROMISE.unpack_from(self.cells))
        return made if made.serial else Deadline(0, _START_SECONDS, 0)

    @property
    def pulse(self) -> int:
        """Stands still while the worker is stopped, or one of its threads keeps the interpreter's lock."""
        return self.cells[_PULSE]

    @property
    def running(self) -> frozenset[int]:
        return frozenset([self.deadline.job_id, *self.cells[_THREADS:]]) - {0}


_heartbeat: Heartbeat | None = None
_serials = count(1)
_free_cells: list[int] = []


def attach(descriptor: int) -> None:
    """Makes this process the board's writer. Until then, the functions below do nothing."""
    global _heartbeat
    _heartbeat = Heartbeat(descriptor)
    _free_cells.extend(range(_THREADS, _CELLS))
    threading.Thread(target=_beat, args=(_heartbeat,), daemon=True).start()


def detach() -> None:
    global _heartbeat
    _heartbeat = None


def set_deadline(seconds: float, job_id: int = 0) -> None:
    """The worker will promise again within `seconds`, or be killed. It is now running `ticket`, where 0 is none."""
    if _heartbeat:
        _PROMISE.pack_into(_heartbeat.cells, 0, next(_serials), seconds, job_id)


def list_thread(job_id: int) -> int | None:
    """Returns what `unlist_thread` needs. On a full board the thread goes unlisted."""
    with suppress(IndexError):
        if _heartbeat:
            cell = _free_cells.pop()
            _heartbeat.cells[cell] = job_id
            return cell
    return None


def unlist_thread(cell: int | None) -> None:
    if _heartbeat and cell:
        _heartbeat.cells[cell] = 0
        _free_cells.append(cell)


def _beat(heartbeat: Heartbeat) -> None:
    while True:
        heartbeat.cells[_PULSE] += 1
        time.sleep(PULSE_SECONDS)


# What can be told about a worker from outside: whether it keeps its promises, its size, and where it is.


# A longer gap between two looks means that the watcher was frozen, and most likely the worker with it.
_LONGEST_GAP_SECONDS = 1.0
_LONGEST_SILENCE_SECONDS = 5 * PULSE_SECONDS
_CENSUS_SECONDS = 2.0
# A large process that the kernel has killed takes some seconds to release its memory and end.
_OOM_READING_SECONDS, _OOM_READINGS = 5.0, 5
_DUMP_SECONDS = 0.5
_MAIN_THREAD, _ALL_THREADS = signal.SIGUSR1, signal.SIGUSR2
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class DeadlineWatch:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._looked = time.monotonic()
        self._pulse, self._silence, self._age = 0, 0.0, 0.0
        self.latest = heartbeat.deadline
        self.had_its_chance = True
        """Whether the main thread was free to run for all of the latest promise, so that a lapse is its own fault."""

    def lapsed(self) -> bool:
        now, deadline, pulse = time.monotonic(), self._heartbeat.deadline, self._heartbeat.pulse
        gap, self._looked = min(now - self._looked, _LONGEST_GAP_SECONDS), now
        self._silence = self._silence + gap if pulse == self._pulse else 0.0
        self._pulse = pulse
        if deadline != self.latest:
            self.latest, self._age, self.had_its_chance = deadline, 0.0, True
            return False
        self._age += gap
        self.had_its_chance &= self._silence < min(_LONGEST_SILENCE_SECONDS, deadline.seconds / 2)
        return self._age > deadline.seconds


class MemoryWatch:
    def __init__(self, kept: ReapedProcess, limit: int) -> None:
        self._kept, self._limit = kept, limit
        self._descendants = 0
        self._counted = time.monotonic()

    def used(self) -> int:
        with suppress(psutil.Error):
            if time.monotonic() > self._counted + _CENSUS_SECONDS:  # Finding them reads the whole process table.
                self._descendants, self._counted = self._count_descendants(), time.monotonic()
            return self._descendants + _resident(psutil.Process(self._kept.pid))
        return 0

    def _count_descendants(self) -> int:
        family = psutil.Process(self._kept.reaper_pid).children(recursive=True)
        others = [process for process in family if process.pid != self._kept.pid]
        rough = sum(map(_resident, others))
        return rough if rough < self._limit / 8 else sum(map(_share, others))


class OomKills:
    """The kernel counts its kills without naming their victims, so only a recent one is evidence."""

    def __init__(self) -> None:
        self._counts = deque([oom_kills()], maxlen=_OOM_READINGS)
        self._read_at = time.monotonic()

    def update(self) -> None:
        if time.monotonic() > self._read_at + _OOM_READING_SECONDS:
            self._counts.append(oom_kills())
            self._read_at = time.monotonic()

    def any_recent(self) -> bool:
        return oom_kills() > self._counts[0]


def _resident(process: psutil.Process) -> int:
    """Without mapped files, which the system can drop."""
    with suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def _share(process: psutil.Process) -> int:
    """Slow, but counts the pages that forks have in common only once."""
    with suppress(psutil.Error, AttributeError):
        return min(int(process.memory_full_info().pss), _resident(process))
    return _resident(process)


def offer_stacks(descriptor: int) -> None:
    """In the worker: writes its stack to this file on a crash or a signal, whoever has the interpreter's lock."""
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(_MAIN_THREAD, descriptor, all_threads=False)
    faulthandler.register(_ALL_THREADS, descriptor, all_threads=True)


def ask_where(pid: int, descriptor: int) -> str:
    """The user's frames of a worker that is about to be killed."""
    for number in (_MAIN_THREAD, _ALL_THREADS):
        size, deadline = os.fstat(descriptor).st_size, time.monotonic() + _DUMP_SECONDS
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        while os.fstat(descriptor).st_size == size and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        if where := read_where(descriptor, size):
            return where
    return ""


def read_where(descriptor: int, offset: int = 0) -> str:
    stacks = os.pread(descriptor, 1 << 20, offset).decode(errors="replace").split("(most recent call first)")
    return describe([(file, int(line), name) for file, line, name in _FRAME.findall(text)][::-1] for text in stacks)
