"""What the driver says to the worker that holds the model."""

import inspect
import pickle
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import cloudpickle
from msgspec import Struct

from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.sampler.protocol import Address
from rollwright.types.episode import TrainEpisode
from rollwright.types.errors import SettingsError
from rollwright.types.step import DiskPlan
from rollwright.types.turn import Turn
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers import pickling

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
    groups: list[list[TrainEpisode]]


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


# What the driver and the ranks of a learner pool say to each other, beyond the model worker's messages.


OUT_OF_MEMORY = 86
"""The exit code of a rank whose micro-batch did not fit."""
PEER_LOST = 87
"""The exit code of a rank that lost another."""


class LoadLearner(Struct):
    settings: Settings
    """Without the user's code."""
    rank: int
    ranks: int
    checkpoint: Path | None
    weight_store: WeightStoreSpec
    offload: bool = False
    takes_turns: bool = False
    shared: Path | None = None
    """A folder that the driver has made in `out`, and that every rank must see."""
    objective: bytes | None = None
    facts: RunFacts = RunFacts()


class Rendezvous(Struct):
    """From rank 0, if there are others, for the driver to pass on to them."""

    host: str
    place: int | str
    """A port, or a file."""


class LearnerLoaded(Struct):
    micro_batch_tokens: int
    notes: list[str]


class Publish(Struct):
    version: int
    afresh: bool = False
    """As a full copy, in place of all that is on the shelf."""


class Published(Struct):
    version: int
    bytes: int
    """What all ranks wrote. 0 if the version was on the shelf already."""


class Rest(Struct):
    """Frees the GPUs until the next message that needs them."""


class Resting(Struct):
    pass


# Carries the objective to the learner's processes, which may be on machines that lack the user's files.


def pack_objective(objective: Objective) -> bytes:
    names = {getattr(part.code, "func", part.code).__module__ or "" for part in (objective.loss, *objective.weights)}
    own = [sys.modules.get(name) for name in names if not name.startswith("rollwright.")]
    with ExitStack() as stack:
        for module in filter(inspect.ismodule, own):
            name = module.__name__
            if (
                name not in cloudpickle.list_registry_pickle_by_value()
                and name.split(".")[0] not in packages_distributions()
            ):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            packed = pickling.dumps(objective)
        except Exception as error:
            raise SettingsError(
                f"`loss` and `loss_weights` run in the learner's process, but cannot be sent there: {error}. "
                "Let them use no open file, lock or connection from outside their own bodies."
            ) from None
    return packed


def unpack_objective(packed: bytes | None) -> Objective:
    try:
        objective: Objective = pickle.loads(packed) if packed else Objective()
    except ImportError as error:
        raise SettingsError(
            f"The learner cannot load `loss` or `loss_weights`: {error}. Keep their code in one file, or install "
            "what they import where the learner runs."
        ) from None
    return objective
