"""Any torch optimizer's state, as named tensors and an outline that JSON can hold.

A state is made of tensors, numbers, text and None, in dicts, lists and tuples. A tensor's name is its path in those.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Outline = Any
"""A state without its tensors. Whatever JSON would not give back as it was is a dict with one key, for its type."""


def map_tensors(state: Any, change: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A copy of the state's containers. `change` is given each tensor with its name."""
    if isinstance(state, Tensor):
        return change(path, state)
    if isinstance(state, dict):
        return {key: map_tensors(value, change, _join(path, key)) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map_tensors(value, change, _join(path, index)) for index, value in enumerate(state))
    return state


def tensors_in(state: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(state, found.setdefault)
    return found


def outline_of(state: Any) -> Outline:
    """Raises TypeError at what a checkpoint cannot hold."""
    if type(state) in (Tensor, torch.nn.Parameter):
        return {"tensor": None}
    if isinstance(state, dict):
        return {"dict": [[outline_of(key), outline_of(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: [outline_of(value) for value in state]}
    if isinstance(state, float):  # It may be infinite.
        return {"float": repr(float(state))}
    if state is None or isinstance(state, int | str):
        return state
    raise TypeError(f"Its state holds a {type(state).__name__}, and a checkpoint takes only tensors and plain values.")


def fill_outline(outline: Outline, tensors: Mapping[str, Tensor], path: str = "") -> Any:
    match outline:
        case {"tensor": _}:
            return tensors[path]
        case {"dict": pairs}:
            keyed = {fill_outline(key, {}): value for key, value in pairs}
            return {key: fill_outline(value, tensors, _join(path, key)) for key, value in keyed.items()}
        case {"list": values} | {"tuple": values}:
            filled = [fill_outline(value, tensors, _join(path, index)) for index, value in enumerate(values)]
            return filled if "list" in outline else tuple(filled)
        case {"float": text}:
            return float(text)
    return outline


def _join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


class CommonState:
    """What an optimizer keeps for all its weights together, such as a step count in a group or in an attribute.

    Only what has changed since it was made counts. The rest are its options, which a resume may set anew.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._initial = copy.deepcopy(self._values())

    def read(self) -> dict[str, dict[Any, Any]]:
        changed = {}
        for place, values in self._values().items():
            initial = self._initial.get(place, {})
            if new := {key: each for key, each in values.items() if key not in initial or _differ(initial[key], each)}:
                changed[place] = new
        return changed

    def write(self, changed: Mapping[str, dict[Any, Any]]) -> None:
        for place, values in changed.items():
            self._places()[place].update(values)

    def _places(self) -> dict[str, dict[Any, Any]]:
        groups = {f"group{number}": group for number, group in enumerate(self._optimizer.param_groups)}
        return {"attributes": vars(self._optimizer), "state": self._optimizer.state, **groups}

    def _values(self) -> dict[str, dict[Any, Any]]:
        return {
            place: {key: value for key, value in values.items() if _is_state(place, key, value)}
            for place, values in self._places().items()
        }


def _is_state(place: str, key: object, value: object) -> bool:
    if place == "attributes":  # The others are torch's own, or flags for work that is done once.
        return type(value) in (int, float, Tensor)
    return not isinstance(key, Tensor) and key not in ("params", "param_names", "lr") and not callable(value)


def _differ(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return not before.equal(now.to(before.device))
    return bool(tensors_in(before) or tensors_in(now) or before != now)
