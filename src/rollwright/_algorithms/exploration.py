"""Outcome-based exploration: a bonus for reasoning that led to a rare answer."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal

from pydantic import PositiveFloat

from rollwright._algorithms.baselines import reaches
from rollwright._algorithms.options import Share
from rollwright._algorithms.parts import RunInfo
from rollwright._algorithms.shaped import Shaped
from rollwright._algorithms.sides import Group
from rollwright._records.episode import Episode, Turn
from rollwright._records.images import keyed
from rollwright._records.lesson import TurnAdvantage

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
    from rollwright.rewards._vote import final_answer  # The rewards are a layer above this one, and slow to import.

    prompt = keyed(episode.turns[0].prompt_ids, episode.turns[0].images)
    return episode.task, hash(tuple(prompt)), "".join((final_answer(episode) or "").split())
