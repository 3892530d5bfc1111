"""Works out from a journal where its run stands. One pass, which decodes only the episodes that are still needed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, msgpack

from rollwright._records.episode import MAX_REWARD, Episode, episode_completed
from rollwright._records.past import Past, Pick, RewardsSeen, Waiting
from rollwright._records.step import Batch, Position
from rollwright._records.values import unpack
from rollwright._store.entries import EPISODE_KINDS, Kind, with_score
from rollwright._store.episodes import episode_from_entry
from rollwright._store.images import ReadImage, with_files


@dataclass
class History:
    past: Past = field(default_factory=Past)
    positions: dict[int, Position] = field(default_factory=dict)
    """After each step."""
    trained: bool = False
    """Whether any step had an episode that did not fail."""
    ended: int | None = None
    """The step at which the run last finished."""

    @property
    def decided_steps(self) -> int:
        return self.past.position.step + bool(self.past.unfinished)

    @property
    def has_lessons(self) -> bool:
        """Whether any training episode has been, or could be, learned from."""
        groups = [waiting.episodes for name, waiting in self.past.waiting.items() if name.startswith("g")]
        groups += self.past.unfinished[1] if self.past.unfinished else []
        return self.trained or any(episode_completed(episode) for group in groups for episode in group)


class _Head(Struct):
    id: str
    group: str
    task: str


_read_head = msgpack.Decoder(_Head).decode


@dataclass
class _Group:
    payloads: dict[str, bytes] = field(default_factory=dict)
    scores: list[dict[str, Any]] | None = None
    size: int = 0
    task: str = ""

    def episodes(self, images: ReadImage | None) -> list[Episode]:
        entries = {name: with_files(unpack(payload), images) for name, payload in self.payloads.items()}
        episodes = {name: episode_from_entry(entry) for name, entry in entries.items()}
        if self.scores is None:
            return [_within_limits(episode) for episode in episodes.values()]
        return [_within_limits(with_score(episodes[score["id"]], score)) for score in self.scores]


def _within_limits(episode: Episode) -> Episode:
    """Format 1 could hold rewards so large that their mean overflows, which would stop every resume."""
    episode.rewards = {name: _clamp(value) for name, value in episode.rewards.items()}
    if episode.reward is not None:
        episode.reward = _clamp(episode.reward)
    for turn in episode.turns:
        if turn.reward is not None:
            turn.reward = _clamp(turn.reward)
    return episode


def _clamp(reward: float) -> float:
    return min(max(reward, -MAX_REWARD), MAX_REWARD)


def read_history(frames: Iterable[tuple[int, bytes]], images: ReadImage | None = None) -> History:
    history, groups = History(), defaultdict[str, _Group](_Group)
    past, decided = history.past, None
    for kind, entry in _follow(frames, groups):
        match kind:
            case Kind.GROUP:
                _add_rewards(past, groups[entry["id"]].task, entry["scores"])
                if entry["dropped"]:
                    past.dropped.add(entry["id"])
                if _is_filtered(entry):
                    past.filtered.add(entry["id"])
            case Kind.BATCH:
                decided = Batch(**entry), [groups.pop(name) for name in entry["groups"]]
            case Kind.STEP if decided:
                past.position, decided = past.position.after(decided[0]), None
                history.positions[past.position.step] = past.position
                history.trained = history.trained or _learned(entry)
            case Kind.EVALUATION:
                past.evaluated = entry["metrics"]["step"]
            case Kind.END:
                history.ended = entry["step"]
    if decided:
        past.unfinished = decided[0], [group.episodes(images) for group in decided[1]]
    for name, each in groups.items():
        past.waiting[name] = Waiting(each.episodes(images), each.scores is not None, each.size)
    return history


def _add_rewards(past: Past, task: str, scores: list[dict[str, Any]]) -> None:
    for score in scores:
        if score["reward"] is not None:
            parts = {name: _clamp(value) for name, value in score["rewards"].items()}
            past.rewards_seen.setdefault(task, RewardsSeen()).add(_clamp(score["reward"]), parts)


def _learned(step: dict[str, Any]) -> bool:
    """Failures have advantages too, but a step of nothing else shows only that the task is broken."""
    metrics = step["metrics"]
    if metrics.get("failed", 0) == metrics.get("episodes"):
        return False
    return any(advantage is not None for turns in step["advantages"].values() for advantage in turns)


def read_batches(
    frames: Iterable[tuple[int, bytes]], after: int, images: ReadImage | None
) -> Iterator[tuple[Batch, list[list[Episode]]]]:
    groups = defaultdict[str, _Group](_Group)
    for kind, entry in _follow(frames, groups):
        if kind is Kind.BATCH:
            members = [groups.pop(name) for name in entry["groups"]]
            if entry["step"] > after:
                yield Batch(**entry), [group.episodes(images) for group in members]


def read_trail(frames: Iterable[tuple[int, bytes]], images: ReadImage | None) -> Iterator[Pick | list[Episode] | int]:
    groups = defaultdict[str, _Group](_Group)
    for kind, entry in _follow(frames, groups):
        if kind is Kind.GROUP and entry["split"] == "train" and (not entry["dropped"] or _is_filtered(entry)):
            yield groups.pop(entry["id"]).episodes(images)
        elif kind is Kind.PICK:
            yield Pick(**entry)
        elif kind is Kind.STEP:
            yield entry["metrics"]["step"]


def _is_filtered(group: dict[str, Any]) -> bool:
    return any(score["status"] == "filtered" for score in group["scores"])


def _follow(frames: Iterable[tuple[int, bytes]], groups: dict[str, _Group]) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """Collects episodes in `groups`, and yields the other entries."""
    for number, payload in frames:
        if (kind := Kind(number)) in EPISODE_KINDS.values():
            head = _read_head(payload)
            groups[head.group].payloads[head.id] = payload
            groups[head.group].task = head.task
            continue
        if kind is Kind.IMAGE:
            continue
        entry = unpack(payload)
        if kind is Kind.GROUP:
            groups[entry["id"]].scores = entry["scores"]
        elif kind is Kind.GROWTH:
            groups[entry["id"]].size = entry["size"]
        elif kind is Kind.EVALUATION:
            for name in [name for name in groups if name.startswith("eval")]:
                del groups[name]
        yield kind, entry
        if kind is Kind.GROUP and entry["dropped"]:
            groups.pop(entry["id"], None)
