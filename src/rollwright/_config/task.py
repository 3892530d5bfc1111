"""A task: an agent, its examples and its rewards."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from rollwright._records.episode import Example

Code = Callable[..., Any] | str
"""A function, or where to find one: "file.py:name"."""
Rewards = Code | Sequence[Code] | Mapping[str, Code]
Data = Iterable[Example] | str | os.PathLike[str] | Callable[[int], Example]


@dataclass(frozen=True)
class Task:
    """Something to learn. With no agent, an episode is one reply to `example["messages"]`."""

    name: str
    agent: Code | None = None
    _: KW_ONLY
    data: Data
    eval_data: Data | None = None
    reward: Rewards | None = None
    group_reward: Rewards | None = None
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    weight: float = 1.0
    max_tokens: int = 1024
    max_context: int | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 600.0
    pool: str | None = None
