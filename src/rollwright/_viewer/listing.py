"""The episode list: filters, order and text search, a page at a time. static/source.js does the same for an export."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollwright._system.redaction import without_secrets
from rollwright._viewer.follower import SLICE_SECONDS
from rollwright._viewer.images import digest_of
from rollwright._viewer.index import EpisodeIndex, Row, entry_of

_PAGE_ROWS, _PREVIEW_LETTERS = 50, 160


class Query(Struct):
    split: str = ""
    task: str = ""
    status: str = ""
    step: int | None = None
    text: str = ""
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    offset: int = 0
    among: int | None = None
    """How many episodes the run had at the first page, so that new ones do not shift the later pages."""


def list_episodes(index: EpisodeIndex, query: Query) -> dict[str, Any]:
    """A search that runs out of time returns what it has, and `next` says where to go on."""
    everything = index.rows()[: query.among]
    rows, needle = _ordered(_filtered(everything, query), query.order), query.text.lower()
    clue, deadline = _clue(needle), time.monotonic() + SLICE_SECONDS
    found: list[dict[str, Any]] = []
    offset = query.offset
    for row, payload in index.payloads(rows[offset:]):
        offset += 1
        if not clue or clue in payload.lower():
            entry = entry_of(row, payload)
            if (shown := _match(entry, needle) if needle else preview(entry)) is not None:
                found.append(row.public() | {"preview": shown})
        if len(found) == _PAGE_ROWS or time.monotonic() > deadline:
            break
    else:
        offset = len(rows)
    following = offset if offset < len(rows) else None
    return {"rows": found, "total": len(rows), "next": following, "among": len(everything)}


def preview(entry: dict[str, Any]) -> str:
    answer = next((turn for turn in reversed(entry["turns"]) if turn["train"]), None)
    calls = [call["function"] for call in answer["tool_calls"]] if answer else []
    said = answer and (answer["text"] or " ".join(f"{call['name']}({call['arguments']})" for call in calls))
    return str(said or without_secrets(entry["reason"] or ""))[:_PREVIEW_LETTERS]


def _searchable(entry: dict[str, Any]) -> Iterator[str]:
    for turn in entry["turns"]:
        yield from _strings([turn["text"], turn["reasoning"], turn["tool_calls"]])
        yield from _strings([message.get("content") for message in turn["messages"]])
    yield from _strings([entry["id"], entry["reason"], entry["example"], entry["info"]])


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and value.get("type") == "text" and "text" in value:
        yield from _strings(value["text"])
    elif isinstance(value, dict | list) and not digest_of(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _match(entry: dict[str, Any], needle: str) -> str | None:
    for text in _searchable(entry):
        if (at := text.lower().find(needle)) >= 0:
            return text[max(at - 20, 0) :][:_PREVIEW_LETTERS]
    return None


def _clue(needle: str) -> bytes:
    """Bytes that every matching entry holds once its ASCII is lowered. Most entries then need no decoding."""
    kept = "".join(letter if letter.isascii() or letter == letter.upper() else "\0" for letter in needle)
    return max(kept.encode(errors="surrogatepass").split(b"\0"), key=len)


def _filtered(rows: list[Row], query: Query) -> list[Row]:
    for key in ("split", "task", "status", "step"):
        if (wanted := getattr(query, key)) not in ("", None):
            rows = [row for row in rows if getattr(row, key) == wanted]
    return rows


def _ordered(rows: list[Row], order: str) -> list[Row]:
    if order == "oldest":
        return rows
    rows = rows[::-1]
    if order == "newest":
        return rows
    sign = -1 if order == "best" else 1
    return sorted(rows, key=lambda row: float("inf") if row.reward is None else sign * row.reward)
