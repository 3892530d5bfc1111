"""Random settings, machines and rates of faults. Only `random.Random` decides, so a seed gives the same everywhere."""

import math
from dataclasses import dataclass, field, replace
from random import Random

from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from simulation import witnesses
from simulation.virtual import Machines


@dataclass
class Scenario:
    settings: Settings
    data: list[TaskData]
    machines: Machines
    rates: dict[str, float] = field(default_factory=dict)
    """The chance of each kind of fault, at each occasion for it."""
    environment_seconds: dict[str, float] = field(default_factory=dict)
    tail: float = 2.0
    """The Pareto shape of the environments' times."""
    broken: tuple[str, str] | None = None
    """A task and a split in which every episode fails, until the run has stopped for it."""
    enough: tuple[str, int] | None = None
    """The event and the step from which a callback asks to end the run."""


RATES = {
    "retryable failure": 0.2,
    "permanent failure": 0.15,
    "hang": 0.05,
    "failed group reward": 0.1,
    "unanswered cancellation": 0.3,
    "lost agent worker": 0.02,
    "learner death": 0.04,
    "lost checkpoint": 0.5,
    "stop": 0.015,
    "crash at an event": 0.015,
    "crash at a write": 0.03,
    "power cut": 0.5,
    "changed settings": 0.7,
}
_DARS = {"name": "dars", "max_size": 5}


def draw_scenario(rng: Random, *, saves_in_background: bool, limited: bool) -> Scenario:
    by_epoch = rng.random() < 0.6
    data = [_draw_task(rng, f"t{index}", by_epoch) for index in range(rng.choice([1, 1, 2, 3]))]
    tasks = [
        Task(
            task.name,
            data=[],
            reward=len,
            retries=rng.randint(0, 3),
            timeout=rng.choice([30, 300]),
            failure_reward=rng.choice([None, None, None, "skip", -3.0]),
        )
        for task in data
    ]
    settings = Settings.model_construct(
        tasks=tasks,
        steps=None if by_epoch else rng.randint(1, 9),
        epochs=rng.randint(1, 3) if by_epoch else None,
        groups_per_step=rng.randint(1, 4),
        group_size=rng.randint(2, 3),
        seed=rng.randrange(1000),
        warmup_steps=rng.choice([0, 2, 5]),
        lr_decay=rng.choice(["none", "linear", "cosine"]),
        eval_every=rng.choice([None, 1, 3]),
        eval_samples=rng.randint(1, 2),
        checkpoint_every=rng.choice([None, 1, 2, 4]),
        **_draw_changeable(rng),
    )
    machines = Machines(
        samplers=rng.randint(1, 3),
        slots=rng.choice([1, 4, 64]),
        token_seconds=rng.choice([0.01, 0.3, 1]),
        learn_token_seconds=rng.choice([0, 0.01, 0.2]),
        update_seconds=rng.choice([0.1, 1, 5, 200]),
        sync_seconds=rng.choice([0, 0.1, 3]),
        save_seconds=rng.choice([0.1, 1, 10]),
        start_seconds=rng.choice([0.1, 5]),
        answer_seconds=rng.choice([0, 0.01, 2]),
        group_reward_seconds=rng.choice([0, 0.1, 5]),
        shared_process=rng.random() < 0.5,
        saves_in_background=saves_in_background,
    )
    # Each run has only some of the faults, since frequent ones of one kind hide those of another.
    rates = {kind: rate * rng.random() if rng.random() < 0.6 else 0.0 for kind, rate in RATES.items()}
    seconds = {task.name: rng.choice([0, 0.1, 1, 5]) for task in data}
    broken = (rng.choice(data).name, rng.choice(["train", "eval"])) if rng.random() < 0.05 else None
    if rng.random() < 0.5:
        settings = _with_parts(rng, settings, data)
    if limited:
        settings = _with_limits(settings)
    return Scenario(settings, data, machines, rates, seconds, rng.choice([0.8, 1.5, 4]), broken)


def with_steering(scenario: Scenario, rng: Random) -> Scenario:
    data = [replace(task, held_out=task.held_out or [{"id": f"{task.name}-held-0"}]) for task in scenario.data]
    changes = {"keep_best": True, "patience": rng.choice([None, 1, 2]), "eval_every": rng.choice([1, 1, 2])}
    enough = (rng.choice(["step", "evaluation"]), rng.randint(0, 4)) if rng.random() < 0.4 else None
    return replace(scenario, settings=scenario.settings.model_copy(update=changes), data=data, enough=enough)


def change_settings(rng: Random, settings: Settings, data: list[TaskData], decided_steps: int) -> Settings:
    changes = {key: value for key, value in _draw_changeable(rng).items() if rng.random() < 0.4}
    if rng.random() < 0.5:
        least = max(decided_steps, 1)
        if settings.epochs is None:
            changes["steps"] = least + rng.choice([0, 0, 1, 4])
        else:
            changes["epochs"] = math.ceil(least / epoch_steps(settings, data)) + rng.randint(0, 1)
    if _DARS in (settings.selection or ()):
        changes["spare_episodes"] = 0
    if settings.patience:
        changes["patience"] = rng.choice([None, settings.patience, settings.patience + 1])
    settings = settings.model_copy(update=changes)
    return _with_limits(settings) if any(task.max_concurrent for task in settings.tasks) else settings


def epoch_steps(settings: Settings, data: list[TaskData]) -> int:
    return math.ceil(sum(len(task.train) for task in data) / settings.groups_per_step)


def total_steps(settings: Settings, data: list[TaskData]) -> int:
    return settings.steps or settings.epochs * epoch_steps(settings, data)


def _with_parts(rng: Random, settings: Settings, data: list[TaskData]) -> Settings:
    selection = [part for part in (witnesses.Presenter, _DARS) if rng.random() < 0.4]
    if settings.steps and not any(callable(task.train) for task in data):
        selection += rng.choice([[], ["vade"], [witnesses.Picker], [witnesses.Picker]])
    changes = {
        "selection": selection,
        "group_filter": witnesses.fussy if settings.steps and rng.random() < 0.7 else None,
        "spare_episodes": 0 if _DARS in selection else settings.spare_episodes,
        "tasks": [replace(task, memory=rng.choice([None, witnesses.remember])) for task in settings.tasks],
    }
    return settings.model_copy(update=changes)


def _with_limits(settings: Settings) -> Settings:
    """They follow from other settings, and so change when those do."""
    rng = Random(f"{settings.seed} {settings.lr}")
    tasks = [replace(task, max_concurrent=rng.choice([None, None, 1, 2, 5])) for task in settings.tasks]
    return settings.model_copy(update={"tasks": tasks})


def _draw_changeable(rng: Random) -> dict:
    return {
        "max_lag": rng.randint(0, 4),
        "stragglers": rng.choice(["wait", "abort"]),
        "spare_episodes": rng.choice([0, 0, 0, 1, 2]),
        "spare_groups": rng.choice([0, 0, 0, 1, 3]),
        "lr": rng.choice([1e-3, 3e-4, 1e-5]),
    }


def _draw_task(rng: Random, name: str, by_epoch: bool) -> TaskData:
    train = [{"id": f"{name}-{index}"} for index in range(rng.randint(1, 6))]
    if not by_epoch and rng.random() < 0.3:
        train = lambda seed: {"id": f"{name}-{seed}"}  # noqa: E731
    held_out = [{"id": f"{name}-held-{index}"} for index in range(rng.choice([0, 0, 1, 2]))]
    return TaskData(name=name, train=train, held_out=held_out, weight=rng.choice([1, 1, 0.5, 3]))
