"""What a step's updates are made of, when that is not just its fresh groups.

A replay is called once for each step, with that step's groups of lessons. It returns the updates, each a
list of groups. A lesson keeps the advantages of its first step.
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


def _replays_nothing(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if _replayed_groups(options["ratio"], run):
        return None
    return f"a `ratio` of {options['ratio']:g} to {run.groups_per_step} fresh groups is not one group. Raise it."


@declare(validate=_replays_nothing)
class RolloutReplay:
    """Adds groups of the last `max_age` steps to the fresh ones, so no token's lag passes `max_lag + max_age`."""

    def __init__(self, *, ratio: PositiveFloat = 1.0, max_age: PositiveInt = 4, run: RunInfo) -> None:
        self._count, self._max_age, self._seed = _replayed_groups(ratio, run), max_age, run.seed
        self._step = 0
        self._kept: list[tuple[int, list[TrainEpisode]]] = []

    def __call__(self, fresh: Groups) -> list[Groups]:
        self._step += 1
        self._kept = [(step, group) for step, group in self._kept if self._step - step <= self._max_age]
        rng = Random(derive_seed(self._seed, "replay", self._step))
        drawn = rng.sample(self._kept, min(self._count, len(self._kept)))
        self._kept += [(self._step, group) for group in fresh if any(map(_has_signal, group))]
        return [fresh + [group for _, group in drawn]]


def _has_signal(train_episode: TrainEpisode) -> bool:
    return any(any(each) if isinstance(each, list) else each for each in train_episode.advantages)


def _picked(share: float, count: int) -> int:
    return max(round(share * count), 1)


def _leaves_nothing_out(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if _picked(options["share"], run.group_size) < run.group_size:
        return None
    return (
        f"a `share` of {options['share']:g} of a group of {run.group_size} is all of it, so it would prefer nothing. "
        "Lower `share`, or raise `group_size`."
    )


@declare(validate=_leaves_nothing_out)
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
        self._share, self._threshold, self._max_age = share, threshold, max_age
        self._min_chance, self._decay_steps = min_chance, decay_steps
        self._seed, self._size, self._step = run.seed, run.groups_per_step * run.group_size, 0
        self._waiting: list[tuple[int, TrainEpisode]] = []

    def __call__(self, fresh: Groups) -> list[Groups]:
        self._step += 1
        self._waiting = [
            (step, train_episode) for step, train_episode in self._waiting if self._step - step <= self._max_age
        ]
        priority = list(map(self._priority, fresh))
        chosen = {train_episode.id for group in priority for train_episode in group}
        self._waiting += [
            (self._step, train_episode) for group in fresh for train_episode in group if train_episode.id not in chosen
        ]
        if not self._compensates():
            return [priority]
        oldest, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
        return [priority, [list(group) for _, group in groupby((each for _, each in oldest), lambda each: each.group)]]

    def _priority(self, group: list[TrainEpisode]) -> list[TrainEpisode]:
        ordered = sorted(
            group, key=lambda train_episode: sum(len(turn.token_ids) for turn in train_episode.turns if turn.train)
        )
        right = [train_episode for train_episode in ordered if succeeded(train_episode, self._threshold)]
        wrong = [train_episode for train_episode in reversed(ordered) if not succeeded(train_episode, self._threshold)]
        return right[: _picked(self._share, len(right))] + wrong[: _picked(self._share, len(wrong))]

    def _compensates(self) -> bool:
        """It is due once a step's worth is waiting, or the oldest could wait no longer."""
        due = len(self._waiting) >= self._size or any(self._step - step == self._max_age for step, _ in self._waiting)
        chance = max(self._min_chance, (1 + math.cos(math.pi * min(self._step / self._decay_steps, 1))) / 2)
        return due and derive_uniform(self._seed, "compensation", self._step) < chance


REPLAYS: dict[str, Callable[..., Any]] = {"rollout_replay": RolloutReplay, "rorecomp": RoRecomp}
