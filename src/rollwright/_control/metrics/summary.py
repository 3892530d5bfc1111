"""The metrics that can be read off episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rollwright._records.episode import Episode, Metrics, Turn


def outcomes(episodes: Sequence[Episode]) -> Metrics:
    """Means take failures as `_control/failures.py` has settled them."""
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
        "reply_tokens": fmean(len(turn.token_ids) for turn in replies) if replies else 0.0,
        "tool_errors": sum(map(tool_errors, replies)),
        "branches": fmean(sum(turn.parent is None for turn in episode.turns) for episode in episodes),
    }


def tool_errors(turn: Turn) -> int:
    """The agent may have put anything under this key of `reply.info`. Only a count is ours."""
    count = turn.info.get("tool_errors")
    return count if isinstance(count, int) and 0 < count <= len(turn.tool_calls) else 0


def trained_tokens(episodes: Sequence[Episode], step: int) -> Metrics:
    scored = [episode for episode in episodes if episode.reward is not None]
    lags = [step - 1 - version for e in scored for turn in e.turns if turn.train for version in turn.versions]
    return {
        "lag_max": max(lags, default=0),
        "lag_mean": fmean(lags) if lags else 0.0,
        "tokens": sum(_flat_tokens(episode) for episode in scored),
    }


def _flat_tokens(episode: Episode) -> int:
    """What a trainer without a tree would compute: one row for each turn that no trained turn extends."""
    extended = {turn.parent for turn in episode.turns if turn.train}
    rows = (turn for index, turn in enumerate(episode.turns) if turn.train and index not in extended)
    return sum(len(turn.prompt_ids) + len(turn.token_ids) for turn in rows)
