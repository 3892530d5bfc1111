"""What can be told about a worker from outside: whether it keeps its promises, its size, and where it is."""

import faulthandler
import os
import re
import signal
import time
from collections import deque
from contextlib import suppress

import psutil

from rollwright._agent.stacks import describe
from rollwright._runtime.workers.board import PULSE_SECONDS, Board
from rollwright._runtime.workers.keeper import Kept
from rollwright._system.machine import oom_kills

# A longer gap between two looks means that the watcher was frozen, and most likely the worker with it.
_LONGEST_GAP_SECONDS = 1.0
_LONGEST_SILENCE_SECONDS = 5 * PULSE_SECONDS
_CENSUS_SECONDS = 2.0
# A large process that the kernel has killed takes some seconds to release its memory and end.
_OOM_READING_SECONDS, _OOM_READINGS = 5.0, 5
_DUMP_SECONDS = 0.5
_MAIN_THREAD, _ALL_THREADS = signal.SIGUSR1, signal.SIGUSR2
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Promises:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._looked = time.monotonic()
        self._pulse, self._silence, self._age = 0, 0.0, 0.0
        self.latest = board.promise
        self.had_its_chance = True
        """Whether the main thread was free to run for all of the latest promise, so that a lapse is its own fault."""

    def lapsed(self) -> bool:
        now, promise, pulse = time.monotonic(), self._board.promise, self._board.pulse
        gap, self._looked = min(now - self._looked, _LONGEST_GAP_SECONDS), now
        self._silence = self._silence + gap if pulse == self._pulse else 0.0
        self._pulse = pulse
        if promise != self.latest:
            self.latest, self._age, self.had_its_chance = promise, 0.0, True
            return False
        self._age += gap
        self.had_its_chance &= self._silence < min(_LONGEST_SILENCE_SECONDS, promise.seconds / 2)
        return self._age > promise.seconds


class Memory:
    def __init__(self, kept: Kept, limit: int) -> None:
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
        family = psutil.Process(self._kept.keeper_pid).children(recursive=True)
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
