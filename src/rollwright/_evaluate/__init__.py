"""Scores a model on tasks, with no training and no run folder."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from rollwright._algorithms.baselines import succeeded
from rollwright._config.settings import parse_settings
from rollwright._config.task import Task
from rollwright._control.metrics.summary import outcomes
from rollwright._evaluate.estimates import mean_interval, pass_at
from rollwright._records.episode import Episode, Metrics
from rollwright._records.errors import SettingsError
from rollwright._records.sampling import Endpoint
from rollwright._runtime.trial import play_trial


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Metrics]
    """By task: `reward`, `interval`, `pass@K`, `parts` and counts."""
    episodes: list[Episode]

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, episodes=<{len(self.episodes)}>)"


def evaluate(
    *,
    model: str | os.PathLike[str],
    tasks: Sequence[Task | Mapping[str, Any]],
    samples: int = 1,
    temperature: float = 1.0,
    limit: int | None = None,
    pass_reward: float = 1.0,
    seed: int = 0,
    precision: str | None = None,
    image_args: Mapping[str, Any] | None = None,
    runtime: str = "local",
    pools: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
) -> Evaluation:
    """Plays `samples` episodes on each task's `eval_data` or, if it has none, on its `data`.

    Args:
        model: A local folder or a Hugging Face name. With `base_url`, the model's name on that server.
        limit: Takes only the first so many examples of each task.
        pass_reward: The reward from which an episode counts as a pass.
        base_url: An OpenAI-compatible server, such as "http://127.0.0.1:8000/v1".
    """
    for name, value in (("samples", samples), ("limit", 1 if limit is None else limit)):
        if type(value) is not int or value < 1:
            raise SettingsError(f"`{name}` must be a whole number of at least 1, but it is {value!r}.")
    if base_url is not None and urlsplit(base_url).scheme not in ("http", "https"):
        raise SettingsError(f'`base_url` is {base_url!r}. Write it in full, such as "http://127.0.0.1:8000/v1".')
    endpoint = Endpoint(base_url=base_url, model=os.fspath(model), api_key=api_key) if base_url else None
    given = {"tasks": tasks, "eval_samples": samples, "eval_temperature": temperature, "seed": seed}
    # An endpoint's model name is no path, and nothing is written.
    unused = {"model": "endpoint" if endpoint else model, "out": ".", "steps": 1}
    local = {"precision": precision, "image_args": image_args or {}, "runtime": runtime, "pools": pools or {}}
    settings = parse_settings(given | unused | local)
    episodes, _ = play_trial(settings, limit=limit, endpoint=endpoint)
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
    rewards, summary, prefix = list(by_example.values()), outcomes(episodes), f"reward/{episodes[0].task}/"
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "reward": fmean(map(fmean, rewards)),
        "interval": mean_interval(rewards),
        **{f"pass@{k}": pass_at(k, list(passes.values())) for k in ks},
        "parts": {key.removeprefix(prefix): value for key, value in summary.items() if key.startswith(prefix)},
        "examples": len(rewards),
        **{key: summary[key] for key in ("episodes", "failed", "left_out", "truncated", "cut_off")},
    }
