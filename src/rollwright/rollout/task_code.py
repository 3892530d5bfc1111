"""Loads a task's agent and rewards: functions, "file.py:name", built-in names, and other trainers' reward functions."""

import functools
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from rollwright.config.foreign_rewards import ForeignReward, recognise
from rollwright.config.importing import Function, load_function, load_memory, resolve_function
from rollwright.config.task import (
    REWARDS_WITH_OPTIONS,
    Reward,
    Rewards,
    Task,
    TaskCode,
    imitates,
    is_model_folder,
    is_reward_table,
    split_reference,
)
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import suggest
from rollwright.utils.user_code import unused_name
from rollwright.workers import heartbeat

if TYPE_CHECKING:
    from rollwright.rewards.learned_reward import RewardModel

_BY_NAME = ("exact", "math", "unit_tests", "majority_vote")
_FOR_GROUPS = ("majority_vote",)


def load_code(task: Task) -> TaskCode:
    label = f"Task {task.name!r}"
    agent = _load_agent(task, f"{label}: `agent`")
    rewards = _load_rewards(task.reward, f"{label}: `reward`", "episode", taken={})
    group_rewards = _load_rewards(task.group_reward, f"{label}: `group_reward`", "episodes", taken=rewards)
    load_memory(task)  # The driver calls it, but a mistake in it should show at the start.
    functions = rewards | group_rewards
    # Another trainer's function goes where its signature belongs, whichever key it was given under.
    batched = {
        name
        for name, function in functions.items()
        if (function.is_batched if isinstance(function, ForeignReward) else name in group_rewards)
    }
    return TaskCode(
        name=task.name,
        agent=agent,
        rewards={name: function for name, function in functions.items() if name not in batched},
        group_rewards={name: function for name, function in functions.items() if name in batched},
        reward_weights=task.reward_weights,
        max_tokens=task.max_tokens,
        max_context=task.max_context,
        max_calls=task.max_calls,
        max_concurrent=task.max_concurrent,
        chat_template=task.chat_template,
        template_args=task.template_args,
        timeout=task.timeout,
        retries=task.retries,
    )


def _load_agent(task: Task, label: str) -> Function | None:
    if imitates(task):
        from rollwright.rollout.episode import imitate  # A reward worker has no other use for the chat format.

        return imitate
    return None if task.agent is None else load_function(task.agent, label, ("policy", "example"))


def reward_models(task: TaskCode) -> "dict[str, RewardModel]":
    """Those among its rewards, by the names of their parts."""
    return {name: function for name, function in task.rewards.items() if _is_reward_model(function)}


def load_reward_models(tasks: Iterable[TaskCode]) -> None:
    """In a reward worker, before its first job. A model that cannot be loaded then stops the run at its start."""
    for task in tasks:
        for model in reward_models(task).values():
            from rollwright.rewards.learned_reward import LOAD_SECONDS

            heartbeat.set_deadline(LOAD_SECONDS)
            model.load()


def named_rewards(rewards: Rewards | None, taken: Collection[str] = ()) -> dict[str, Reward]:
    """The parts of `reward` or `group_reward`. Those that the user has not named get names that are not `taken`."""
    if rewards is None:
        return {}
    if isinstance(rewards, Mapping) and not is_reward_table(rewards):
        return dict(rewards)
    named: dict[str, Reward] = {}
    is_list = isinstance(rewards, Sequence) and not isinstance(rewards, str) and not callable(rewards)
    for reward in cast(Sequence[Reward], rewards if is_list else [rewards]):
        named[unused_name(_name_of(reward), {*named, *taken})] = reward
    return named


def _load_rewards(
    rewards: Rewards | None, label: str, argument: str, taken: Mapping[str, Function]
) -> dict[str, Function]:
    named = named_rewards(rewards, taken)
    if clash := sorted(named.keys() & taken.keys()):
        raise SettingsError(f"{label} and `reward` both have a part named {clash[0]!r}. Rename one of them.")
    return {name: _load_reward(reward, name, f"{label} {name!r}", argument) for name, reward in named.items()}


def _load_reward(reward: Reward, name: str, label: str, argument: str) -> Function:
    if _is_folder(reward):
        reward = {"name": "reward_model", "model": Path(cast(str, reward))}
    if isinstance(reward, Mapping):
        options = dict(reward)
        return _built_in(options.pop("name"), options, label, argument)
    if isinstance(reward, str) and reward.isidentifier():
        return _built_in(reward, {}, label, argument)
    if isinstance(reward, str) and not split_reference(reward) and ".py" not in reward:
        # It is not looked up on the Hub, since it may as well be a mistyped path.
        raise SettingsError(
            f'{label} names no function, and no folder with a model. Write a function as "file.py:name", and a reward '
            f'model on the Hugging Face Hub as {{name = "reward_model", model = "{reward}"}} or, in Python, as '
            f'rollwright.rewards.reward_model("{reward}").'
        )
    function = resolve_function(reward, label) if isinstance(reward, str) else cast(Function, reward)
    built_ins = sys.modules.get("rollwright.rewards")
    for maker in REWARDS_WITH_OPTIONS:
        if built_ins and function is getattr(built_ins, maker):  # It has not been called, and so lacks its options.
            return _built_in(maker, {}, label, argument)
    if any(kind.__name__ == "PreTrainedModel" for kind in type(function).__mro__):
        raise SettingsError(
            f"{label} is a loaded model, but rewards are scored in other processes. Save it and its tokenizer with "
            'save_pretrained, and give rollwright.rewards.reward_model("FOLDER").'
        )
    if _is_reward_model(function) and argument != "episode":
        raise SettingsError(f"{label} scores one episode at a time. Give it as `reward`.")
    return recognise(function, name, label) or load_function(function, label, (argument,))


def _built_in(name: str, options: dict[str, Any], label: str, argument: str) -> Function:
    if name not in _BY_NAME + REWARDS_WITH_OPTIONS:
        raise SettingsError(
            f"{label} is not a built-in reward. {suggest(name, _BY_NAME + REWARDS_WITH_OPTIONS)} "
            'Write a function of your own as "file.py:name".'
        )
    if name in _FOR_GROUPS and argument == "episode":
        raise SettingsError(f"{label} compares the episodes of a group. Give it as `group_reward`.")
    if name not in _FOR_GROUPS and argument != "episode":
        raise SettingsError(f"{label} scores one episode at a time. Give it as `reward`.")
    from rollwright import rewards  # slow to import

    function: Function = getattr(rewards, name)
    return _with_options(function, options, label) if name in REWARDS_WITH_OPTIONS else function


def _with_options(make: Function, options: dict[str, Any], label: str) -> Function:
    known = inspect.signature(make).parameters
    for key in options:
        if key not in known:
            raise SettingsError(f"{label} has no option `{key}`. {suggest(str(key), known)}")
    needed = [key for key, parameter in known.items() if parameter.default is parameter.empty]
    if not options.keys() >= set(needed):
        table = ", ".join([f'name = "{make.__name__}"', *(f'{key} = "..."' for key in needed)])
        raise SettingsError(
            f"{label} needs options. Write it as {{{table}}} or, in Python, as rollwright.rewards.{make.__name__}(...)."
        )
    try:
        function: Function = make(**options)
    except SettingsError as error:
        raise SettingsError(f"{label}: {error}") from None
    return function


def _is_reward_model(function: object) -> "TypeGuard[RewardModel]":
    # Whoever holds one has imported the built-in rewards, which are slow to import.
    return isinstance(function, getattr(sys.modules.get("rollwright.rewards.learned_reward"), "RewardModel", ()))


def _is_folder(reward: Reward) -> bool:
    """Whether it is a model's folder, as TRL takes one. A plain word is always a built-in's name."""
    return isinstance(reward, os.PathLike) or (isinstance(reward, str) and "/" in reward and is_model_folder(reward))


def _name_of(reward: Reward) -> str:
    if _is_folder(reward):
        return "reward_model"
    if isinstance(reward, Mapping):
        return str(reward["name"])
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    if isinstance(reward, functools.partial):
        return _name_of(reward.func)
    name = str(getattr(reward, "__name__", type(reward).__name__))
    return "reward" if name == "<lambda>" else name
