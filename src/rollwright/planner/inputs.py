"""The tables of a plan's file, and a model's size from its config. GB are 1e9 bytes."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean, pstdev
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rollwright.config.validation import Table
from rollwright.types.errors import SettingsError
from rollwright.utils.hub import ADAPTER_CONFIG
from rollwright.utils.model_source import named_base

_MAX_AMOUNT = 1e7

USUAL_CONTEXT = 32768
_MAX_CONFIG_BYTES = 1 << 24
_FIX = "Give the size instead, as a [model] table with `parameters = 8e9`."


@dataclass(frozen=True)
class Spread:
    """A quantity that varies: one number, a log-normal's mean and sd, or a list of values that are equally likely."""

    mean: float
    sd: float = 0.0
    values: tuple[float, ...] = ()

    @classmethod
    def parse(cls, given: Any) -> "Spread":
        match given:
            case Spread():
                return given
            case [_, *_] if all(map(_is_amount, given)):
                return cls(fmean(given), pstdev(given), tuple(given))
            case {"mean": mean, "sd": sd, **rest} if not rest and _is_amount(mean) and _is_amount(sd):
                return cls(mean, sd if mean else 0.0)
            case int() | float() if _is_amount(given):
                return cls(given)
        raise ValueError(f"must be a number from 0 to {_MAX_AMOUNT:.0f}, a list of them, or {{mean = 10, sd = 5}}")

    def drawer(self) -> Callable[[Random], float]:
        """A function that draws one value."""
        mean, values = self.mean, self.values
        if not self.sd:
            return lambda _: mean
        if values:
            return lambda random: values[int(random.random() * len(values))]
        sigma = math.sqrt(2 * (math.log(math.hypot(mean, self.sd)) - math.log(mean)))
        mu = math.log(mean) - sigma**2 / 2
        return lambda random: math.exp(random.gauss(mu, sigma))


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _MAX_AMOUNT


Varying = Annotated[Spread, PlainValidator(Spread.parse)]


class Hardware(Table):
    """A kind of GPU. All figures are for one of them."""

    count: int = Field(ge=1, le=100_000, description="How many there are.")
    tflops: float = Field(ge=1e-3, le=1e9, description="Dense 16-bit TFLOP/s.")
    bandwidth_gb: float = Field(ge=1e-3, le=1e9, description="Memory bandwidth, in GB/s.")
    memory_gb: float = Field(ge=1e-3, le=1e6, description="Memory, in GB.")
    price: float = Field(default=1.0, gt=0, le=1e9, description="For an hour.")
    per_node: int = Field(default=8, ge=1, le=1024, description="How many of them share `link_gb`.")
    link_gb: float = Field(default=200.0, ge=1e-3, description="GB/s one way, within a node.")
    network_gb: float = Field(default=25.0, ge=1e-3, description="GB/s one way, to other nodes.")
    flops_efficiency: float = Field(default=0.5, ge=1e-3, le=1, description="The share of `tflops` that is reached.")
    bandwidth_efficiency: float = Field(default=0.7, ge=1e-3, le=1, description="The same for `bandwidth_gb`.")


class Model(Table):
    parameters: float = Field(ge=1e3, le=1e14, description="The number of weights, such as 8e9.")
    active_parameters: float | None = Field(default=None, ge=1, description="Those that a token uses, in a mixture.")
    layers: int | None = Field(default=None, ge=1, le=10_000, description="Unset: usual for the size.")
    width: int | None = Field(default=None, ge=1, le=10**6, description="The hidden size. Unset: usual for the size.")
    heads: int | None = Field(default=None, ge=1, le=10**6, description="Unset: `width` over `head_size`.")
    kv_heads: int = Field(default=8, ge=1, le=10**6, description="The heads of keys and values.")
    head_size: int = Field(default=128, ge=1, le=10**6, description="The width of one head.")
    vocabulary: int = Field(default=150_000, ge=1, le=10**8, description="The number of token ids.")


class TaskShape(Table):
    name: str = Field(min_length=1, description="The task's name.")
    weight: float = Field(default=1.0, ge=1e-6, le=1e9, description="Tasks are drawn in proportion to this.")
    turns: Varying = Field(default=Spread(1), description="The replies in an episode.")
    prompt_tokens: Varying = Field(description="The first prompt, which a group shares.")
    preamble_tokens: int = Field(default=0, ge=0, description="How much of it all groups share.")
    observation_tokens: Varying = Field(default=Spread(0), description="What each later prompt adds.")
    reply_tokens: Varying = Field(description="The length of a reply.")
    overlap: float = Field(default=0.0, ge=0, le=1, description="The share of later tokens that a group repeats.")
    keeps_history: bool = Field(default=True, description="False if a turn does not see the earlier ones.")
    max_context: int = Field(default=USUAL_CONTEXT, ge=2, le=10**8, description="An episode ends at this length.")
    setup_seconds: Varying = Field(default=Spread(0), description="Before the first turn.")
    environment_seconds: Varying = Field(default=Spread(0), description="Between two turns.")
    reward_seconds: Varying = Field(default=Spread(0), description="After the last turn.")
    failures: float = Field(default=0.0, ge=0, le=0.5, description="The share of attempts that fail, and are retried.")
    flat_groups: float = Field(default=0.0, ge=0, le=1, description="The share of groups with equal rewards.")


class Batching(Table):
    """These mean what they mean in `train`."""

    groups_per_step: int = Field(default=8, ge=1, description="The number of examples in a step.")
    group_size: int = Field(default=8, ge=1, description="The number of episodes played on each example.")
    stragglers: Literal["wait", "abort"] = Field(default="wait", description="For a group that would pass `max_lag`.")
    spare_episodes: int = Field(default=0, ge=0, description="Extra episodes in each group.")
    spare_groups: int = Field(default=0, ge=0, description="Extra groups under way.")
    seed: int = Field(default=0, description="Seeds the modelled episodes.")


class PlanFile(Batching):
    tasks: list[TaskShape] = Field(min_length=1, max_length=32, description="One [[tasks]] table for each task.")
    hardware: dict[str, Hardware] = Field(default={}, max_length=4, description="One table for each kind of GPU.")
    model: Model | None = Field(default=None, description="Its size, or the folder that has its config.json.")
    optimizer: Literal["adamw", "muon"] = Field(default="adamw", description="For the learner's memory and time.")
    max_lag: list[Annotated[int, Field(ge=0, le=32, strict=True)]] = Field(
        default=[0, 1, 2], min_length=1, max_length=8, description="The bounds to try."
    )

    @property
    def weights(self) -> dict[str, float]:
        return {task.name: task.weight for task in self.tasks}


def model_size(model: str) -> dict[str, Any]:
    """The fields of `Model`, from a config.json. Nothing is downloaded.

    It holds for decoders that are laid out like Llama, with or without experts. Norms and biases are left out.
    """
    path = _config_path(model)
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
        return _size(config | config.get("text_config", {}))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. {_FIX}") from None
    except KeyError as error:
        raise SettingsError(f"{path} has no {error}, so the model's size cannot be told. {_FIX}") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise SettingsError(f"{path} is not a model's config.json. {_FIX}") from None


def _config_path(model: str) -> Path:
    """Of the model or, for an adapter, of its base."""
    path = Path(model)
    if path.is_absolute() and path.suffix == ".json":
        return path
    folder = _folder(model)
    if base := named_base(folder):
        folder = _folder(base.name, base.revision)
    return folder / "config.json"


def _folder(model: str, revision: str | None = None) -> Path:
    if Path(model).is_absolute():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", ADAPTER_CONFIG):
        with suppress(ValueError, OSError):
            if isinstance(cached := try_to_load_from_cache(model, file, revision=revision), str):
                return Path(cached).parent
    raise SettingsError(f"The model {model!r} is neither a folder nor one that has been downloaded. {_FIX}")


def _size(config: dict[str, Any]) -> dict[str, Any]:
    def first(*keys: str) -> int:
        """The value of the first key that is set. The last key is required."""
        for key in keys[:-1]:
            if config.get(key):
                return int(config[key])
        return int(config[keys[-1]])

    hidden = first("hidden_size")
    layers = first("num_hidden_layers")
    heads = first("num_attention_heads")
    head = int(config.get("head_dim") or hidden // heads)
    kv_heads = first("num_key_value_heads", "num_attention_heads")
    vocabulary = first("vocab_size")
    embeddings = vocabulary * hidden * (1 if config.get("tie_word_embeddings") else 2)
    outside_experts = embeddings + layers * 2 * hidden * (heads + kv_heads) * head
    expert = layers * 3 * hidden * first("moe_intermediate_size", "intermediate_size")
    experts = int(config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts") or 0)
    return {
        "parameters": outside_experts + expert * (experts or 1),
        "active_parameters": outside_experts + expert * (first("num_experts_per_tok") if experts else 1),
        "layers": layers,
        "width": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head,
        "vocabulary": vocabulary,
    }
