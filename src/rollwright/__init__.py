"""Rollwright trains language and vision agents with reinforcement learning."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

# Each name is imported at its first use, so that `rollwright --help` and workers load only what they need.
_HOMES = {
    "ContextFull": "types.errors",
    "Episode": "types.episode",
    "Evaluation": "driver.evaluation",
    "Policy": "rollout.policy",
    "Reply": "rollout.reply",
    "Run": "store.run",
    "RunError": "types.errors",
    "SettingsError": "types.errors",
    "Task": "config.task",
    "Turn": "types.turn",
    "evaluate": "driver.evaluation",
    "load_data": "data.examples",
    "open_run": "store.run",
    "reward_handler": "remote.service",
    "train": "driver.training",
}

if TYPE_CHECKING:
    from rollwright import algorithms, envs, rewards, tools
    from rollwright.config.task import Task
    from rollwright.data.examples import load_data
    from rollwright.driver.evaluation import Evaluation, evaluate
    from rollwright.driver.training import train
    from rollwright.remote.service import reward_handler
    from rollwright.rollout.policy import Policy
    from rollwright.rollout.reply import Reply
    from rollwright.store.run import Run, open_run
    from rollwright.types.episode import Episode
    from rollwright.types.errors import ContextFull, RunError, SettingsError
    from rollwright.types.turn import Turn
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ContextFull",
    "Episode",
    "Evaluation",
    "Policy",
    "Reply",
    "Run",
    "RunError",
    "SettingsError",
    "Task",
    "Turn",
    "algorithms",
    "envs",
    "evaluate",
    "load_data",
    "open_run",
    "reward_handler",
    "rewards",
    "tools",
    "train",
]
