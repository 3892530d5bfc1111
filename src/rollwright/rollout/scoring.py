"""Runs a task's reward functions. An episode that cannot be scored gets a cause, and no reward from here."""

import asyncio
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from rollwright.config.foreign_arguments import Decode, IdDecoder
from rollwright.config.foreign_rewards import ForeignReward
from rollwright.config.task import TaskCode
from rollwright.rollout.attempt import Attempt, Clock, cause_of, current, may_pass
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode_log import EpisodeLog
from rollwright.rollout.parsing import MARKUP
from rollwright.types.episode import GROUP_OUTPUT, MAX_REWARD, Cause, Episode
from rollwright.types.request import ChatSpec, Endpoint
from rollwright.utils.user_code import reward_parts, user_traceback


class _Unscored(Exception):
    """The message is the episode's reason."""

    def __init__(self, reason: str, cause: Cause = "error") -> None:
        super().__init__(reason)
        self.cause = cause


def decoder(model: ChatSpec | Endpoint) -> Decode | None:
    """Gives other trainers' functions a reply exactly as it was written. Ours never make it load the tokenizer."""
    if isinstance(model, Endpoint):
        return None
    chat = functools.cache(lambda: ChatFormat(model))
    return IdDecoder(
        reply=lambda ids: chat().codec.decode(ids, keep=MARKUP),
        verbatim=lambda ids: chat().codec.decode(ids, keep=chat().codec.added),
        keeps_reasoning_apart=lambda: set(chat().format.layout.tags) <= set(MARKUP),
    )


async def score(episode: Episode, task: TaskCode, decode: Decode | None = None) -> Episode:
    """If the task has group rewards, the total stays provisional until `score_group`."""
    log = EpisodeLog()
    for name, function in task.rewards.items():
        if scorable(episode):
            try:
                with log.recording():
                    value = await _call(name, function, _copy(episode), task.timeout, decode)
                episode = _with_parts(episode, name, value)
            except _Unscored as error:
                episode = _failed(episode, str(error), error.cause)
    return _with_total(log.added_to(episode), task, final=not task.group_rewards)


async def score_group(episodes: Sequence[Episode], task: TaskCode, decode: Decode | None = None) -> list[Episode]:
    """Adds the group rewards to episodes that have been through `score`.

    What the functions log and print goes to each episode that was still to be scored.
    """
    group, log = list(episodes), EpisodeLog()
    for name, function in task.group_rewards.items():
        places = [place for place, episode in enumerate(group) if scorable(episode)]
        if not places:
            break
        try:
            with log.recording():
                result = await _call(name, function, [_copy(group[place]) for place in places], task.timeout, decode)
            values = _one_each(name, result, len(places))
        except _Unscored as error:
            group = unscored(group, str(error), error.cause)
            break
        for place, value in zip(places, values, strict=True):
            group[place] = _with_parts(group[place], name, value)
    return [
        _with_total(log.added_to(episode, GROUP_OUTPUT), task, final=True) if scorable(given) else given
        for given, episode in zip(episodes, group, strict=True)
    ]


def unscored(episodes: Sequence[Episode], reason: str, cause: Cause) -> list[Episode]:
    """Fails the episodes that were to be scored."""
    return [_failed(episode, reason, cause) if scorable(episode) else episode for episode in episodes]


async def _call(name: str, function: Callable[..., Any], argument: Any, timeout: float, decode: Decode | None) -> Any:
    attempt, deadline = current.get() or Attempt(), asyncio.timeout(None)
    try:
        # On this thread, because checkers that use `signal.alarm` work on the main thread only.
        result = function(argument, decode) if isinstance(function, ForeignReward) else function(argument)
        if inspect.isawaitable(result):
            async with deadline:
                clock = Clock(attempt, timeout, lambda: deadline.reschedule(0))
                try:
                    result = await result
                finally:
                    clock.stop()
        return list(result) if isinstance(result, Iterator) else result
    except BaseException as error:
        caller = asyncio.current_task()
        if isinstance(error, KeyboardInterrupt | GeneratorExit) or (caller and caller.cancelling()):
            raise
        if deadline.expired():
            raise _Unscored(
                f"The reward {name!r} timed out after {timeout:g} s. If it needs longer, raise the task's `timeout`.",
                "timeout",
            ) from None
        attempt.on_error(error)
        attempt.retryable = may_pass(error)
        raise _Unscored(f"The reward {name!r} raised an exception:\n{user_traceback(error)}", cause_of(error)) from None


def _one_each(name: str, result: Any, count: int) -> list[Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    values = list(result) if isinstance(result, Iterable) and not isinstance(result, str | Mapping) else None
    if values is None or len(values) != count:
        raise _Unscored(
            f"The group reward {name!r} must return a list with one value for each of the {count} episodes that it "
            f"was given, not {reprlib.repr(result)}."
        )
    return values


def _with_parts(episode: Episode, name: str, value: Any) -> Episode:
    if value is None:
        return _failed(episode, f"The episode could not be scored: the reward {name!r} returned None.", "no_reward")
    try:
        parts = reward_parts(value, name)
    except (ValueError, OverflowError) as error:
        return _failed(episode, f"The episode could not be scored. {error}")
    if clashes := sorted(parts.keys() & episode.rewards.keys()):
        return _failed(episode, f"The reward {name!r} gave the part {clashes[0]!r}, which is taken. Rename one.")
    return replace(episode, rewards=episode.rewards | parts)


def _with_total(episode: Episode, task: TaskCode, final: bool) -> Episode:
    if not scorable(episode):
        return episode
    foreign = [name for name, each in {**task.rewards, **task.group_rewards}.items() if isinstance(each, ForeignReward)]
    only_logged = tuple(f"{name}." for name in foreign)
    terms = [
        task.reward_weights.get(name, 1.0) * part
        for name, part in episode.rewards.items()
        if name in task.reward_weights or not name.startswith(only_logged)
    ]
    terms += [turn.reward for turn in episode.turns if turn.reward is not None]
    if final and not terms and episode.status == "truncated":
        return replace(episode, cause="overflow", reward=None)
    if final and not terms and foreign:
        reason = "The episode could not be scored: every reward function returned None for it."
        return _failed(episode, reason, "no_reward")
    if final and not terms:
        return _failed(
            episode,
            "The episode could not be scored: nothing gave it a reward. Return one from the agent, call "
            "`reply.reward`, or give the task a `reward`.",
            "no_reward",
        )
    total = sum(terms, 0.0)
    if not abs(total) <= MAX_REWARD:
        return _failed(episode, f"The rewards sum to {total}, but the sum must lie within ±{MAX_REWARD:g}.")
    return replace(episode, reward=total)


def scorable(episode: Episode) -> bool:
    return episode.status in ("ok", "truncated")


def _failed(episode: Episode, reason: str, cause: Cause = "error") -> Episode:
    if cause == "no_reward" and episode.status == "truncated":  # The overflow left nothing to score.
        cause = "overflow"
    return replace(episode, status="failed", reason=reason, cause=cause, reward=None)


def _copy(episode: Episode) -> Episode:
    """A copy that a reward function may change. The tokens are shared, since it can only replace them."""
    tokens = [part for turn in episode.turns for part in (turn.prompt, turn.prompt_images, turn.reply)]
    return deepcopy(episode, {id(part): part for part in tokens})
