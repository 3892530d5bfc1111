"""Rewrites the tables of settings.md from the code. `make docs` runs it. The prose around them is written by hand."""

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.config.optimizer import LoraSettings, OptimizerSettings
from rollwright.config.pools import ONLY_FOR, Pool
from rollwright.config.settings import Settings
from rollwright.config.task import Code, Data, Rewards, Task
from rollwright.config.validation import Table

PAGE = Path(__file__).with_name("settings.md")

# What the page adds to a description. Error messages quote those, so they are short and have no links.
RUN_NOTES = {
    "tasks": "Each is a [`Task`](#fields-of-a-task) or a dict of its fields. One alone needs no list",
    "out": "See [runs](runs.md) and [resuming](faults.md#resuming)",
    "epochs": "`weight` then only sets the order. Not with `steps`, nor with `data` that is a function",
    "group_size": "At least 2 under an advantage that compares them, as the default does. "
    "In a [warm start](warm-start.md) the default is 1",
    "stragglers": "See [stragglers](faults.md#stragglers)",
    "optimizer": "Its keys are [below](#keys-of-optimizer-and-lora). See [optimizers](optimizers.md)",
    "temperature": "This and the next three are in [sampling](sampling.md)",
    "selection": "Uniform by default. This and the next eleven are in [algorithms](algorithms.md)",
    "loss": '`"supervised"` is for a [warm start](warm-start.md)',
    "kl": "Without `lora`, the learner then holds a frozen copy of them",
    "minibatches": "At most `groups_per_step`",
    "lora": "Its keys are [below](#keys-of-optimizer-and-lora)",
    "precision": "Master weights are always fp32",
    "image_args": "They replace [the model's own](vision.md#tokens)",
    "train_vision": "Not with `lora`",
    "micro_batch_tokens": "Longer sequences are cut, with the same gradient. It is halved when memory runs out",
    "cache_tokens": "Recurrent states get as much memory again. By default it is [sized by the free memory](memory.md)",
    "eval_every": "Tasks with `eval_data` are always evaluated before the first step and after the last",
    "checkpoint_every": "See [checkpoints](runs.md#checkpoints)",
    "runtime": "See [clusters](clusters.md)",
    "pools": "Their keys are [below](#keys-of-a-pool)",
    "weight_store": "They go through Ray's object store, or a hidden folder in `out`: see [weights](weights.md)",
    "trackers": "See [trackers](runs.md#trackers)",
}
TASK_NOTES = {
    "agent": 'Async or plain, with the same results as `reward`. Or [`"imitate"`](warm-start.md)',
    "data": "See [data](data.md)",
    "columns": 'As in `{ messages = "q", target = "gold" }`: see [naming columns](data.md#naming-columns)',
    "reward": 'Or the name of a [built-in](rewards.md), such as `"math"`',
    "memory": "See [memory](agents.md#memory)",
    "timeout": "Each reward function has as long again, and is then killed",
    "retries": "See [faults](faults.md)",
    "pool": "See [pools](pools.md)",
}
POOL_NOTES = {
    "backend": "See [vLLM and SGLang](engines.md) and [Serve](remote-rewards.md)",
    "replicas": "See [the sharded learner](sharded-learner.md). For Ray Serve, the most that it scales to",
    "gpus": "More than 1 is a server's tensor parallelism",
    "cpus": "By default, local samplers and ranks split the cores",
    "labels": "The local runtime ignores them",
    "fallback": "It is of the same kind, and also runs as a pool of its own. "
    "A learner's or a Serve pool's is chosen only at the start",
    "takes_turns": "See [sharing GPUs](pools.md#sharing-gpus)",
    "memory_gb": "Its children count too",
}

_TYPES = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    Code: "function",
    Rewards: "function, list or dict",
    Data: "examples",
    str | Sequence[str]: "text or list",
    dict: "dict",
    Mapping: "dict",
    list: "list",
    tuple: "list",
    OptimizerSettings: "name or dict",
    LoraSettings: "dict",
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
# Of the keys whose values are checked by code of their own.
_UNTYPED = {"callbacks": "function or list", "name": "text or function", "targets": "text or list"}


def render(page: str) -> str:
    """The page, with a fresh table after each marker."""
    tables = {
        "Settings": _table(_model_fields(Settings), RUN_NOTES),
        "OptimizerSettings": _table(_model_fields(OptimizerSettings), {}),
        "LoraSettings": _table(_model_fields(LoraSettings), {}),
        "Task": _table(_task_fields(), TASK_NOTES),
        "Pool": _table(_model_fields(Pool), POOL_NOTES),
    }
    for name, table in tables.items():
        marker = f"<!-- `make docs` writes this table from {name}. -->\n\n"
        before, found, after = page.partition(marker)
        if not found:
            raise ValueError(f"{PAGE.name} has lost the line {marker.strip()}")
        page = before + marker + table + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def _table(fields: Iterator[tuple[str, str, str, str]], notes: dict[str, str]) -> str:
    rows = {}
    for key, kind, default, description in fields:
        meaning, _, unset = description.partition(" Unset: ")
        cells = (f"`{key}`", kind, unset.removesuffix(".") or default, f"{meaning} {notes.get(key, '')}".rstrip(". "))
        rows[key] = f"| {' | '.join(cells)} |\n"
    if gone := notes.keys() - rows.keys():
        raise ValueError(f"There are notes on {sorted(gone)}, which are not settings.")
    return "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows.values())


def _model_fields(table: type[Table]) -> Iterator[tuple[str, str, str, str]]:
    for key, field in table.model_fields.items():
        if key in BUILT_INS:
            kind = f"{_choices(BUILT_INS[key])}, or your own"
        else:
            kind = _UNTYPED.get(key) or _type(field.annotation)
        bounds = [
            f"{sign} {getattr(bound, name)}"
            for bound in field.metadata
            for name, sign in _BOUNDS.items()
            if hasattr(bound, name)
        ]
        kind = f"{kind} {' and '.join(bounds)}".rstrip()
        default = "required" if field.is_required() else _value(field.get_default(call_default_factory=True))
        only = f"For {' and '.join(ONLY_FOR[key])} pools only. " if table is Pool and key in ONLY_FOR else ""
        yield key, kind, default, only + field.description


def _task_fields() -> Iterator[tuple[str, str, str, str]]:
    # Python keeps no docstrings of attributes, so they are read from the source.
    (definition,) = ast.parse(inspect.getsource(Task)).body
    descriptions = {
        field.target.id: text.value.value
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    for field in dataclasses.fields(Task):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        shown = "required" if default is dataclasses.MISSING else _value(default)
        yield field.name, _type(field.type), shown, descriptions[field.name]


def _type(annotation: object) -> str:
    for known, words in _TYPES.items():
        if annotation in (known, known | None):
            return words
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return _choices(arguments)
    if origin in (Union, UnionType):
        return " or ".join(_type(each) for each in arguments if each is not NoneType)
    if origin is list and get_origin(arguments[0]) is Literal:
        return f"list of {_type(arguments[0])}"
    return _TYPES[origin]


def _choices(names: Sequence[str]) -> str:
    return ", ".join(map(_value, names))


def _value(value: object) -> str:
    if isinstance(value, OptimizerSettings):
        return _value(value.name)
    if value in (None, [], {}):
        return ""
    return f"`{json.dumps(value)}`" if isinstance(value, str | bool) else f"{value:g}"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
