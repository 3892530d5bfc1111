"""What the driver and the learner service say to each other. The driver imports this, so it needs no torch."""

import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import cloudpickle
from msgspec import Struct

from rollwright.algorithms.algorithm import Objective
from rollwright.config.optimizer import OptimizerSettings
from rollwright.config.settings import Settings
from rollwright.types.episode import TrainEpisode
from rollwright.types.errors import SettingsError
from rollwright.types.life import HeldOutScore
from rollwright.types.step import DiskPlan
from rollwright.types.turn import Turn
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers import pickling
from rollwright.workers.worker import Service

LEARNER_WORKER = Service("learner", "rollwright.learner.service:serve", own_folder=True)

LEARNING = 1
"""The job id that a worker's heartbeat shows while the learner computes."""
OUT_OF_MEMORY = 86
"""The exit code of a rank whose micro-batch did not fit."""
PEER_LOST = 87
"""The exit code of a rank that lost another."""

TaskTemplate = tuple[str | None, Mapping[str, Any]]
"""A task's `chat_template` and, if it has one, its `template_args`."""


class RunFacts(Struct, frozen=True, kw_only=True):
    """What a learner must know of the run beyond its settings."""

    inherited: int = -1
    """The newest version that an earlier learner of this run had."""
    templates: tuple[TaskTemplate, ...] = ()
    disk: DiskPlan | None = None
    """To be checked against the free space, at the start of a run only."""
    episode_tokens: int = 2048
    """How long an episode is taken to be, for the memory plan."""


class LoadLearner(Struct):
    settings: Settings
    """Without the user's code."""
    rank: int
    ranks: int
    checkpoint: Path | None
    weight_store: WeightStoreSpec | None
    """None in the model worker, whose sampler is in the same process."""
    offload: bool = False
    takes_turns: bool = False
    shared: Path | None = None
    """A folder that the driver has made in `out`, and that every rank must see."""
    objective: bytes | None = None
    facts: RunFacts = RunFacts()


class Rendezvous(Struct):
    """From rank 0, if there are others, for the driver to pass on to them."""

    host: str
    location: int | str
    """A port, or a file."""


class LearnerLoaded(Struct):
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


class WriteBest(Struct):
    path: Path
    score: HeldOutScore


class Publish(Struct):
    version: int
    afresh: bool = False
    """As a full copy, in place of all that is in the weight store."""


class Published(Struct):
    version: int
    bytes: int
    """What all ranks wrote. 0 if the version was in the weight store already."""


class Rest(Struct):
    """Frees the GPUs until the next message that needs them."""


class Resting(Struct):
    pass


def pack_objective(objective: Objective) -> bytes:
    code = [component.code for component in (objective.loss, *objective.weights)]
    return _pack(objective, code, "`loss` and `loss_weights` run")


class PackedOptimizer:
    """The user's class or function, which only a process that calls it unpickles."""

    def __init__(self, code: Callable[..., Any], name: str) -> None:
        self.__name__, self._packed = name, _pack(code, [code], "`optimizer` runs")

    def __call__(self, *args: Any, **options: Any) -> Any:
        return pickle.loads(self._packed)(*args, **options)


def pack_optimizer(optimizer: OptimizerSettings) -> OptimizerSettings:
    """The setting as the workers get it."""
    own = optimizer.load_own()
    return optimizer.model_copy(update={"name": PackedOptimizer(own, optimizer.label)}) if own else optimizer


def _pack(value: object, code: Iterable[Any], what_runs: str) -> bytes:
    """Pickles the user's own modules by value, since the learner may be on a machine that lacks those files."""
    names = {getattr(each, "func", each).__module__ or "" for each in code}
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
            packed = pickling.dumps(value)
        except Exception as error:
            raise SettingsError(
                f"{what_runs} in the learner's process, but cannot be sent there: {error}. "
                "Use no open file, lock or connection from outside the function's own body."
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
