"""Finds the components of the algorithm that the settings name, and refuses combinations that cannot work."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rollwright.algorithms.advantages import imitation
from rollwright.algorithms.algorithm import BUILT_INS, Algorithm, Objective
from rollwright.algorithms.components import Component, RunInfo
from rollwright.algorithms.replay import RolloutReplay
from rollwright.algorithms.selection import HOOKS, Selection, Vade, hooks_of
from rollwright.config.importing import resolve_function
from rollwright.config.settings import Settings
from rollwright.config.task import Task, is_function, split_reference
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, suggest

BuiltIns = Mapping[str, Callable[..., Any]]

# The values of `scope` that each component may declare.
_SCOPES = {
    "selection": ("group",),
    "group_filter": ("group",),
    "shaping": ("group",),
    "advantage": ("group", "batch"),
    "replay": ("batch",),
    "loss": ("token", "episode", "batch"),
    "loss_weights": ("token", "episode", "batch"),
}


def load_algorithm(settings: Settings) -> Algorithm:
    run = RunInfo(
        seed=settings.seed,
        groups_per_step=settings.groups_per_step,
        group_size=settings.group_size,
        max_tokens={task.name: task.max_tokens for task in settings.tasks},
        reward_weights={task.name: task.reward_weights for task in settings.tasks},
    )
    components = {key: load_components(key, getattr(settings, key), built_ins) for key, built_ins in BUILT_INS.items()}
    for key in ("advantage", "loss", "replay"):
        if len(components[key]) > 1:
            raise SettingsError(f"`{key}` is a list of {len(components[key])} parts, but a run has only one. Keep one.")
        if not components[key] and key != "replay":
            raise SettingsError(f"`{key}` is empty. Leave it out for the default.")
    _validate(settings, components, run)
    (advantage,), (loss,) = components["advantage"], components["loss"]
    objective = Objective(
        loss=loss,
        weights=components["loss_weights"],
        kl=settings.kl,
        entropy_bonus=settings.entropy_bonus,
        aggregation=settings.aggregation or loss.traits.aggregation or "token_mean",
        critic=advantage.options if advantage.traits.critic else None,
        run=run,
    )
    algorithm = Algorithm(
        selection=components["selection"],
        filters=components["group_filter"],
        shaping=components["shaping"],
        advantage=Component("imitation", imitation) if loss.traits.supervised else advantage,
        replay=next(iter(components["replay"]), None),
        minibatches=settings.minibatches,
        passes=settings.passes,
        objective=objective,
        run=run,
    )
    if settings.keep_detail and (readers := readers_of_all_turns(algorithm, settings.tasks)):
        raise SettingsError(
            "`keep_detail` removes the turns of old episodes, but a resumed run rebuilds the state of "
            f"{' and '.join(readers)} from every episode since the first step. Leave out `keep_detail`. A component "
            "of your own that keeps no state can be a plain function instead."
        )
    return algorithm


def readers_of_all_turns(algorithm: Algorithm, tasks: Sequence[Task]) -> list[str]:
    """What rebuilds its state, at a resume, from episodes however old, and may read their turns to do so."""
    # The built-in one reads only scores. A subclass of it may read anything.
    observers = [each for each in algorithm.selection if "observe" in hooks_of(each) and each.code is not Vade]
    readers = [f"the `selection` {each.name!r}" for each in observers]
    readers += [f"the `{key}` {each.name!r}" for key, each in _keeping_state(algorithm) if _steps_held(each) is None]
    return readers + [f"the `memory` of task {task.name!r}" for task in tasks if task.memory is not None]


def look_back(algorithm: Algorithm) -> int | None:
    """How many earlier steps' episodes a step's updates can depend on. None if there is no bound."""
    held = [_steps_held(component) for _, component in _keeping_state(algorithm)]
    return None if None in held else max(filter(None, held), default=0)


def _keeping_state(algorithm: Algorithm) -> list[tuple[str, Component]]:
    settings = {"shaping": algorithm.shaping, "advantage": [algorithm.advantage], "replay": [algorithm.replay]}
    return [(key, each) for key, components in settings.items() for each in components if each and each.stateful]


def _steps_held(component: Component) -> int | None:
    # RoRecomp has a `max_age` too, but which episodes it still holds depends on all that it has done before.
    return int(component.options["max_age"]) if component.code is RolloutReplay else None


def load_components(key: str, value: object, built_ins: BuiltIns) -> tuple[Component, ...]:
    """Reads the setting `key`: a name, a function, "file.py:name", a table of one with its options, or a list."""
    if value is None:
        return ()
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(_load_component(key, each, built_ins) for each in values)


def _load_component(key: str, value: object, built_ins: BuiltIns) -> Component:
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
    return Component(name, code, _options(f"`{key}` {name!r}", code, options, built_in=code in built_ins.values()))


def _options(label: str, code: Any, given: dict[str, Any], *, built_in: bool) -> dict[str, Any]:
    """Options are keyword-only parameters. Those of built-in components are checked against their annotations."""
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


def _validate(settings: Settings, components: dict[str, tuple[Component, ...]], run: RunInfo) -> None:
    (advantage,), (loss,) = components["advantage"], components["loss"]
    for key in components:
        for component in components[key]:
            if reason := _fault(key, component, settings, run, supervised=loss.traits.supervised):
                raise SettingsError(f"`{key}` is {component.name!r}, but {reason}")
    _validate_selection(settings, components["selection"], components["group_filter"])
    correcting = [
        component.name for component in (loss, *components["loss_weights"]) if component.traits.corrects_sampler
    ]
    if len(correcting) > 1:
        raise SettingsError(
            f"Both {correcting[0]!r} and {correcting[1]!r} correct for the sampler's distribution, so it would be "
            "corrected twice. Keep one: importance weights go with the losses ppo, cispo and gspo."
        )
    for name, pool in settings.pools.items():
        if loss.traits.top_k and pool.backend in ("vllm", "sglang"):
            raise SettingsError(
                f"{loss.name!r} compares the sampler's likeliest tokens, which only the built-in sampler records, but "
                f'pool {name!r} has the `backend` "{pool.backend}". Use the loss dppo or dppo_kl, or that sampler.'
            )
    if settings.minibatches > settings.groups_per_step:
        raise SettingsError(
            f"`minibatches` is {settings.minibatches}, but a step has only {settings.groups_per_step} groups, and a "
            "group is never split. Lower it, or raise `groups_per_step`."
        )
    if advantage.traits.critic and components["replay"]:
        raise SettingsError(
            f"{advantage.name!r} fits a value head to the current policy, which `replay` would skew. Keep only one."
        )
    if loss.traits.supervised:
        unused = [key for key in components if components[key] and key not in ("advantage", "loss")]
        if advantage.name != "grpo":
            unused.append("advantage")
        if unused:
            raise SettingsError(
                f"`{unused[0]}` has no use under the {loss.name!r} loss, where nothing is sampled or scored. Remove it."
            )


def _fault(key: str, component: Component, settings: Settings, run: RunInfo, *, supervised: bool) -> str | None:
    """Why the component cannot serve under this key, as the end of a sentence."""
    traits = component.traits
    if traits.scope and traits.scope not in _SCOPES[key]:
        return f"it says that it needs a {traits.scope}, and here the choice is {' or '.join(_SCOPES[key])}."
    if key.startswith("loss") and component.stateful:
        return "a loss is called again for a step that is learned again, so it can keep no state. Make it a function."
    if traits.top_k and not (key == "loss" and type(component.options.get("k")) is int and component.options["k"] > 0):
        return "only a loss can compare the likeliest tokens, and it needs an option `k` of 1 or more."
    if inspect.isclass(component.code):
        if not component.takes(0):
            return "its `__init__` has positional parameters. Make them keyword-only."
        if key != "selection" and "__call__" not in dir(component.code):
            return "its instances cannot be called. Give it a `__call__` method."
    elif key != "selection" and not component.takes(1):
        return "it must take exactly one positional argument. Make its others keyword-only."
    if traits.compares_episodes and settings.group_size == 1 and not supervised:
        return (
            "`group_size` is 1. It compares the episodes of a group, so a lone episode teaches nothing. "
            "Set `group_size` to 2 or more."
        )
    return traits.validate(component.options, run) if traits.validate else None


def _validate_selection(settings: Settings, selection: Sequence[Component], filters: Sequence[Component]) -> None:
    for component in selection:
        if reason := _selection_fault(component) or _selection_conflict(hooks_of(component), settings):
            raise SettingsError(f"`selection` is {component.name!r}, but {reason}")
    pickers = [component.name for component in selection if "pick" in hooks_of(component)]
    if len(pickers) > 1:
        raise SettingsError(
            f"`selection` has {pickers[0]!r} and {pickers[1]!r}, which both pick the next example. Keep one."
        )
    for component in filters:
        label = f"`group_filter` is {component.name!r}, but"
        if component.stateful:
            raise SettingsError(
                f"{label} a resumed run does not ask a filter again, so it can keep no state. Make it a function."
            )
        if settings.epochs is not None:
            raise SettingsError(
                f"{label} an epoch trains on every example once, and a filter leaves some out. Set `steps` instead."
            )


def _selection_fault(component: Component) -> str | None:
    if not inspect.isclass(component.code):
        return None if component.takes(2) else "a function here must take (examples, rng) and return an index."
    if not issubclass(component.code, Selection):
        return "a class here must derive from `rollwright.algorithms.Selection`."
    return None if hooks_of(component) else f"it overrides none of {', '.join(HOOKS)}."


def _selection_conflict(hooks: set[str], settings: Settings) -> str | None:
    if "pick" in hooks and settings.epochs is not None:
        return "an epoch trains on every example once, which leaves it nothing to pick. Set `steps` instead."
    for task in settings.tasks:
        if "pick" in hooks and is_function(task.data):
            return f"task {task.name!r} generates its examples, so there is no list to pick from. Give it a list."
    if "size" in hooks and settings.spare_episodes:
        return "it sizes groups by their rewards, and `spare_episodes` would show it only the quickest. Keep only one."
    return None
