"""The base of all tables of settings, and error messages for what pydantic finds in them."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from rollwright.utils.checks import brief, closest, suggest

# What other trainers call our settings, where the spelling gives no clue.
_ELSEWHERE = {
    "batch_size": "groups_per_step",
    "beta": "kl",
    "dataset": "data",
    "entropy_coef": "entropy_bonus",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "activation_checkpointing",
    "torch_compile": "compile",
    "kl_coef": "kl",
    "learning_rate": "lr",
    "lora_r": "lora",
    "lora_rank": "lora",
    "loss_type": "loss",
    "max_completion_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_steps": "steps",
    "model_name": "model",
    "model_name_or_path": "model",
    "num_generations": "group_size",
    "num_iterations": "passes",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "reward_funcs": "reward",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "train_dataset": "data",
}
_DEMANDS = {
    "bool": "must be true or false",
    "dict": "must be a dict (a table in TOML)",
    "finite": "must be a finite number",
    "float": "must be a number",
    "int": "must be a whole number",
    "model": "must be a dict (a table in TOML)",
    "path": "must be a path",
    "string": "must be some text",
}


class Table(BaseModel):
    """A frozen table of settings that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_bool(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read lora=True as rank 1.
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and field.annotation not in (bool, bool | None):
            raise ValueError("cannot be true or false")
        return value


def unknown_key(key: str, known: Collection[str], task_keys: Collection[str] = ()) -> str:
    meant = _ELSEWHERE.get(key) or closest(key, [*known, *task_keys])
    if meant in known:
        return f"Unknown setting `{key}`. Did you mean `{meant}`?"
    if meant in task_keys:
        return f"Unknown setting `{key}`. Set `{meant}` on a task; on the command line that is tasks.NAME.{meant}=..."
    return f"Unknown setting `{key}`. docs/settings.md lists those that there are."


def explain(error: ValidationError, settings: type[BaseModel], pool: type[BaseModel]) -> str:
    """One line for each bad setting."""
    lines = []
    for problem in error.errors():
        path = problem["loc"]
        key = ".".join(map(str, path))
        fields = pool.model_fields if len(path) == 3 else settings.model_fields
        if problem["type"] == "extra_forbidden":
            lines.append(f"Unknown setting `{key}`. {suggest(str(path[-1]), fields)}")
            continue
        field = fields.get(str(path[-1])) if len(path) != 2 else None
        meaning = f" ({field.description})" if field else ""
        if problem["type"] == "missing":
            lines.append(f"`{key}` is missing. Set it.{meaning}")
        else:
            given = problem["input"]
            may_hold_key = path[:1] == ("pools",) and (len(path) < 3 or path[2] in ("url", "engine_args"))
            shown = f"of type {type(given).__name__}" if may_hold_key else brief(given)
            lines.append(f"`{key}` {demand_of(problem)}, but it is {shown}.{meaning}")
    return "\n".join(lines)


def demand_of(problem: Mapping[str, Any]) -> str:
    """What pydantic wanted of a value, as the predicate of a sentence."""
    context = problem.get("ctx", {})
    match problem["type"]:
        case "greater_than":
            return f"must be above {context['gt']:g}"
        case "greater_than_equal":
            return f"must be at least {context['ge']:g}"
        case "literal_error":
            return f"must be {context['expected']}"
        case "value_error":
            return str(context["error"])
        case kind:
            return _DEMANDS.get(kind.partition("_")[0], "needs another value")
