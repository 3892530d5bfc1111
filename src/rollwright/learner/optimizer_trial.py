"""Tries an optimizer at start, on small tensors with the names of the model's weights.

That finds mistakes before any weight is loaded, and tells what no optimizer declares: how large its state is, whether
a checkpoint holds all of it, and whether it may be given one weight at a time.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollwright.learner.optimizer import COMMON, Optimizer
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.model.loading import default_device
from rollwright.types.errors import RunError, SettingsError

_STEPS = 4
_LR = 1e-2
# Large enough for optimizers that quantise or factor only large matrices.
_SIDE = 96
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class OptimizerTraits:
    state_bytes: int
    separable: bool = True
    """Whether each weight's update depends only on that weight's gradient and state."""


def check_optimizer(
    factory: OptimizerFactory, weights: Mapping[str, Tensor], *, ranks: int = 1, offload: bool = False
) -> OptimizerTraits:
    """Only the weights' shapes are read. Raises `SettingsError` if the optimizer cannot work in such a learner."""
    settings = factory.settings
    sizes = {name: weight.numel() for name, weight in weights.items()}
    traits = OptimizerTraits(sum((4 if name in factory.matrices else 8) * size for name, size in sizes.items()))
    if not weights or not (settings.is_own or settings.args):
        return traits
    with torch.random.fork_rng(devices=[] if default_device().type == "cpu" else [torch.cuda.current_device()]):
        try:
            bytes_each, separable = _try(replace(factory, settings=settings.model_copy(update={"clip": 0})), weights)
        except RunError as error:
            raise SettingsError(
                f"{error}\nIt is called with groups of weights, `lr`, those of `betas`, `eps` and `weight_decay` that "
                "are set, and `args`. Then `step()` is called, with no closure."
            ) from None
    if not separable and (ranks > 1 or offload):
        raise SettingsError(
            f"`optimizer` {settings.label!r} updates a weight by what it knows of the others, so it must be given all "
            "at once. A learner with several `replicas`, or with `offload`, gives it one at a time. Use a learner "
            "with neither, or another optimizer."
        )
    if settings.name == "muon":
        return traits
    return OptimizerTraits(bytes_each * sum(sizes.values()), separable)


def _try(factory: OptimizerFactory, weights: Mapping[str, Tensor]) -> tuple[int, bool]:
    """The bytes of state for each value, rounded down, and whether it is separable."""
    one_of_each = {re.sub(r"\d+", "", name): name for name in weights}.values()
    start = {name: 0.02 * _random(_small(weights[name]), seed) for seed, name in enumerate(one_of_each)}
    label = f"`optimizer` {factory.settings.label!r}"

    unbroken = _TrialRun(factory, start)
    unbroken.train(range(_STEPS // 2))
    try:
        outlines = unbroken.optimizer.outlines()
    except TypeError as error:
        raise SettingsError(f"{label} cannot be saved. {error} Choose another optimizer.") from None
    resumed = _TrialRun(factory, unbroken.weights)
    resumed.optimizer.restore(unbroken.optimizer.moments().items(), outlines)
    for run in (unbroken, resumed):
        run.train(range(_STEPS // 2, _STEPS))
    if not _same_updates(unbroken, resumed, start):
        raise SettingsError(
            f"{label} goes on differently from a checkpoint, so the run could not be resumed. Keep all that it "
            "remembers in `self.state` or in its groups."
        )

    singly = _TrialRun(factory, start, offload=True)
    singly.train(range(_STEPS))
    state_bytes = sum(moment.nbytes for moment in unbroken.optimizer.moments().values())
    # What it keeps in common may matter only later, as a count of the steps to some event does.
    separable = COMMON not in outlines and _same_updates(unbroken, singly, start)
    return state_bytes // sum(weight.numel() for weight in start.values()), separable


class _TrialRun:
    def __init__(self, factory: OptimizerFactory, start: Mapping[str, Tensor], *, offload: bool = False) -> None:
        self.weights = {name: weight.clone() for name, weight in start.items()}
        self.optimizer = Optimizer(self.weights, factory=factory, offload=offload)

    def train(self, steps: range) -> None:
        for step in steps:
            for number, weight in enumerate(self.weights.values()):
                # Their sizes vary, or else a norm over all weights would be the same as one weight's.
                weight.grad = 0.1 ** ((step + number) % 3) * _random(weight.shape, 1000 * (step + 1) + number)
            torch.manual_seed(step)  # It may round at random.
            self.optimizer.update(_LR, 1)


def _same_updates(one: _TrialRun, other: _TrialRun, start: Mapping[str, Tensor]) -> bool:
    return not any(
        (weight - other.weights[name]).norm() > _TOLERANCE * (weight - start[name]).norm()
        for name, weight in one.weights.items()
    )


def _small(weight: Tensor) -> torch.Size:
    stacked, matrix = weight.shape[:-2], weight.shape[-2:]
    return torch.Size([*(min(size, 2) for size in stacked), *(min(size, _SIDE) for size in matrix)])


def _random(shape: torch.Size, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(default_device())
