"""OpenAI-style messages: checked copies with their images taken out, and the forms that chat templates need."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count, takewhile
from operator import is_not
from typing import Any

from rollwright.rollout.parsing import THINK_FRAME, ReplyFrame, load_json, split_reasoning
from rollwright.rollout.tokenizer import mark
from rollwright.types.image_files import BadImage, ImageFile, image_file, is_image_part, read_source, source_of
from rollwright.types.tokens import common_length
from rollwright.types.turn import Message
from rollwright.utils.user_code import json_copy

Album = dict[str, ImageFile]
"""The files that checked messages name, by digest."""

_TOOL_GUIDE = "You can call these tools:\n{tools}\n\nTo call one, reply with:\n{example}"
_HERMES_EXAMPLE = '<tool_call>\n{"name": <tool name>, "arguments": <JSON object>}\n</tool_call>'


class MessageStore:
    """The distinct messages of one episode. Each is stored once, however many calls send it.

    A call usually begins with the messages of the one before, and those are not checked again.
    """

    def __init__(self) -> None:
        self.album: Album = {}
        self._by_text: dict[str, Message] = {}
        self._latest: list[Message] = []
        self._latest_originals: Sequence[Any] = ()
        self._text_only = 0
        """How many of `_latest` hold only text. For the others == is too lax, or an image may have been redrawn."""

    def snapshot(self, messages: Any) -> list[Message]:
        """As the function `snapshot`, for an agent's messages."""
        unchanged = 0
        if type(messages) is list:
            same = min(identical_length(messages, self._latest_originals), self._text_only)
            with suppress(ValueError, RuntimeError):  # == raises if a message holds an array or a tensor.
                unchanged = common_length(self._latest[:same], messages[:same])
        return snapshot(messages, self.album, paths=True, checked=self._latest[:unchanged])

    def unseen(self, messages: list[Message]) -> list[Message]:
        """Those that follow what the latest call has in common with them."""
        return messages[identical_length(messages, self._latest) :]

    def share(self, messages: list[Message], originals: Sequence[Any] = ()) -> list[Message]:
        """Puts the stored copy in place of each checked message. `originals` are what they were copied from."""
        new = [self._by_text.setdefault(repr(message), message) for message in self.unseen(messages)]
        kept = len(messages) - len(new)
        if self._text_only >= kept:
            self._text_only = kept + len(list(takewhile(_holds_only_text, new)))
        self._latest = messages[:kept] + new
        self._latest_originals = originals
        return self._latest


def identical_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading items are the very same objects. It runs no Python code for each."""
    differences = compress(count(), map(is_not, first, second))
    return next(differences, min(len(first), len(second)))


def snapshot(messages: Any, album: Album, *, paths: bool, checked: Sequence[Message] = ()) -> list[Message]:
    """A checked copy, which later changes by the agent do not reach. Its images go into `album`.

    `paths` says that the messages come from the user's own code or data, and so may name files. `checked` are copies
    that were made earlier of the first messages.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(
            'messages must be a list with at least one message, such as [{"role": "user", "content": "Hello"}], '
            f"not {messages!r:.80}."
        )
    copies = list(checked)
    for index in range(len(checked), len(messages)):
        message = messages[index]
        copies.append(dict(message) if _is_simple(message) else _checked(message, f"messages[{index}]", album, paths))
    return copies


def digests_in(messages: list[Message]) -> list[str]:
    """Of checked messages."""
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part["digest"] for content in contents for part in content if part["type"] == "image"]


def _holds_only_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_holds_only_text, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str)


def _is_simple(message: Any) -> bool:
    """Most messages are a role and some text, which need no further checks."""
    if type(message) is not dict or len(message) != 2:
        return False
    role, content = message.get("role"), message.get("content")
    return type(role) is str and type(content) is str and role.isascii() and content.isascii()


def _checked(message: Any, where: str, album: Album, paths: bool) -> Message:
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'{where} must be a dict with a "role" and a "content", not {message!r:.80}.')
    content = message.get("content")
    if isinstance(content, list | tuple):
        message = {**message, "content": [_checked_part(part, where, album, paths) for part in content]}
    elif not isinstance(content, str) and (content is not None or message["role"] != "assistant"):
        raise ValueError(f'The "content" of {where} must be a string or a list of parts, not {content!r:.80}.')
    copy: Message = json_copy(message, where)
    for call in copy.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f'Each tool call of {where} needs {{"function": {{"name": ..., "arguments": ...}}}}.')
    return copy


def _checked_part(part: Any, where: str, album: Album, paths: bool) -> Any:
    if is_image_part(part):
        try:
            file = image_file(read_source(source_of(part), paths=paths))
        except BadImage as error:
            raise ValueError(f"The image in {where} {error}") from None
        album[file.digest] = file
        return {"type": "image", "digest": file.digest, "width": file.width, "height": file.height}
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(
            f'The parts of {where} must be {{"type": "text", "text": ...}}, {{"type": "image", "image": ...}} or '
            f'{{"type": "image_url", "image_url": {{"url": ...}}}}, not {part!r:.80}.'
        )
    return part


def normalise(message: Message) -> Message:
    """Content as one string, arguments as objects, and no empty fields, which templates mistake for full ones."""
    result = {key: value for key, value in message.items() if value is not None and value != []}
    content = result.get("content", "")
    if not isinstance(content, str):
        content = "".join(mark(part) if part["type"] == "image" else part["text"] for part in content)
    result["content"] = content
    if reasoning := result.get("reasoning_content") or result.get("thinking") or result.get("reasoning"):
        result |= _reasoning_fields(str(reasoning))
    if "tool_calls" in result:
        result["tool_calls"] = [_normalise_call(call) for call in result["tool_calls"]]
    return result


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    """Under each name by which a template may look for it."""
    return {"reasoning_content": reasoning, "thinking": reasoning, "reasoning": reasoning}


def _normalise_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str) and isinstance(loaded := load_json(arguments), dict):
        arguments = loaded
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def with_mistral_ids(message: Message, written: Mapping[str, str]) -> Message:
    """Mistral's templates take only ids of nine letters and digits. `written` has those that the model chose."""

    def short(id_: Any) -> str:
        text = written.get(str(id_), str(id_))
        return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def with_named_ids(messages: list[Message], written: Mapping[str, str], count: int) -> list[Message]:
    """Kimi's templates print the id in place of the name, as `functions.search:0`. `count` calls came before these."""
    ids: dict[Any, str] = {}
    result = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given, start = str(call.get("id")), f"functions.{call['function']['name']}:"
            own = written.get(given, given)
            ids[given] = own if own.startswith(start) else f"{start}{count}"
            calls.append(call | {"id": ids[given]})
            count += 1
        if calls:
            message = message | {"tool_calls": calls}
        elif str(message.get("tool_call_id")) in ids:
            message = message | {"tool_call_id": ids[str(message.get("tool_call_id"))]}
        result.append(message)
    return result


def without_bad_calls(message: Message) -> Message:
    """For a template that would refuse a malformed call, as one does that loops over the arguments."""

    def mended(name: str, arguments: Any) -> dict[str, Any]:
        return {"name": name or "unknown", "arguments": arguments if isinstance(arguments, dict) else {}}

    return _with_functions(message, mended)


def with_text_arguments(message: Message) -> Message:
    """For a template that joins the arguments to its own text."""

    def as_text(name: str, arguments: Any) -> dict[str, Any]:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {"name": name, "arguments": text}

    return _with_functions(message, as_text)


def _with_functions(message: Message, change: Callable[[str, Any], dict[str, Any]]) -> Message:
    calls = [
        call | {"function": change(call["function"]["name"], call["function"]["arguments"])}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def with_text_as_reasoning(message: Message) -> Message:
    """For a template that refuses text beside calls, or would write it after their results and end the turn there."""
    if "tool_calls" not in message or not message["content"]:
        return message
    reasoning = "\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return message | {"content": ""} | _reasoning_fields(reasoning)


def with_reasoning_apart(message: Message, tags: tuple[str, str]) -> Message:
    """Moves a leading block of reasoning out of a reply's content, where it would be taken for the answer."""
    content = message["content"]
    if message["role"] != "assistant" or "reasoning_content" in message or tags[1] not in content:
        return message
    reasoning, rest = split_reasoning(content, tags)
    return message | {"content": rest} | (_reasoning_fields(reasoning) if reasoning else {})


def without_reasoning(message: Message) -> Message:
    """Text beside calls goes too, since a template may count it as reasoning."""
    if message["role"] != "assistant":
        return message
    bare = {key: value for key, value in message.items() if key not in _reasoning_fields("")}
    return bare | {"content": ""} if message.get("tool_calls") else bare


def inline_reasoning(message: Message, frame: ReplyFrame = THINK_FRAME) -> Message:
    """For a template that knows only `content`, and would lose the reasoning without meaning to."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    return message | {"content": f"{frame.before_reasoning}{reasoning}{frame.after_reasoning}{message['content']}"}


def inline_python_calls(message: Message, opener: str, closer: str) -> Message:
    """For a template that leaves calls to the message's text, and whose model writes them as Python."""
    calls = []
    for call in without_bad_calls(message).get("tool_calls", ()):
        arguments = ", ".join(f"{key}={_as_python(value)}" for key, value in call["function"]["arguments"].items())
        calls.append(f"{call['function']['name']}({arguments})")
    if not calls:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}{opener}[{', '.join(calls)}]{closer}"}


def _as_python(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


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


def inline_tools(messages: list[Message]) -> list[Message]:
    """For a template with no tools: calls and results become the text of ordinary messages."""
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
    return result


def with_tool_guide(first: Message, tools: list[dict[str, Any]], example: str | None) -> Message:
    """For a template that does not describe tools. `example` shows a call, if not in the Hermes format."""
    lines = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    guide = _TOOL_GUIDE.format(tools="\n".join(lines), example=example or _HERMES_EXAMPLE)
    parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
    return first | {"content": "\n\n".join(parts)}


def in_full(tool: dict[str, Any]) -> dict[str, Any]:
    """A schema with the parts that OpenAI's API lets one leave out, for a template that insists on them."""
    function = tool.get("function", tool)
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    filled = function | {key: value for key, value in missing.items() if function.get(key) is None}
    return {"type": "function", "function": filled}
