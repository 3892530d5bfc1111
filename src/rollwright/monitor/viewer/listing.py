"""The list of episodes: filters, order and search, a page at a time. static/episode_source.js does it for an export.

A page goes on from the rank of a row and not from a count, so episodes that end meanwhile do not shift it.
"""

import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Literal

from msgspec import Struct

from rollwright.monitor.viewer.episodes import EntryReader, EpisodeIndex, Row, entry_of
from rollwright.monitor.viewer.follower import SLICE_SECONDS
from rollwright.monitor.viewer.transcripts import preview, searched_texts, summary, transcript, value_texts

Order = Literal["newest", "oldest", "best", "worst"]
_PAGE_ROWS = 50
_LETTERS_BEFORE_HIT = 40
_HIT_LETTERS = 240
_UNSCORED = 1e300
"""Ranks after every reward, and unlike infinity can be written as JSON."""
_VALUE_WORDS = "true false null nan inf image"
"""What the page writes for values that the journal does not store as text."""


class Query(Struct):
    split: str = ""
    task: str = ""
    status: str = ""
    """The status "retried" lists the attempts that failed and were played again."""
    step: int | None = None
    text: str = ""
    order: Order = "newest"
    after_reward: float = 0.0
    after_number: int | None = None
    """With `after_reward`, the rank after which this page begins."""
    until_reward: float = 0.0
    until_number: int | None = None
    """Likewise, the last rank that is wanted."""
    since: int = 0
    """Only rows that were added or have changed after this revision of the index."""
    known: int = 0
    """How many rows the index had when the page last asked."""


def list_episodes(index: EpisodeIndex, query: Query) -> dict[str, Any]:
    """A search that runs out of time returns what it has, and `next` says where to go on."""
    with index.lock:
        played, revision, reading, indexed = index.played(), index.revision, index.reading, index.progress
    matching = _filtered(played, query)
    rank = _RANKS[query.order]
    rows = _ordered([row for row in matching if row.changed > query.since] if query.since else matching, query.order)
    at, end = 0, len(rows)
    if query.after_number is not None:
        at = bisect_right(rows, (query.after_reward, query.after_number), key=rank)
    if query.until_number is not None:
        end = bisect_right(rows, (query.until_reward, query.until_number), key=rank)
    search = _TextSearch(query.text)
    deadline = time.monotonic() + SLICE_SECONDS
    found: list[dict[str, Any]] = []
    with closing(EntryReader(index.journal)) as reader:
        while at < end:
            row = rows[at]
            at += 1
            if shown := search.shown(row, reader):
                found.append(summary(row) | shown | {"rank": rank(row)})
            if len(found) == _PAGE_ROWS or time.monotonic() > deadline:
                break
    return {
        "rows": found,
        "next": rank(rows[at - 1]) if at < end else None,
        "progress": at / end if at < end else 1,
        "total": len(matching) if query.status == "retried" else sum(not row.retried for row in matching),
        # Those of them that no page of this query lists are no longer in the list.
        "changed": [row.number for row in played[: query.known] if row.changed > query.since],
        "revision": revision,
        "known": len(played),
        "reading": reading,
        "indexed": indexed,
    }


def _filtered(rows: list[Row], query: Query) -> list[Row]:
    if query.status == "retried":
        rows = [row for row in rows if row.retried]
    elif query.status:
        rows = [row for row in rows if row.status == query.status and not row.retried]
    elif not query.text:  # A search also finds what only a failed attempt holds.
        rows = [row for row in rows if not row.retried]
    for key in ("split", "task", "step"):
        if (wanted := getattr(query, key)) not in ("", None):
            rows = [row for row in rows if getattr(row, key) == wanted]
    return rows


_RANKS: dict[Order, Callable[[Row], tuple[float, int]]] = {
    "newest": lambda row: (0, -row.number),
    "oldest": lambda row: (0, row.number),
    "best": lambda row: (_UNSCORED if row.reward is None else -row.reward, -row.number),
    "worst": lambda row: (_UNSCORED if row.reward is None else row.reward, -row.number),
}


def _ordered(rows: list[Row], order: Order) -> list[Row]:
    if order in ("oldest", "newest"):  # They are in order already.
        return rows if order == "oldest" else rows[::-1]
    return sorted(rows, key=_RANKS[order])


class _TextSearch:
    """Most entries are ruled out by their bytes, which must hold each word of the text, and are never decoded."""

    def __init__(self, text: str) -> None:
        self._needle = text.lower()
        # Only ASCII can be lowered as bytes. Other letters are kept if they have no case.
        letters = [letter if letter.isascii() or letter == letter.upper() else " " for letter in self._needle]
        words = re.findall(r"[^\W_]+", "".join(letters))
        numeric = {word for word in words if re.fullmatch(r"[\de]+", word) or word in _VALUE_WORDS}
        self._numbers = [word.encode() for word in numeric]
        self._words = [word.encode() for word in words if word not in numeric]

    def shown(self, row: Row, reader: EntryReader) -> dict[str, Any] | None:
        """What the episode's row says, or None if it does not match."""
        if (payload := reader.payload(row)) is None:
            return None
        if not self._needle:
            return preview(reader.entry(row, payload))
        stored = (payload + reader.scores(row)).lower()
        # A call's arguments are JSON, which may spell any letter beyond ASCII as an escape.
        if not all(word in stored or (not word.isascii() and b"\\u" in stored) for word in self._words):
            return None
        if not all(word in stored for word in self._numbers) and not self._hit(value_texts(entry_of(row, payload))):
            return None
        entry = reader.entry(row, payload)
        hit = self._hit(searched_texts(transcript(row, entry)))
        return preview(entry) | {"hit": hit} if hit else None

    def _hit(self, texts: Iterable[str]) -> str | None:
        for text in texts:
            if (at := text.lower().find(self._needle)) >= 0:
                start = max(at - _LETTERS_BEFORE_HIT, 0)
                return ("…" if start else "") + text[start : at + len(self._needle) + _HIT_LETTERS]
        return None
