"""The base of all tables of settings, and error messages for what pydantic finds in them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from rollwright.utils.checks import brief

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


def explain(error: ValidationError, settings: type[BaseModel], pool: type[BaseModel]) -> str:
    """One line for each bad setting."""
    lines = []
    for problem in error.errors():
        path = problem["loc"]
        key = ".".join(map(str, path))
        fields = pool.model_fields if len(path) == 3 else settings.model_fields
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
        case "less_than":
            return f"must be below {context['lt']:g}"
        case "less_than_equal":
            return f"must be at most {context['le']:g}"
        case "literal_error":
            return f"must be {context['expected']}"
        case "value_error":
            return str(context["error"])
        case kind:
            return _DEMANDS.get(kind.partition("_")[0], "needs another value")
