"""Checked messages in the form that OpenAI-compatible servers take."""

import json
from itertools import groupby
from typing import Any

from rollwright._agent.messages import Album
from rollwright._records.episode import Message

# vLLM has fields for both, but nothing in an answer shows whether a server obeyed them or passed over them.
NO_PREFIX = "OpenAI's API cannot make an endpoint continue a reply. Evaluate a local model, or leave the prefix out."
NO_TEMPLATE = "An endpoint renders prompts with its own template. Evaluate a local model, or remove `chat_template`."


def for_the_wire(messages: list[Message], album: Album) -> list[Message]:
    sent: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        converted = [_with_calls(_with_urls(message, album)) for message in run]
        sent += _with_images_after(converted) if are_results else converted
    return sent


def arguments_text(arguments: Any) -> str:
    return (arguments or "{}") if isinstance(arguments, str | None) else json.dumps(arguments, ensure_ascii=False)


def _with_urls(message: Message, album: Album) -> Message:
    def url(digest: str) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": album[digest].data_url}}

    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [url(part["digest"]) if part["type"] == "image" else part for part in content]}


def _with_images_after(results: list[Message]) -> list[Message]:
    """OpenAI's tool messages hold only text, so their images follow in a message of the user's."""
    images: list[dict[str, Any]] = []
    for result in results:
        for index, part in enumerate(result["content"] if isinstance(result["content"], list) else ()):
            if part["type"] == "image_url":
                images.append(part)
                result["content"][index] = {"type": "text", "text": f"[image {len(images)} of the next message]"}
    return [*results, {"role": "user", "content": images}] if images else results


def _with_calls(message: Message) -> Message:
    """`policy.chat` also takes calls as transformers writes them, with an object for arguments. Servers do not."""
    calls: list[dict[str, Any]] = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        wire = {"name": function["name"], "arguments": arguments_text(function.get("arguments"))}
        calls.append({"id": call.get("id", f"call_{len(calls)}"), "type": "function", "function": wire})
    return message | {"tool_calls": calls} if calls else message
