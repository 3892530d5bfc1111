"""A step: what goes into it, what the learner reports of it, and where it leaves the run."""

from pathlib import Path

from msgspec import Struct

from rollwright._records.episode import Metrics


class StepResult(Struct, frozen=True):
    metrics: Metrics
    advantages: dict[str, list[float | None]]
    """For each episode that the step trained on, by id: one value per turn, None where `train` was off."""
    notes: list[str] = []
    busy: list[tuple[float, float]] = []
    """When the learner was computing, in Unix time."""
    fault: str | None = None
    """Why the run must stop after this step, which changed no weights."""


class DiskPlan(Struct, frozen=True, kw_only=True):
    """What the rest of a run is sure to write."""

    checkpoints_path: Path
    model_path: Path
    checkpoints: int
    keep: int


class Batch(Struct, frozen=True, kw_only=True):
    """What a step is made of. It is journalled before the update, so that the step can only ever be this one."""

    step: int
    lr: float
    groups: list[str]
    numbers: list[int]
    """Each group's place in the stream of examples."""


class Position(Struct, frozen=True, kw_only=True):
    """Where a run stands in its data: it has trained on the examples numbered below `reached`, but for `passed`."""

    step: int = 0
    reached: int = 0
    passed: tuple[int, ...] = ()
    """Examples that later ones overtook."""

    def after(self, batch: Batch) -> "Position":
        reached = max(self.reached, max(batch.numbers) + 1)
        passed = {*self.passed, *range(self.reached, reached)}.difference(batch.numbers)
        return Position(step=batch.step, reached=reached, passed=tuple(sorted(passed)))
