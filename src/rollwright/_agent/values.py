"""Checks on what users' code hands over: data, rewards and exceptions."""

import math
import os
import reprlib
import traceback
from collections.abc import Mapping
from numbers import Real
from typing import Any

from rollwright._records.episode import MAX_REWARD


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
    while frames and frames.tb_frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frames = frames.tb_next
    return clean("".join(traceback.format_exception(type(error), error, frames)).rstrip())
