"""Splits what a model wrote into reasoning, text and tool calls.

A malformed call is kept, with an error for the model to read, beside the calls that are well formed. transformers'
`parse_response` raises for the whole reply instead, and also at a closing tag inside a JSON string.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from rollwright.utils.user_code import json_copy

CallStyle = Literal["hermes", "xml", "llama", "mistral"]
THINK = ("<think>", "</think>")
MISTRAL_THINK = ("[THINK]", "[/THINK]")
MARKUP = (*THINK, *MISTRAL_THINK, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
"""The tags that we parse. They stay in a decoded reply even where they are special tokens."""

_XML_CALL = re.compile(r"<function=([^<>]*)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LLAMA_CALL = re.compile(r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:')


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, unless there is an error."""
    error: str | None = None
    id: str | None = None
    """The id that the model wrote, as some of Mistral's do."""


@dataclass(frozen=True)
class Parsed:
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    closed_reasoning: bool = False
    """Whether it wrote `</think>`, even after no reasoning."""


def before_stop(text: str, stops: Iterable[str], given: int = 0) -> str:
    """A stop string counts only if it ends after the first `given` characters, which the model did not write."""
    starts = (text.find(stop, max(given - len(stop) + 1, 0)) for stop in stops)
    return text[: min((start for start in starts if start >= 0), default=None)]


def split_reasoning(text: str, opened: bool = False, tags: tuple[str, str] = THINK) -> tuple[str, str]:
    """The reasoning and the rest. `opened` says that the prompt ended with `<think>`."""
    if not opened and not text.lstrip().startswith(tags[0]):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(tags[0]).partition(tags[1])
    return reasoning.strip(), rest.lstrip()


def split_calls(
    text: str, style: CallStyle, cut_off: bool = False, schemas: Mapping[str, Any] = {}
) -> tuple[str, tuple[ToolCall, ...]]:
    """The text around the calls, and the calls. One that a length limit `cut_off` stays text: it is no mistake."""
    if style == "llama":
        return _split_llama(text, cut_off)
    if style == "mistral":
        return _split_mistral(text, cut_off)
    return _split_tagged(text, cut_off, _read_call if style == "hermes" else lambda body: _read_xml(body, schemas))


def load_json(text: str) -> Any:
    """The value, or None if `text` is not JSON. An escape can spell a lone surrogate, which is replaced here."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        return json_copy(value, "The JSON") if "\\ud" in text or "\\uD" in text else value
    return None


def _split_tagged(text: str, cut_off: bool, read: Callable[[str], ToolCall]) -> tuple[str, tuple[ToolCall, ...]]:
    """Each call stands between `<tool_call>` and `</tool_call>`."""
    calls = []
    around, rest = "", text
    while "<tool_call>" in rest:
        before, _, inside = rest.partition("<tool_call>")
        end = inside.find("</tool_call>", _json_length(inside))
        if end < 0:
            if cut_off:
                break
            end = len(inside)
        calls.append(read(inside[:end].strip()))
        around += before
        rest = inside[end:].removeprefix("</tool_call>")
    return ((around + rest).strip() if calls else text), tuple(calls)


def _split_llama(text: str, cut_off: bool) -> tuple[str, tuple[ToolCall, ...]]:
    """A call is a bare JSON object, which has to be told from an answer in JSON."""
    value = load_json(text)
    if isinstance(value, dict):
        is_call = "parameters" in value or ("name" in value and value.keys() <= {"type", "name", "arguments"})
    else:
        is_call = not cut_off and _LLAMA_CALL.match(text) is not None
    return ("", (_read_call(text.strip()),)) if is_call else (text, ())


def _split_mistral(text: str, cut_off: bool) -> tuple[str, tuple[ToolCall, ...]]:
    """After `[TOOL_CALLS]` comes `name[ARGS]{...}`, or in the older format a JSON list of calls. Nothing closes it."""
    around, marker, rest = text.partition("[TOOL_CALLS]")
    calls: list[ToolCall] = []
    while marker:
        head, named, tail = rest.partition("[ARGS]")
        if not named or "[TOOL_CALLS]" in head or "{" in head:
            head, named, tail = "", "", rest
        length = _json_length(tail)
        if cut_off and not length and marker not in tail:
            around += marker + rest
            break
        after, marker, rest = tail[length:].partition(marker)
        if length:
            source = tail[:length].strip()
            around += after
        else:
            source = after.strip()
        value = load_json(source)
        if named:
            name, _, id_ = (part.strip() for part in head.partition("[CALL_ID]"))
            if length:
                calls.append(_call({"name": name, "arguments": value, "id": id_}, source))
            else:
                calls.append(ToolCall(name, source, "the arguments are not valid JSON."))
        elif value and isinstance(value, list):
            calls += [_call(item, json.dumps(item, ensure_ascii=False)) for item in value]
        else:
            calls.append(_call(value, source))
    return (around.strip() if calls else text), tuple(calls)


def _read_xml(source: str, schemas: Mapping[str, Any]) -> ToolCall:
    """`<function=name><parameter=key>value</parameter></function>`, in which only the schema tells 1 from "1"."""
    if source.startswith("{"):
        return _read_call(source)
    if not (match := _XML_CALL.fullmatch(source)):
        return ToolCall("", source, "the tool call is not one whole <function=name>...</function> block.")
    name, body = match[1].strip(), match[2].rstrip()
    described = schemas.get(name, {})
    properties = (described.get("function", described).get("parameters") or {}).get("properties") or {}
    arguments = {}
    position = 0
    while position < len(body):
        if not (parameter := _XML_PARAMETER.match(body, position)):
            return ToolCall(name, source, "each argument must be one whole <parameter=name>...</parameter> block.")
        key = parameter[1].strip()
        arguments[key] = _typed(parameter[2], _types(properties.get(key)))
        position = parameter.end()
    return _call({"name": name, "arguments": arguments}, source)


def _types(schema: Any) -> list[Any]:
    """The JSON types that a parameter's schema allows."""
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    types = list(own) if isinstance(own, list) else [own]
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        types += _types(option)
    return types


def _typed(text: str, types: list[Any]) -> Any:
    word = text.strip().lower()  # The templates print Python's True and None.
    if "string" in types:
        return None if "null" in types and word in ("null", "none") else text
    value = load_json(text)
    return _WORDS.get(word, text) if value is None else value


def _json_length(text: str) -> int:
    """Where the leading JSON value ends, so that a closing tag inside one of its strings is passed over."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
    return 0


def _read_call(source: str) -> ToolCall:
    return _call(load_json(source), source)


def _call(value: Any, source: str) -> ToolCall:
    if not isinstance(value, dict):
        return ToolCall("", source, "the tool call is not one valid JSON object.")
    name = value.get("name")
    if not isinstance(name, str) or not name:
        return ToolCall("", source, 'the tool call has no "name".')
    arguments = value.get("arguments", value.get("parameters", {}))
    error = None if isinstance(arguments, dict) else "the arguments must be a JSON object."
    id_ = value.get("id") if isinstance(value.get("id"), str) else None
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False), error, id_ or None)
