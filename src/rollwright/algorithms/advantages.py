"""Advantages: how much better than the others each episode, or each of its turns, did.

An advantage takes a group's scored episodes. For each it returns a number, None to leave it out, or a list with a
`TurnAdvantage` for each turn. With `scope="batch"` it takes a list of groups, and returns a list of such answers.

In the formulas, R is a player's reward for an episode, r_t its reward for a turn and G_t the return from that turn on.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from statistics import fmean, median
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from rollwright.algorithms.components import RunInfo, Share, declare
from rollwright.algorithms.grouping import (
    EPSILON,
    Advantages,
    EpisodeGroup,
    PlayerEpisode,
    PlayerTurn,
    centred,
    for_each_turn,
    is_flat,
    per_key,
    player_episodes,
    player_turns,
    population_z_scores,
    reaches,
    scatter,
    variance,
    whitened,
    z_scores,
)
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn


def succeeded(episode: Episode, threshold: float) -> bool:
    """A failure is never a success, even where its reward is as high as the threshold."""
    return episode.reward is not None and not episode.cause and reaches(episode.reward, threshold)


# One advantage for the whole episode


def _within_group(group: EpisodeGroup, statistic: Callable[[Sequence[float]], Sequence[float | None]]) -> Advantages:
    """Applies `statistic` to each player's rewards in the group."""
    episodes = player_episodes([group])
    values = per_key(statistic, ((episode.player, episode.reward) for episode in episodes))
    return scatter([group], episodes, for_each_turn(episodes, values))[0]


@declare(compares_episodes=True)
def grpo(group: EpisodeGroup) -> Advantages:
    """(R - mean(R)) / std(R)"""
    return _within_group(group, z_scores)


@declare(compares_episodes=True)
def dr_grpo(group: EpisodeGroup) -> Advantages:
    """R - mean(R)"""
    return _within_group(group, centred)


@declare(compares_episodes=True)
def rloo(group: EpisodeGroup) -> Advantages:
    """R - mean(the others' R), which is (R - mean(R)) * n / (n - 1)."""

    def leave_one_out(rewards: Sequence[float]) -> list[float]:
        others = max(len(rewards) - 1, 1)
        return [deviation + deviation / others for deviation in centred(rewards)]

    return _within_group(group, leave_one_out)


def _validate_odd_group(_: Mapping[str, Any], run: RunInfo) -> str | None:
    if run.group_size % 2:
        return None
    return (
        f"`group_size` is {run.group_size}. It leaves out the episode in the middle of each group, so the size must be "
        f"odd. Set `group_size` to {run.group_size + 1} to train on {run.group_size}."
    )


@declare(compares_episodes=True, validate=_validate_odd_group)
def mc_grpo(group: EpisodeGroup, *, limit: Annotated[float, Field(ge=1)] = 4.0) -> Advantages:
    """(R - median(R)) / MAD(R), within +-`limit`. One episode that has the median is left out."""
    return _within_group(group, partial(_median_scores, limit=limit))


def _median_scores(rewards: Sequence[float], limit: float) -> list[float | None]:
    middle = median(rewards)
    deviations = [0.0 if is_flat([reward, middle]) else reward - middle for reward in rewards]
    distances = [abs(deviation) for deviation in deviations]
    # The scale needs a floor, because with rewards of 0 and 1 the median distance is always 0.
    scale = max(median(distances), max(distances) / limit) + EPSILON
    left_out = deviations.index(0.0) if 0.0 in deviations else None
    return [None if index == left_out else deviation / scale for index, deviation in enumerate(deviations)]


@declare(scope="batch", compares_episodes=True)
def gdpo(groups: Sequence[EpisodeGroup], *, run: RunInfo) -> list[Advantages]:
    """z_batch(sum over the reward's parts of weight * z_group(part))"""
    episodes = player_episodes(groups)
    parts = [_reward_parts(episode, run) for episode in episodes]
    keyed_values = (
        ((episode.group_key, name), value)
        for episode, own_parts in zip(episodes, parts, strict=True)
        for name, _, value in own_parts
    )
    scores = iter(per_key(z_scores, keyed_values))
    totals = [sum(weight * next(scores) for _, weight, _ in own_parts) for own_parts in parts]
    for index, failed in enumerate(episodes):
        if failed.episode.cause:  # The parts that it earned before it failed must not lift it over a better episode.
            totals[index] = min(
                total
                for other, total in zip(episodes, totals, strict=True)
                if other.group_key == failed.group_key and other.reward >= failed.reward
            )
    return scatter(groups, episodes, for_each_turn(episodes, z_scores(totals)))


def _reward_parts(owner: PlayerEpisode, run: RunInfo) -> list[tuple[str | None, float, float]]:
    """The name, weight and value of each part. The last, with no name, is the rest: turn rewards and shaping."""
    weights = run.reward_weights.get(owner.episode.task, {})
    # "function.key" is what another trainer's reward function only logs, unless it has a weight.
    counted = [(name, value) for name, value in owner.episode.rewards.items() if name in weights or "." not in name]
    parts = [(name, weights.get(name, 1.0), value) for name, value in counted]
    rest = owner.reward - math.fsum(weight * value for _, weight, value in parts)
    return [*parts, (None, 1.0, rest)]


@declare(scope="batch", compares_episodes=True)
def tmn(groups: Sequence[EpisodeGroup], *, group_share: Share = 0.8) -> list[Advantages]:
    """(R - mean(R)) / the task's std. Where few of a group do well, their advantages grow and the others' shrink."""
    episodes = player_episodes(groups)
    tasks: defaultdict[Hashable, dict[Hashable, list[float]]] = defaultdict(dict)
    for episode in episodes:
        tasks[episode.task_key].setdefault(episode.group_key, []).append(episode.reward)
    results = {}
    for rewards_by_group in tasks.values():
        task_mean = fmean(reward for rewards in rewards_by_group.values() for reward in rewards)
        variances = [variance(rewards) for rewards in rewards_by_group.values() if len(rewards) > 1]
        scale = math.sqrt(fmean(variances or [0.0])) + EPSILON
        for key, rewards in rewards_by_group.items():
            pass_mark = group_share * fmean(rewards) + (1 - group_share) * task_mean
            pass_rate = fmean(reward > pass_mark for reward in rewards)
            boost = math.exp(0.5 - pass_rate)
            results[key] = iter([each / scale * (boost if each > 0 else 1 / boost) for each in centred(rewards)])
    values = [next(results[episode.group_key]) for episode in episodes]
    return scatter(groups, episodes, for_each_turn(episodes, values))


def imitation(group: EpisodeGroup) -> list[float | None]:
    """1 for every episode that did not fail: the advantage of a warm start."""
    return [None if episode.status == "failed" else 1.0 for episode in group]


# Advantages that count turns, or give each turn its own


def _validate_baseline(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["baseline"] and run.group_size == 1:
        return "its `baseline` is the group's mean and `group_size` is 1. Turn it off, or raise `group_size`."
    return None


@declare(scope="batch", validate=_validate_baseline)
def reinforce_pp(groups: Sequence[EpisodeGroup], *, baseline: bool = False) -> list[Advantages]:
    """G_t or, with `baseline`, R - mean_group(R). Whitened over all tokens of the batch."""
    episodes = player_episodes(groups)
    turns = player_turns(episodes)
    if baseline:
        deviations = per_key(centred, ((episode.group_key, episode.reward) for episode in episodes))
        values = for_each_turn(episodes, deviations)
    else:
        values = [turn.reward_to_go for turn in turns]
    return scatter(groups, episodes, whitened(values, [len(each.turn.reply) for each in turns]))


@declare(scope="batch")
def rebn(groups: Sequence[EpisodeGroup], *, gamma: Share = 1.0) -> list[Advantages]:
    """z(G_t), over all turns of the batch."""
    episodes = player_episodes(groups)
    returns = [turn.reward_to_go for turn in player_turns(episodes, gamma)]
    return scatter(groups, episodes, population_z_scores(returns))


@declare(critic=True)
def gae(
    group: EpisodeGroup,
    *,
    gamma: Share = 1.0,
    lam: Share = 1.0,
    value_weight: NonNegativeFloat = 0.1,
    value_lr: PositiveFloat = 3e-3,
) -> Advantages:
    """Each token's reward: r_t on a reply's last token. The learner's value head does the rest, with these options."""

    def token_rewards(each: PlayerTurn) -> list[float] | None:
        tokens = len(each.turn.reply)
        return [0.0] * (tokens - 1) + [each.reward] if tokens else None

    episodes = player_episodes([group])
    return scatter([group], episodes, map(token_rewards, player_turns(episodes)))[0]


@declare(compares_episodes=True)
def gigpo(
    group: EpisodeGroup,
    *,
    gamma: Share = 0.95,
    step_weight: NonNegativeFloat = 1.0,
    scale: bool = False,
    similarity: Share = 1.0,
) -> Advantages:
    """(R - mean(R)) + step_weight * (G_t - mean(G) over the group's turns that began with the same observation)"""
    normalise = z_scores if scale else centred
    episodes = player_episodes([group])
    turns = player_turns(episodes, gamma)
    by_episode = per_key(normalise, ((episode.player, episode.reward) for episode in episodes))
    returns = [turn.reward_to_go for turn in turns]
    by_state = per_key(normalise, zip(_anchor_states(turns, similarity), returns, strict=True))
    pairs = zip(for_each_turn(episodes, by_episode), by_state, strict=True)
    return scatter([group], episodes, (episode + step_weight * step for episode, step in pairs))[0]


def _anchor_states(turns: Sequence[PlayerTurn], similarity: float) -> Iterator[tuple[str | None, str]]:
    """Each turn's player and anchor, which is the first observation that is similar enough to the turn's own."""
    anchors_by_player: defaultdict[str | None, dict[str, str]] = defaultdict(dict)
    for each in turns:
        anchors = anchors_by_player[each.owner.player]
        observation = _observation(each.turn)
        if observation not in anchors:
            candidates = dict.fromkeys(anchors.values()) if similarity < 1 else ()
            similar = (anchor for anchor in candidates if _is_similar(anchor, observation, similarity))
            anchors[observation] = next(similar, observation)
        yield each.owner.player, anchors[observation]


def _is_similar(one: str, other: str, similarity: float) -> bool:
    matcher = SequenceMatcher(None, one, other)
    return matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity


def _observation(turn: Turn) -> str:
    """What the model was told since its last reply, without the system prompt and the ids of tool calls.

    A turn that was told nothing new has no state but its whole prompt. No other turn's history is read.
    """
    contents = []
    for index in reversed(range(len(turn.conversation))):
        message = turn.conversation[index]
        if message.get("role") == "assistant":
            break
        if message.get("role") not in ("system", "developer"):
            contents.append(str(message.get("content")))
    return "\n".join(reversed(contents)) if contents else str(turn.prompt.tolist())


@declare(compares_episodes=True)
def mapo(group: EpisodeGroup, *, gamma: Share = 0.85, alpha: Share = 0.5) -> Advantages:
    """alpha * z(G_t) among turns of the same number + (1 - alpha) * z(r_t) among all turns"""
    episodes = player_episodes([group])
    turns = player_turns(episodes, gamma)
    returns = per_key(population_z_scores, (((turn.owner.player, turn.number), turn.reward_to_go) for turn in turns))
    rewards = per_key(population_z_scores, ((turn.owner.player, turn.reward) for turn in turns))
    mixed = (alpha * later + (1 - alpha) * now for later, now in zip(returns, rewards, strict=True))
    return scatter([group], episodes, mixed)[0]


@declare(compares_episodes=True)
def dr_mas(group: EpisodeGroup) -> Advantages:
    """GRPO for each player, in which an episode counts once for each of that player's turns."""
    episodes = player_episodes([group])
    values = per_key(z_scores, ((turn.owner.player, turn.owner.reward) for turn in player_turns(episodes)))
    return scatter([group], episodes, values)[0]


@declare(scope="batch")
def mars(groups: Sequence[EpisodeGroup]) -> list[Advantages]:
    """G_t - mean(G), over that player's turns of the task in the batch."""
    episodes = player_episodes(groups)
    values = per_key(centred, ((turn.owner.task_key, turn.reward_to_go) for turn in player_turns(episodes)))
    return scatter(groups, episodes, values)


ADVANTAGES: dict[str, Callable[..., Any]] = {
    advantage.__name__: advantage
    for advantage in (grpo, dr_grpo, rloo, reinforce_pp, rebn, gae, mc_grpo, gdpo, tmn, gigpo, mapo, dr_mas, mars)
}
