"""What a driver and a reward handler say to each other. It is data only; docs/remote-rewards.md gives the format."""

import os
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from rollwright.config.task import TaskCode
from rollwright.remote.examples import typed, unpack_typed
from rollwright.rollout.scoring import scorable
from rollwright.store.entries import episode_from_entry, episode_to_entry
from rollwright.types.episode import MAX_REWARD, Cause, Episode
from rollwright.types.errors import SettingsError
from rollwright.types.images import PlacedImage
from rollwright.types.tokens import Top
from rollwright.types.turn import FinishReason
from rollwright.types.values import pack

T = TypeVar("T")

VERSION = 1
MEDIA_TYPE = "application/vnd.msgpack"
MAX_BYTES = 64 * 2**20
TOKEN_VARIABLE = "ROLLWRIGHT_REWARD_TOKEN"
_SHORTEST_TOKEN = 16


class Unreadable(Exception):
    pass


class Order(Struct):
    """One episode for its task's rewards, or a group for the group rewards."""

    episodes: list[Episode]
    group: bool
    written: dict[tuple[int, ...], str]
    """The text of each reply's tokens, if TRL's or verl's functions will want it. So no tokenizer has to travel."""


class _TurnEntry(Struct, kw_only=True):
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


class Score(Struct):
    rewards: dict[str, float]
    reward: float | None
    reason: str | None = None
    """Why `reward` is None."""
    cause: Cause | None = None


class TaskOutline(Struct):
    rewards: list[str]
    group_rewards: list[str]
    reward_weights: dict[str, float]
    timeout: float
    retries: int


def outline(task: TaskCode) -> TaskOutline:
    return TaskOutline([*task.rewards], [*task.group_rewards], dict(task.reward_weights), task.timeout, task.retries)


def with_score(episode: Episode, score: Score) -> Episode:
    if not scorable(episode):
        return episode
    episode = replace(episode, rewards=score.rewards, reward=score.reward)
    if score.reward is not None:
        return episode
    if score.cause == "overflow" and episode.status == "truncated" and score.reason == episode.reason:
        return replace(episode, cause="overflow")  # No function failed: there was nothing to score.
    reason = score.reason or "The reward handler gave no reward, and no reason."
    return replace(episode, status="failed", reason=reason, cause=score.cause or "no_reward")


def read_token(given: str | None, needer: str) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() if given is None else given
    if not isinstance(token, str) or len(token) < _SHORTEST_TOKEN or not all("!" <= each <= "~" for each in token):
        raise SettingsError(
            f"{needer} needs a token of at least {_SHORTEST_TOKEN} ASCII characters, with no spaces. Set "
            f"{TOKEN_VARIABLE} to the same secret for the run and for the handler: `openssl rand -hex 32` makes one."
        )
    return token


def write_order(order: Order) -> bytes:
    entries = []
    for episode in order.episodes:
        entry = episode_to_entry(episode, lambda column: column.tolist()) | {"example": typed(episode.example)}
        del entry["cause"]  # Functions are given only the episodes that have none.
        for turn in entry["turns"]:
            turn["written"] = order.written.get(tuple(turn["token_ids"]))
        entries.append(entry)
    return pack({"version": VERSION, "group": order.group, "episodes": entries})


def read_order(data: bytes) -> Order:
    entries, group = (message := _read(data)).get("episodes"), message.get("group")
    try:
        if not (isinstance(group, bool) and isinstance(entries, list) and entries and (group or len(entries) == 1)):
            raise ValueError("`group` must be true or false, and `episodes` a list of one episode or of a group")
        written = {}
        for entry in entries:
            # Only to check the types.
            msgspec.convert(entry | {"example": {}, "turns": []}, Episode)
            msgspec.convert(entry["turns"], list[_TurnEntry])
            for turn in entry["turns"]:
                if (text := turn.pop("written", None)) is not None:
                    written[tuple(turn["token_ids"])] = msgspec.convert(text, str)
        episodes = [episode_from_entry(entry) for entry in entries]
        if any(episode.task != episodes[0].task or not isinstance(episode.example, dict) for episode in episodes):
            raise ValueError("the episodes must be of one task, and each `example` a map")
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Unreadable(f"Its episodes are malformed. {type(error).__name__}: {error}") from None
    return Order(episodes, group, written)


def write_scores(scores: list[Score]) -> bytes:
    entries = [asdict(score) for score in scores]
    for entry in entries:
        if entry["cause"] is None:
            del entry["cause"]
    return pack({"version": VERSION, "scores": entries})


def read_scores(data: bytes, count: int) -> list[Score]:
    scores = _field(data, "scores", list[Score])
    if len(scores) != count:
        raise Unreadable(f"It has {len(scores)} scores for {count} episodes.")
    numbers = (number for score in scores for number in (score.reward or 0, *score.rewards.values()))
    if not all(abs(number) <= MAX_REWARD for number in numbers):
        raise Unreadable(f"It has a reward that is not finite, or not within ±{MAX_REWARD:g}.")
    return scores


def write_outlines(tasks: dict[str, TaskOutline]) -> bytes:
    return pack({"version": VERSION, "tasks": {name: asdict(task) for name, task in tasks.items()}})


def read_outlines(data: bytes) -> dict[str, TaskOutline]:
    return _field(data, "tasks", dict[str, TaskOutline])


def _field(data: bytes, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(_read(data).get(name), kind)
    except msgspec.ValidationError as error:
        raise Unreadable(f"Its `{name}` are malformed: {error}") from None


def _read(data: bytes) -> dict[str, Any]:
    try:
        message = unpack_typed(data)
    except Exception as error:  # Each type of value has its own way to refuse nonsense.
        raise Unreadable(f"It is not msgpack in Rollwright's format: {str(error)[:200]}") from None
    if not isinstance(message, dict) or type(version := message.get("version")) is not int:
        raise Unreadable("It is not a map with a `version`.")
    if version != VERSION:
        raise Unreadable(f"It has version {version} of the format, not {VERSION}. Use one Rollwright on both sides.")
    return message
