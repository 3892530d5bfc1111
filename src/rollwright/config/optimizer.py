"""The tables `optimizer` and `lora`: how the weights change, and which of them do."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError, field_validator

from rollwright.config.importing import resolve_function
from rollwright.config.task import split_reference
from rollwright.config.validation import Table, demand_of
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, suggest

ALL_LINEAR = "all-linear"
BUILT_IN_OPTIMIZERS = ("adamw", "muon")

# Keys that users of torch, transformers, verl and peft would put in these tables.
_MEANT = {
    "optimizer.lr": "lr",
    "optimizer.learning_rate": "lr",
    "optimizer.beta1": "optimizer.betas",
    "optimizer.beta2": "optimizer.betas",
    "optimizer.epsilon": "optimizer.eps",
    "optimizer.max_grad_norm": "optimizer.clip",
    "optimizer.grad_clip": "optimizer.clip",
    "optimizer.clip_grad": "optimizer.clip",
    "lora.r": "lora.rank",
    "lora.lora_alpha": "lora.alpha",
    "lora.target_modules": "lora.targets",
}

_AnyTable = TypeVar("_AnyTable", bound=Table)
_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Table):
    """An optimizer of the user's own is given only the keys that are set, so it keeps its own defaults."""

    name: Any = Field(
        default="adamw",
        description='"adamw", "muon", or your own: a torch optimizer, a function that makes one, or "file.py:name".',
    )
    betas: tuple[_Beta, _Beta] | None = Field(default=None, description="Adam's two decay rates. Unset: [0.9, 0.95].")
    eps: float | None = Field(default=None, gt=0, description="Added to Adam's denominator. Unset: 1e-8.")
    weight_decay: float | None = Field(default=None, ge=0, description="Decoupled weight decay. Unset: 0.")
    decay_all: bool = Field(default=False, description="Whether biases and norms decay too.")
    clip: float = Field(default=1.0, ge=0, description="The most that the gradient's norm may be. 0 turns this off.")
    args: dict[str, Any] = Field(default_factory=dict, description="More keyword arguments for the optimizer.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if hasattr(name, "param_groups"):
            raise ValueError("must be an optimizer's class and not an instance, since the weights load in a worker")
        if isinstance(name, str) and name.lower() in BUILT_IN_OPTIMIZERS:
            return name.lower()
        if not callable(name) and not split_reference(name):
            raise ValueError("must name an optimizer")
        return name

    @property
    def is_own(self) -> bool:
        return self.name not in BUILT_IN_OPTIMIZERS

    @property
    def label(self) -> str:
        """Its name, without the file that it is in."""
        if isinstance(self.name, str):
            return self.name.rpartition(":")[2]
        return str(getattr(getattr(self.name, "func", self.name), "__name__", type(self.name).__name__))

    @property
    def identity(self) -> str:
        """What its state depends on, and so must stay the same at a resume."""
        args = json.dumps(self.args, sort_keys=True, skipkeys=True, default=lambda value: type(value).__name__)
        return f"{self.label} {args}" if self.args else self.label

    @property
    def options(self) -> dict[str, Any]:
        """Those of the table's keys that are set, and that torch's optimizers take."""
        given = {"betas": self.betas, "eps": self.eps, "weight_decay": self.weight_decay}
        return {key: value for key, value in given.items() if value is not None}

    def load_own(self) -> Callable[..., Any] | None:
        """The user's class or function. This imports its file."""
        if not self.is_own:
            return None
        return resolve_function(self.name, "`optimizer`") if isinstance(self.name, str) else self.name


class LoraSettings(Table):
    rank: int = Field(ge=1, description="The rank of the LoRA adapter.")
    # A fixed alpha keeps the best learning rate nearly the same at every rank.
    alpha: float = Field(default=32.0, gt=0, description="The adapter's output is scaled by `alpha / rank`.")
    targets: Any = Field(
        default=ALL_LINEAR,
        description='The layers that get an adapter: a list of names, a regular expression, or "all-linear".',
    )

    @field_validator("targets")
    @classmethod
    def _check_targets(cls, targets: Any) -> str | list[str]:
        if isinstance(targets, str) and targets:
            try:
                re.compile(targets)
            except re.error as error:
                raise ValueError(f"must be a list or a regular expression ({error})") from None
            return ALL_LINEAR if targets.lower() == ALL_LINEAR else targets
        is_list = isinstance(targets, list | tuple | set | frozenset)
        if not is_list or not targets or not all(isinstance(name, str) and name for name in targets):
            raise ValueError("must be some text, or a list of names")
        names = sorted(set(targets))
        return ALL_LINEAR if names == [ALL_LINEAR] else names

    @classmethod
    def of(cls, lora: "Lora") -> "LoraSettings":
        return cls(rank=lora) if isinstance(lora, int) else lora


Lora = int | LoraSettings
"""A rank alone stands for the table with the default `alpha` and `targets`."""


def parse_optimizer(value: object) -> OptimizerSettings:
    if value is None:
        return OptimizerSettings()
    optimizer = _parse_table(OptimizerSettings, "optimizer", value, "name")
    if "lr" in optimizer.args:
        raise SettingsError("`optimizer.args` has `lr`, which is a setting of the run. Move it out of `optimizer`.")
    for key in sorted(optimizer.args.keys() & {"betas", "eps", "weight_decay"}):
        # Muon has an epsilon of its own, and a user's optimizer may want another type, as Adafactor does.
        is_separate = key == "eps" and optimizer.name == "muon"
        if not is_separate and (key in optimizer.options or not optimizer.is_own):
            raise SettingsError(f"`optimizer.args` has `{key}`. Remove it there, and set `optimizer.{key}`.")
    if inspect.iscoroutinefunction(optimizer.name):
        raise SettingsError("`optimizer` is async. Make it a plain function.")
    return optimizer


def parse_lora(value: object) -> Lora | None:
    """A table that says no more than its rank becomes that rank, so that both spellings are the same run."""
    if value is None:
        return None
    lora = _parse_table(LoraSettings, "lora", value, "rank")
    return lora.rank if lora == LoraSettings(rank=lora.rank) else lora


def _parse_table(table: type[_AnyTable], setting: str, value: object, bare_key: str) -> _AnyTable:
    """A value that is no table is that of `bare_key`."""
    if isinstance(value, table):
        return value
    values = dict(value) if isinstance(value, Mapping) else {bare_key: value}
    for key in values:
        if key not in table.model_fields:
            raise SettingsError(f"Unknown setting `{setting}.{key}`. {_hint(table, setting, str(key))}")
    try:
        return table.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = str(problem["loc"][0])
    label = f"{setting}.{key}" if isinstance(value, Mapping) else setting
    meaning = f"({table.model_fields[key].description})"
    if key not in values:
        raise SettingsError(f"`{label}` is missing. Set it. {meaning}")
    demand = "must be two numbers from 0 to below 1" if key == "betas" else demand_of(problem)
    raise SettingsError(f"`{label}` {demand}, but it is {brief(values[key])}. {meaning}")


def _hint(table: type[Table], setting: str, key: str) -> str:
    if meant := _MEANT.get(f"{setting}.{key}"):
        return f"Did you mean `{meant}`?"
    hint = suggest(key, table.model_fields)
    if table is OptimizerSettings:
        return f"{hint} Other options of the optimizer go in `optimizer.args`."
    if "dropout" in key:
        return "There is no dropout: the learner must compute the probabilities that were sampled from. Remove it."
    return hint
