"""Says where the user's code is, for the reason of a timeout or a crash."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from rollwright._agent.values import clean

Stack = list[tuple[str, int, str]]
"""The file, line and function of each frame, from the outermost."""

_MOST_STACKS = 3
_FRAMES_AT_EACH_END = 5
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = tuple(os.path.join(_PACKAGE, part, "") for part in ("_agent", "_config", "_runtime"))
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")


def of_thread(frame: FrameType) -> Stack:
    return [_entry(outer) for outer, _ in traceback.walk_stack(frame)][::-1]


def of_coroutine(coroutine: Any) -> Stack:
    stack = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        stack.append(_entry(frame))
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return stack


def describe(stacks: Iterable[Stack]) -> str:
    """The user's frames as a traceback shows them. Empty if there are none."""
    distinct = dict.fromkeys(tuple(entry for entry in stack if _is_users(*entry)) for stack in stacks)
    texts = []
    for stack in list(filter(None, distinct))[:_MOST_STACKS]:
        ends = stack[:_FRAMES_AT_EACH_END] + stack[_FRAMES_AT_EACH_END:][-_FRAMES_AT_EACH_END:]
        texts.append("".join(traceback.format_list([traceback.FrameSummary(*entry) for entry in ends])))
    return clean("and at:\n".join(texts).rstrip())


def it_was_at(where: str) -> str:
    return f" It was at:\n{where}" if where else ""


def _entry(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _is_users(file: str, _line: int, name: str) -> bool:
    standard = file.startswith(_STANDARD) and "-packages" not in file
    return not (standard or file.startswith(_OURS) or (file, name) == ("<string>", "<module>"))
