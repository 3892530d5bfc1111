"""A step's metrics: its episodes' summary, its waits, its wasted work, and what the diagnosis reads."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Literal, get_args

from rollwright.orchestrator.logged import logged_metrics
from rollwright.types.episode import Episode, Metrics
from rollwright.types.turn import Turn, sequence_length

_CALL_MARKUP = re.compile(r'<tool_call>|\[TOOL_CALLS\]|"name"\s*:\s*"[^"]*"\s*,\s*"(arguments|parameters)"\s*:')

Advantages = Mapping[str, Sequence[float | None]]

Wait = Literal["episodes", "reward", "learner", "weights", "evaluation"]
Work = Literal["driver", "selection", "group_filter", "shaping", "advantage", "replay", "memory", "callbacks"]
"""A setting whose code the loop runs, or else "driver"."""

# A shorter wait may only be the time that it takes to fetch an event that has already happened.
_IDLE_SECONDS = 0.05

_counting: ContextVar["Waits | None"] = ContextVar("waits", default=None)


def outcomes(episodes: Sequence[Episode]) -> Metrics:
    """Means take failures as `orchestrator/failures.py` has settled them."""
    rewards: defaultdict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            rewards["reward"].append(episode.reward)
            rewards[f"reward/{episode.task}"].append(episode.reward)
            for part, value in episode.rewards.items():
                rewards[f"reward/{episode.task}/{part}"].append(value)
    replies = [turn for episode in episodes for turn in episode.turns if turn.train]
    return {
        "reward": None,
        **{name: fmean(values) for name, values in sorted(rewards.items())},
        "episodes": len(episodes),
        "failed": sum(episode.status == "failed" for episode in episodes),
        "left_out": sum(episode.reward is None for episode in episodes),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "cut_off": fmean(turn.finish_reason == "length" for turn in replies) if replies else 0.0,
        "reply_tokens": fmean(len(turn.reply) for turn in replies) if replies else 0.0,
        "tool_errors": sum(map(tool_errors, replies)),
        "branches": fmean(sum(turn.parent is None for turn in episode.turns) for episode in episodes),
        **logged_metrics(episodes),
    }


def held_out_outcomes(episodes: Sequence[Episode]) -> Metrics:
    """The episodes of one example are not independent, so the examples' means are the sample of a standard error."""
    tasks: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        if episode.reward is not None:
            tasks[episode.task][episode.group].append(episode.reward)
    metrics = outcomes(episodes)
    for task, examples in sorted(tasks.items()):
        means = list(map(fmean, examples.values()))
        metrics[f"examples/{task}"] = len(means)
        metrics[f"reward_stderr/{task}"] = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    return metrics


def tool_errors(turn: Turn) -> int:
    """The agent may have put anything under this key of `reply.info`. Only a count is ours."""
    count = turn.info.get("tool_errors")
    return count if isinstance(count, int) and 0 < count <= len(turn.tool_calls) else 0


def trained_tokens(episodes: Sequence[Episode], step: int) -> Metrics:
    scored = [episode for episode in episodes if episode.reward is not None]
    versions = array("i")
    for episode in scored:
        for turn in episode.turns:
            if turn.train:
                versions.extend(turn.reply.column("versions"))
    newest = step - 1
    return {
        "lag_max": newest - min(versions, default=newest),
        "lag_mean": (newest * len(versions) - sum(versions)) / len(versions) if versions else 0.0,
        "tokens": sum(_flat_tokens(episode) for episode in scored),
    }


def _flat_tokens(episode: Episode) -> int:
    """What a trainer without a tree would compute: one row for each turn that no trained turn extends."""
    extended = {turn.parent for turn in episode.turns if turn.train}
    rows = (turn for index, turn in enumerate(episode.turns) if turn.train and index not in extended)
    return sum(map(sequence_length, rows))


def symptoms(episodes: Sequence[Episode], advantages: Advantages) -> Metrics:
    """What the diagnosis reads, besides the other metrics of a step."""
    tasks: defaultdict[str, defaultdict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        tasks[episode.task][episode.group].append(episode)
    metrics: Metrics = {}
    for task, groups in sorted(tasks.items()):
        metrics |= {f"{key}/{task}": value for key, value in _of_task(list(groups.values()), advantages).items()}
    logprobs = [turn.reply.column("logprobs") for episode in episodes for turn in episode.turns if turn.train]
    tokens = sum(map(len, logprobs))
    metrics["sampled_entropy"] = -sum(map(sum, logprobs)) / tokens if tokens else None
    # A group is not learned from until its slowest episode is in.
    slowest = [max(group, key=duration) for groups in tasks.values() for group in groups.values()]
    for episode in slowest:
        for phase, seconds in phase_seconds(episode).items():
            key = f"episode_seconds/{phase}"
            metrics[key] = metrics.get(key, 0.0) + seconds / len(slowest)
    return metrics


def _of_task(groups: Sequence[Sequence[Episode]], advantages: Advantages) -> Metrics:
    episodes = [episode for group in groups for episode in group]
    replies = [turn for episode in episodes for turn in episode.turns if turn.train]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    flat = [reward for group in groups if (reward := _flat_reward(group, advantages)) is not None]
    unparsed = list(map(has_unparsed_call, replies))
    return {
        "groups": len(groups),
        "episodes": len(episodes),
        "failed": sum(episode.status == "failed" for episode in episodes),
        "left_out": len(episodes) - len(rewards),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "replies": len(replies),
        "cut_off_replies": sum(turn.finish_reason == "length" for turn in replies),
        "calling_replies": sum(bad or bool(turn.tool_calls) for turn, bad in zip(replies, unparsed, strict=True)),
        "unparsed_replies": sum(unparsed),
        "reward_min": min(rewards, default=None),
        "reward_max": max(rewards, default=None),
        "flat_groups": len(flat),
        "flat_reward": fmean(flat) if flat else None,
    }


def _flat_reward(group: Sequence[Episode], advantages: Advantages) -> float | None:
    """None if the group gave a gradient, or if failures left nothing to compare."""
    rewards = [episode.reward for episode in group if episode.reward is not None]
    values = {value for episode in group for value in advantages.get(episode.id, ())}
    return fmean(rewards) if len(rewards) > 1 and values - {None} == {0} else None


def has_unparsed_call(turn: Turn) -> bool:
    """`tool_errors` will not do: it counts tools that raised, and only where the agent calls `run_tools`."""
    if turn.finish_reason != "length" and _CALL_MARKUP.search(turn.text):
        return True
    functions = [call["function"] for call in turn.tool_calls]
    try:
        return not all(each["name"] and isinstance(json.loads(each["arguments"]), dict) for each in functions)
    except (ValueError, RecursionError):
        return True


def duration(episode: Episode) -> float:
    return max(span.end for span in episode.timeline) - episode.timeline[0].start if episode.timeline else 0.0


def phase_seconds(episode: Episode) -> dict[str, float]:
    """Concurrent calls count once."""
    seconds, reached = defaultdict[str, float](float), defaultdict[str, float](lambda: -math.inf)
    for phase, start, end in episode.timeline:
        seconds[phase] += max(0.0, end - max(start, reached[phase]))
        reached[phase] = max(end, reached[phase])
    return seconds


class Waits:
    """Accounts for a step's time: by what the loop was waiting for, or by what it was running itself."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._since = now, now()
        self._seconds = defaultdict[str, float](float)
        self._wait: Wait | None = None
        self._step_ended = False
        self._work: Work = "driver"
        self._worked = defaultdict[str, float](float)
        """Seconds of the loop's own work, until it is known whether they held the step up."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Within this, `charged_to` reports here."""
        token = _counting.set(self)
        try:
            yield
        finally:
            _counting.reset(token)

    @contextmanager
    def waiting(self, wait: Wait | None) -> Iterator[None]:
        """None is time that says nothing about later steps: a learner's recovery, or the first evaluation."""
        self.switch("driver")
        if wait != self._wait or self._step_ended:
            self._charge_work()
        self._wait, self._step_ended = wait, False
        yield
        seconds = self._lap()
        if wait in ("learner", "weights") and seconds > _IDLE_SECONDS:
            # The loop caught up and still had to wait, so its own work meanwhile cost the step nothing.
            seconds += sum(self._worked.values())
            self._worked.clear()
        if wait:
            self._seconds[wait] += seconds

    def switch(self, work: Work) -> Work:
        """Returns what the loop was doing until now."""
        before, self._work = self._work, work
        self._worked[before] += self._lap()
        return before

    def take(self) -> Metrics:
        """Since the last call."""
        self.switch("driver")
        self._charge_work()
        self._step_ended = True
        seconds = dict.fromkeys([*get_args(Wait), "driver"], 0.0) | self._seconds
        self._seconds.clear()
        return {f"wait_seconds/{what}": value for what, value in seconds.items()}

    def _charge_work(self) -> None:
        if self._wait:
            for work, seconds in self._worked.items():
                self._seconds[work] += seconds
        self._worked.clear()

    def _lap(self) -> float:
        since, self._since = self._since, self._now()
        return self._since - since


@contextmanager
def charged_to(work: Work) -> Iterator[None]:
    """Marks code that runs a component of the algorithm, so that a slow one can be named. It is also a decorator."""
    waits = _counting.get()
    before = waits.switch(work) if waits else work
    try:
        yield
    finally:
        if waits:
            waits.switch(before)


@dataclass
class Waste:
    """The work that has not ended up in a gradient, from one step to the next."""

    retries: int = 0
    restarts: int = 0
    cancelled: int = 0
    failed_tokens: int = 0
    filtered_tokens: int = 0
    cancelled_lengths: list[int] = field(default_factory=list)

    def metrics(self, batch: Sequence[Episode]) -> Metrics:
        trained = [sampled_tokens(episode) for episode in batch if episode.reward is not None]
        failed = sum(sampled_tokens(episode) for episode in batch if episode.reward is None)
        return {
            "retries": self.retries,
            "restarts": self.restarts,
            "cancelled": self.cancelled,
            "tokens_wasted": self.failed_tokens + self.filtered_tokens + failed + sum(self.cancelled_lengths),
            "length_bias": fmean(trained) / fmean(trained + self.cancelled_lengths) - 1 if any(trained) else None,
        }


def sampled_tokens(episode: Episode) -> int:
    return sum(len(turn.reply) for turn in episode.turns)
