"""Checked messages in the forms that chat templates need."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from rollwright._agent.image_tokens import mark
from rollwright._agent.messages import digests_in, snapshot
from rollwright._agent.parsing import load_json
from rollwright._agent.values import clean
from rollwright._records.episode import Message

_TOOL_GUIDE = """You can call these tools:
{tools}

To call one, reply with:
<tool_call>
{{"name": <tool name>, "arguments": <JSON object>}}
</tool_call>"""


def normalise(message: Message) -> Message:
    """Content as one string, arguments as objects, and no empty fields, which templates mistake for full ones."""
    result = {key: value for key, value in message.items() if value is not None and value != []}
    content = result.get("content", "")
    if not isinstance(content, str):
        content = "".join(mark(part) if part["type"] == "image" else part["text"] for part in content)
    result["content"] = content
    if reasoning := result.get("reasoning_content") or result.get("thinking") or result.get("reasoning"):
        result["reasoning_content"] = result["thinking"] = str(reasoning)
    if "tool_calls" in result:
        result["tool_calls"] = [_normalise_call(call) for call in result["tool_calls"]]
    return result


def _normalise_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str) and isinstance(loaded := load_json(arguments), dict):
        arguments = json.loads(clean(json.dumps(loaded, ensure_ascii=False)))
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def with_mistral_ids(message: Message, written: Mapping[str, str]) -> Message:
    """Mistral's templates take only ids of nine letters and digits. `written` has those that the model chose."""

    def short(id_: Any) -> str:
        text = written.get(str(id_), str(id_))
        return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def without_bad_arguments(message: Message) -> Message:
    """For a template that loops over the arguments, and so would refuse those of a malformed call."""
    for call in message.get("tool_calls", ()):
        if not isinstance(call["function"]["arguments"], dict):
            call["function"]["arguments"] = {}
    return message


def inline_reasoning(message: Message) -> Message:
    """For a template that knows only `content`, and would lose the reasoning without meaning to."""
    if not message.get("reasoning_content"):
        return message
    return message | {"content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"}


def content_with_calls(message: Message) -> str:
    content: str = message["content"]
    for call in message.get("tool_calls", ()):
        block = f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        content = f"{content}\n{block}" if content else block
    return content


def split_prefill(messages: Any) -> tuple[Any, str]:
    """The messages to reply to and, if the last one is the assistant's, the start of the reply that it holds."""
    last = messages[-1] if isinstance(messages, list | tuple) and messages else None
    if not isinstance(last, Mapping) or last.get("role") != "assistant":
        return messages, ""
    checked = snapshot([last], {}, paths=False)
    if last.get("tool_calls") or digests_in(checked):
        raise ValueError(
            "The last message is the assistant's, so the reply continues it, but it holds a tool call or an image. "
            "Give it only text, or remove it."
        )
    prefill = normalise(checked[0])
    if prefill.get("reasoning_content") and not prefill["content"]:
        return messages[:-1], f"<think>\n{prefill['reasoning_content']}"
    return messages[:-1], inline_reasoning(prefill)["content"]


def inline_tools(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template with no tools: descriptions, calls and results all become the text of ordinary messages."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], content_with_calls(message)
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if previous_role == "tool" and role in ("tool", "user"):  # Some templates insist that roles alternate.
            result[-1]["content"] += f"\n{content}"
        else:
            result.append(message | {"role": "user" if role == "tool" else role, "content": content})
            result[-1].pop("tool_calls", None)
        previous_role = role
    if tools:
        lines = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        guide, first = _TOOL_GUIDE.format(tools="\n".join(lines)), result[0]
        parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
        first["content"] = "\n\n".join(parts)
    return result
