"""What a run that was stopped has left to go on from."""

from collections.abc import Mapping

from msgspec import Struct, field

from rollwright._records.episode import Episode
from rollwright._records.step import Batch, Position


class Waiting(Struct):
    """The journalled episodes of a group that is in no batch and no finished evaluation."""

    episodes: list[Episode] = field(default_factory=list)
    scored: bool = False
    """Whether the group was complete, and has had its group rewards."""
    size: int = 0
    """What it had grown to, if it had."""


class Pick(Struct, frozen=True):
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


class Past(Struct, kw_only=True):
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

    @property
    def decided(self) -> Position:
        """After the unfinished step, if there is one."""
        return self.position.after(self.unfinished[0]) if self.unfinished else self.position
