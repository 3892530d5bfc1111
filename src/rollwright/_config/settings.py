"""Every setting of a run."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from rollwright._config.task import Task

Precision = Literal["fp32", "bf16", "fp16"]


class Pool(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["agent", "reward"]
    replicas: int = Field(default=1, ge=1)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    tasks: list[InstanceOf[Task]] = Field(min_length=1)
    out: Path
    steps: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    groups_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=1)
    max_lag: int = Field(default=1, ge=0)
    lr: float | None = Field(default=None, ge=0)
    warmup_steps: int = Field(default=0, ge=0)
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    seed: int = 0
    temperature: float = Field(default=1.0, gt=0)
    advantage: Literal["grpo"] = "grpo"
    loss: Literal["dppo"] = "dppo"
    lora: int | None = Field(default=None, ge=1)
    precision: Precision | None = None
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    activation_checkpointing: bool | None = None
    cache_tokens: int | None = Field(default=None, ge=2)
    eval_every: int | None = Field(default=None, ge=1)
    eval_samples: int = Field(default=1, ge=1)
    eval_temperature: float | None = Field(default=None, ge=0)
    checkpoint_every: int | None = Field(default=None, ge=1)
    runtime: Literal["local"] = "local"
    pools: dict[str, Pool] = Field(default_factory=dict)
