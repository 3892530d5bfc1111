"""The trained weights on their way out of a learner: to the samplers, and as the final model."""

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from rollwright.learner.learner import Learner
from rollwright.model.loading import sampling_dtype
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import local
from rollwright.model.saving import TrainedChat, save_model


def export_model(learner: Learner, source: str, path: Path, adapter_path: Path, chat: TrainedChat | None) -> None:
    """Writes the final model, unless the run learned nothing."""
    learner.check_learned()
    save_model(learner.policy_model, source, path, adapter_path, chat)


def weights_to_publish(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of the trained weights, as whole tensors in the sampler's precision.

    All ranks call this together. Reading the result needs no other rank.
    """
    share = own_share(learner.policy_model)
    if learner.process_group.size == 1:
        return share
    # A rank that stopped to compress a tensor would hold up the others' gathering.
    waiting = deque((name, tensor.cpu()) for name, tensor in share)
    return (waiting.popleft() for _ in range(len(waiting)))


def own_share(policy_model: PolicyModel) -> Iterator[tuple[str, Tensor]]:
    """Gathers the share as it is read, so all ranks must read it to its end."""
    weights, process_group = policy_model.trainable(), policy_model.process_group
    owner_of = _owners(weights, process_group.size)
    for name, weight in weights.items():
        rows = local(weight).to(sampling_dtype(weight, policy_model.dtype))
        whole = process_group.collect(rows, len(weight), owner_of[name])
        if whole is not None:
            yield name, whole


def _owners(weights: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """The same at each version, so that a rank's share has deltas. The largest go first, each to the emptiest rank."""
    loads = [0] * ranks
    owner_of = {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owner_of[name] = loads.index(min(loads))
        loads[owner_of[name]] += weights[name].numel()
    return owner_of
