"""Turns a cell into OpenAI's messages, from text or from the forms of ShareGPT and BFCL."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from rollwright._config.data.rows import BadRow
from rollwright._config.wording import brief
from rollwright._records.episode import Message

_LIST_OF_DICTS = re.compile(r"\s*\[\s*(?:\[\s*)?\{")
_SPEAKER = re.compile(r"""["']role["']\s*:|["']from["']\s*:\s*["'](?i:human|gpt|system|user)["']""")
_SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
}
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def as_messages(value: Any) -> list[Message]:
    """Empty if `value` is neither a prompt nor a conversation."""
    if isinstance(value, str):
        if _LIST_OF_DICTS.match(value) and value.rstrip().endswith("]") and _SPEAKER.search(value):
            return _parse_messages(value)
        return [{"role": "user", "content": value}] if value.strip() else []
    value = _listed(value)
    # Several turns are several prompts, each of which waits for a reply. Only an agent can play them.
    if is_turns(value) and len(value) == 1:
        value = _listed(value[0])
    if _all_have(value, "from") and not is_conversation(value) and all("value" in item for item in value):
        return [_of_sharegpt(item) for item in value]
    # An "Assistant" that went unnoticed would put the answer in the prompt.
    return [{**item, "role": item["role"].strip().lower()} for item in value] if is_conversation(value) else []


def is_conversation(value: object) -> bool:
    return _all_have(value, "role")


def is_turns(value: object) -> bool:
    """Whether this is BFCL's list of turns, each a list of messages."""
    turns = _listed(value)
    return isinstance(turns, list | tuple) and len(turns) > 0 and is_conversation(_listed(turns[0]))


def tools_of_bfcl(functions: Any) -> list[dict[str, Any]]:
    """OpenAI's tool schemas. BFCL has Python's names for some of JSON's types."""

    def converted(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {
            key: _BFCL_TYPES.get(item, item) if key == "type" and isinstance(item, str) else converted(item)
            for key, item in value.items()
        }

    listed = [] if functions is None else _listed(functions)
    return [{"type": "function", "function": converted(f)} for f in (listed if isinstance(listed, list) else [listed])]


def _of_sharegpt(item: Mapping[str, Any]) -> Message:
    speaker = item["from"].strip().lower()
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item["value"]}
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _tool_calls(item["value"])}
    return message | {key: value for key, value in item.items() if key not in ("from", "value")}


def _tool_calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadRow(f"has the function_call {brief(text)}. Write it as JSON with a name and arguments.") from None


def _parse_messages(text: str) -> list[Message]:
    """A cell can hold a conversation only as text: JSON, or Python's notation if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            if messages := as_messages(parse(text.strip())):
                return messages
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise BadRow(f"has a list of messages that cannot be read: {brief(text)}. Write it as JSON.")


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # pandas keeps lists as arrays.


def _all_have(value: object, key: str) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, Mapping) and isinstance(item.get(key), str) for item in value)
    )
