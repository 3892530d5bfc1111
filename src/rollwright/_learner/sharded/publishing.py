"""Gives each rank a share of the trained weights, as whole tensors in the sampler's precision."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from rollwright._learner.team import Team, local
from rollwright._model.loading import sampling_dtype
from rollwright._model.network import Network


def owners(weights: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """The same at each version, so that a rank's part has deltas. The largest go first, each to the emptiest rank."""
    loads, owner_of = [0] * ranks, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owner_of[name] = owner = loads.index(min(loads))
        loads[owner] += weights[name].numel()
    return owner_of


def own_part(network: Network, team: Team) -> Iterator[tuple[str, Tensor]]:
    """All ranks must run this to its end."""
    weights = network.trainable()
    owner_of = owners(weights, team.size)
    for name, weight in weights.items():
        whole = team.collect(local(weight).to(sampling_dtype(weight, network.dtype)), len(weight), owner_of[name])
        if whole is not None:
            yield name, whole
