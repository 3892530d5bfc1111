"""Reads a run back from its folder."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rollwright.store.best import read_score
from rollwright.store.entries import (
    EPISODE_KINDS,
    ImageIndex,
    ImageMissing,
    Kind,
    ReadImage,
    episode_from_entry,
    read_entries,
    read_head,
    with_files,
    with_score,
)
from rollwright.store.folder import RunFolder
from rollwright.store.manifest import read_manifest
from rollwright.store.segments import JournalDamaged, read_frames
from rollwright.types.episode import Episode, Metrics, Split, split_of
from rollwright.types.errors import SettingsError
from rollwright.types.memory import unpack_memory
from rollwright.types.values import unpack


class Run:
    """A finished or live run. Each call reads what the folder holds at that moment."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def model_path(self) -> Path:
        """The folder of the trained model, for `from_pretrained`. It exists once the run has finished."""
        return self._folder.model_path

    @property
    def adapter_path(self) -> Path:
        """The folder of the trained adapter, for peft. It exists once a run with `lora` has finished."""
        return self._folder.adapter_path

    @property
    def best_model_path(self) -> Path:
        """With `keep_best`: the folder of the model with the best held-out reward so far, for `from_pretrained`."""
        return self._folder.best_path

    def best_evaluation(self) -> Metrics | None:
        """The evaluation of the model in `best_model_path`, with its `step` and `reward`. None if none is kept."""
        kept = read_score(self.best_model_path)
        return next((each for each in self.evaluations() if each["step"] == kept.step), None) if kept else None

    def metrics(self) -> list[Metrics]:
        """One dict for each training step."""
        return [entry["metrics"] for _, entry in _whole_entries(self._folder, Kind.STEP)]

    def evaluations(self) -> list[Metrics]:
        """One dict for each evaluation."""
        return [entry["metrics"] for _, entry in _whole_entries(self._folder, Kind.EVALUATION)]

    def episodes(self, split: Split = "train") -> list[Episode]:
        """Every episode of the split, whatever its status, in the order in which they finished.

        Under `keep_detail` the old ones are `stripped`: they have their scores, but no example and no turns.
        """
        _check_split(split)
        # The list holds every image anyway, so each is read once and shared.
        _, episodes = read_episodes(self, split, cache(ImageIndex(self._folder.journal_path).read))
        return list(episodes)

    def attempts(self, split: Split = "train") -> list[Episode]:
        """The attempts that failed and were made again, in order. Each has the id of its episode."""
        _check_split(split)
        journal, places = self._folder.journal_path, set()
        with _up_to_damage(stacklevel=4):
            for place, kind, payload in _numbered(journal):
                if kind == Kind.ATTEMPT and split_of(read_head(payload).group) == split:
                    places.add(place)
        return [episode for _, episode in _episodes_at(journal, places, cache(ImageIndex(journal).read))]

    def memory(self, task: str) -> dict[Any, Any]:
        """The task's memory at the end of the run or, before that, at its latest checkpoint."""
        entries = _whole_entries(self._folder, Kind.MEMORY)
        snapshots = {entry["task"]: entry["snapshot"] for _, entry in entries}
        if task not in snapshots:
            have = f"These tasks have one: {sorted(snapshots)}" if snapshots else "It is stored at each checkpoint"
            raise ValueError(f"The run holds no memory of a task {task!r}. {have}.")
        return unpack_memory(snapshots[task])


def _check_split(split: Split) -> None:
    if split not in EPISODE_KINDS:
        raise ValueError(f'`split` must be "train" or "eval", but it is {split!r}.')


@dataclass
class _LaterNews:
    """Where an episode is in the journal, and what later entries say of it."""

    place: int
    score: dict[str, Any] | None = None
    step: int | None = None
    advantages: Sequence[float | None] = ()


def read_episodes(run: Run, split: Split, images: ReadImage | None = None) -> tuple[int, Iterator[Episode]]:
    """How many episodes the split has, and those one at a time.

    The journal is read twice, since an episode's final score and its step come after it.
    """
    journal = RunFolder(run.path).journal_path
    news = _later_news(journal, split)
    return len(news), _episodes(journal, news, images or ImageIndex(journal).reader())


def _episodes(journal: Path, news: dict[str, _LaterNews], images: ReadImage) -> Iterator[Episode]:
    for place, episode in _episodes_at(journal, {each.place for each in news.values()}, images):
        later = news[episode.id]
        if later.place != place:
            continue
        if later.score:
            with_score(episode, later.score)
        if later.step is not None:
            episode.step = later.step
            for turn, advantage in zip(episode.turns, later.advantages, strict=False):
                turn.advantage = advantage
        yield episode


def _episodes_at(journal: Path, places: Collection[int], images: ReadImage) -> Iterator[tuple[int, Episode]]:
    frames = _numbered(journal)
    for place in sorted(places):
        try:
            episodes = _read_on_to(place, frames, images)
        except ImageMissing:
            # The open file may be one that `keep_detail` has replaced. The episode is then stripped in the new one.
            frames = _numbered(journal)
            episodes = _read_on_to(place, frames, images)
        for episode in episodes:
            yield place, episode


def _read_on_to(wanted: int, frames: Iterator[tuple[int, int, bytes]], images: ReadImage) -> list[Episode]:
    for place, kind, payload in frames:
        if place == wanted:
            entries = unpack(payload)["unplayed"] if kind == Kind.GROUP else [unpack(payload)]
            return [episode_from_entry(with_files(entry, images)) for entry in entries]
    return []


def _numbered(journal: Path) -> Iterator[tuple[int, int, bytes]]:
    """Each entry's place, kind and payload. Images are not counted, since `keep_detail` may remove them meanwhile."""
    entries = (frame for frame in read_frames(journal) if frame[0] != Kind.IMAGE)
    return ((place, kind, payload) for place, (kind, payload) in enumerate(entries))


def _later_news(journal: Path, split: Split) -> dict[str, _LaterNews]:
    """By the episode's id. No episode's turns are decoded."""
    news: dict[str, _LaterNews] = {}
    with _up_to_damage(stacklevel=6):
        for place, kind, payload in _numbered(journal):
            if kind == EPISODE_KINDS[split]:
                news[read_head(payload).id] = _LaterNews(place)
            elif kind == Kind.GROUP and (group := unpack(payload))["split"] == split:
                for score in group["scores"]:
                    news[score["id"]].score = score
                news |= {episode["id"]: _LaterNews(place) for episode in group["unplayed"]}
            elif kind == Kind.STEP and split == "train":
                entry = unpack(payload)
                step = entry["metrics"]["step"]
                for episode_id, advantages in entry["advantages"].items():
                    # A replay may train on an episode again. The first step counts.
                    if (later := news.get(episode_id)) and (later.step is None or step <= later.step):
                        later.step, later.advantages = step, advantages
    return news


def _whole_entries(folder: RunFolder, *kinds: Kind) -> Iterator[tuple[Kind, dict[str, Any]]]:
    with _up_to_damage(stacklevel=5):
        yield from read_entries(folder.journal_path, *kinds)


@contextmanager
def _up_to_damage(stacklevel: int) -> Iterator[None]:
    """`stacklevel` makes the warning point at the user's line."""
    try:
        yield
    except JournalDamaged as damage:
        warnings.warn(f"{damage} Only what comes before that is read.", RuntimeWarning, stacklevel=stacklevel)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens the run in a folder that was given as `out`."""
    run = Run(path)
    if read_manifest(run.path) is None:
        cause = "it has no run.json that Rollwright wrote" if os.path.exists(run.path) else "it does not exist"
        raise SettingsError(f"{run.path} is not a Rollwright run: {cause}. Give the folder that was the run's `out`.")
    return run


def stale_model_note(run: Run) -> str | None:
    """An extended run keeps its earlier model until it finishes again."""
    steps = {Kind.END: 0, Kind.STEP: 0}
    for kind, entry in _whole_entries(RunFolder(run.path), *steps):
        steps[kind] = entry.get("metrics", entry)["step"]
    if not 0 < steps[Kind.END] < steps[Kind.STEP]:
        return None
    return f"This is the model of step {steps[Kind.END]}. The run has gone on to {steps[Kind.STEP]}, but not finished."
