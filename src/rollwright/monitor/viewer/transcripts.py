"""An episode as the page shows it. Each distinct message is there once, and every value of the user's is already text.

So a search and the page see the same letters, and a number keeps all its digits.
"""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from rollwright.monitor.viewer.branches import Branches
from rollwright.monitor.viewer.episodes import Row
from rollwright.monitor.viewer.images import digest_of, digests_in
from rollwright.types.episode import GroupId
from rollwright.utils.user_code import headline

COUNTED_COLUMNS = frozenset({"shared_ids", "prompt_ids", "token_ids"})
"""With these in its entry, a transcript has each turn's counts of tokens."""
_PREVIEW_LETTERS = 240
_MAX_DEPTH = 64
_WORD = re.compile(r"[^\s,]{1,60}")

Fields = list[tuple[str, str]]
"""Names, each with its value as text."""


class ShownCall(Struct):
    name: str
    arguments: Fields


class ShownMessage(Struct):
    role: str
    name: str
    reasoning: str
    parts: list[str | dict[str, Any]]
    """Text, and images as the journal has them."""
    calls: list[ShownCall]


def summary(row: Row) -> dict[str, Any]:
    """What the index knows, without reading the journal."""
    seconds = None if row.start is None or row.end is None else row.end - row.start
    known = {"number": row.number, "changed": row.changed, "start": row.start, "seconds": seconds}
    if row.split == "eval":
        known |= {"slot": GroupId.parse(row.group).number, "checksum": row.example}
    return row.public() | known


def preview(entry: dict[str, Any]) -> dict[str, Any]:
    """What a row of the list says: the question, the last reply, and why the episode did not end well."""
    turns = entry["turns"]
    question = _message(turns[0]["messages"][-1]) if turns and turns[0]["messages"] else None
    answer = next((_reply(turn) for turn in reversed(turns) if turn["train"]), None)
    return {
        "question": _opening(question) if question else "",
        "answer": _opening(answer) if answer else "",
        "error": headline(entry["reason"] or "")[:_PREVIEW_LETTERS],
        "length": len(turns),
        "stripped": entry.get("stripped", False),
    }


def transcript(row: Row, entry: dict[str, Any]) -> dict[str, Any]:
    messages, turns = _conversation(entry["turns"])
    for shown, advantage in zip_longest(turns, (row.advantages or [])[: len(turns)]):
        shown["advantage"] = advantage
    return (
        summary(row)
        | preview(entry)
        | {
            "reason": entry["reason"] or "",
            "rewards": entry["rewards"],
            "example": _fields(entry["example"]),
            "example_images": list(digests_in(entry["example"])),
            "notes": _fields(entry["info"]),
            "logged": _logged(entry),
            "output": entry.get("output", ""),
            "messages": messages,
            "turns": turns,
        }
    )


def images_of(shown: dict[str, Any]) -> list[str]:
    """The digests in a transcript."""
    return [*shown["example_images"], *digests_in([message.parts for message in shown["messages"].values()])]


def searched_texts(shown: dict[str, Any]) -> Iterator[str]:
    """What a search looks at in a transcript. static/episode_source.js does the same for an export."""
    yield from (shown["reason"], shown["id"], shown["task"], *shown["rewards"])
    for turn in shown["turns"]:
        for message in (*(shown["messages"][new.message] for new in turn["new"]), turn["reply"]):
            yield from (message.name, message.reasoning, *(part for part in message.parts if isinstance(part, str)))
            for call in message.calls:
                yield from (call.name, *_texts(call.arguments))
        yield from (turn["player"] or "", *_texts(turn["notes"]))
    yield from (*_texts(shown["example"] + shown["notes"] + shown["logged"]), shown["output"])


def value_texts(entry: dict[str, Any]) -> Iterator[str]:
    """Those of `searched_texts` that may hold numbers, which the journal does not store as digits."""
    for values in (entry["example"], entry["info"], *(turn["info"] for turn in entry["turns"])):
        yield from _texts(_fields(values))
    yield from _texts(_logged(entry))


def _texts(fields: Fields) -> list[str]:
    return [f"{name}: {value}" if name else value for name, value in fields]


# Turns and messages


class _Messages:
    """Numbers messages, so that those which say the same have one number."""

    def __init__(self) -> None:
        self.shown: list[ShownMessage] = []
        self._numbers: dict[str, int] = {}

    def number(self, message: ShownMessage) -> int:
        number = self._numbers.setdefault(_gist(message), len(self.shown))
        if number == len(self.shown):
            self.shown.append(message)
        return number

    def equate(self, message: ShownMessage, number: int) -> None:
        self._numbers.setdefault(_gist(message), number)


def _conversation(stored: list[dict[str, Any]]) -> tuple[dict[int, ShownMessage], list[dict[str, Any]]]:
    """The messages that some turn brings in, by number, and the turns."""
    messages, branches = _Messages(), Branches()
    turns: list[dict[str, Any]] = []
    for index, turn in enumerate(stored):
        parent, base = _earlier(turn["parent"], index), _earlier(turn.get("base", turn["parent"]), index)
        # The journal holds only what follows the messages that an earlier turn's prompt had too.
        prompt = branches.conversations[index - 1 if base is None else base][: turn["shared_messages"]] if index else []
        for message in map(_message, turn["messages"]):
            before = [] if parent is None else branches.conversations[parent]
            if message.role == "assistant" and len(prompt) == len(before) - 1:
                # Its tokens are the parent's reply, however the agent wrote that down.
                messages.equate(message, before[-1])
                prompt = before.copy()
            else:
                prompt.append(messages.number(message))
        reply = _reply(turn)
        lineage = branches.add(prompt, messages.number(reply), [hint for hint in (parent, base) if hint is not None])
        shown = asdict(lineage) | {
            name: turn[name] for name in ("parent", "finish_reason", "player", "train", "reward")
        }
        shown |= {"reply": reply, "notes": _fields(turn["info"])}
        if "token_ids" in turn:
            shown |= {"tokens": len(turn["token_ids"]), "context": turn["shared_ids"] + len(turn["prompt_ids"])}
        turns.append(shown)
    return {new.message: messages.shown[new.message] for turn in turns for new in turn["new"]}, turns


def _earlier(turn: int | None, index: int) -> int | None:
    return turn if turn is not None and 0 <= turn < index else None


def _gist(message: ShownMessage) -> str:
    """Agents often hand a reply back without its reasoning or its outer white space."""
    if message.role != "assistant":
        return repr(message)
    parts = [part.rpartition("</think>")[2].strip() if isinstance(part, str) else part for part in message.parts]
    return repr(([part for part in parts if part], [(call.name, sorted(call.arguments)) for call in message.calls]))


def _reply(turn: dict[str, Any]) -> ShownMessage:
    parts: list[Any] = [turn["text"]] if turn["text"] else []
    return ShownMessage("assistant", "", turn["reasoning"], parts, list(map(_call, turn["tool_calls"])))


def _message(message: dict[str, Any]) -> ShownMessage:
    parts = [_part(part) for part in _listed(message.get("content"))]
    role, name, reasoning = (_as_text(message.get(key) or "") for key in ("role", "name", "reasoning_content"))
    calls = list(map(_call, _listed(message.get("tool_calls"))))
    return ShownMessage(role, name, reasoning, [part for part in parts if part], calls)


def _listed(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _part(part: Any) -> str | dict[str, Any]:
    if digest := digest_of(part):
        return {"type": "image", "digest": digest, "width": part.get("width"), "height": part.get("height")}
    return _as_text(part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part)


def _call(call: Any) -> ShownCall:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return ShownCall("", _fields(call))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments, parse_int=str, parse_float=str)  # Numbers stay as they were written.
        except (ValueError, RecursionError):
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    return ShownCall(_as_text(function.get("name") or ""), _fields(arguments))


def _opening(message: ShownMessage) -> str:
    texts = [part if isinstance(part, str) else "[image]" for part in message.parts]
    for call in message.calls:
        texts.append(f"{call.name}({', '.join(value[:_PREVIEW_LETTERS] for _, value in call.arguments)})")
    return " ".join(text[:_PREVIEW_LETTERS] for text in texts or [message.reasoning])[:_PREVIEW_LETTERS]


# The user's values as text


def _logged(entry: dict[str, Any]) -> Fields:
    return [(name, f"{value:.10g}") for name, value in entry.get("logged", {}).items()]


def _fields(value: object) -> Fields:
    if isinstance(value, dict):
        return [(_as_text(name), _as_text(item)) for name, item in value.items()]
    return [("", _as_text(value))]


def _as_text(value: object, depth: int = 0) -> str:
    """Laid out as YAML is, but text is never quoted or escaped: code in an example reads as code."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > 14_000:  # Python refuses to write over 4,300 decimal digits.
        return hex(value)
    if digest_of(value):
        return "[image]"
    if not isinstance(value, dict | list) or not value:
        return repr(value)
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        return "\n".join(_as_line(_as_text(name), item, depth) for name, item in value.items())
    texts = [_as_text(item, depth + 1) for item in value]
    if not any(isinstance(item, dict | list) for item in value) and all(map(_WORD.fullmatch, texts)):
        return f"[{', '.join(texts)}]"
    return "\n".join("- " + text.replace("\n", "\n  ") for text in texts)


def _as_line(name: str, value: object, depth: int) -> str:
    text = _as_text(value, depth + 1)
    is_block = "\n" in text or (isinstance(value, dict | list) and bool(value) and not text.startswith("["))
    return f"{name}:\n  " + text.replace("\n", "\n  ") if is_block else f"{name}: {text}"
