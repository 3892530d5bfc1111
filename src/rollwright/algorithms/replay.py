"""What a step's updates are made of, when that is not just its fresh groups.

A replay is called once for each step, with that step's fresh groups. It returns the updates, each a list of groups.
An episode keeps the advantages of its first step.
"""

import math
from collections.abc import Callable, Mapping
from itertools import groupby
from random import Random
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from rollwright.algorithms.advantages import succeeded
from rollwright.algorithms.components import RunInfo, Share, declare
from rollwright.types.episode import Groups, TrainEpisode
from rollwright.types.values import derive_seed, derive_uniform


def _replayed_groups(ratio: float, run: RunInfo) -> int:
    return round(ratio * run.groups_per_step)


def _validate_ratio(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if _replayed_groups(options["ratio"], run):
        return None
    return f"a `ratio` of {options['ratio']:g} to {run.groups_per_step} fresh groups is not one group. Raise it."


@declare(validate=_validate_ratio)
class RolloutReplay:
    """Adds groups of the last `max_age` steps to the fresh ones, so no token's lag passes `max_lag + max_age`."""

    def __init__(self, *, ratio: PositiveFloat = 1.0, max_age: PositiveInt = 4, run: RunInfo) -> None:
        self._count = _replayed_groups(ratio, run)
        self._max_age = max_age
        self._seed = run.seed
        self._step = 0
        self._buffer: list[tuple[int, list[TrainEpisode]]] = []
        """Earlier groups, each with its first step."""

    def __call__(self, fresh: Groups) -> list[Groups]:
        self._step += 1
        self._buffer = [(step, group) for step, group in self._buffer if self._step - step <= self._max_age]
        rng = Random(derive_seed(self._seed, "replay", self._step))
        drawn = rng.sample(self._buffer, min(self._count, len(self._buffer)))
        self._buffer += [(self._step, group) for group in fresh if any(map(_has_signal, group))]
        return [fresh + [group for _, group in drawn]]


def _has_signal(episode: TrainEpisode) -> bool:
    """Whether any of its advantages is not 0."""
    return any(any(each) if isinstance(each, list) else each for each in episode.advantages)


def _picked(share: float, count: int) -> int:
    return max(round(share * count), 1)


def _validate_share(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if _picked(options["share"], run.group_size) < run.group_size:
        return None
    return (
        f"a `share` of {options['share']:g} of a group of {run.group_size} is all of it, so it would prefer nothing. "
        "Lower `share`, or raise `group_size`."
    )


@declare(validate=_validate_share)
class RoRecomp:
    """Trains on short right episodes and long wrong ones. The rest wait for a second update, which grows rarer."""

    def __init__(
        self,
        *,
        share: Annotated[float, Field(gt=0, lt=1)] = 0.8,
        threshold: float = 1.0,
        min_chance: Share = 0.2,
        decay_steps: PositiveInt = 200,
        max_age: PositiveInt = 8,
        run: RunInfo,
    ) -> None:
        self._share = share
        self._threshold = threshold
        self._min_chance = min_chance
        self._decay_steps = decay_steps
        self._max_age = max_age
        self._seed = run.seed
        self._step_size = run.groups_per_step * run.group_size
        self._step = 0
        self._waiting: list[tuple[int, TrainEpisode]] = []
        """The episodes that were passed over, each with its first step, oldest first."""

    def __call__(self, fresh: Groups) -> list[Groups]:
        self._step += 1
        self._waiting = [(step, episode) for step, episode in self._waiting if self._step - step <= self._max_age]
        priority = list(map(self._priority, fresh))
        chosen = {episode.id for group in priority for episode in group}
        self._waiting += [(self._step, episode) for group in fresh for episode in group if episode.id not in chosen]
        if not self._compensates():
            return [priority]
        oldest = [episode for _, episode in self._waiting[: self._step_size]]
        del self._waiting[: self._step_size]
        compensation = [list(group) for _, group in groupby(oldest, lambda episode: episode.group)]
        return [priority, compensation]

    def _priority(self, group: list[TrainEpisode]) -> list[TrainEpisode]:
        """The shortest right episodes, and the longest wrong ones."""
        ordered = sorted(group, key=lambda episode: sum(len(turn.reply) for turn in episode.turns if turn.train))
        right = [episode for episode in ordered if succeeded(episode, self._threshold)]
        wrong = [episode for episode in reversed(ordered) if not succeeded(episode, self._threshold)]
        return right[: _picked(self._share, len(right))] + wrong[: _picked(self._share, len(wrong))]

    def _compensates(self) -> bool:
        """Whether this step has the second update. It needs a step's worth of episodes, or one about to expire."""
        expiring = any(self._step - step == self._max_age for step, _ in self._waiting)
        due = len(self._waiting) >= self._step_size or expiring
        progress = min(self._step / self._decay_steps, 1)
        chance = max(self._min_chance, (1 + math.cos(math.pi * progress)) / 2)
        return due and derive_uniform(self._seed, "compensation", self._step) < chance


REPLAYS: dict[str, Callable[..., Any]] = {"rollout_replay": RolloutReplay, "rorecomp": RoRecomp}
