"""A step: what goes into it, what the learner reports of it, and where it leaves the run."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from rollwright.types.episode import Episode, Metrics
from rollwright.types.life import EndRequest, ForkOrigin, HeldOutScore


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
    best_path: Path | None = None
    """If a best model is to be kept."""


class Batch(Struct, frozen=True, kw_only=True):
    """What a step is made of. It is journalled before the update, so that the step can only ever be this one."""

    step: int
    lr: float
    groups: list[str]
    numbers: list[int]
    """Each group's place in the stream of examples."""
    logged: Metrics = {}
    """What the selections and filters have logged since the batch before."""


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


class Waiting(Struct):
    """The journalled episodes of a group that is in no batch and no finished evaluation."""

    episodes: list[Episode] = field(default_factory=list)
    scored: bool = False
    """Whether the group was complete, and has had its group rewards."""
    size: int = 0
    """What it had grown to, if it had."""


class ExampleDraw(Struct, frozen=True):
    """The example that a slot got, in a run where that does not follow from the slot's number."""

    slot: int
    task: str
    key: int
    """The example's index, or the seed of a generated one."""


class RewardsSeen(Struct):
    """The extremes of 0 and all that a task has given, to which its failures are set."""

    lowest: float = 0.0
    parts: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and the highest value of each named part."""

    def add(self, reward: float, parts: Mapping[str, float]) -> None:
        self.lowest = min(self.lowest, reward)
        for name, value in parts.items():
            low, high = self.parts.get(name, (0.0, 0.0))
            self.parts[name] = min(low, value), max(high, value)


class ResumeState(Struct, kw_only=True):
    """What a run that was stopped has left to go on from."""

    position: Position = Position()
    """After the last step that has its metrics."""
    unfinished: tuple[Batch, list[list[Episode]]] | None = None
    """The step after that, with its groups, if it had been decided."""
    waiting: dict[str, Waiting] = field(default_factory=dict)
    """By the id of the group."""
    dropped: set[str] = field(default_factory=set)
    """The ids of groups that were given up or filtered, so that their slots are played under new ones."""
    filtered: set[str] = field(default_factory=set)
    """Those of them that a filter rejected."""
    evaluated: int | None = None
    """The step of the latest finished evaluation."""
    rewards_seen: dict[str, RewardsSeen] = field(default_factory=dict)
    """By task."""
    outdated: set[str] = field(default_factory=set)
    """The tasks whose code has changed since their waiting episodes were scored."""
    scores: list[HeldOutScore] = field(default_factory=list)
    """Of every evaluation or, in a fork, of its own."""
    kept: HeldOutScore | None = None
    """The one whose model is in best/."""
    end_request: EndRequest | None = None
    origin: ForkOrigin | None = None
    """In a fork that has started."""

    @property
    def decided(self) -> Position:
        """After the unfinished step, if there is one."""
        return self.position.after(self.unfinished[0]) if self.unfinished else self.position

    def start_fork(self, origin: ForkOrigin) -> None:
        self.origin = origin
        if origin.first >= self.position.reached:  # The fork has other data.
            self.position = Position(step=origin.step, reached=origin.first)
