"""Scores a model on tasks, with no training and no run folder. An evaluation is the training loop, run for no steps."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, stdev
from typing import Any, Never
from urllib.parse import urlsplit

from msgspec import structs

from rollwright.algorithms.advantages import succeeded
from rollwright.config.settings import Settings, model_source, parse_settings
from rollwright.config.task import Task
from rollwright.config.unknown_keys import explains_keywords
from rollwright.data import load_for_evaluation
from rollwright.driver.runtime import WorkerRuntime
from rollwright.driver.startup import check_for_endpoint, start_up
from rollwright.monitor.progress import Progress
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.orchestrator.metrics import outcomes
from rollwright.rollout.task_code import load_code
from rollwright.types.episode import Episode, EpisodeId, EpisodeJob, GroupId, Metrics, Split
from rollwright.types.errors import SettingsError
from rollwright.types.request import ChatSpec, Endpoint
from rollwright.types.step import Batch, ResumeState

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Metrics]
    """By task: `reward`, `interval`, `pass@K`, `parts`, `logged` and counts."""
    episodes: list[Episode]

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, episodes=<{len(self.episodes)}>)"


@explains_keywords("evaluate")
def evaluate(
    *,
    model: str | os.PathLike[str],
    tasks: Sequence[Task | Mapping[str, Any]],
    samples: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    limit: int | None = None,
    pass_reward: float = 1.0,
    seed: int = 0,
    precision: str | None = None,
    trust_remote_code: bool = False,
    image_args: Mapping[str, Any] | None = None,
    runtime: str = "local",
    pools: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    debug: bool = False,
) -> Evaluation:
    """Plays `samples` episodes on each task's `eval_data` or, if it has none, on its `data`.

    Args:
        model: A model, an adapter or a checkpoint: a folder or a Hugging Face name. With `base_url`, the model's name
            on that server.
        limit: Takes only the first so many examples of each task.
        pass_reward: The reward from which an episode counts as a pass.
        base_url: An OpenAI-compatible server, such as "http://127.0.0.1:8000/v1".
        debug: Plays one episode in this process, on the first task's first example, so that a debugger can stop it.
    """
    for name, value in (("samples", samples), ("limit", 1 if limit is None else limit)):
        if type(value) is not int or value < 1:
            raise SettingsError(f"`{name}` must be a whole number of at least 1, but it is {value!r}.")
    if base_url is not None and urlsplit(base_url).scheme not in ("http", "https"):
        raise SettingsError(f'`base_url` is {base_url!r}. Write it in full, such as "http://127.0.0.1:8000/v1".')
    endpoint = Endpoint(base_url=base_url, model=os.fspath(model), api_key=api_key) if base_url else None
    given = {"tasks": tasks, "eval_samples": samples, "eval_temperature": temperature, "seed": seed}
    given |= {"eval_top_k": top_k, "eval_top_p": top_p, "eval_min_p": min_p}
    # An endpoint's model name is no path, and nothing is written.
    unused = {"model": "endpoint" if endpoint else model, "out": ".", "steps": 1}
    local = {"precision": precision, "image_args": image_args or {}, "runtime": runtime, "pools": pools or {}}
    settings = parse_settings(given | unused | local | {"trust_remote_code": trust_remote_code})
    if debug:
        from rollwright.driver.debugging import run_debug_trial  # It imports pdb.

        episode, _ = run_debug_trial(settings, endpoint=endpoint)
        scores = {} if episode.reward is None else {episode.task: _scores([episode], 1, pass_reward)}
        return Evaluation(scores, [episode])
    episodes, _ = run_trial(settings, limit=limit, endpoint=endpoint)
    scores = {
        task.name: _scores([episode for episode in episodes if episode.task == task.name], samples, pass_reward)
        for task in settings.tasks
    }
    return Evaluation(scores, episodes)


def _scores(episodes: list[Episode], samples: int, pass_reward: float) -> Metrics:
    """Episodes with no reward are counted as `left_out`, and are in no estimate."""
    by_example: defaultdict[str, list[float]] = defaultdict(list)
    passes: defaultdict[str, list[bool]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            by_example[episode.group].append(episode.reward)
            passes[episode.group].append(succeeded(episode, pass_reward))
    rewards, summary, task = list(by_example.values()), outcomes(episodes), episodes[0].task
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "reward": fmean(map(fmean, rewards)),
        "interval": mean_interval(rewards),
        **{f"pass@{k}": pass_at(k, list(passes.values())) for k in ks},
        "parts": _under(f"reward/{task}/", summary),
        "logged": _under(f"log/{task}/", summary),
        "examples": len(rewards),
        **{key: summary[key] for key in ("episodes", "failed", "left_out", "truncated", "cut_off")},
    }


def _under(prefix: str, metrics: Metrics) -> Metrics:
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def mean_interval(rewards_by_example: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """A 95% interval for the mean reward on such examples. None if one example cannot tell.

    Episodes of one example are not independent, so the examples' means are the sample. When every mean is 0 or 1 it is
    Wilson's interval, which stays honest near 0 and 1, where the normal one shrinks to nothing.
    """
    means = [fmean(rewards) for rewards in rewards_by_example]
    count, mean = len(means), fmean(means)
    if set(means) <= {0, 1}:
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return max(0.0, centre - half), min(1.0, centre + half)
    if count < 2:
        return None
    half = _student_t(count - 1) * stdev(means) / math.sqrt(count)
    return mean - half, mean + half


def pass_at(k: int, passes_by_example: Sequence[Sequence[bool]]) -> float | None:
    """The chance that one of `k` episodes passes, estimated without bias from all that were played."""
    chances = [
        1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)
        for passes in passes_by_example
        if len(passes) >= k
    ]
    return fmean(chances) if chances else None


def _student_t(degrees: int) -> float:
    """The 97.5% point: from the table for few degrees of freedom, then by Fisher's expansion, to within 0.1%."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, start=1))


class _MemoryJournal:
    """Keeps the episodes of an evaluation."""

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

    add_batch = add_step = add_draw = add_growth = add_memory = add_end_request = as_stored = _only_in_training

    def add_attempt(self, episode: Episode) -> None:
        pass

    def add_serving(self, version: int) -> None:
        pass

    def add_evaluation(self, metrics: Metrics) -> None:
        pass

    def replay_log(self) -> Iterator[Never]:
        return iter(())


class _AsInTraining(WorkerRuntime):
    """Hides from agents and rewards that the loop evaluates. `majority_vote`, for one, would read the targets."""

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        super().start_rollouts([structs.replace(job, info=structs.replace(job.info, split="train")) for job in jobs])

    def score_group(self, episodes: list[Episode]) -> None:
        super().score_group([structs.replace(episode, step=None) for episode in episodes])


def run_trial(
    settings: Settings, *, limit: int | None, endpoint: Endpoint | None = None, as_in_training: bool = False
) -> tuple[list[Episode], ChatSpec | None]:
    """Plays the first `limit` of each task's held-out examples or, if it has none, of its training examples."""
    changes: dict[str, Any] = {"steps": 0, "epochs": None, "lora": None}
    if as_in_training:
        changes["tasks"] = [replace(task, eval_data=None) for task in settings.tasks]
        changes |= {"eval_samples": settings.group_size, "eval_temperature": settings.temperature}
        changes |= dict.fromkeys(("eval_top_k", "eval_top_p", "eval_min_p"))
    settings = settings.model_copy(update=changes)
    code = [load_code(task) for task in settings.tasks]
    data = load_for_evaluation(settings.tasks, limit)
    if not endpoint:
        settings = settings.model_copy(update={"model": model_source(settings)})
    journal, spec, notes = _MemoryJournal(), None, [note for each in data for note in each.notes]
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
            TrainingLoop(settings, data, runtime, journal, progress, ResumeState(), preparer=runtime.preparer).run()
    return sorted(journal.by_id.values(), key=_place), spec


def _place(episode: Episode) -> tuple[int, int]:
    return GroupId.parse(episode.group).number, EpisodeId.parse(episode.id).place
