"""Checks `keep_best` and `patience`, and loads `callbacks`, before a run starts."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rollwright.config.importing import load_function, resolve_function
from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.orchestrator.life import CallbackEvent, Callbacks
from rollwright.store.run import Run
from rollwright.types.episode import Metrics
from rollwright.types.errors import SettingsError
from rollwright.types.life import EarlyEnd
from rollwright.utils.user_code import unused_name

_PARAMETERS = ("event", "metrics", "run")
_SHAPE = (
    'Write `def callback(event, metrics, run)`, where `event` is "step" or "evaluation", and return True from it to '
    "end the run."
)


def check_held_out(settings: Settings, data: Sequence[TaskData]) -> list[str]:
    """Returns what the user should be told."""
    wanted = [key for key in ("keep_best", "patience") if getattr(settings, key)]
    if wanted and not any(task.held_out for task in data):
        raise SettingsError(
            f"`{wanted[0]}` goes by the held-out reward, but no task has `eval_data`. Give a task some, or remove "
            f"`{wanted[0]}`."
        )
    if settings.patience and not settings.eval_every:
        raise SettingsError(
            "`patience` counts evaluations, but without `eval_every` there is none between the first step and the "
            "last. Set `eval_every`, or remove `patience`."
        )
    if settings.keep_best and not settings.eval_every:
        return ["Without `eval_every`, `keep_best` can choose only between the first model and the last."]
    return []


def load_callbacks(settings: Settings) -> Callbacks:
    given = settings.callbacks
    callbacks: dict[str, Callable[[CallbackEvent, Metrics], Any]] = {}
    for code in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        function = resolve_function(code, "A callback") if isinstance(code, str) else code
        inner = getattr(function, "func", function)
        name = getattr(inner, "__name__", type(inner).__name__)
        _check_callback(function, f"The callback {name!r}")
        callbacks[unused_name(name, callbacks)] = partial(_with_run, function, Run(settings.out))
    return callbacks


def how_to_go_on(end: EarlyEnd | None) -> str:
    if not end:
        return "raise `steps` or `epochs` to extend it"
    if end.cause == "patience":
        return "raise or remove `patience` to go on"
    return "remove that callback, or raise `steps` or `epochs`, to go on"


def _check_callback(function: Any, label: str) -> None:
    if hasattr(function, "on_step_end"):
        raise SettingsError(f"{label} is a TrainerCallback, which needs the Trainer of transformers. {_SHAPE}")
    if inspect.isclass(function):
        raise SettingsError(f"{label} is a class. Give an instance that can be called, or a function. {_SHAPE}")
    if not callable(function):
        raise SettingsError(f'{label} is neither a function nor "file.py:name". {_SHAPE}')
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        raise SettingsError(f"{label} is async. Make it a plain function.")
    load_function(function, label, _PARAMETERS)


def _with_run(function: Callable[..., object], run: Run, event: CallbackEvent, metrics: Metrics) -> object:
    return function(event, metrics, run)
