"""Shared memory on which a worker says what it is running. It can be read when the worker is stuck or dead."""

import mmap
import struct
import threading
import time
from contextlib import suppress
from itertools import count
from typing import NamedTuple

PULSE_SECONDS = 0.2
_START_SECONDS = 600.0
_PROMISE = struct.Struct("qdq")
# The board in 8-byte cells: the promise, the pulse, and a ticket for each listed thread.
_PULSE, _THREADS, _CELLS = 3, 4, 16384
SIZE = 8 * _CELLS


class Promise(NamedTuple):
    serial: int
    """0 until the first promise."""
    seconds: float
    ticket: int


class Board:
    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")

    @property
    def promise(self) -> Promise:
        made = Promise(*_PROMISE.unpack_from(self.cells))
        return made if made.serial else Promise(0, _START_SECONDS, 0)

    @property
    def pulse(self) -> int:
        """Stands still while the worker is stopped, or one of its threads keeps the interpreter's lock."""
        return self.cells[_PULSE]

    @property
    def running(self) -> frozenset[int]:
        return frozenset([self.promise.ticket, *self.cells[_THREADS:]]) - {0}


_board: Board | None = None
_serials = count(1)
_free_cells: list[int] = []


def attach(descriptor: int) -> None:
    """Makes this process the board's writer. Until then, the functions below do nothing."""
    global _board
    _board = Board(descriptor)
    _free_cells.extend(range(_THREADS, _CELLS))
    threading.Thread(target=_beat, args=(_board,), daemon=True).start()


def detach() -> None:
    global _board
    _board = None


def promise(seconds: float, ticket: int = 0) -> None:
    """The worker will promise again within `seconds`, or be killed. It is now running `ticket`, where 0 is none."""
    if _board:
        _PROMISE.pack_into(_board.cells, 0, next(_serials), seconds, ticket)


def list_thread(ticket: int) -> int | None:
    """Returns what `unlist_thread` needs. On a full board the thread goes unlisted."""
    with suppress(IndexError):
        if _board:
            cell = _free_cells.pop()
            _board.cells[cell] = ticket
            return cell
    return None


def unlist_thread(cell: int | None) -> None:
    if _board and cell:
        _board.cells[cell] = 0
        _free_cells.append(cell)


def _beat(board: Board) -> None:
    while True:
        board.cells[_PULSE] += 1
        time.sleep(PULSE_SECONDS)
