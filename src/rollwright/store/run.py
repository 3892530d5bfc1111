"""Reads a run back from its folder."""

import os
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rollwright.store.entries import (
    EPISODE_KINDS,
    ImageIndex,
    Kind,
    episode_from_entry,
    read_entries,
    with_files,
    with_score,
)
from rollwright.store.folder import RunFolder
from rollwright.store.manifest import read_manifest
from rollwright.store.segments import JournalDamaged
from rollwright.types.episode import Episode, Metrics
from rollwright.types.errors import SettingsError
from rollwright.types.ids import Split
from rollwright.types.values import unpack_memory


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

    def metrics(self) -> list[Metrics]:
        """One dict for each training step."""
        return [entry["metrics"] for _, entry in _whole_entries(self._folder, Kind.STEP)]

    def evaluations(self) -> list[Metrics]:
        """One dict for each evaluation."""
        return [entry["metrics"] for _, entry in _whole_entries(self._folder, Kind.EVALUATION)]

    def episodes(self, split: Split = "train") -> list[Episode]:
        """Every episode of the split, whatever its status, in the order in which they finished."""
        if split not in EPISODE_KINDS:
            raise ValueError(f'`split` must be "train" or "eval", but it is {split!r}.')
        episodes: dict[str, Episode] = {}
        images = cache(ImageIndex(self._folder.journal_path).read)
        for kind, entry in _whole_entries(self._folder, EPISODE_KINDS[split], Kind.GROUP, Kind.STEP):
            if kind is Kind.STEP:
                for episode_id, advantages in entry["advantages"].items():
                    if split == "train" and episode_id in episodes:
                        _mark_trained(episodes[episode_id], entry["metrics"]["step"], advantages)
            elif kind is not Kind.GROUP:
                episodes[entry["id"]] = episode_from_entry(with_files(entry, images))
            elif entry["split"] == split:
                for score in entry["scores"]:
                    with_score(episodes[score["id"]], score)
                episodes |= {each["id"]: episode_from_entry(with_files(each, images)) for each in entry["unplayed"]}
        return list(episodes.values())

    def memory(self, task: str) -> dict[Any, Any]:
        """The task's memory at the end of the run or, before that, at its latest checkpoint."""
        entries = _whole_entries(self._folder, Kind.MEMORY)
        snapshots = {entry["task"]: entry["snapshot"] for _, entry in entries}
        if task not in snapshots:
            have = f"These tasks have one: {sorted(snapshots)}" if snapshots else "It is stored at each checkpoint"
            raise ValueError(f"The run holds no memory of a task {task!r}. {have}.")
        return unpack_memory(snapshots[task])


def _whole_entries(folder: RunFolder, *kinds: Kind) -> Iterator[tuple[Kind, dict[str, Any]]]:
    try:
        yield from read_entries(folder.journal_path, *kinds)
    except JournalDamaged as damage:
        warnings.warn(f"{damage} Only what comes before that is read.", RuntimeWarning, stacklevel=3)


def _mark_trained(episode: Episode, step: int, advantages: list[float | None]) -> None:
    if episode.step is None or step <= episode.step:
        episode.step = step
        for turn, advantage in zip(episode.turns, advantages, strict=False):
            turn.advantage = advantage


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
