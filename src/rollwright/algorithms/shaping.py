"""Reward shaping: changes to a group's rewards that only the gradient sees.

It returns a new total or a `Shaped` for each episode. Metrics, filters and evaluation keep the task's own rewards.
"""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from rollwright.algorithms.components import PositiveShare, RunInfo, Share, declare
from rollwright.algorithms.grouping import EpisodeGroup, reaches
from rollwright.types.episode import Episode, TurnAdvantage
from rollwright.types.errors import RunError
from rollwright.types.images import keyed
from rollwright.types.turn import Turn

_ANSWER_MARK = re.compile(r"\\(?:boxed|fbox)\s*\{|####|<answer>|\b(?i:answer)(?:\**:| is\b)|^A:", re.MULTILINE)
"""What introduces a final answer."""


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


def overlong(
    group: EpisodeGroup,
    *,
    buffer: PositiveShare = 0.2,
    penalty: PositiveFloat = 1.0,
    max_tokens: PositiveInt | None = None,
    run: RunInfo,
) -> list[Shaped]:
    """A reply that reaches into the last `buffer` of its limit pays for it, up to `penalty` at the limit."""
    limit = max_tokens or run.max_tokens[group[0].task]

    def cost_of(turn: Turn) -> float:
        depth = (len(turn.reply) - limit) / (buffer * limit) + 1  # 0 where the buffer begins, and 1 at the limit.
        return penalty * min(max(depth, 0.0), 1.0) if turn.train else 0.0

    shaped = []
    for episode in group:
        costs = [cost_of(turn) for turn in episode.turns]
        turns = zip(episode.turns, costs, strict=True)
        rewards = [(turn.reward or 0.0) - cost if cost else turn.reward for turn, cost in turns]
        shaped.append(Shaped(_total(episode) - math.fsum(costs), turn_rewards=rewards))
    return shaped


def gated(group: EpisodeGroup, *, outcome: str | None = None, threshold: float = 1.0, run: RunInfo) -> list[Shaped]:
    """Below the threshold only the outcome counts: the part of that name, or else all but the turn rewards."""
    weights = run.reward_weights.get(group[0].task, {})
    is_absent = all(episode.status == "ok" and outcome not in episode.rewards for episode in group)
    if outcome and outcome not in weights and is_absent:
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
            outcome_reward = weights.get(outcome, 1.0) * (value or 0.0)
        else:
            value = outcome_reward = _total(episode) - math.fsum(turn.reward or 0.0 for turn in episode.turns)
            parts = episode.rewards
        if value is not None and reaches(value, threshold):
            shaped.append(Shaped(_total(episode)))
        else:
            shaped.append(Shaped(outcome_reward, turn_rewards=[None] * len(episode.turns), rewards=parts))
    return shaped


def _validate_verdict(options: Mapping[str, Any], run: RunInfo) -> str | None:
    verdict = options["verdict"]
    if {weights[verdict] for weights in run.reward_weights.values() if verdict in weights} == {0}:
        return None
    return (
        f"it needs a judge's verdict on the steps, in a reward part named {verdict!r} that does not count by itself. "
        f"Add that part to the task's `reward`, and give it the weight 0 in `reward_weights`."
    )


@declare(validate=_validate_verdict)
def fapo(
    group: EpisodeGroup, *, verdict: str = "sound", penalty: PositiveFloat = 0.5, threshold: float = 1.0
) -> list[float]:
    """A right episode pays `penalty` if the part `verdict` is under a half. With no verdict it is taken as sound."""
    totals = []
    for episode in group:
        total = _total(episode)
        is_flawed = reaches(total, threshold) and episode.rewards.get(verdict, 1.0) < 0.5
        totals.append(total - penalty if is_flawed else total)
    return totals


def _total(episode: Episode) -> float:
    assert episode.reward is not None
    return episode.reward


class Exploration:
    """Outcome-based exploration: a bonus on the advantage of reasoning that led to a rare answer."""

    def __init__(
        self,
        *,
        variant: Literal["ucb", "ucb_mean", "ucb_constant", "batch"] = "ucb_constant",
        weight: PositiveFloat = 0.1,
        baseline: Share = 0.5,
        threshold: float = 1.0,
        run: RunInfo,
    ) -> None:
        self._variant = variant
        self._weight = weight
        self._baseline = baseline if variant == "ucb_constant" else 0.0
        self._threshold = threshold
        self._decode = run.decode
        self._counts: Counter[Hashable] = Counter()

    def __call__(self, group: EpisodeGroup) -> list[Shaped]:
        outcomes = [_outcome_key(episode) for episode in group]
        rewards = [episode.reward or 0.0 for episode in group]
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
        return [own - self._baseline for own in novelties]

    def _on_reasoning(self, episode: Episode, bonus: float) -> list[TurnAdvantage]:
        """Puts the bonus on all that the answering player wrote before the answer, earlier turns included."""
        last = next(turn for turn in reversed(episode.turns) if turn.train)
        count = self._tokens_before_answer(last)
        bonuses: list[TurnAdvantage] = []
        for turn in episode.turns:
            if turn is last:
                bonuses.append([bonus] * count + [0.0] * (len(last.reply) - count))
            else:
                bonuses.append(bonus if turn.player == last.player else None)
        return bonuses

    def _tokens_before_answer(self, turn: Turn) -> int:
        """The answer begins at its last marker or, with none, after the reasoning."""
        decode = self._decode
        if not decode:
            return 0
        last_mark = max((mark.start() for mark in _ANSWER_MARK.finditer(turn.text)), default=0)
        ids = turn.token_ids
        start = decode(ids).rfind(turn.text[last_mark:].strip())
        return bisect_right(range(1, len(ids) + 1), start, key=lambda count: len(decode(ids[:count])))


def _outcome_key(episode: Episode) -> Hashable:
    """The task, the first prompt and the final answer.

    Replies with no final answer share one outcome. Otherwise each would be new, and giving no answer would pay.
    """
    from rollwright.rewards.math_reward import final_answer  # The rewards are slow to import.

    first = episode.turns[0]
    prompt = keyed(first.prompt_ids, first.images)
    answer = "".join((final_answer(episode) or "").split())
    return episode.task, hash(tuple(prompt)), answer


SHAPING: dict[str, Callable[..., Any]] = {
    "overlong": overlong,
    "gated": gated,
    "fapo": fapo,
    "exploration": Exploration,
}
