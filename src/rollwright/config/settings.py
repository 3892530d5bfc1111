"""Every setting of a run, and the checks that need no file to be read."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, InstanceOf, ValidationError

from rollwright.algorithms.components import Aggregation
from rollwright.config.findings import check_silence
from rollwright.config.optimizer import Lora, OptimizerSettings, parse_lora, parse_optimizer
from rollwright.config.pools import Pool, carry_images, check_pools
from rollwright.config.task import Task, imitates, is_function
from rollwright.config.unknown_keys import check_keys, check_task_keys, task_label
from rollwright.config.validation import Table, explain
from rollwright.types.errors import SettingsError
from rollwright.types.turn import TokenFilter
from rollwright.utils.checks import brief
from rollwright.utils.hub import is_clearly_path
from rollwright.utils.model_source import ModelSource, pin_model

Precision = Literal["fp32", "bf16", "fp16"]


class Settings(Table):
    """Each description goes into error messages and docs/settings.md, where what follows "Unset:" is the default."""

    model: str = Field(
        min_length=1,
        description="A model or LoRA adapter: a folder written by save_pretrained, or a Hugging Face name.",
    )
    tasks: list[InstanceOf[Task]] = Field(min_length=1, description="What to learn: one or more tasks.")
    out: Path = Field(description="The run's folder: new, empty, or that of a run to resume.")
    steps: int | None = Field(
        default=None, ge=1, description="The number of steps. Tasks are drawn in proportion to their `weight`."
    )
    epochs: int | None = Field(
        default=None, ge=1, description="How often each example is trained on. Unset: 1, without `steps`."
    )
    groups_per_step: int = Field(default=8, ge=1, description="The number of examples in a step.")
    group_size: int = Field(default=8, ge=1, description="The number of episodes played on each example.")
    max_lag: int = Field(default=1, ge=0, description="How many steps old a trained token may be. 0 is on-policy.")
    stragglers: Literal["wait", "abort"] = Field(
        default="wait", description="What happens to a group that would pass `max_lag`."
    )
    spare_episodes: int = Field(default=0, ge=0, description="Extra episodes in each group. The slowest are cancelled.")
    spare_groups: int = Field(
        default=0, ge=0, description="Extra groups under way. The slowest are cancelled and played again."
    )
    lr: float | None = Field(default=None, ge=0, description="The learning rate. Unset: 1e-6, or 1e-5 with LoRA.")
    optimizer: OptimizerSettings = Field(
        default=OptimizerSettings(), description="The optimizer's name, or a table with its options. Unset: AdamW."
    )
    warmup_steps: int = Field(default=0, ge=0, description="Step `s` of these `w` steps gets `s/w` of `lr`.")
    lr_decay: Literal["none", "linear", "cosine"] = Field(
        default="none", description="How the learning rate falls towards 0 over the steps after the warm-up."
    )
    seed: int = Field(default=0, description="Seeds the order of the examples, the episodes and the sampling.")
    temperature: float = Field(default=1.0, gt=0, description="The sampling temperature in training.")
    top_k: int | None = Field(
        default=None,
        ge=2,
        description="How many of the likeliest tokens are sampled from. Unset: all, or 1,024 with `top_p` or `min_p`.",
    )
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Only the likeliest tokens, up to this much probability, are sampled from."
    )
    min_p: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="A token needs this share of the likeliest one's probability to be sampled.",
    )
    selection: Any = Field(default=None, description="Which example comes next, and how many episodes it gets.")
    group_filter: Any = Field(default=None, description="Which groups are trained on. Others make way for new ones.")
    shaping: Any = Field(default=None, description="Changes to the rewards that only the gradient sees.")
    advantage: Any = Field(default="grpo", description="How rewards become advantages.")
    replay: Any = Field(default=None, description="What a step trains on besides, or in place of, its fresh groups.")
    loss: Any = Field(default="dppo", description="The policy loss.")
    loss_weights: Any = Field(default=None, description="Importance weights and masks on each token's loss.")
    aggregation: Aggregation | None = Field(
        default=None, description="How the tokens' losses become one. Unset: the loss's own."
    )
    kl: float = Field(default=0.0, ge=0, description="The weight of a KL term to the initial weights.")
    entropy_bonus: float = Field(default=0.0, ge=0, description="The weight of each token's entropy, as a bonus.")
    minibatches: int = Field(
        default=1, ge=1, description="The optimizer updates that a step's groups are shared among."
    )
    passes: int = Field(default=1, ge=1, description="How often a step goes through its minibatches.")
    lora: Lora | None = Field(
        default=None,
        description="The rank of a LoRA adapter, or a table of `rank`, `alpha` and `targets`. Unset: full fine-tuning.",
    )
    precision: Precision | None = Field(
        default=None, description="The type of the arithmetic. Unset: fp32 on a CPU, bf16 on CUDA."
    )
    trust_remote_code: bool = Field(default=False, description="Whether Python code that comes with `model` may run.")
    image_args: dict[str, Any] = Field(
        default_factory=dict,
        description="Settings of a vision model's image processor, such as `do_image_splitting` or `max_pixels`.",
    )
    train_vision: bool = Field(default=False, description="Whether a vision model's tower and connector train too.")
    micro_batch_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Tree tokens in one pass of the learner. Unset: 512 on a CPU, up to 8192 on CUDA.",
    )
    activation_checkpointing: bool | None = Field(
        default=None, description="Saves memory by recomputing activations. Unset: on for CUDA only."
    )
    compile: bool | None = Field(
        default=None,
        description="Whether kernels and layers are compiled for this machine. Unset: where the run repays it.",
    )
    cache_tokens: int | None = Field(
        default=None,
        ge=2,
        description="The size of the sampler's key-value cache, which caps the context. Unset: by the free memory.",
    )
    eval_every: int | None = Field(
        default=None, ge=1, description="Steps between evaluations. Unset: only before the first and after the last."
    )
    eval_samples: int = Field(default=1, ge=1, description="The number of episodes played on each held-out example.")
    eval_temperature: float | None = Field(
        default=None, ge=0, description="The sampling temperature in evaluation. 0 is greedy. Unset: as in training."
    )
    eval_top_k: int | None = Field(
        default=None, ge=0, description="`top_k` in evaluation. 0 keeps all tokens. Unset: as in training."
    )
    eval_top_p: float | None = Field(
        default=None, gt=0, le=1, description="`top_p` in evaluation. Unset: as in training."
    )
    eval_min_p: float | None = Field(
        default=None, ge=0, le=1, description="`min_p` in evaluation. Unset: as in training."
    )
    keep_best: bool = Field(default=False, description="Whether the model with the best held-out reward is kept.")
    patience: int | None = Field(
        default=None,
        ge=1,
        description="The run ends after this many evaluations with no better held-out reward. Unset: never.",
    )
    callbacks: Any = Field(default=None, description="Functions that are called after each step and evaluation.")
    checkpoint_every: int | None = Field(
        default=None, ge=1, description="Steps between checkpoints. Unset: one every ten minutes."
    )
    keep_checkpoints: int = Field(default=2, ge=1, description="How many of the newest checkpoints are kept.")
    keep_detail: int | None = Field(
        default=None, ge=1, description="How many of the newest steps keep their episodes' turns. Unset: all."
    )
    runtime: Literal["local", "ray"] = Field(default="local", description="Where the workers live.")
    pools: dict[str, Pool] = Field(
        default_factory=dict, description="Named pools of samplers, learners, agent workers and reward workers."
    )
    weight_store: Literal["folder", "ray"] | None = Field(
        default=None, description="How weights reach sampler pools. Unset: `ray` on Ray, else `folder`."
    )
    trackers: list[Literal["tensorboard", "wandb"]] = Field(
        default_factory=list, description="Where else the metrics and the settings are sent."
    )
    silence: list[str] = Field(
        default_factory=list,
        description='Kinds of finding that are not reported, each for all tasks or as "KIND/TASK".',
    )

    @property
    def token_filter(self) -> TokenFilter | None:
        return TokenFilter(top_k=self.top_k, top_p=self.top_p, min_p=self.min_p).if_active()

    @property
    def held_out_token_filter(self) -> TokenFilter | None:
        return TokenFilter(
            top_k=self.top_k if self.eval_top_k is None else self.eval_top_k or None,
            top_p=self.top_p if self.eval_top_p is None else self.eval_top_p,
            min_p=self.min_p if self.eval_min_p is None else self.eval_min_p,
        ).if_active()

    @property
    def held_out_temperature(self) -> float:
        return self.temperature if self.eval_temperature is None else self.eval_temperature


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Checks the settings, and leaves exactly one of `steps` and `epochs` set."""
    values = dict(values)
    check_keys(values)
    if "tasks" in values:
        values["tasks"] = parse_tasks(values["tasks"])
    values["optimizer"], values["lora"] = parse_optimizer(values.get("optimizer")), parse_lora(values.get("lora"))
    if isinstance(values.get("model"), str | os.PathLike):
        values["model"] = _locate_model(values["model"])
    if isinstance(values.get("out"), str | os.PathLike):
        values["out"] = _locate_out(values["out"])
    if values.get("steps") is None and values.get("epochs") is None:
        values["epochs"] = 1
    if is_supervised(values.get("loss")):
        values.setdefault("group_size", 1)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise SettingsError(explain(error, Settings, Pool)) from None
    _validate_together(settings)
    return settings


def parse_tasks(tasks: object) -> list[Task]:
    if isinstance(tasks, Task | Mapping):
        tasks = [tasks]
    if not isinstance(tasks, Sequence) or isinstance(tasks, str) or not tasks:
        raise SettingsError(
            f"`tasks` must hold at least one task, but it is {brief(tasks)}. "
            "Give a list of Task objects, or [[tasks]] tables in a config file."
        )
    return [_parse_task(task, index) for index, task in enumerate(tasks)]


def _parse_task(task: object, index: int) -> Task:
    if isinstance(task, Task):
        return task
    if not isinstance(task, Mapping):
        raise SettingsError(f"`tasks.{index}` must be a Task or a dict of its fields, but it is {brief(task)}.")
    label = task_label(task, index)
    check_task_keys(task, label)
    for key, example in (("name", '"qa"'), ("data", '"train.jsonl"')):
        if key not in task:
            raise SettingsError(f"{label} has no `{key}`. Add one, such as {key} = {example}.")
    return Task(**task)


def is_supervised(loss: object) -> bool:
    """Whether the setting `loss`, as the user gave it, asks for a warm start."""
    return (loss.get("name") if isinstance(loss, Mapping) else loss) == "supervised"


def model_source(settings: Settings) -> ModelSource:
    """`model`, with what the other settings say of how it is loaded. Every worker of a run gets the same."""
    source = pin_model(settings.model)
    text_only = source.text_only or not carry_images(settings.pools)
    return source.with_fields(trust_remote_code=settings.trust_remote_code, text_only=text_only)


def _locate_model(model: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return os.path.abspath(path)
    if isinstance(model, str) and not is_clearly_path(model) and not os.path.exists(path):
        return model
    cause = "is a file" if os.path.exists(path) else "does not exist"
    raise SettingsError(
        f"The model folder {os.path.abspath(path)} {cause}. "
        'Set `model` to a folder written by save_pretrained, or to a Hugging Face name such as "owner/name".'
    )


def _locate_out(out: str | os.PathLike[str]) -> Path:
    if not os.fspath(out).strip():
        raise SettingsError('`out` is empty. Set it to a new folder for the run, such as "runs/first".')
    return Path(os.path.abspath(os.path.expanduser(out)))


def _validate_together(settings: Settings) -> None:
    if settings.steps is not None and settings.epochs is not None:
        raise SettingsError("Both `steps` and `epochs` are set, and each gives the length of the run. Keep only one.")
    for name, count in Counter(task.name for task in settings.tasks).items():
        if count > 1:
            raise SettingsError(f"{count} tasks are named {name!r}. Give each task its own `name`.")
    if settings.weight_store == "ray" and settings.runtime != "ray":
        raise SettingsError('`weight_store` is "ray", which needs `runtime` to be "ray". Change one of them.')
    _validate_warm_start(settings)
    check_silence(settings.silence, [task.name for task in settings.tasks])
    check_pools(settings.pools, settings.tasks, settings.runtime)
    for task in settings.tasks:
        if settings.epochs is not None and is_function(task.data):
            raise SettingsError(
                f"Task {task.name!r}: `data` is a function, so it has no end and cannot be counted in `epochs`. "
                "Set `steps` instead."
            )


def _validate_warm_start(settings: Settings) -> None:
    """Tasks that imitate and the "supervised" loss go only with each other."""
    supervised = is_supervised(settings.loss)
    for task in settings.tasks:
        label = f"Task {task.name!r}"
        if imitates(task) and not supervised:
            raise SettingsError(
                f"{label} imitates: its replies are given, so there is nothing to evaluate or to reinforce. "
                'Train it in a run of its own, with loss = "supervised".'
            )
        if supervised and not imitates(task):
            raise SettingsError(
                f'{label} samples its replies, and the "supervised" loss would teach all of them, good or bad. '
                'Give it the agent "imitate", or choose another `loss`.'
            )
        if imitates(task) and task.eval_data is not None:
            raise SettingsError(
                f"{label} imitates, so it samples nothing that `eval_data` could score. Remove it, and `evaluate` "
                "the trained model or a checkpoint on a task that has a reward."
            )
        if imitates(task) and (task.reward or task.group_reward or task.reward_weights):
            raise SettingsError(
                f"{label} imitates every example alike, so rewards have no effect. Remove them, and filter the data."
            )
    for key, only in (("group_size", 1), ("spare_episodes", 0)):
        value = getattr(settings, key)
        if supervised and value != only:
            raise SettingsError(
                f'`{key}` is {value}, but under the "supervised" loss every episode would be the same. Remove it.'
            )
