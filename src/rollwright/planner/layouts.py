"""The ways in which hardware can be divided between the learner and sampler pools."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from rollwright.planner.costs import Cluster, ModelledPool, Roofline
from rollwright.planner.inputs import Hardware, Model
from rollwright.types.errors import SettingsError

_PARTS_USED = (1, 2, 4)
"""All of each kind, a half or a quarter: a smaller cluster is slower, but often cheaper for a step."""


class Samplers(NamedTuple):
    kind: str
    replicas: int
    gpus: int
    """Of each replica."""


@dataclass(frozen=True)
class Layout:
    learner: str
    """The kind of its GPUs."""
    ranks: int
    samplers: tuple[Samplers, ...]
    takes_turns: bool = False
    pins: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def gpus(self) -> dict[str, int]:
        used = {kind: replicas * gpus for kind, replicas, gpus in self.samplers}
        return used | {self.learner: self.ranks + used.get(self.learner, 0) * (not self.takes_turns)}


class Allocation:
    def __init__(self, hardware: Mapping[str, Hardware], model: Model, context: int) -> None:
        self.hardware, self._context = hardware, context
        self.rooflines = {kind: Roofline(model, gpu) for kind, gpu in hardware.items()}
        self._sizes = {kind: roofline.tensor_parallel_sizes(context) for kind, roofline in self.rooflines.items()}

    def layouts(self) -> list[Layout]:
        if layouts := list(dict.fromkeys([*self._apart(), *self._taking_turns()])):
            return layouts
        if not any(self._sizes.values()):
            cause = f"no node's GPUs hold a sampler's weights and the cache for {self._context} tokens"
        else:
            needs = (
                f"{self.rooflines[kind].learner_bytes(gpu.count, self._context) / 1e9:.3g} GB "
                f"on each of {gpu.count} {kind}, where {self.rooflines[kind].memory / 1e9:.3g} GB can be used"
                for kind, gpu in self.hardware.items()
            )
            cause = f"a learner and a sampler do not both fit. The learner alone would need {', or '.join(needs)}"
        raise SettingsError(
            f"There is no plan: {cause}. Add GPUs or memory, lower the tasks' `max_context`, or take a smaller model."
        )

    def cluster(self, layout: Layout) -> Cluster:
        pools = {kind: ModelledPool(count, self.rooflines[kind].sampler(gpus)) for kind, count, gpus in layout.samplers}
        learner = self.rooflines[layout.learner].learner(layout.ranks)
        return Cluster(
            learner=learner, pools=pools, pins=layout.pins, devices="turns" if layout.takes_turns else "apart"
        )

    def price(self, layout: Layout) -> float:
        """For an hour."""
        return sum(count * self.hardware[kind].price for kind, count in layout.gpus.items())

    def _apart(self) -> Iterator[Layout]:
        usable = [kind for kind, sizes in self._sizes.items() if sizes]
        choices = [usable, *([kind] for kind in usable)]
        for learner, part, kinds in product(self.hardware, _PARTS_USED, choices):
            for ranks, doublings in product(self._ranks(learner, self.hardware[learner].count // part), range(4)):
                samplers = []
                for kind in kinds:
                    free = self.hardware[kind].count // part - ranks * (kind == learner)
                    if sizes := [gpus for gpus in self._sizes[kind][: doublings + 1] if gpus <= free]:
                        samplers.append(Samplers(kind, free // sizes[-1], sizes[-1]))
                if samplers:
                    yield Layout(learner, ranks, tuple(samplers))

    def _taking_turns(self) -> Iterator[Layout]:
        """On one machine only, since Ray gives each worker GPUs of its own."""
        for (kind, gpu), part in product(self.hardware.items(), _PARTS_USED):
            count = gpu.count // part
            if 0 < count <= gpu.per_node and self.rooflines[kind].learner_fits(count, self._context):
                for gpus in (gpus for gpus in self._sizes[kind] if gpus <= count):
                    yield Layout(kind, count, (Samplers(kind, count // gpus, gpus),), takes_turns=True)

    def _ranks(self, kind: str, most: int) -> list[int]:
        """In steps of about 1.4 times, and in whole nodes beyond one."""
        node = self.hardware[kind].per_node
        counts = {factor << power for power in range(most.bit_length()) for factor in (1, 3)} | {most, most * 7 // 8}
        rounded = {count if count <= node else count // node * node for count in counts if 0 < count <= most}
        return [ranks for ranks in sorted(rounded) if self.rooflines[kind].learner_fits(ranks, self._context)]
