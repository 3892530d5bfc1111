"""Calls reward functions that were written for TRL or verl, the way those trainers call them."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from rollwright._config.foreign_arguments import Decode, trl_arguments, verl_arguments
from rollwright._records.episode import Episode
from rollwright._records.errors import SettingsError

Parts = dict[str, Any]
Style = Literal["trl", "verl", "verl_batch"]

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
_SIGNS: dict[str, Style] = {
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "completions": "trl",
    "completion_ids": "trl",
    "prompts": "trl",
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class ForeignReward:
    """Its score is the part `name`. What it only logs becomes the parts `name.KEY`, whose default weight is 0."""

    name: str
    function: Callable[..., Any]
    style: Style
    signature: inspect.Signature

    async def __call__(self, argument: Any, decode: Decode | None = None) -> Any:
        """Takes and returns what a reward does, or for the batched styles a group reward."""
        if self.style == "trl":
            return await self._call_trl(argument, decode)
        if self.style == "verl":
            result = await self._call(dict(zip(_VERL, verl_arguments(argument, decode), strict=True)))
            return self._verl_parts(result)
        columns = map(list, zip(*(verl_arguments(episode, decode) for episode in argument), strict=True))
        results = await self._call(dict(zip(_VERL_BATCH, columns, strict=True)))
        return [self._verl_parts(result) for result in _one_each(results, len(argument))]

    async def _call_trl(self, episodes: Sequence[Episode], decode: Decode | None) -> list[Parts]:
        logs: list[dict[str, Any]] = [{} for _ in episodes]

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for log, value in zip(logs, values, strict=False):
                log[column] = value

        arguments = trl_arguments(episodes, decode)
        arguments["log_extra"] = log_extra
        arguments["log_metric"] = lambda name, value: log_extra(name, [value] * len(logs))
        scores = _one_each(await self._call(arguments), len(episodes))
        # TRL turns None into NaN and sums without those, so either one skips the function.
        return [
            self._logged(log) | ({} if score is None or score != score else {self.name: score})
            for score, log in zip(scores, logs, strict=True)
        ]

    def _verl_parts(self, result: Any) -> Parts | None:
        if not isinstance(result, Mapping):
            return None if result is None else {self.name: result}
        if "score" not in result:
            raise ValueError(f'A dict from a verl reward needs the key "score", but this has only {list(result)}.')
        return {self.name: result["score"]} | self._logged({k: v for k, v in result.items() if k != "score"})

    def _logged(self, values: Mapping[str, Any]) -> Parts:
        numbers = {key: value.item() if getattr(value, "shape", None) == () else value for key, value in values.items()}
        return {f"{self.name}.{key}": n for key, n in numbers.items() if isinstance(n, Real) and math.isfinite(n)}

    async def _call(self, arguments: dict[str, Any]) -> Any:
        parameters = self.signature.parameters
        if missing := _required(self.signature, but=arguments):
            raise ValueError(
                f"The function takes `{missing[0]}`, but the example has no such column. Add or rename one. "
                f"It can take: {', '.join(arguments)}."
            )
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        # In their own trainers no event loop runs on their thread, and many call `asyncio.run`.
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        try:
            result = self.function(**arguments)
        finally:
            asyncio._set_running_loop(loop)
        return await result if inspect.isawaitable(result) else result


def recognise(function: Callable[..., Any], name: str, label: str) -> ForeignReward | None:
    """Both trainers pass everything by keyword, so the names of the parameters tell whose function this is."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(each.kind in _VARIADIC for each in signature.parameters.values()):  # A decorator that passes all on
            signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    style = next((style for sign, style in _SIGNS.items() if sign in signature.parameters), None)
    if style is None or next(iter(signature.parameters)) in ("episode", "episodes"):
        return None
    given = _VERL if style == "verl" else _VERL_BATCH
    if style != "trl" and (missing := _required(signature, but=given)):
        raise SettingsError(
            f"{label} is a verl reward, which is called with ({', '.join(given)}), but it also needs "
            f"`{missing[0]}`. Give that a default, or bind it with functools.partial."
        )
    return ForeignReward(name, function, style, signature)


def _required(signature: inspect.Signature, but: Iterable[str]) -> list[str]:
    needed = [p.name for p in signature.parameters.values() if p.default is p.empty and p.kind not in _VARIADIC]
    return [name for name in needed if name not in but]


def _one_each(result: Any, count: int) -> list[Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    values = list(result) if isinstance(result, Iterable) and not isinstance(result, str | Mapping) else None
    if values is None or len(values) != count:
        raise ValueError(f"It must return one score for each of the {count} completions, not {reprlib.repr(result)}.")
    return values
