"""Works out from a journal where its run stands, and recovers from damage to it.

Each reading is one pass, which decodes only the episodes that are still needed.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollwright.store.checkpoints import Checkpoints
from rollwright.store.entries import (
    EPISODE_KINDS,
    Kind,
    ReadImage,
    episode_from_entry,
    read_head,
    with_files,
    with_score,
)
from rollwright.store.segments import JournalDamaged, list_segments, read_frames, surviving_kinds
from rollwright.types.episode import MAX_REWARD, Episode, episode_completed, split_of
from rollwright.types.errors import RunError
from rollwright.types.life import EndRequest, ForkOrigin, HeldOutScore
from rollwright.types.step import Batch, ExampleDraw, Position, ResumeState, RewardsSeen, Waiting
from rollwright.types.values import unpack
from rollwright.utils.files import sync, sync_tree

# Damage further back than this is not at the journal's end. Going on would discard work that a copy could save.
_MAX_STEPS_BACK = 10


@dataclass
class JournalState:
    resume_state: ResumeState = field(default_factory=ResumeState)
    positions: dict[int, Position] = field(default_factory=dict)
    """After each step."""
    trained: bool = False
    """Whether any step had an episode that did not fail."""
    ended: int | None = None
    """The step at which the run last finished."""
    forked_at: int = 0
    """In a fork, the last step that it has from its parent."""
    stripped_step: int = 0
    """The newest step of which `keep_detail` has stripped an episode that was trained on, observed or waiting."""

    @property
    def decided_steps(self) -> int:
        return self.resume_state.position.step + bool(self.resume_state.unfinished)

    @property
    def has_train_episodes(self) -> bool:
        """Whether any training episode has been, or could be, learned from."""
        groups = [waiting.episodes for name, waiting in self.resume_state.waiting.items() if split_of(name) == "train"]
        groups += self.resume_state.unfinished[1] if self.resume_state.unfinished else []
        return self.trained or any(episode_completed(episode) for group in groups for episode in group)


@dataclass
class _OpenGroup:
    payloads: dict[str, bytes] = field(default_factory=dict)
    scores: list[dict[str, Any]] | None = None
    size: int = 0
    task: str = ""
    stripped: bool = False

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


def read_history(frames: Iterable[tuple[int, bytes]], images: ReadImage | None = None) -> JournalState:
    history = JournalState()
    resume_state = history.resume_state
    groups = defaultdict[str, _OpenGroup](_OpenGroup)
    decided = None  # The latest batch and its groups, until its step has ended.
    for kind, entry in _follow(frames, groups):
        match kind:
            case Kind.GROUP:
                _add_rewards(resume_state, groups[entry["id"]].task, entry["scores"])
                if entry["dropped"]:
                    resume_state.dropped.add(entry["id"])
                if _is_filtered(entry):
                    resume_state.filtered.add(entry["id"])
                    _note_stripped(history, [groups[entry["id"]]])
            case Kind.BATCH:
                decided = Batch(**entry), [groups.pop(name) for name in entry["groups"]]
                _note_stripped(history, decided[1])
            case Kind.STEP if decided:
                resume_state.position, decided = resume_state.position.after(decided[0]), None
                history.positions[resume_state.position.step] = resume_state.position
                history.trained = history.trained or _learned(entry)
            case Kind.EVALUATION:
                resume_state.evaluated = entry["metrics"]["step"]
                resume_state.scores.append(HeldOutScore(entry["metrics"]["step"], entry["metrics"].get("reward")))
            case Kind.END_REQUEST:
                resume_state.end_request = EndRequest(**entry)
            case Kind.FORK:
                history.forked_at, resume_state.scores, resume_state.end_request = entry["step"], [], None
            case Kind.START if entry.get("origin"):
                resume_state.start_fork(ForkOrigin(**entry["origin"]))
            case Kind.END:
                history.ended = entry["step"]
    if decided:
        resume_state.unfinished = decided[0], [group.episodes(images) for group in decided[1]]
    for name, each in groups.items():
        resume_state.waiting[name] = Waiting(each.episodes(images), each.scores is not None, each.size)
    _note_stripped(history, groups.values())  # Only if the journal has lost its end.
    return history


def _note_stripped(history: JournalState, groups: Iterable[_OpenGroup]) -> None:
    if any(group.stripped for group in groups):
        history.stripped_step = history.resume_state.position.step + 1


def _add_rewards(resume_state: ResumeState, task: str, scores: list[dict[str, Any]]) -> None:
    for score in scores:
        if score["reward"] is not None:
            parts = {name: _clamp(value) for name, value in score["rewards"].items()}
            resume_state.rewards_seen.setdefault(task, RewardsSeen()).add(_clamp(score["reward"]), parts)


def _learned(step: dict[str, Any]) -> bool:
    """Failures have advantages too, but a step of nothing else shows only that the task is broken."""
    metrics = step["metrics"]
    if metrics.get("failed", 0) == metrics.get("episodes"):
        return False
    return any(advantage is not None for turns in step["advantages"].values() for advantage in turns)


def read_batches(
    frames: Iterable[tuple[int, bytes]], after: int, images: ReadImage | None
) -> Iterator[tuple[Batch, list[list[Episode]]]]:
    groups = defaultdict[str, _OpenGroup](_OpenGroup)
    for kind, entry in _follow(frames, groups):
        if kind is Kind.BATCH:
            members = [groups.pop(name) for name in entry["groups"]]
            if entry["step"] > after:
                if any(group.stripped for group in members):
                    raise RunError(
                        f"Step {entry['step']} cannot be learned again, since `keep_detail` has removed its turns. "
                        "Start from the checkpoint of a later step."
                    )
                yield Batch(**entry), [group.episodes(images) for group in members]


def read_replay_log(
    frames: Iterable[tuple[int, bytes]], images: ReadImage | None
) -> Iterator[ExampleDraw | list[Episode] | int]:
    groups = defaultdict[str, _OpenGroup](_OpenGroup)
    for kind, entry in _follow(frames, groups):
        if kind is Kind.GROUP and entry["split"] == "train" and (not entry["dropped"] or _is_filtered(entry)):
            yield groups.pop(entry["id"]).episodes(images)
        elif kind is Kind.PICK:
            yield ExampleDraw(**entry)
        elif kind is Kind.STEP:
            yield entry["metrics"]["step"]


def _is_filtered(group: dict[str, Any]) -> bool:
    return any(score["status"] == "filtered" for score in group["scores"])


def _follow(
    frames: Iterable[tuple[int, bytes]], groups: dict[str, _OpenGroup]
) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """Collects episodes in `groups`, and yields the other entries."""
    for number, payload in frames:
        if (kind := Kind(number)) in EPISODE_KINDS.values():
            head = read_head(payload)
            groups[head.group].payloads[head.id] = payload
            groups[head.group].task = head.task
            groups[head.group].stripped |= head.stripped
            continue
        if kind in (Kind.IMAGE, Kind.ATTEMPT):
            continue
        entry = unpack(payload)
        if kind is Kind.GROUP:
            groups[entry["id"]].scores = entry["scores"]
        elif kind is Kind.GROWTH:
            groups[entry["id"]].size = entry["size"]
        elif kind is Kind.EVALUATION:
            for name in [name for name in groups if split_of(name) == "eval"]:
                del groups[name]
        yield kind, entry
        if kind is Kind.GROUP and entry["dropped"]:
            groups.pop(entry["id"], None)


class Recovery:
    """Takes a run back to the last whole entry of its journal. What came later is set aside, and never deleted."""

    def __init__(self, journal: Path, checkpoints: Path, models: Sequence[Path]) -> None:
        self._journal, self._checkpoints, self._models = journal, checkpoints, models
        self.damage: JournalDamaged | None = None
        self._step = 0
        self._later_checkpoints: dict[int, Path] = {}

    def whole_frames(self) -> Iterator[tuple[int, bytes]]:
        """Ends at the first damage, and keeps that in `damage`."""
        self.damage = None
        try:
            yield from read_frames(self._journal)
        except JournalDamaged as damage:
            self.damage = damage

    def check(self, step: int) -> None:
        """Raises RunError if going on after `step`, the last whole one, would discard too much."""
        self._step, self._later_checkpoints = step, Checkpoints(self._checkpoints, keep=1).after(step)
        if (newest := max(self._later_checkpoints, default=0)) > step + _MAX_STEPS_BACK:
            raise RunError(
                f"{self._problem()} It is whole only up to step {step}, but the run had reached step {newest}. Nothing "
                f"was changed. Restore {self._journal} from a copy, or start a new run from the checkpoint of step "
                f"{newest}. To go on after step {step} all the same, move {self._checkpoints} out of the run's folder."
            )

    def set_aside(self) -> list[str]:
        """After `check`. Returns what the user should be told. If it is cut short, the next resume completes it."""
        if not self.damage and not self._later_checkpoints:
            return []
        names = (self._journal.with_name(f"damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        lost = _count_lost(self.damage) if self.damage else Counter()
        # The lost steps are played anew, so their weights must never pass for those of the new ones.
        weights = list(self._later_checkpoints.values())
        if weights or lost[Kind.END]:
            weights = [*filter(os.path.lexists, self._models), *weights]
        for path in weights:
            path.rename(aside / path.name)
        if self.damage:
            _cut(self.damage, aside)
        parts = [
            f"{count} {what}{'s' if count > 1 else ''}"
            for what, count in (
                ("episode", lost[Kind.TRAIN_EPISODE] + lost[Kind.EVAL_EPISODE]),
                ("step", lost[Kind.STEP]),
                ("evaluation", lost[Kind.EVALUATION]),
            )
            if count
        ]
        parts += [f"{path.name}/" for path in weights]
        what = f"at least {', '.join(parts)}" if parts else "no episode, step or evaluation that can be recognised"
        return [f"{self._problem()} The run goes on after step {self._step}. Lost to it, and now in {aside}: {what}."]

    def _problem(self) -> str:
        return str(self.damage or "The journal ends before the newest checkpoint.")


def _later_segments(damage: JournalDamaged) -> list[Path]:
    return [path for path in list_segments(damage.path.parent) if path > damage.path]


def _tail(damage: JournalDamaged) -> bytes:
    return damage.path.read_bytes()[damage.offset :] if damage.path.exists() else b""


def _count_lost(damage: JournalDamaged) -> Counter[int]:
    """By kind."""
    lost = Counter(surviving_kinds(_tail(damage)))
    for path in _later_segments(damage):
        lost.update(surviving_kinds(path.read_bytes()))
    return lost


def _cut(damage: JournalDamaged, aside: Path) -> None:
    """The damage goes last, so that it is found again after a crash."""
    for path in reversed(_later_segments(damage)):
        path.rename(aside / path.name)
    if tail := _tail(damage):
        (aside / f"{damage.path.name}.from-{damage.offset}").write_bytes(tail)
    sync_tree(aside)
    sync(damage.path.parent)
    if tail:
        os.truncate(damage.path, damage.offset)
        sync(damage.path)
