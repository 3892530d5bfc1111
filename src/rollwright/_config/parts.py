"""Reads the setting of one seam: a name, a function, "file.py:name", or a table of one of these and its options."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rollwright._algorithms.parts import Part
from rollwright._algorithms.selection import Selection
from rollwright._config.functions import resolve_function
from rollwright._config.task import split_reference
from rollwright._config.wording import brief, suggest
from rollwright._records.errors import SettingsError

BuiltIns = Mapping[str, Callable[..., Any]]


def load_parts(key: str, value: object, built_ins: BuiltIns) -> tuple[Part, ...]:
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(_load_part(key, each, built_ins) for each in values)


def _load_part(key: str, value: object, built_ins: BuiltIns) -> Part:
    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    code = options.pop("name", None)
    if isinstance(code, str) and split_reference(code):
        name, code = code.rpartition(":")[2], resolve_function(code, f"`{key}`")
    elif isinstance(code, str):
        if code not in built_ins:
            raise SettingsError(
                f"`{key}` is {code!r}, which is not built in. {suggest(code.lower(), built_ins)} "
                'Write a function of your own as "file.py:name".'
            )
        name, code = code, built_ins[code]
    elif isinstance(code, Selection):
        raise SettingsError(
            f"`{key}` is an instance of {type(code).__name__}, but each task needs one of its own. Give the class, or "
            "a table that has it as `name` beside its options."
        )
    elif callable(code):
        name = getattr(getattr(code, "func", code), "__name__", type(code).__name__)
    else:
        shown = f"a table of {brief(list(value))}" if isinstance(value, Mapping) else brief(value)  # It may hold a key.
        raise SettingsError(
            f'`{key}` is {shown}. It must be a name, a function, "file.py:name", or a table that has one of '
            f'these as `name` beside its options, such as {{"name": "{next(iter(built_ins))}"}}.'
        )
    if inspect.iscoroutinefunction(code) or inspect.isgeneratorfunction(code):
        raise SettingsError(f"`{key}` is {name!r}, which is async or a generator. Make it a plain function.")
    return Part(name, code, _options(f"`{key}` {name!r}", code, options, built_in=code in built_ins.values()))


def _options(label: str, code: Any, given: dict[str, Any], *, built_in: bool) -> dict[str, Any]:
    """Options are keyword-only parameters. Those of built-in parts are checked against their annotations."""
    parameters = inspect.signature(code).parameters.values() if hasattr(code, "__name__") else ()
    known = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name != "run"}
    for name in given.keys() - known.keys():
        hint = suggest(str(name), known) if known else "It has none: options are keyword-only parameters."
        raise SettingsError(f"{label} has no option `{name}`. {hint}")
    options = {name: given.get(name, parameter.default) for name, parameter in known.items()}
    for name, value in options.items():
        if value is inspect.Parameter.empty:
            raise SettingsError(f"{label} needs the option `{name}`. Give a table with both `name` and `{name}`.")
        if built_in and name in given:
            options[name] = _checked(f"{label}: `{name}`", value, known[name].annotation, code)
    return options


def _checked(label: str, value: object, annotation: Any, code: Any) -> Any:
    if isinstance(annotation, str):  # Not all of a signature can be evaluated: Tensor is not imported.
        annotation = eval(annotation, vars(sys.modules[code.__module__]))
    try:
        return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)).validate_python(value, strict=True)
    except ValidationError as error:
        raise SettingsError(f"{label} is {brief(value)}. {error.errors()[0]['msg']}.") from None
