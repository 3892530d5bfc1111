"""What the driver says to the worker that holds the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from rollwright._config.settings import Settings
from rollwright._records.episode import Turn
from rollwright._records.lesson import Lesson
from rollwright._records.step import DiskPlan
from rollwright._runtime.sampling.sampler_line import Address

LEARNING = 1
"""The ticket under which the worker does the learner's work."""

TaskTemplate = tuple[str | None, Mapping[str, Any]]
"""A task's `chat_template` and, if it has one, its `template_args`."""


class RunFacts(Struct, frozen=True, kw_only=True):
    """What a learner must know of the run beyond its settings."""

    inherited: int = -1
    """The newest version that an earlier learner of this run had."""
    templates: tuple[TaskTemplate, ...] = ()
    disk: DiskPlan | None = None
    """To be checked against the free space, at the start of a run only."""


class LoadModel(Struct):
    settings: Settings
    """Without the user's code."""
    training: bool
    checkpoint: Path | None = None
    shared: Path | None = None
    objective: bytes | None = None
    facts: RunFacts = RunFacts()


class ModelLoaded(Struct):
    address: Address
    cache_tokens: int
    micro_batch_tokens: int
    notes: list[str]


class Learn(Struct):
    groups: list[list[Lesson]]


class FinishStep(Struct):
    lr: float
    probe: list[Turn] = []
    """Turns sampled at the learner's version, for `logprob_gap` if the step has no token of that version."""


class WriteCheckpoint(Struct):
    step: int
    folder: Path


class WriteModel(Struct):
    path: Path
    adapter_path: Path
