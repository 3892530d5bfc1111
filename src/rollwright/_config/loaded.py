"""A task after its code has been imported and its data read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollwright._records.episode import Example


@dataclass(frozen=True, kw_only=True)
class TaskCode:
    """What a worker needs to play and score a task's episodes."""

    name: str
    agent: Callable[..., Any] | None = None
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    group_rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    max_tokens: int = 1024
    max_context: int | None = None
    max_calls: int = 1000
    chat_template: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 600.0
    retries: int = 0


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """What the training loop needs to choose a task's examples."""

    name: str
    train: Sequence[Example] | Callable[[int], Example]
    held_out: Sequence[Example] | Callable[[int], Example] = ()
    left_out: frozenset[int] = frozenset()
    """The indices of the held-out examples that are not scored, since they are trained on."""
    weight: float = 1.0
    notes: tuple[str, ...] = ()
    """What the user should be told about the examples, such as duplicates."""
