"""What is modelled: the machines' speeds, and what each episode does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollwright._records.episode import Cause, EpisodeJob


@dataclass(frozen=True, kw_only=True)
class Machines:
    samplers: int = 1
    slots: int = 256
    """The replies that a sampler works on at once. Others queue."""
    token_seconds: float = 0.0
    learn_token_seconds: float = 0.0
    update_seconds: float = 0.0
    sync_seconds: float = 0.0
    """From an update until a sampler has its weights."""
    save_seconds: float = 0.0
    start_seconds: float = 0.0
    answer_seconds: float = 0.0
    """How long the learner's answers take to reach the loop."""
    group_reward_seconds: float = 0.0
    shared_process: bool = False
    """The samplers lose their weights when the learner dies."""


@dataclass(frozen=True)
class Script:
    turns: Sequence[tuple[int, float]]
    """The tokens of each reply, and the seconds that the environment takes after it."""
    reward: float | None = 0.0
    """None is a failure after the last turn."""
    retryable: bool = False
    cause: Cause = "unavailable"
    """Of that failure."""


Workload = Callable[[EpisodeJob], Script]
