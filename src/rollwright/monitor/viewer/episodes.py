"""The episodes of a run: an index that follows its journal, the list with its filters, and transcripts."""

import io
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import zip_longest
from pathlib import Path
from sys import intern
from typing import Any, Literal
from zlib import crc32

from msgspec import Raw, Struct, msgpack
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollwright.monitor.viewer.follower import SLICE_SECONDS, Follower
from rollwright.store.entries import ImageIndex, Kind
from rollwright.store.folder import RunFolder
from rollwright.store.segments import Frame, SegmentReader
from rollwright.types.episode import split_of
from rollwright.types.image_files import BadImage, open_image, portable
from rollwright.types.values import unpack
from rollwright.utils.redaction import without_secrets

_SMALL_BYTES = 50_000
_SMALL_PIXELS = 768
_PAGE_ROWS = 50
_PREVIEW_LETTERS = 160
_REPLY_FIELDS = ("text", "reasoning", "tool_calls", "finish_reason", "logprobs", "versions")
_TURN_FIELDS = (*_REPLY_FIELDS, "parent", "player", "train", "reward", "info")


class Row(Struct, gc=False):
    """What the index keeps of an episode, or of a failed attempt at one. Text and tokens stay on the disk."""

    id: str
    group: str
    task: str
    split: str
    status: str
    reward: float | None
    step: int | None
    """The step that it evaluated, or the first that took its group, even if that step left it out."""
    start: float | None
    end: float | None
    frame: Frame
    """Its own entry or, if it was never played, its group's."""
    number: int
    """Its place in the order in which the rows were added."""
    changed: int
    """The index's `revision` when it was added, scored or trained on."""
    attempt: int = 1
    """Counts from 1, over all starts of the run."""
    retried: bool = False
    """Whether it is an attempt that failed, and was to be played again."""
    example: int | None = None
    """A checksum of a held-out example."""
    scored_in: Frame | None = None
    advantages: list[float | None] | None = None
    """None unless a step trained on it."""

    def public(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _PUBLIC_FIELDS} | {"trained": self.advantages is not None}


_PUBLIC_FIELDS = ("id", "group", "task", "split", "status", "reward", "step", "attempt", "retried")


class _EpisodeSummary(Struct, gc=False):
    id: str
    group: str = ""
    task: str = ""
    status: str = "ok"
    reward: float | None = None
    step: int | None = None
    example: Raw = Raw()
    timeline: list[tuple[str, float, float]] = []


class _Group(Struct):
    split: str
    scores: list[_EpisodeSummary]
    unplayed: list[_EpisodeSummary]


class _Batch(Struct):
    step: int
    groups: list[str]


class _Number(Struct):
    step: int


class _Step(Struct):
    metrics: _Number
    advantages: dict[str, list[float | None]]


read_head = msgpack.Decoder(_EpisodeSummary).decode
_read_group = msgpack.Decoder(_Group).decode
_read_batch = msgpack.Decoder(_Batch).decode
_read_step = msgpack.Decoder(_Step).decode


class EpisodeIndex(Follower):
    kinds = frozenset({Kind.TRAIN_EPISODE, Kind.EVAL_EPISODE, Kind.ATTEMPT, Kind.GROUP, Kind.BATCH, Kind.STEP})

    def rows(self) -> list[Row]:
        """The episodes read so far, each as its last attempt, in the order in which they ended."""
        with self.lock:
            return list(self._ended.values())

    def played(self) -> list[Row]:
        """As `rows`, with the attempts that failed and were retried."""
        with self.lock:
            return list(self._played)

    def members(self, group: str) -> list[Row]:
        """What `played` has of one group."""
        with self.lock:
            return list(self._groups.get(group, ()))

    def payloads(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes]]:
        with closing(SegmentReader(self.journal)) as reader:
            for row in rows:
                if (payload := reader.payload(row.frame)) is not None:
                    yield row, payload

    def final_score(self, row: Row) -> dict[str, Any]:
        """A reward over the whole group comes after the episode's own entry."""
        with closing(SegmentReader(self.journal)) as reader:
            payload = reader.payload(row.scored_in) if row.scored_in else None
        return next((score for score in unpack(payload)["scores"] if score["id"] == row.id), {}) if payload else {}

    def _clear(self) -> None:
        self.revision = 0
        """How many entries were taken."""
        self.tasks: set[str] = set()
        self._played: list[Row] = []
        self._ended: dict[str, Row] = {}
        self._groups: dict[str, list[Row]] = {}
        self._failed_attempts = Counter[str]()
        self._batches: dict[int, list[str]] = {}
        """The groups of the steps that are being learned."""

    def _take(self, frame: Frame, payload: bytes) -> None:
        self.revision += 1
        if frame.kind == Kind.STEP:
            self._take_step(_read_step(payload))
        elif frame.kind == Kind.BATCH:
            batch = _read_batch(payload)
            self._batches[batch.step] = batch.groups
        elif frame.kind == Kind.GROUP:
            group = _read_group(payload)
            for score in group.scores:
                if row := self._ended.get(score.id):
                    row.status, row.reward = intern(score.status), score.reward
                    row.scored_in, row.changed = frame, self.revision
            for head in group.unplayed:
                self._add(head, group.split, frame)
        elif frame.kind == Kind.ATTEMPT:
            head = read_head(payload)
            self._add(head, split_of(head.group), frame)
            self._failed_attempts[head.id] += 1
        else:
            self._add(read_head(payload), "train" if frame.kind == Kind.TRAIN_EPISODE else "eval", frame)

    def _take_step(self, entry: _Step) -> None:
        step = entry.metrics.step
        groups = set(self._batches.pop(step, ()))
        for name, advantages in entry.advantages.items():
            # A replay may train on an episode again. The first step counts.
            if (row := self._ended.get(name)) and (row.step is None or step <= row.step):
                row.advantages = advantages
                groups.add(row.group)
        for group in groups:
            for row in self._groups.get(group, ()):
                if row.step is None or step <= row.step:
                    row.step, row.changed = step, self.revision

    def _add(self, head: _EpisodeSummary, split: str, frame: Frame) -> None:
        start = end = None
        if head.timeline and frame.kind != Kind.GROUP:
            start, end = head.timeline[0][1], max([span[2] for span in head.timeline])
        row = Row(
            id=head.id,
            group=intern(head.group),
            task=intern(head.task),
            split=split,
            status=intern(head.status),
            reward=head.reward,
            step=head.step,
            start=start,
            end=end,
            frame=frame,
            number=len(self._played),
            changed=self.revision,
            attempt=self._failed_attempts.get(head.id, 0) + 1,
            retried=frame.kind == Kind.ATTEMPT,
            example=crc32(head.example) if split == "eval" else None,
        )
        self.tasks.add(row.task)
        if not row.retried:
            earlier = self._ended.get(row.id)
            self._ended[row.id] = row
            if earlier:  # As in `Run.episodes`, the later entry stands.
                row.number = earlier.number
                self._played[row.number] = row
                self._groups[row.group] = [row if each is earlier else each for each in self._groups[row.group]]
                return
        self._played.append(row)
        self._groups.setdefault(row.group, []).append(row)


def entry_of(row: Row, payload: bytes) -> dict[str, Any]:
    entry: dict[str, Any] = unpack(payload)
    if row.frame.kind == Kind.GROUP:
        entry = next(unplayed for unplayed in entry["unplayed"] if unplayed["id"] == row.id)
    return entry


# An episode as the page shows it: for each turn, what was new to the model and each token of its reply.


def find_tokenizer(folder: RunFolder, model: object) -> Tokenizer | None:
    """The run's own copy, or else the model's if it is on this machine. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    paths = [folder.tokenizer_path, folder.model_path / "tokenizer.json"]
    if isinstance(model, str):
        paths.append(Path(model, "tokenizer.json"))
        with suppress(ValueError, OSError):  # It is not a name on the Hub.
            if isinstance(cached := try_to_load_from_cache(model, "tokenizer.json"), str):
                paths.append(Path(cached))
    for path in paths:
        with suppress(Exception):  # The library raises nothing narrower.
            return Tokenizer.from_file(str(path))
    return None


def transcript(row: Row, entry: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    turns = []
    for turn, advantage in zip_longest(entry["turns"], (row.advantages or [])[: len(entry["turns"])]):
        messages = turn["messages"]  # The journal holds only those that an earlier turn did not have.
        if turn["parent"] is not None and messages and messages[0].get("role") == "assistant":
            messages = messages[1:]  # The earlier reply, which is shown as tokens.
        tokens = _token_texts(tokenizer, turn["token_ids"]) if tokenizer else None
        shown = {key: turn[key] for key in _TURN_FIELDS}
        turns.append(shown | {"messages": messages, "tokens": tokens, "advantage": advantage})
    return row.public() | {key: entry[key] for key in ("example", "reason", "rewards", "info")} | {"turns": turns}


def _token_texts(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """A character that takes several tokens goes with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, token) or "" for token in ids]
    except Exception:  # Some decoders rewrite earlier text, which a stream cannot do.
        return [tokenizer.decode([token], skip_special_tokens=False) for token in ids]
    if pieces and not pieces[-1]:
        pieces[-1] = "\N{REPLACEMENT CHARACTER}"
    return pieces


# The episode list: filters, order and text search, a page at a time. static/source.js does the same for an export.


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
    rows = _ordered(_filtered(everything, query), query.order)
    needle = query.text.lower()
    prefilter = _prefilter(needle)
    deadline = time.monotonic() + SLICE_SECONDS
    found: list[dict[str, Any]] = []
    offset = query.offset
    for row, payload in index.payloads(rows[offset:]):
        offset += 1
        if not prefilter or prefilter in payload.lower():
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
    """The start of the last reply, or else of the reason why the episode failed."""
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


def _prefilter(needle: str) -> bytes:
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


# The images of episodes. What reaches a page has been opened as a raster image, and is always PNG or JPEG.


def digest_of(value: object) -> str | None:
    """The digest of the value, if it is an image in a message or in an example."""
    if not isinstance(value, dict):
        return None
    digest = value.get("digest") if value.get("type") == "image" else value.get("$image")
    return digest if isinstance(digest, str) else None


def digests_in(value: object) -> Iterator[str]:
    if digest := digest_of(value):
        yield digest
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from digests_in(item)


def full_size(index: ImageIndex, digest: str) -> tuple[str, bytes] | None:
    """The media type and the file. None if it is absent or broken, as an example's may be."""
    try:
        return portable(data) if (data := index.get(digest)) else None
    except BadImage:
        return None


def small_data_url(index: ImageIndex, digest: str) -> str | None:
    if not (shown := full_size(index, digest)):
        return None
    kind, data = shown
    if len(data) > _SMALL_BYTES:
        try:
            image = open_image(data)
        except BadImage:
            return None
        image.thumbnail((_SMALL_PIXELS, _SMALL_PIXELS))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=80)
        kind, data = "image/jpeg", file.getvalue()
    return f"data:{kind};base64,{b64encode(data).decode()}"
