"""The kinds of entry in a journal, and how episodes and their images are written as entries.

The journal holds each distinct image once, in an entry of its own that comes before the first episode with it. Under
`keep_detail` that is once between two checkpoints.
"""

import base64
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, msgpack
from msgspec.structs import asdict

from rollwright.store.segments import Frame, JournalDamaged, SegmentReader, read_frames, signature
from rollwright.types.episode import GROUP_OUTPUT, Episode, Span, Split
from rollwright.types.errors import RunError
from rollwright.types.image_files import BASE64_START, BadImage, fingerprint, image_file, map_embedded
from rollwright.types.turn import Turn, TurnWriter, turn_from_entry
from rollwright.types.values import pack, pack_column, unpack

ReadImage = Callable[[str], bytes]
"""Gives a file by its digest."""
_REFERENCE = "$image"
_DIGEST_LENGTH = 64
# An entry begins with its digest, so an index needs only these first bytes of each.
_HEAD = pack({"digest": "0" * _DIGEST_LENGTH, "file": b""}).partition(b"0")[0]


class Kind(IntEnum):
    TRAIN_EPISODE = 1
    EVAL_EPISODE = 2
    GROUP = 3
    STEP = 4
    EVALUATION = 5
    BATCH = 6
    END = 7
    SERVING = 8
    MEMORY = 9
    PICK = 10
    GROWTH = 11
    START = 12
    ATTEMPT = 13
    STOP = 14
    END_REQUEST = 17
    FORK = 18
    OBSERVATION = 19
    IMAGE = 20


EPISODE_KINDS: dict[Split, Kind] = {"train": Kind.TRAIN_EPISODE, "eval": Kind.EVAL_EPISODE}
_SCORE_FIELDS = ("status", "reason", "cause", "rewards", "reward")
_STRIPPED = {"example": {}, "info": {}, "output": "", "turns": [], "images": {}, "stripped": True}
_read_fields = msgpack.Decoder(dict[str, Raw]).decode
_read_episodes = msgpack.Decoder(list[dict[str, Raw]]).decode


class EpisodeHead(Struct):
    id: str
    group: str
    task: str
    stripped: bool = False


read_head = msgpack.Decoder(EpisodeHead).decode
"""Reads these fields of an episode's entry, and skips its turns."""


def score_of(episode: Episode) -> dict[str, Any]:
    """With `logged` and `output`, if group rewards may have added to them since the episode was written."""
    score = {key: getattr(episode, key) for key in ("id", *_SCORE_FIELDS)}
    if episode.logged:
        score["logged"] = episode.logged
    if GROUP_OUTPUT in episode.output:
        score["output"] = episode.output
    return score


def with_score(episode: Episode, score: dict[str, Any]) -> Episode:
    for key in _SCORE_FIELDS:
        setattr(episode, key, score.get(key))  # Format 1 has no `cause`.
    episode.logged = score.get("logged", episode.logged)
    if not episode.stripped:  # It may have been since the score was read.
        episode.output = score.get("output", episode.output)
    return episode


def read_entries(path: Path, *kinds: Kind) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """The entries of these kinds, in order. The others are checked but not decoded."""
    for kind, payload in read_frames(path):
        if kind in kinds:
            yield Kind(kind), unpack(payload)


def episode_to_entry(episode: Episode, writer: TurnWriter | None = None) -> dict[str, Any]:
    """Each turn is its difference from an earlier one, so the size is linear in the turns."""
    writer = writer or TurnWriter(pack_column)
    turns = [writer.entry(turn) for turn in episode.turns]
    return asdict(episode) | {"turns": turns, "timeline": [list(span) for span in episode.timeline]}


def episode_from_entry(entry: dict[str, Any]) -> Episode:
    """It has no image files if the entry only names them."""
    turns: list[Turn] = []
    for fields in entry["turns"]:
        turns.append(turn_from_entry(fields, turns))
    if isinstance(entry.get("images"), list):
        del entry["images"]
    entry.pop("replaces", None)
    entry["turns"], entry["timeline"] = turns, [Span(*span) for span in entry.get("timeline", ())]
    return Episode(**entry)


def strip_entry(kind: int, payload: bytes) -> bytes:
    """An episode, or a group with its `scores` and its `unplayed` ones, without the bulk. What stays is not decoded."""
    fields: dict[str, Any] = _read_fields(payload)
    if kind == Kind.GROUP:
        fields["unplayed"] = [episode | _STRIPPED for episode in _read_episodes(fields["unplayed"])]
        fields["scores"] = _read_episodes(fields["scores"])
        for score in fields["scores"]:
            score.pop("output", None)
    else:
        fields |= _STRIPPED
    return msgpack.encode(fields | {"replaces": signature(kind, payload)})


def images_of(example: Raw, images: Any) -> set[str]:
    """The digests that an episode's entry names in these two fields."""
    digests: set[str] = set()

    def note(digest: str) -> bytes:
        digests.add(digest)
        return b""

    if isinstance(images, list):
        with_files({"example": unpack(bytes(example)), "images": images}, note)
    return digests


def digest_of_image(payload: bytes) -> str:
    return payload[len(_HEAD) : len(_HEAD) + _DIGEST_LENGTH].decode(errors="replace")


class ImageMissing(RunError):
    """Damage, unless `keep_detail` has stripped the image's episode since that was read."""


class ImageIndex:
    """Where each image lies. Safe from any thread, and while a writer appends."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._frames: dict[str, Frame] = {}
        self._last: Frame | None = None

    def digests(self) -> set[str]:
        with self._lock, closing(SegmentReader(self._journal)) as reader:
            self._catch_up(reader)
            return set(self._frames)

    def get(self, digest: str) -> bytes | None:
        with self._lock, closing(SegmentReader(self._journal)) as reader:
            if digest not in self._frames:
                self._catch_up(reader)
            stale = None
            while (frame := self._frames.get(digest)) and frame != stale and not reader.holds(frame):
                # Its segment has been rewritten, which may have moved other images too, or left only an earlier copy.
                self._frames, self._last, stale = {}, None, frame
                self._catch_up(reader)
            payload = reader.payload(frame) if frame else None
        return unpack(payload)["file"] if payload else None

    def reader(self) -> ReadImage:
        """The episodes of a group, read one after another, get the same bytes for the same image."""
        return lru_cache(maxsize=256)(self.read)

    def read(self, digest: str) -> bytes:
        if (file := self.get(digest)) is None:
            raise ImageMissing(
                f"The journal is damaged: {self._journal} lacks the image {digest}. Restore it from a copy."
            )
        return file

    def _catch_up(self, reader: SegmentReader) -> None:
        if self._last and not reader.holds(self._last):
            self._frames, self._last = {}, None
        with suppress(JournalDamaged):  # The episodes before the damage need only the images before it.
            for frame, head in reader.after(self._last, {Kind.IMAGE}, head=len(_HEAD) + _DIGEST_LENGTH):
                if not head.startswith(_HEAD):  # The zeros that a power cut leaves.
                    return
                self._frames[digest_of_image(head)] = self._last = frame


def without_files(entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """An episode's entry with digests in place of its images and of its example's, and those files."""
    files = dict(entry["images"])

    def reference(value: Any, image: Any) -> Any:
        try:
            data = image if isinstance(image, bytes) else image_file(image).data
        except BadImage:
            return value
        fields = {_REFERENCE: fingerprint(data)}
        if isinstance(value, str) and (start := BASE64_START.match(value)):
            fields["prefix"] = start[0]
            if _restored(fields, data) != value:
                return value
        files[fields[_REFERENCE]] = data
        return fields

    try:
        example = map_embedded(entry["example"], reference)
    except Exception:  # It is the user's object, and nothing in it may end a run.
        example = entry["example"]
    return (entry | {"example": example, "images": list(entry["images"])} if files else entry), files


def with_files(entry: dict[str, Any], read: ReadImage | None) -> dict[str, Any]:
    """Undoes `without_files`. A PIL image in the example comes back as the bytes of its file."""
    if not read or not isinstance(entry.get("images"), list):
        return entry
    return entry | {"example": _filled(entry["example"], read), "images": {key: read(key) for key in entry["images"]}}


def _filled(value: Any, read: ReadImage) -> Any:
    if isinstance(value, list):
        return [_filled(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(digest := value.get(_REFERENCE), str) and len(digest) == _DIGEST_LENGTH:
        return _restored(value, read(digest))
    return {key: _filled(item, read) for key, item in value.items()}


def _restored(reference: dict[str, str], data: bytes) -> str | bytes:
    return reference["prefix"] + base64.b64encode(data).decode() if "prefix" in reference else data
