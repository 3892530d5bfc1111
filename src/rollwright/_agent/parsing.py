"""Splits what a model wrote into reasoning, text and tool calls."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from rollwright._agent.values import clean

CallStyle = Literal["hermes", "llama"]
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_LLAMA_CALL = re.compile(r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:')


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object, unless there is an error."""
    error: str | None = None


@dataclass(frozen=True)
class Parsed:
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    closed_reasoning: bool = False
    """Whether it wrote `</think>`, even after no reasoning."""


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """The reasoning and the rest. `opened` says that the prompt ended with `<think>`."""
    if not opened and not text.lstrip().startswith("<think>"):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def split_calls(text: str, style: CallStyle, cut_off: bool = False) -> tuple[str, tuple[Call, ...]]:
    """The text around the calls, and the calls. One that a length limit `cut_off` stays text: it is no mistake."""
    if style == "llama":
        return _split_llama(text, cut_off)
    around, calls, rest = "", [], text
    while "<tool_call>" in rest:
        before, _, inside = rest.partition("<tool_call>")
        end = inside.find("</tool_call>", _json_length(inside))
        if end < 0 and cut_off:
            break
        end = len(inside) if end < 0 else end
        calls.append(_read_call(inside[:end].strip()))
        around, rest = around + before, inside[end:].removeprefix("</tool_call>")
    return ((around + rest).strip() if calls else text), tuple(calls)


def load_json(text: str) -> Any:
    """The value, or None if `text` is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _split_llama(text: str, cut_off: bool) -> tuple[str, tuple[Call, ...]]:
    """A call is a bare JSON object, which has to be told from an answer in JSON."""
    value = load_json(text)
    if isinstance(value, dict):
        is_call = "parameters" in value or ("name" in value and value.keys() <= {"type", "name", "arguments"})
    else:
        is_call = not cut_off and _LLAMA_CALL.match(text) is not None
    return ("", (_read_call(text.strip()),)) if is_call else (text, ())


def _json_length(text: str) -> int:
    """Where the leading JSON value ends, so that a closing tag inside one of its strings is passed over."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
    return 0


def _read_call(source: str) -> Call:
    value = load_json(source)
    if not isinstance(value, dict):
        return Call("", source, "the tool call is not one valid JSON object.")
    name = value.get("name")
    if not isinstance(name, str) or not name:
        return Call("", source, 'the tool call has no "name".')
    arguments = value.get("arguments", value.get("parameters", {}))
    error = None if isinstance(arguments, dict) else "the arguments must be a JSON object."
    return Call(clean(name), clean(json.dumps(arguments, ensure_ascii=False)), error)
