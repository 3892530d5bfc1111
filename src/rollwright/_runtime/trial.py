"""Plays and scores episodes with no training: the training loop, run for no steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Never

from msgspec import structs

from rollwright._config.code import load_code
from rollwright._config.data import load_for_evaluation
from rollwright._config.settings import Settings
from rollwright._control.loop import TrainingLoop
from rollwright._records.episode import Episode, EpisodeJob, Metrics, Split
from rollwright._records.past import Past
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._records.step import Batch
from rollwright._runtime.reporting.progress import Progress
from rollwright._runtime.runtime import WorkerRuntime
from rollwright._runtime.start_up import check_for_endpoint, start_up
from rollwright._system.hub import pin_model


class _Episodes:
    """A journal in memory."""

    def __init__(self) -> None:
        self.by_id: dict[str, Episode] = {}

    def add_episode(self, episode: Episode, split: Split) -> None:
        self.by_id[episode.id] = episode

    def add_group(self, group: str, ended: list[Episode], unplayed: list[Episode], split: Split, dropped: bool) -> None:
        self.by_id |= {episode.id: episode for episode in ended}

    def batches(self, after: int) -> Iterator[tuple[Batch, list[list[Episode]]]]:
        return iter(())

    def _only_in_training(self, *_: Any, **__: Any) -> Never:
        raise AssertionError("a trial has no steps")

    add_batch = add_step = add_pick = add_growth = add_memory = as_stored = _only_in_training

    def add_serving(self, version: int) -> None:
        pass

    def add_evaluation(self, metrics: Metrics) -> None:
        pass

    def trail(self) -> Iterator[Never]:
        return iter(())


class _AsInTraining(WorkerRuntime):
    """Hides from agents and rewards that the loop evaluates. `majority_vote`, for one, would read the targets."""

    def play(self, jobs: list[EpisodeJob]) -> None:
        super().play([structs.replace(job, info=structs.replace(job.info, split="train")) for job in jobs])

    def score_group(self, episodes: list[Episode]) -> None:
        super().score_group([structs.replace(episode, step=None) for episode in episodes])


def play_trial(
    settings: Settings, *, limit: int | None, endpoint: Endpoint | None = None, as_in_training: bool = False
) -> tuple[list[Episode], ChatSpec | None]:
    """Plays the first `limit` of each task's held-out examples or, if it has none, of its training examples."""
    changes: dict[str, Any] = {"steps": 0, "epochs": None, "lora": None}
    if as_in_training:
        changes["tasks"] = [replace(task, eval_data=None) for task in settings.tasks]
        changes |= {"eval_samples": settings.group_size, "eval_temperature": settings.temperature}
    settings = settings.model_copy(update=changes)
    code = [load_code(task) for task in settings.tasks]
    data = load_for_evaluation(settings.tasks, limit)
    if not endpoint:
        settings = settings.model_copy(update={"model": pin_model(settings.model)})
    journal, spec, notes = _Episodes(), None, [note for each in data for note in each.notes]
    runtime_class = _AsInTraining if as_in_training else WorkerRuntime
    with runtime_class(settings, code, with_model=not endpoint) as runtime:
        if endpoint:
            check_for_endpoint(code, data)
            runtime.load_tasks(endpoint)
        else:
            spec, notes = start_up(runtime, settings, code, data)
        with Progress(None, 0) as progress:
            for note in notes:
                progress.note(note)
            TrainingLoop(settings, data, runtime, journal, progress, Past()).run()
    return sorted(journal.by_id.values(), key=_place), spec


def _place(episode: Episode) -> list[int]:
    return [int(number) for number in episode.id.rpartition("-")[2].split(".")]
