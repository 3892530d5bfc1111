"""The format in which a driver and a scoring service talk. It is public: docs/remote-rewards.md specifies it.

A message is data only, and is checked before it is used. The one exception is for Ray Serve, where both sides agree
to pickle the examples, as all else that crosses a Ray cluster is.
"""

import datetime
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct, msgpack
from msgspec.structs import asdict, replace

from rollwright.config.task import TaskCode
from rollwright.rollout.episode_log import OUTPUT_BYTES
from rollwright.rollout.scoring import scorable
from rollwright.rollout.service import episodes_of
from rollwright.store.entries import episode_from_entry, episode_to_entry
from rollwright.types.episode import MAX_REWARD, Cause, Episode
from rollwright.types.errors import SettingsError
from rollwright.types.image_files import MAX_PIXELS, as_png, is_pil, open_header
from rollwright.types.images import PlacedImage
from rollwright.types.tokens import COLUMNS, Top
from rollwright.types.turn import MAIN_MODEL, FinishReason, TurnWriter
from rollwright.types.values import pack, unpack
from rollwright.utils.kept_output import KeptOutput
from rollwright.utils.tally import MAX_VALUE, is_name
from rollwright.workers import pickling
from rollwright.workers.jobs import RolloutDone, ScoreGroup

T = TypeVar("T")
_Count = Annotated[int, Meta(ge=0)]

VERSION = 1
MEDIA_TYPE = "application/vnd.msgpack"
MAX_BYTES = 64 * 2**20
TOKEN_VARIABLE = "ROLLWRIGHT_REWARD_TOKEN"
_MIN_TOKEN_LENGTH = 16

_PLAIN_EXTENSIONS = (1, 2)
"""The msgpack extensions that `pack` writes for a huge integer, and for text with lone surrogates."""
_TYPED_EXTENSION = 16
"""Holds `[kind, content]`, for a value of an example whose type msgpack lacks."""
_MAX_DEPTH = 32
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_SCALARS = (type(None), bool, int, float, str, bytes)
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


class Unreadable(Exception):
    """A message does not follow the format."""


def read_token(given: str | None, needed_by: str) -> str:
    """The bearer token that the run and the handler share."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() if given is None else given
    if not isinstance(token, str) or len(token) < _MIN_TOKEN_LENGTH or not all("!" <= each <= "~" for each in token):
        raise SettingsError(
            f"{needed_by} needs a token of at least {_MIN_TOKEN_LENGTH} ASCII characters, with no spaces. Set "
            f"{TOKEN_VARIABLE} to the same secret for the run and for the handler: `openssl rand -hex 32` makes one."
        )
    return token


# Outlines: what a service says of its tasks.


class TaskOutline(Struct):
    rewards: list[str]
    group_rewards: list[str]
    reward_weights: dict[str, float]
    timeout: float
    retries: int


def outline(task: TaskCode) -> TaskOutline:
    return TaskOutline([*task.rewards], [*task.group_rewards], dict(task.reward_weights), task.timeout, task.retries)


def write_outlines(tasks: dict[str, TaskOutline]) -> bytes:
    return pack({"version": VERSION, "tasks": {name: asdict(task) for name, task in tasks.items()}})


def read_outlines(data: bytes) -> dict[str, TaskOutline]:
    return _field(data, "tasks", dict[str, TaskOutline])


# Requests: one episode for its task's rewards, or a group for the group rewards.


class _TurnEntry(Struct, kw_only=True, forbid_unknown_fields=True):
    """The types of what `TurnWriter` writes. `Turn` itself checks none."""

    shared_ids: _Count
    shared_messages: _Count
    shared_images: _Count = 0
    written: str | None = None
    model: str = MAIN_MODEL
    parent: int | None = None
    messages: list[dict[str, Any]] = []
    prefix: str = ""
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []
    finish_reason: FinishReason = "stop"
    prompt_ids: list[int]
    images: list[PlacedImage] = []
    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    top_logprobs: list[Top] | None = None
    temperature: float = 1.0
    choice_ids: list[list[int]] | None = None
    train: bool = True
    reward: float | None = None
    player: str | None = None
    info: dict[str, Any] = {}
    advantage: float | None = None


def write_request(work: RolloutDone | ScoreGroup, *, pickle_examples: bool = False) -> bytes:
    entries = []
    for episode in episodes_of(work):
        entry = episode_to_entry(episode, TurnWriter(lambda column: column.tolist(), any_base=False))
        entry["example"] = pickling.dumps(episode.example) if pickle_examples else _typed(episode.example)
        del entry["cause"]  # Functions are given only the episodes that have none.
        _drop_empty(entry, "logged", "output", "stripped")
        for turn in entry["turns"]:
            turn["written"] = work.written.get(tuple(turn["token_ids"]))
            for name in ("grammar", "mask_checksums", "kept_ids"):  # Only the learner has a use for these.
                turn.pop(name, None)
        entries.append(entry)
    return pack({"version": VERSION, "group": isinstance(work, ScoreGroup), "episodes": entries})


def _drop_empty(entry: dict[str, Any], *names: str) -> None:
    for name in names:
        if not entry[name]:
            del entry[name]


def read_request(data: bytes, *, pickle_examples: bool = False) -> RolloutDone | ScoreGroup:
    """Unpickling runs code, so `pickle_examples` must be false for whatever came over HTTP."""
    message = _read(data)
    entries, group = message.get("episodes"), message.get("group")
    written: dict[tuple[int, ...], str] = {}
    try:
        if not (isinstance(group, bool) and isinstance(entries, list) and entries and (group or len(entries) == 1)):
            raise ValueError("`group` must be true or false, and `episodes` a list of one episode or of a group")
        episodes = [_read_episode(entry, written) for entry in entries]
        if pickle_examples:
            for episode, entry in zip(episodes, entries, strict=True):
                episode.example = pickle.loads(entry["example"])
        if any(episode.task != episodes[0].task or not isinstance(episode.example, dict) for episode in episodes):
            raise ValueError("the episodes must be of one task, and each `example` a map")
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Unreadable(f"Its episodes are malformed. {type(error).__name__}: {error}") from None
    return ScoreGroup(episodes, written) if group else RolloutDone(episodes[0], written)


def _read_episode(entry: dict[str, Any], written: dict[tuple[int, ...], str]) -> Episode:
    """Adds the text of its replies to `written`."""
    msgspec.convert(entry | {"example": {}, "turns": []}, Episode)  # Only to check the types
    # A per-token column that `_TurnEntry` does not name is checked by the array that it goes into.
    other_columns = COLUMNS.keys() - set(_TurnEntry.__struct_fields__)
    turns = msgspec.convert(entry["turns"], list[dict[str, Any]])
    named = [{name: value for name, value in turn.items() if name not in other_columns} for turn in turns]
    checked = msgspec.convert(named, list[_TurnEntry])
    for turn in turns:
        turn.pop("written", None)
        if any(isinstance(value, tuple | set | frozenset) for value in turn.values()):  # msgspec takes them as lists.
            raise ValueError("a turn has a tuple or a set where a list belongs")
    episode = episode_from_entry(dict(entry, turns=turns))
    for sent, built in zip(checked, episode.turns, strict=True):
        if (
            len(built.prompt) != sent.shared_ids + len(sent.prompt_ids)
            or len(built.conversation) != sent.shared_messages + len(sent.messages)
            or len(built.prompt_images) != sent.shared_images + len(sent.images)
        ):
            raise ValueError("a turn shares more ids, messages or images than the earlier turn has")
        if sent.written is not None:
            written[tuple(sent.token_ids)] = sent.written
    return episode


# Responses: a score for each episode of the request, in order.


class Score(Struct):
    rewards: dict[str, float]
    reward: float | None
    reason: str | None = None
    """Why `reward` is None."""
    cause: Cause | None = None
    logged: dict[str, float] = {}
    output: str = ""
    """It begins with what the episode came with."""


def score_of(episode: Episode) -> Score:
    reason = episode.reason if episode.reward is None else None
    return Score(episode.rewards, episode.reward, reason, episode.cause, episode.logged, episode.output)


def with_score(episode: Episode, score: Score) -> Episode:
    if not scorable(episode):
        return episode
    episode = replace(_with_log(episode, score), rewards=score.rewards, reward=score.reward)
    if score.reward is not None:
        return episode
    if score.cause == "overflow" and episode.status == "truncated" and score.reason == episode.reason:
        return replace(episode, cause="overflow")  # No function failed: there was nothing to score.
    reason = score.reason or "The reward handler gave no reward, and no reason."
    return replace(episode, status="failed", reason=reason, cause=score.cause or "no_reward")


def _with_log(episode: Episode, score: Score) -> Episode:
    """Another program may have written the score. Logging or printing too much must not cost the reward."""
    logged = {name: value for name, value in score.logged.items() if is_name(name) and abs(value) <= MAX_VALUE}
    output = KeptOutput(4 * OUTPUT_BYTES)
    output.add((score.output or episode.output).encode(errors="replace"))
    return replace(episode, logged=episode.logged | logged, output=output.text())


def write_scores(scores: list[Score]) -> bytes:
    entries = [asdict(score) for score in scores]
    for entry in entries:
        _drop_empty(entry, "cause", "logged", "output")
    return pack({"version": VERSION, "scores": entries})


def read_scores(data: bytes, count: int) -> list[Score]:
    scores = _field(data, "scores", list[Score])
    if len(scores) != count:
        raise Unreadable(f"It has {len(scores)} scores for {count} episodes.")
    numbers = (number for score in scores for number in (score.reward or 0, *score.rewards.values()))
    if not all(abs(number) <= MAX_REWARD for number in numbers):
        raise Unreadable(f"It has a reward that is not finite, or not within ±{MAX_REWARD:g}.")
    return scores


def _field(data: bytes, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(_read(data).get(name), kind)
    except msgspec.ValidationError as error:
        raise Unreadable(f"Its `{name}` are malformed: {error}") from None


def _read(data: bytes) -> dict[str, Any]:
    try:
        message = _unpack_typed(data)
    except Exception as error:  # Each type of value has its own way to refuse nonsense.
        raise Unreadable(f"It is not msgpack in Rollwright's format: {str(error)[:200]}") from None
    if not isinstance(message, dict) or type(version := message.get("version")) is not int:
        raise Unreadable("It is not a map with a `version`.")
    if version != VERSION:
        raise Unreadable(f"It has version {version} of the format, not {VERSION}. Use one Rollwright on both sides.")
    return message


# The values of an example keep their types, so a reward function never sees a stand-in that looks real.


class Absent:
    """Stands for a value that cannot travel. Functions that leave it alone work, and any use is an error."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"This value of the example is a {self._kind}, which cannot be sent to a reward handler's URL. "
            "Store it in the example as text, numbers, bytes, lists and dicts."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Copying and pickling look for optional methods.
            raise AttributeError(name)
        self._refuse()

    __eq__ = __bool__ = __repr__ = __call__ = __len__ = __iter__ = __getitem__ = __array__ = _refuse


class _CannotTravel(Exception):
    pass


def _typed(value: Any, depth: int = 0) -> Any:
    """The value in a form that `pack` keeps exactly."""
    if type(value) in _SCALARS:
        return value
    try:
        kind, content = _kind_and_content(value, depth)
    except _CannotTravel:
        kind, content = "absent", type(value).__name__
    return msgpack.Ext(_TYPED_EXTENSION, pack([kind, content])) if kind else content


def _kind_and_content(value: Any, depth: int) -> tuple[str | None, Any]:
    """The kind is None if msgpack has a type for the value."""
    name = type(value).__name__
    if depth > _MAX_DEPTH:
        raise _CannotTravel
    if isinstance(value, list):
        return None, [_typed(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isascii() for key in value):
            return None, {key: _typed(item, depth + 1) for key, item in value.items()}
        return "dict", [[_key(key, depth + 1), _typed(item, depth + 1)] for key, item in value.items()]
    if type(value) is tuple:
        return name, [_typed(item, depth + 1) for item in value]
    if type(value) in (set, frozenset):
        return name, [_key(item, depth + 1) for item in value]
    if type(value) in _TIMES.values():
        return name, value.isoformat()
    if type(value) is Fraction:
        return "fraction", [value.numerator, value.denominator]
    if type(value) is Decimal:
        return "decimal", str(value)
    if isinstance(value, Path):
        return "path", str(value)
    if is_pil(value) and value.mode in _PNG_MODES and 0 < value.width * value.height <= MAX_PIXELS:
        with suppress(OSError, ValueError):
            return "image", as_png(value)
    numpy = sys.modules.get("numpy")  # If it was never imported, the value is none of its own.
    is_array = numpy and type(value) is numpy.ndarray
    if (is_array or (numpy and isinstance(value, numpy.generic))) and value.dtype.kind in "biufcSUMm":
        if not value.dtype.itemsize:  # numpy's empty string
            return None, value.tolist()
        return "array", [value.dtype.str, list(value.shape) if is_array else None, value.tobytes()]
    raise _CannotTravel


def _key(key: Any, depth: int) -> Any:
    """An `Absent` cannot be hashed, so its whole dict or set stays behind."""
    if type(key) in (tuple, frozenset):
        for item in key:
            _key(item, depth + 1)
    elif type(key) not in _SCALARS:
        _kind_and_content(key, depth)
    return _typed(key, depth)


def _unpack_typed(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=_read_extension)


def _read_extension(code: int, data: memoryview) -> Any:
    if code in _PLAIN_EXTENSIONS:
        return unpack(msgpack.encode(msgpack.Ext(code, bytes(data))))
    if code != _TYPED_EXTENSION:
        raise ValueError(f"it has the unknown extension {code}")
    kind, content = _unpack_typed(data)
    return _READERS[kind](content)


def _array(content: list[Any]) -> Any:
    import numpy

    dtype, shape, data = content
    flat = numpy.frombuffer(data, dtype)  # It refuses arrays of objects.
    return flat[0] if shape is None else flat.reshape(shape).copy()


_READERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    **{name: kind.fromisoformat for name, kind in _TIMES.items()},
    "dict": dict,
    "fraction": lambda parts: Fraction(parts[0], parts[1]),
    "decimal": Decimal,
    "path": Path,
    "array": _array,
    "image": lambda data: open_header(data).copy(),
    "absent": Absent,
}
