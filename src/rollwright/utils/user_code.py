"""The boundary with users' code: checks on the values that it hands over, and where it was when it failed or hung."""

import math
import os
import re
import reprlib
import sysconfig
import traceback
from collections.abc import Container, Iterable, Mapping
from numbers import Real
from types import FrameType
from typing import Any

from rollwright.types.episode import MAX_REWARD

Stack = list[tuple[str, int, str]]
"""The file, line and function of each frame, from the outermost."""

_MAX_STACKS = 3
_FRAMES_AT_EACH_END = 5
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Frames in these folders are left out of a stack. Those of built-in environments, tools and rewards are shown, and so
# are the learner's, since it may hang in its own code.
_OURS = tuple(
    os.path.join(_PACKAGE, name, "") for name in ("rollout", "config", "workers", "remote", "sampler", "utils")
)
# All that may stand in a traceback before the user's first frame.
_CALLERS = (
    *_OURS,
    *(os.path.join(_PACKAGE, name, "") for name in ("algorithms", "data", "learner", "orchestrator")),
    "<frozen importlib.",
)
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")


def valid_text(text: str) -> str:
    """Replaces lone surrogates, which a model can write as JSON escapes and no tokenizer or file accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def json_copy(value: Any, where: str, keys: tuple[Any, ...] = ()) -> Any:
    """A deep copy made of JSON types and valid text only. Messages, schemas and options pass through here once.

    `where` names the argument for an error, and `keys` lead from there to `value`.
    """
    if isinstance(value, str):
        return valid_text(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is dict or isinstance(value, Mapping):
        return {valid_text(str(key)): json_copy(item, where, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_copy(item, where, (*keys, index)) for index, item in enumerate(value)]
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    for method in ("tolist", "model_dump"):  # numpy values and pydantic models
        if hasattr(value, method):
            return json_copy(getattr(value, method)(), where, keys)
    path = "".join(f"[{key!r}]" for key in keys)
    raise ValueError(
        f"{where}{path} is a {type(value).__name__}. Use only strings, numbers, booleans, None, lists and dicts."
    )


def finite(value: Any, what: str) -> float:
    """A reward as a float. `what` names it for an error."""
    number = value.item() if getattr(value, "shape", None) == () else value
    size: Any = abs(number) if isinstance(number, Real) else math.inf
    if not size <= MAX_REWARD:  # Also true for NaN.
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


def unused_name(base: str, taken: Container[str]) -> str:
    """Users' functions can share a name, as lambdas do. The second one is `name_2`."""
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}_{count}"
    return name


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_CALLERS):
        frames = frames.tb_next
    return valid_text("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def of_thread(frame: FrameType) -> Stack:
    """The stack of the thread whose innermost frame this is."""
    return [_entry(outer) for outer, _ in traceback.walk_stack(frame)][::-1]


def of_coroutine(coroutine: Any) -> Stack:
    """The stack of a suspended coroutine, down to what it awaits."""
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
    return valid_text("and at:\n".join(texts).rstrip())


def it_was_at(where: str) -> str:
    return f" It was at:\n{where}" if where else ""


def headline(reason: str) -> str:
    """The exception that ends a traceback, or else the reason's first line."""
    lines = [re.sub(r"^ *\| ", "", line) for line in reason.strip().splitlines()]  # As in a group of exceptions.
    last_frame = max((number for number, line in enumerate(lines) if line.startswith('  File "')), default=len(lines))
    raised = next((line for line in lines[last_frame:] if line[:1].strip()), None)
    return (raised or (lines[0] if lines else "")).removesuffix(" It was at:")


def _entry(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _is_users(file: str, _line: int, name: str) -> bool:
    standard = file.startswith(_STANDARD) and "-packages" not in file
    return not (standard or file.startswith(_OURS) or (file, name) == ("<string>", "<module>"))
