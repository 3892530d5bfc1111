"""Reward shaping: changes to a group's rewards that only the gradient sees."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from rollwright.algorithms.advantages import Group, reaches
from rollwright.algorithms.components import PositiveShare, RunInfo, Share, declare
from rollwright.types.episode import Episode, TurnAdvantage
from rollwright.types.errors import RunError
from rollwright.types.images import keyed
from rollwright.types.turn import Turn

# What shaping gives for an episode when a new total is not enough.


@dataclass(frozen=True)
class Shaped:
    """A new total, with what else changes."""

    reward: float
    _: KW_ONLY
    turn_rewards: Sequence[float | None] | None = None
    """In place of the turns' own. They are part of `reward`."""
    bonus: Sequence[TurnAdvantage] | None = None
    """For each turn, added to its advantage."""
    rewards: Mapping[str, float] | None = None
    """In place of the named parts, for an advantage that reads them."""


def with_bonuses(advantages: Sequence[TurnAdvantage], bonuses: Sequence[TurnAdvantage]) -> list[TurnAdvantage]:
    return [_add(advantage, bonus) for advantage, bonus in zip(advantages, bonuses, strict=True)]


def _add(advantage: TurnAdvantage, bonus: TurnAdvantage) -> TurnAdvantage:
    if advantage is None or not bonus:
        return advantage
    if isinstance(advantage, list):
        bonuses = bonus if isinstance(bonus, list) else [bonus] * len(advantage)
        return [one + other for one, other in zip(advantage, bonuses, strict=True)]
    return [advantage + each for each in bonus] if isinstance(bonus, list) else advantage + bonus


# Changes to a group's rewards that only the gradient sees. Metrics, filters and evaluation keep the task's own.


def overlong(
    group: Group,
    *,
    buffer: PositiveShare = 0.2,
    penalty: PositiveFloat = 1.0,
    max_tokens: PositiveInt | None = None,
    run: RunInfo,
) -> list[Shaped]:
    """A reply that reaches into the last `buffer` of its limit pays for it, up to `penalty` at the limit."""
    limit, shaped = max_tokens or run.max_tokens[group[0].task], []
    for episode in group:
        depths = [(len(turn.token_ids) - limit) / (buffer * limit) + 1 if turn.train else 0 for turn in episode.turns]
        costs = [penalty * min(max(depth, 0.0), 1.0) for depth in depths]
        turns = zip(episode.turns, costs, strict=True)
        rewards = [(turn.reward or 0.0) - cost if cost else turn.reward for turn, cost in turns]
        shaped.append(Shaped(_total(episode) - math.fsum(costs), turn_rewards=rewards))
    return shaped


def gated(group: Group, *, outcome: str | None = None, threshold: float = 1.0, run: RunInfo) -> list[Shaped]:
    """Below the threshold only the outcome counts: the part of that name, or else all but the turn rewards."""
    weights = run.reward_weights.get(group[0].task, {})
    if outcome and outcome not in weights and all(e.status == "ok" and outcome not in e.rewards for e in group):
        raise RunError(
            f"'gated' has {outcome!r} as its `outcome`, but the rewards of task {group[0].task!r} have only the parts "
            f"{list(group[0].rewards)}. Name one of them. If only some episodes have that part, list it in the task's "
            "`reward_weights`, and the same command resumes the run."
        )
    shaped = []
    for episode in group:
        if outcome:
            value = episode.rewards.get(outcome)
            parts = {name: part if name == outcome else 0.0 for name, part in episode.rewards.items()}
            alone = weights.get(outcome, 1.0) * (value or 0.0)
        else:
            value = alone = _total(episode) - math.fsum(turn.reward or 0.0 for turn in episode.turns)
            parts = episode.rewards
        is_open = value is not None and reaches(value, threshold)
        shut = Shaped(alone, turn_rewards=[None] * len(episode.turns), rewards=parts)
        shaped.append(Shaped(_total(episode)) if is_open else shut)
    return shaped


def _verdict_must_not_count(options: Mapping[str, Any], run: RunInfo) -> str | None:
    verdict = options["verdict"]
    if {weights[verdict] for weights in run.reward_weights.values() if verdict in weights} == {0}:
        return None
    return (
        f"it needs a judge's verdict on the steps, in a reward part named {verdict!r} that does not count by itself. "
        f"Add that part to the task's `reward`, and give it the weight 0 in `reward_weights`."
    )


@declare(validate=_verdict_must_not_count)
def fapo(group: Group, *, verdict: str = "sound", penalty: PositiveFloat = 0.5, threshold: float = 1.0) -> list[float]:
    """A right episode pays `penalty` if the part `verdict` is under a half. With no verdict it is taken as sound."""
    flawed = [reaches(_total(episode), threshold) and episode.rewards.get(verdict, 1.0) < 0.5 for episode in group]
    return [_total(episode) - penalty * pays for episode, pays in zip(group, flawed, strict=True)]


def _total(episode: Episode) -> float:
    assert episode.reward is not None
    return episode.reward


# Outcome-based exploration: a bonus for reasoning that led to a rare answer.


_ANSWER_MARK = re.compile(r"\\(?:boxed|fbox)\s*\{|####|<answer>|\b(?i:answer)(?:\**:| is\b)|^A:", re.MULTILINE)


class Exploration:
    def __init__(
        self,
        *,
        variant: Literal["ucb", "ucb_mean", "ucb_constant", "batch"] = "ucb_constant",
        weight: PositiveFloat = 0.1,
        baseline: Share = 0.5,
        threshold: float = 1.0,
        run: RunInfo,
    ) -> None:
        self._variant, self._weight, self._baseline, self._threshold = variant, weight, baseline, threshold
        self._decode = run.decode
        self._counts: Counter[Hashable] = Counter()

    def __call__(self, group: Group) -> list[Shaped]:
        outcomes, rewards = list(map(_outcome, group)), [episode.reward or 0.0 for episode in group]
        bonuses = self._bonuses(outcomes)
        # A failure is not the kind of novelty to encourage.
        bonuses = [min(bonus, 0.0) if episode.cause else bonus for episode, bonus in zip(group, bonuses, strict=True)]
        if self._variant != "batch":
            self._counts.update(outcomes)
        if all(reaches(reward, self._threshold) for reward in rewards):
            return list(map(Shaped, rewards))
        return [
            Shaped(reward, bonus=self._on_reasoning(episode, self._weight * bonus) if bonus else None)
            for episode, reward, bonus in zip(group, rewards, bonuses, strict=True)
        ]

    def _bonuses(self, outcomes: Sequence[Hashable]) -> list[float]:
        size = len(outcomes)
        if self._variant == "batch":
            return [-(outcomes.count(outcome) - 1) / size for outcome in outcomes]
        novelties = [1 / math.sqrt(self._counts[outcome] or 1) for outcome in outcomes]
        if self._variant == "ucb_mean":
            return [math.fsum(own - other for other in novelties) / max(size - 1, 1) for own in novelties]
        return [own - self._baseline * (self._variant == "ucb_constant") for own in novelties]

    def _on_reasoning(self, episode: Episode, bonus: float) -> list[TurnAdvantage]:
        """All that the answering player wrote before the answer, earlier turns included."""
        last = next(turn for turn in reversed(episode.turns) if turn.train)
        count = self._tokens_before_answer(last)
        split = [bonus] * count + [0.0] * (len(last.token_ids) - count)
        return [split if turn is last else bonus if turn.player == last.player else None for turn in episode.turns]

    def _tokens_before_answer(self, turn: Turn) -> int:
        """The answer begins at its last marker or, with none, after the reasoning."""
        if not (decode := self._decode):
            return 0
        marks, ids = [mark.start() for mark in _ANSWER_MARK.finditer(turn.text)], turn.token_ids
        start = decode(ids).rfind(turn.text[max(marks, default=0) :].strip())
        return bisect_right(range(1, len(ids) + 1), start, key=lambda count: len(decode(ids[:count])))


def _outcome(episode: Episode) -> Hashable:
    """Replies with no final answer share one outcome. Or else each would be new, and giving none would pay."""
    from rollwright.rewards.math_reward import (
        final_answer,  # The rewards are a layer above this one, and slow to import.
    )

    prompt = keyed(episode.turns[0].prompt_ids, episode.turns[0].images)
    return episode.task, hash(tuple(prompt)), "".join((final_answer(episode) or "").split())


SHAPING: dict[str, Callable[..., Any]] = {
    "overlong": overlong,
    "gated": gated,
    "fapo": fapo,
    "exploration": Exploration,
}
