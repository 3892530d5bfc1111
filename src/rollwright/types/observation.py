"""What the diagnosis reads besides metrics. These may hold text, and are journalled."""

from msgspec import Struct

from rollwright.types.episode import Split


class RunPlan(Struct, tag="Plan"):
    """What a start sets out to do."""

    steps: int


class Commonest(Struct, array_like=True):
    """How often something happened, and its commonest cause."""

    total: int = 0
    cause: str = ""
    with_cause: int = 0


class AnswerGroup(Struct, array_like=True, gc=False):
    """How one group fared with its task's commonest answer."""

    prompt: int
    """A checksum, which tells examples apart as the model sees them."""
    same: int
    """How many of its episodes gave that answer."""
    best: float | None
    """The highest reward among those."""
    others: list[float]
    """The rewards of the other episodes."""


class CommonAnswer(Struct):
    text: str
    key: int
    """A checksum of the answer in its normal form, and of the work that led to it."""
    groups: list[AnswerGroup]


class TaskSummary(Struct, kw_only=True, omit_defaults=True):
    """A task's episodes that have finished since the last step, or in one evaluation."""

    finished: int = 0
    playing: int = 0
    examples: int = 0
    """How many groups the scored episodes are from."""
    scored: int = 0
    """Those that did not fail, and have their reward."""
    rewards: tuple[float, float, float] | None = None
    """Their lowest, mean and highest."""
    tokens: float = 0.0
    """The mean that an episode sampled."""
    cut_off: int = 0
    """Episodes with a reply that was cut off."""
    truncated: int = 0
    unparsed: int = 0
    """Episodes that ended on a tool call that could not be parsed."""
    ending: str = ""
    """How the last reply of the latest scored episode ends."""
    failures: Commonest | None = None
    retries: Commonest | None = None
    groups: int = 0
    rejected: int = 0
    answer: CommonAnswer | None = None
    """Only at the end of a step, and only if most episodes gave it."""


class Observation(Struct, kw_only=True, tag=True):
    """Made during a long wait, and at the end of a step."""

    split: Split
    step: int
    """The one that is open, or that is being evaluated."""
    seconds: float
    """Since the last step, or since the start."""
    waiting_for: str | None = None
    """None at the end of a step."""
    tasks: dict[str, TaskSummary]
