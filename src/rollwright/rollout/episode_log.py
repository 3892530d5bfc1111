"""Keeps what an episode's code prints and logs with that episode.

A worker's episodes share its streams. A write belongs to the episode in whose context it is made, and an episode's
tasks, tools and threads inherit that context. It reaches the terminal all the same.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollwright.types.episode import Episode
from rollwright.utils.kept_output import KeptOutput
from rollwright.utils.redaction import without_secrets
from rollwright.utils.tally import MAX_NAMES, MAX_VALUE, Tally, checked_name, checked_number, logging_to

OUTPUT_BYTES = 16_384
"""Of an agent, and as much again of its reward functions, and of its group's."""
# A cut may fall inside a key or a URL, whose pieces could not be recognised and hidden.
_PIECE_OF_A_WORD = re.compile(rb"\S{0,2048}")

_printing_to: ContextVar[KeptOutput | None] = ContextVar("output", default=None)


class EpisodeLog:
    """The prints and the metrics of an episode's agent, or of its reward functions. Any thread may add to it."""

    def __init__(self) -> None:
        self._output = KeptOutput(OUTPUT_BYTES)
        self._tally = Tally()
        self._lock = threading.RLock()
        self._said: set[str] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Takes what is printed and logged in this block, and by the tasks and threads that start in it."""
        token = _printing_to.set(self._output)
        try:
            with logging_to(self.log):
                yield
        finally:
            _printing_to.reset(token)

    def log(self, name: str, value: Any) -> None:
        name = checked_name(name)
        number = checked_number(name, value)
        with self._lock:
            if number is None:
                self._say_once("value", f"{name!r} was given NaN or a number past {MAX_VALUE:g}, which are left out")
            elif name in self._tally or len(self._tally) < MAX_NAMES:
                self._tally.add(name, number)
            else:
                self._say_once("names", f"Only {MAX_NAMES} names are logged. The first that is left out is {name!r}")

    def write(self, text: str) -> None:
        """For output that has not come through this process's streams."""
        self._output.add(text.encode(errors="replace"))

    def write_file(self, path: Path) -> None:
        """The same for a file of any size. Only its ends are read."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            self._output.add(file.read(OUTPUT_BYTES))
            middle = max(0, path.stat().st_size - 2 * OUTPUT_BYTES)
            file.seek(middle, os.SEEK_CUR)
            self._output.dropped += middle
            self._output.add(file.read(OUTPUT_BYTES))

    def added_to(self, episode: Episode, heading: str = "") -> Episode:
        """The text goes on a new line after what the episode has. Its secrets are hidden here, where they are known."""
        with self._lock:
            logged = self._tally.means()
        episode = replace(episode, logged=episode.logged | logged) if logged else episode
        if not self._output.total:
            return episode
        before = episode.output.removesuffix("\n") + "\n" if episode.output else ""
        return replace(episode, output=before + heading + without_secrets(self._text()))

    def _text(self) -> str:
        data, dropped = bytes(self._output.data), self._output.dropped
        if not dropped:
            return data.decode(errors="replace")
        middle = OUTPUT_BYTES // 2
        head, tail = _from_a_whole_word(data[:middle][::-1])[::-1], _from_a_whole_word(data[middle:])
        gap = f"\n[{dropped + len(data) - len(head) - len(tail)} bytes left out]\n"
        return head.decode(errors="replace") + gap + tail.decode(errors="replace")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.write(f"[{text}.]\n")


def _from_a_whole_word(data: bytes) -> bytes:
    return _PIECE_OF_A_WORD.sub(b"", data, count=1)


def tap_streams() -> ExitStack:
    """Copies what is written to stdout and stderr to the writer's episode, until the result is closed.

    The streams stay the same objects, so this also serves the logging handlers that already hold them.
    """
    undo = ExitStack()
    streams: set[Any] = {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}
    for stream in streams:
        with suppress(AttributeError):  # There is no such stream, or it is a stand-in that takes no attributes.
            write = stream.write
            stream.write = _copying(write)
            undo.callback(setattr, stream, "write", write)
    return undo


def _copying(write: Callable[[str], int]) -> Callable[[str], int]:
    def write_and_copy(text: str) -> int:
        if (output := _printing_to.get()) is None:
            return write(text)
        token = _printing_to.set(None)  # One stream may wrap another, and the text must be kept only once.
        try:
            count = write(text)
        finally:
            _printing_to.reset(token)
        output.add(str(text).encode(errors="replace"))
        return count

    return write_and_copy
