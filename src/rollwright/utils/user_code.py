"""Checks on what the user's code returns or raises, and descriptions of where it is."""

import math
import os
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from numbers import Real
from types import FrameType
from typing import Any

from rollwright.types.episode import MAX_REWARD

# Checks on what users' code hands over: data, rewards and exceptions.


def clean(text: str) -> str:
    """Replaces lone surrogates, which a model can write as JSON escapes and no tokenizer or file accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def plain(value: Any, where: str) -> Any:
    """A deep copy made of JSON types only."""
    if isinstance(value, str):
        return clean(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {clean(str(key)): plain(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    for method in ("tolist", "model_dump"):  # numpy values and pydantic models
        if hasattr(value, method):
            return plain(getattr(value, method)(), where)
    raise ValueError(
        f"{where} is a {type(value).__name__}. Use only strings, numbers, booleans, None, lists and dicts."
    )


def finite(value: Any, what: str) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    size: Any = abs(number) if isinstance(number, Real) else math.inf
    if not size <= MAX_REWARD:  # NaN is not either.
        raise ValueError(
            f"{what} is {reprlib.repr(value)}, but a reward must be a finite number within ±{MAX_REWARD:g}."
        )
    return float(number)


def reward_parts(value: Any, name: str) -> dict[str, float]:
    """The named parts in what the agent or the reward function `name` returned."""
    if not isinstance(value, Mapping):
        return {name: finite(value, f"The result of {name!r}")}
    if not all(isinstance(key, str) for key in value):
        raise ValueError(f"The parts that {name!r} returned must have strings as names, not {list(value)!r}.")
    return {str(key): finite(part, f"The part {key!r} of {name!r}") for key, part in value.items()}


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    return clean("".join(traceback.format_exception(type(error), error, frames)).rstrip())


# Says where the user's code is, for the reason of a timeout or a crash.


Stack = list[tuple[str, int, str]]
"""The file, line and function of each frame, from the outermost."""

_MAX_STACKS = 3
_FRAMES_AT_EACH_END = 5
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = tuple(
    os.path.join(_PACKAGE, part, "") for part in ("rollout", "config", "workers", "remote", "sampler", "utils")
)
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
    for stack in list(filter(None, distinct))[:_MAX_STACKS]:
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
