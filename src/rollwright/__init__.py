"""Rollwright trains language agents with reinforcement learning."""

from rollwright._agent.policy import Policy
from rollwright._agent.reply import Reply
from rollwright._config.task import Task
from rollwright._records.episode import Episode, Turn
from rollwright._records.errors import ContextFull, RunError, SettingsError
from rollwright._store.run import Run, open_run
from rollwright._train import train

__all__ = [
    "ContextFull",
    "Episode",
    "Policy",
    "Reply",
    "Run",
    "RunError",
    "SettingsError",
    "Task",
    "Turn",
    "open_run",
    "train",
]
