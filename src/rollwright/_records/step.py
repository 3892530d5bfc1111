"""What the learner reports of a step."""

from msgspec import Struct

from rollwright._records.episode import Metrics


class StepResult(Struct, frozen=True):
    metrics: Metrics
    advantages: dict[str, list[float | None]]
    """For each episode that the step trained on, by id: one value per turn, None where `train` was off."""
    notes: list[str] = []
