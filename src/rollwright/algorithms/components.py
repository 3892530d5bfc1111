"""What all components have in common: their options, and what they declare about themselves."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

Code = TypeVar("Code", bound=Callable[..., Any])
Scope = Literal["token", "episode", "group", "batch"]
Aggregation = Literal["token_mean", "episode_mean", "episode_sum", "fixed_length"]

_TRAITS = "_rollwright_traits"

# The ranges of the built-in components' options. Settings are checked against them.
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
# The bounds on a ratio lie on either side of 1, which is the ratio of an on-policy token.
Floor = Annotated[float, Field(ge=0, lt=1)]
Cap = Annotated[float, Field(ge=1)]


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """Given to a component that has a parameter named `run`.

    It leaves out the length of the run, since extending a run would then change the steps that it has had.
    """

    seed: int = 0
    groups_per_step: int = 8
    group_size: int = 8
    max_tokens: Mapping[str, int] = field(default_factory=dict)
    """By task."""
    reward_weights: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By task."""
    decode: Callable[[list[int]], str] | None = None
    """Token ids to text. None where there is no model, as in a plan."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a component declares about itself. The defaults are what is safe to assume of a user's function."""

    scope: Scope | None = None
    """How much it must see at once. None is the setting's default: a group, or for a loss the whole batch."""
    scope_for: Callable[[Mapping[str, Any]], Scope] | None = None
    """The scope, where it follows from the options."""
    compares_episodes: bool = False
    """It learns nothing from a group of one."""
    critic: bool = False
    """An advantage that gives each token's reward, which the learner's value head turns into advantages."""
    proportional: bool = False
    """A loss that has no gradient where the advantage is 0, so that those tokens need not be computed."""
    corrects_sampler: bool = False
    """It includes the importance ratio between the weights at the start of the step and the sampler's weights."""
    aggregation: Aggregation | None = None
    """The aggregation that a loss was published with, if that is not the token mean."""
    top_k: bool = False
    """A loss that compares the `k` likeliest tokens, where `k` is one of its options."""
    supervised: bool = False
    """A loss for replies that were given, and not sampled."""
    validate: Callable[[Mapping[str, Any], RunInfo], str | None] | None = None
    """Given its options and the run, returns what is wrong with them, or None."""


def declare(**traits: Any) -> Callable[[Code], Code]:
    """A decorator that sets some of a component's `Traits`."""

    def mark(code: Code) -> Code:
        setattr(code, _TRAITS, replace(traits_of(code), **traits))
        return code

    return mark


def needs(scope: Scope, *, top_k: bool = False) -> Callable[[Code], Code]:
    """Declares how much a component must see at once: "group" or "batch"; for a loss "token", "episode" or "batch".

    With `top_k`, a loss that has an option `k` is also given the sampler's `k` likeliest tokens.
    """
    if scope not in ("token", "episode", "group", "batch"):
        raise ValueError(f'`needs` takes "token", "episode", "group" or "batch", not {scope!r}.')
    return declare(scope=scope, top_k=top_k)


def traits_of(code: object) -> Traits:
    default = traits_of(code.func) if isinstance(code, partial) else Traits()
    traits: Traits = getattr(code, _TRAITS, default)
    return traits


@dataclass(frozen=True)
class Component:
    """A function, a class or an object, with its options."""

    name: str
    code: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def traits(self) -> Traits:
        traits = traits_of(self.code)
        return replace(traits, scope=traits.scope_for(self.options)) if traits.scope_for else traits

    @property
    def stateful(self) -> bool:
        return not inspect.isfunction(self.code.func if isinstance(self.code, partial) else self.code)

    def build(self, run: RunInfo) -> Any:
        """The callable, with its options bound. Each call gives a new one, with fresh state."""
        if inspect.isclass(self.code):
            return self.code(**self._keywords(run))
        return partial(deepcopy(self.code) if self.stateful else self.code, **self._keywords(run))

    def takes(self, count: int) -> bool:
        """Whether its code can be called with so many positional arguments, beside its options."""
        try:
            inspect.signature(self.code).bind(*[None] * count, **self._keywords(RunInfo()))
        except TypeError:
            return False
        return True

    def _keywords(self, run: RunInfo) -> dict[str, Any]:
        if "run" in inspect.signature(self.code).parameters:
            return {**self.options, "run": run}
        return dict(self.options)
