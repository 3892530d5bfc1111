"""What the diagnosis reads, besides the other metrics of a step."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from rollwright._records.episode import Episode, Metrics, Turn

_CALL_MARKUP = re.compile(r'<tool_call>|\[TOOL_CALLS\]|"name"\s*:\s*"[^"]*"\s*,\s*"(arguments|parameters)"\s*:')

Advantages = Mapping[str, Sequence[float | None]]


def symptoms(episodes: Sequence[Episode], advantages: Advantages) -> Metrics:
    tasks: defaultdict[str, defaultdict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        tasks[episode.task][episode.group].append(episode)
    metrics: Metrics = {}
    for task, groups in sorted(tasks.items()):
        metrics |= {f"{key}/{task}": value for key, value in _of_task(list(groups.values()), advantages).items()}
    logprobs = [turn.logprobs for episode in episodes for turn in episode.turns if turn.train]
    tokens = sum(map(len, logprobs))
    metrics["sampled_entropy"] = -sum(map(sum, logprobs)) / tokens if tokens else None
    # A group is not learned from until its slowest episode is in.
    slowest = [max(group, key=_duration) for groups in tasks.values() for group in groups.values()]
    for episode in slowest:
        for phase, seconds in _phase_seconds(episode).items():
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


def _duration(episode: Episode) -> float:
    return max(span.end for span in episode.timeline) - episode.timeline[0].start if episode.timeline else 0.0


def _phase_seconds(episode: Episode) -> dict[str, float]:
    """Concurrent calls count once."""
    seconds, reached = defaultdict[str, float](float), defaultdict[str, float](lambda: -math.inf)
    for phase, start, end in episode.timeline:
        seconds[phase] += max(0.0, end - max(start, reached[phase]))
        reached[phase] = max(end, reached[phase])
    return seconds
