"""Calls reward functions that were written for TRL, ms-swift, verl or OpenRLHF, the way those trainers call them."""

import asyncio
import contextvars
import inspect
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from types import CodeType
from typing import Any, Literal

from rollwright.config.foreign_arguments import (
    ENVIRONMENT_REWARDS,
    Decode,
    IdDecoder,
    Watch,
    openrlhf_arguments,
    swift_arguments,
    trl_arguments,
    verl_arguments,
)
from rollwright.config.importing import global_names, instructions, nested_code
from rollwright.types.episode import Episode
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils import tally

Parts = dict[str, Any]
Style = Literal["trl", "swift", "verl", "verl_batch", "openrlhf"]

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
# The parameters that give a style away, in the order in which they are tried.
_SIGNS: dict[str, Style] = {
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "completions": "trl",
    "completion_ids": "trl",
    "queries": "openrlhf",
    "infer_requests": "swift",
    "prompts": "trl",
    "environments": "trl",
}
_OPENRLHF = ("queries", "prompts", "labels")
_ONLY_TRL = {"prompts", "completion_ids", "log_metric", "log_extra"}
_TEMPLATE_MARK = re.compile(r"<\\?[|\N{FULLWIDTH VERTICAL LINE}]|INST\\?\]|</s>|_of_turn>|assistant", re.IGNORECASE)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass
class ForeignReward:
    """Another trainer's reward function, wrapped to be called as ours are.

    Its score is the reward part `name`. What it only logs becomes the parts `name.KEY`, whose default weight is 0.
    """

    name: str
    function: Callable[..., Any]
    style: Style
    signature: inspect.Signature
    takes_text: bool | None = None
    """Whether its `completions` are strings or lists of messages, once the function has shown which."""

    takes_environments: bool = False
    """Whether it reads TRL's `environments`. Those cannot leave the agent's process, so it is called there."""

    @property
    def is_batched(self) -> bool:
        return self.style not in ("verl", "openrlhf")

    async def __call__(self, argument: Any, decode: Decode | None = None) -> Any:
        """Takes and returns what a reward does, or for the batched styles a group reward."""
        if self.style in ("trl", "swift"):
            return await self._call_with_completions(argument, decode)
        if self.style == "openrlhf":
            return await self._call_openrlhf(argument, decode)
        self._check_ground_truth([argument] if self.style == "verl" else argument)
        if self.style == "verl":
            result = await self._call(dict(zip(_VERL, verl_arguments(argument, decode), strict=True)))
            return self._verl_parts(result)
        columns = map(list, zip(*(verl_arguments(episode, decode) for episode in argument), strict=True))
        results = await self._call(dict(zip(_VERL_BATCH, columns, strict=True)))
        return [self._verl_parts(result) for result in _one_each(results, len(argument))]

    async def with_environment(
        self, episode: Episode, environment: object, decode: Decode | None, run: Callable[..., Any]
    ) -> Parts:
        """The parts for one episode, while its environment is alive. `run` takes a function and its arguments."""
        moved = replace(self, function=partial(run, self.function))
        (parts,) = await moved._call_batch([episode], decode, as_text=False, environments=[environment])
        return parts

    def _check_ground_truth(self, episodes: Sequence[Episode]) -> None:
        """Refuses an example with no ground truth. Given None, most functions would score 0 and raise nothing."""
        parameter = self.signature.parameters.get("ground_truth" if self.style == "verl" else "ground_truths")
        if parameter is None or parameter.default is not parameter.empty:
            return
        for example in (episode.example for episode in episodes):
            has_truth = isinstance(example.get("reward_model"), Mapping) or example.get("target") is not None
            if not has_truth and _reads(self.function, parameter.name):
                raise ToolUnavailable(
                    f"This verl reward reads `{parameter.name}`, but the example has no `reward_model` or `target`. "
                    f'Its columns are {list(example)}. Name the right one, as in columns = {{"target": "NAME"}}, or '
                    "give the parameter a default."
                )

    async def _call_with_completions(self, episodes: Sequence[Episode], decode: Decode | None) -> list[Parts]:
        """TRL and ms-swift share a signature, so the form of `completions` is a guess until the function uses one."""
        if ENVIRONMENT_REWARDS in episodes[0].info:
            given = [episode.info[ENVIRONMENT_REWARDS] for episode in episodes]
            # An episode that overflowed before its first reply never got as far as its rewards.
            finished = (parts for parts, each in zip(given, episodes, strict=True) if each.status != "truncated")
            if self.takes_environments and all(self.name in parts for parts in finished):
                return [parts.get(self.name, {}) for parts in given]
            return await self._call_batch(episodes, decode, as_text=False)
        if self.takes_text is not None:
            return await self._call_batch(episodes, decode, self.takes_text)
        as_text = self._likely_takes_text(episodes[0])
        is_plain_prompt = isinstance(episodes[0].example.get("prompt"), str)  # Then TRL passes strings too.
        watch = Watch(not is_plain_prompt and _tests_for_lists(self.function))
        metrics: list[tuple[str, Any]] = []  # Held back, since what it logs about the wrong form must not count.
        try:
            with tally.logging_to(lambda name, value: metrics.append((name, value))):
                parts = await self._call_batch(episodes, decode, as_text, watch)
        except Exception as error:
            if not watch.is_other_form_wanted(error):
                raise
        else:
            if not watch.is_other_form_wanted():  # The function may have caught its own error.
                for name, value in metrics:
                    _log_number(name, value)
                return parts
        parts = await self._call_batch(episodes, decode, not as_text)
        self.takes_text = not as_text
        return parts

    def _likely_takes_text(self, episode: Episode) -> bool:
        prompt, completions = episode.example.get("prompt"), self.signature.parameters.get("completions")
        annotation = str(completions.annotation).lower() if completions else ""
        if isinstance(prompt, str) or re.fullmatch(r"[\w.]+\[str\]", annotation):
            return True
        if "dict" in annotation:
            return False
        # TRL needs a `prompt` column, and ms-swift passes none of TRL's own arguments.
        return prompt is None and not _ONLY_TRL & self.signature.parameters.keys()

    async def _call_batch(
        self, episodes: Sequence[Episode], decode: Decode | None, as_text: bool, watch: Watch | None = None, **more: Any
    ) -> list[Parts]:
        logs: list[dict[str, Any]] = [{} for _ in episodes]

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for log, value in zip(logs, values, strict=False):
                log[column] = value

        def log_metric(name: str, value: Any) -> None:
            log_extra(name, [value] * len(logs))
            context.copy().run(_log_number, name, value)

        context = contextvars.copy_context()  # The function may log from a thread of its own.
        arguments = trl_arguments(episodes, decode, as_text) | more
        if self.style == "swift" or (as_text and not isinstance(episodes[0].example.get("prompt"), str)):
            arguments |= swift_arguments(episodes, decode)
        if watch:
            arguments["completions"] = [watch.over(each) for each in arguments["completions"]]
        if self.style == "swift":  # It passes them by position, so the parameter may have any name.
            arguments[next(iter(self.signature.parameters))] = arguments.pop("completions")
        arguments["log_extra"] = log_extra
        arguments["log_metric"] = log_metric
        scores = _one_each(await self._call(arguments), len(episodes))
        # TRL turns None into NaN and sums without those, so either one skips the function.
        return [
            self._logged(log) | ({} if score is None or score != score else {self.name: score})
            for score, log in zip(scores, logs, strict=True)
        ]

    async def _call_openrlhf(self, episode: Episode, decode: Decode | None) -> Parts | None:
        if not isinstance(decode, IdDecoder) and (mark := _template_mark(self.function)):
            raise ToolUnavailable(
                f"This OpenRLHF reward looks for {mark!r} in its `queries`, but the chat template is unknown for a "
                "model behind an API and in a remote reward pool. Take the reply as `query[len(prompt):]`."
            )
        values = ([value] for value in openrlhf_arguments(episode, decode))
        result = await self._call(dict(zip(self.signature.parameters, values, strict=False)))
        # Earlier versions of OpenRLHF take the rewards alone.
        result = result if isinstance(result, Mapping) else {"rewards": result}
        if "rewards" not in result:
            raise ValueError(f'A dict from an OpenRLHF reward needs the key "rewards", but this has {list(result)}.')
        logs = {key: _only(value) for key, value in (result.get("extra_logs") or {}).items()}
        score = _only(result["rewards"])
        return None if score is None else {self.name: score} | self._logged(logs)

    def _verl_parts(self, result: Any) -> Parts | None:
        if not isinstance(result, Mapping):
            return None if result is None else {self.name: result}
        if "score" not in result:
            raise ValueError(f'A dict from a verl reward needs the key "score", but this has only {list(result)}.')
        logs = {key: value for key, value in result.items() if key != "score"}
        return {self.name: result["score"]} | self._logged(logs)

    def _logged(self, values: Mapping[str, Any]) -> Parts:
        """The finite numbers among what the function logged, as reward parts."""
        parts: Parts = {}
        for key, value in values.items():
            number = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(number, Real) and math.isfinite(number):
                parts[f"{self.name}.{key}"] = number
        return parts

    async def _call(self, arguments: dict[str, Any]) -> Any:
        parameters = self.signature.parameters
        if missing := _required(self.signature, but=arguments):
            if "environments" in missing:
                raise ToolUnavailable(
                    "The function takes `environments`, which only a task whose agent is `envs.trl(...)` has."
                )
            raise ToolUnavailable(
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
    """The function wrapped, if its parameters' names or ms-swift's base class show that it is another trainer's."""
    ancestors = (function if inspect.isclass(function) else type(function)).__mro__
    is_swift = any(each.__name__ in ("ORM", "AsyncORM") for each in ancestors)
    if inspect.isclass(function) and (is_swift or _has_foreign_call(function)):
        function = _instance(function, label)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(each.kind in _VARIADIC for each in signature.parameters.values()):  # A decorator that passes all on
            signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    style = next((style for sign, style in _SIGNS.items() if sign in signature.parameters), None)
    names = list(signature.parameters)
    if is_swift and names:
        style = "swift"
    elif style == "trl" and names[1:3] == ["prompts", "labels"] and names[0] not in _SIGNS:
        style = "openrlhf"
    if style is None or names[0] in ("episode", "episodes"):
        return None
    if style == "swift":
        return ForeignReward(name, function, style, signature, takes_text=True)
    if style == "trl":
        takes_environments = "environments" in names or "environments" in _texts(function)  # As a key of its kwargs
        return ForeignReward(name, function, style, signature, takes_environments=takes_environments)
    trainer, given = ("a verl", _VERL if style == "verl" else _VERL_BATCH)
    if style == "openrlhf":
        trainer, given = "an OpenRLHF", _OPENRLHF
        if len([each for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]) < 3:
            raise SettingsError(f"{label} is an OpenRLHF reward, so it must take ({', '.join(given)}), in that order.")
    if missing := _required(signature, but=names[:3] if style == "openrlhf" else given):
        raise SettingsError(
            f"{label} is {trainer} reward, which is called with ({', '.join(given)}), but it also needs "
            f"`{missing[0]}`. Give that a default, or bind it with functools.partial."
        )
    return ForeignReward(name, function, style, signature)


def _log_number(name: str, value: Any) -> None:
    """As `policy.log`, but what is no number is dropped."""
    with suppress(ValueError):
        tally.log(name, value)


def _has_foreign_call(cls: Any) -> bool:
    return inspect.isfunction(cls.__call__) and bool(_SIGNS.keys() & inspect.signature(cls.__call__).parameters.keys())


def _instance(cls: Callable[..., Any], label: str) -> Any:
    """ms-swift is given the class, and makes the instance."""
    try:
        return cls()
    except Exception as error:
        raise SettingsError(
            f"{label} is a class, and making one with no arguments raised {error!r}. Rollwright has none of ms-swift's "
            "`args` to give it. Make the instance in your file, and name that."
        ) from None


def _reachable(function: Any) -> tuple[list[CodeType], list[Any]]:
    """The code of a function and of the functions of its file that it uses, and the other globals that they read."""
    function = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isroutine(function):
        function = type(function).__call__
    namespace: dict[str, Any] = getattr(function, "__globals__", {})
    codes: list[CodeType] = []
    values = []
    pending = [function]
    while pending:
        item = pending.pop()
        is_from_its_file = inspect.isroutine(item) and getattr(item, "__globals__", None) is namespace
        if not is_from_its_file:
            values.append(item)
        elif (code := getattr(item, "__code__", None)) and code not in codes:
            codes.append(code)
            pending += [namespace[name] for name in sorted(global_names(code) & namespace.keys())]
    return codes, values


def _texts(function: Any) -> list[str]:
    """The strings and patterns in the function."""
    codes, values = _reachable(function)
    constants = [step.argval for code in codes for step in instructions(code) if step.opname == "LOAD_CONST"]
    texts = (item.pattern if isinstance(item, re.Pattern) else item for item in constants + values)
    return [text for text in texts if isinstance(text, str)]


def _template_mark(function: Any) -> str | None:
    """A string or a pattern in the function that looks like a chat template's special token or header."""
    return next((text for text in _texts(function) if _TEMPLATE_MARK.search(text)), None)


def _tests_for_lists(function: Any) -> bool:
    """Whether its code may test for a list. A `Watch` sees that `isinstance` was called, but not with which type."""
    codes, _ = _reachable(function)
    return any({"isinstance", "list"} <= set(each.co_names) for code in codes for each in nested_code(code))


def _reads(function: Any, name: str) -> bool:
    """Whether it uses the parameter. verl passes every argument, so a function also lists those that it ignores."""
    codes, _ = _reachable(function)
    loads = (step for code in codes for step in instructions(code) if step.opname.startswith("LOAD_"))
    # From Python 3.13, one instruction may load two variables.
    return any(name in step.argrepr.split(", ") for step in loads)


def _only(value: Any) -> Any:
    """The number in a tensor or a list for a batch of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _only(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def _required(signature: inspect.Signature, but: Iterable[str]) -> list[str]:
    needed = (each for each in signature.parameters.values() if each.default is each.empty)
    return [each.name for each in needed if each.kind not in _VARIADIC and each.name not in but]


def _one_each(result: Any, count: int) -> list[Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    values = list(result) if isinstance(result, Iterable) and not isinstance(result, str | Mapping) else None
    if values is None or len(values) != count:
        raise ValueError(f"It must return one score for each of the {count} completions, not {reprlib.repr(result)}.")
    return values
