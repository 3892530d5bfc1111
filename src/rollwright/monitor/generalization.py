"""The checks for a training reward that misleads: one answer to everything, and a held-out score that falls."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from rollwright.config.settings import is_supervised
from rollwright.monitor.evidence import MIN_COUNT, SOLVED, Evidence, Symptom, number, quoted, span
from rollwright.monitor.symptoms import constant_fix
from rollwright.types.episode import Metrics

_MIN_EXAMPLES = 4
_FALSE_ALARMS = 0.01
"""The chance that noise alone passes for a fall, which all pairs of evaluations share."""
_POOLED_EVALUATIONS = 3
# Evaluations under other values of these are not comparable.
_SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
_SCORING_SETTINGS = (
    *("agent", "eval_data", "columns", "reward", "group_reward", "reward_weights", "failure_reward"),
    *("max_tokens", "max_context", "max_calls", "timeout", "chat_template", "template_args"),
)


def same_answer(evidence: Evidence) -> Iterator[Symptom]:
    """One answer may be right for most examples. It is a fault when the model also gives it where it is wrong."""
    if is_supervised(evidence.settings.get("loss")):
        return
    for task in evidence.tasks:
        if evidence.answers[task] and (symptom := _same_answer(evidence, task)):
            yield symptom


def _same_answer(evidence: Evidence, task: str) -> Symptom | None:
    """Looks back only as far as it takes to find enough groups in which the answer was wrong."""
    bottom, top = evidence.reward_range(task)
    margin = (1 - SOLVED) * (top - bottom)
    # Partial credit is wrong only if the task has ever given clearly more.
    wrong_up_to = max(bottom + margin, min(bottom + 0.6 * (top - bottom), evidence.highest(task) - margin))
    examples, wrong_examples = set[int](), set[int]()
    groups = episodes = same = wrong_groups = wrong = right_otherwise = 0
    for first, answer in reversed(evidence.answers[task]):  # noqa: B007 (the step at which it stops is reported)
        for group in answer.groups:
            groups += 1
            episodes += group.same + len(group.others)
            same += group.same
            right_otherwise += sum(reward > wrong_up_to for reward in group.others)
            if group.best is not None:
                examples.add(group.prompt)
                if group.best <= wrong_up_to:
                    wrong_examples.add(group.prompt)
                    wrong_groups += 1
                    wrong += group.same
        # Where the answer is mostly right, a good model also has a few misses in a row.
        needed = MIN_COUNT if wrong_groups >= 0.15 * groups else 2 * MIN_COUNT
        if wrong_groups >= needed and len(examples) >= _MIN_EXAMPLES and len(wrong_examples) > 1:
            break
    else:
        return None
    if right_otherwise > 0.5 * wrong:
        return None
    last, latest = evidence.answers[task][-1]
    text = (
        f"Task {task!r}: the model gives one answer whatever it is asked. {same} of {episodes} episodes "
        f"({same / episodes:.0%}) on {len(examples)} different examples in {span(first, last)} answered "
        f"{quoted(latest.text)}, which scored low on {len(wrong_examples)} of those examples. The reward is what a "
        f"constant earns. {constant_fix(evidence)}"
    )
    return Symptom("same_answer", task, text, same >= 0.9 * episodes and right_otherwise <= 0.1 * wrong)


class _HeldOutScore(NamedTuple):
    step: int
    reward: float
    variance: float
    """Between examples."""
    examples: int
    training: float | None
    """The level of the training reward at that step."""


class _HeldOutScores:
    """A task's best evaluation, and the latest ones since."""

    def __init__(self, first: _HeldOutScore) -> None:
        self.best, self.count = first, 1
        self.since: deque[_HeldOutScore] = deque(maxlen=_POOLED_EVALUATIONS)

    def add(self, score: _HeldOutScore) -> None:
        self.count += 1
        if score.reward > self.best.reward:
            self.best = score
            self.since.clear()
        else:
            self.since.append(score)

    def fall_over_noise(self, evaluations: int) -> float:
        """A z-test between the best and the mean of so many of the latest.

        The variance is that of both together, which does not vanish when a few examples all pass or all fail.
        """
        best, later = self.best, list(self.since)[-evaluations:]
        fall = best.reward - fmean(score.reward for score in later)
        variance = (best.variance + fmean(score.variance for score in later)) / 2 + (fall / 2) ** 2
        noise = math.sqrt(variance * (1 / best.examples + 1 / sum(score.examples for score in later)))
        return fall / noise if noise else 0.0

    @property
    def threshold(self) -> float:
        """The best of many noisy scores is a lucky one, and each evaluation is one more try."""
        return NormalDist().inv_cdf(1 - _FALSE_ALARMS / math.comb(self.count, 2))


class HeldOut:
    """Finds the tasks whose held-out score has fallen from its best by more than noise explains."""

    def __init__(self, evidence: Evidence) -> None:
        self.symptoms: list[Symptom] = []
        """Those of the latest evaluation."""
        self._evidence = evidence
        self._scores: dict[str, _HeldOutScores] = {}
        self._conditions: dict[str, list[Any]] = {}

    def start(self, code: Mapping[str, str]) -> None:
        """A resume that changes how a task is evaluated begins its scores anew."""
        settings = self._evidence.settings
        sampling = [
            settings.get(key) if settings.get(f"eval_{key}") is None else settings[f"eval_{key}"]
            for key in _SAMPLING_SETTINGS
        ]
        for task, fields in self._evidence.tasks.items():
            conditions = [sampling, *((fields.get(key), code.get(f"tasks.{task}.{key}")) for key in _SCORING_SETTINGS)]
            if self._conditions.get(task, conditions) != conditions:
                self._scores.pop(task, None)
            self._conditions[task] = conditions
        self.symptoms = [symptom for symptom in self.symptoms if symptom.task in self._scores]

    def add(self, metrics: Metrics) -> None:
        for task, training in self._evidence.rewards.items():
            reward, error, examples = (
                number(metrics.get(f"{key}/{task}")) for key in ("reward", "reward_stderr", "examples")
            )
            if reward is None or error is None or not examples:
                continue
            score = _HeldOutScore(metrics["step"], reward, error**2 * examples, int(examples), training.level)
            if task in self._scores:
                self._scores[task].add(score)
            else:
                self._scores[task] = _HeldOutScores(score)
        self.symptoms = [symptom for task, scores in self._scores.items() for symptom in self._check(task, scores)]

    def _check(self, task: str, scores: _HeldOutScores) -> Iterator[Symptom]:
        if not scores.since or task not in self._evidence.tasks:
            return
        best, latest = scores.best, scores.since[-1]
        bottom, top = self._evidence.reward_range(task)
        least = 0.02 * (top - bottom)
        if best.reward - latest.reward < least or scores.fall_over_noise(1) < 1:
            return
        facts = (
            f"Task {task!r}: the held-out reward has fallen from {best.reward:.3g} at step {best.step}, its best, to "
            f"{latest.reward:.3g} at step {latest.step}, which is more than the noise of {latest.examples} examples"
        )
        keep = "Set `keep_best` to keep the best model, and `patience` to stop in time."
        trend = self._evidence.rewards[task]
        then, now = trend.first if best.training is None else best.training, trend.level
        if now is not None and now > trend.first + least and now > then - least:
            moved = f"rose from {then:.3g} to {now:.3g}" if now > then + least else f"stayed at {now:.3g}"
            text = (
                f"{facts}, while the training reward {moved}. The model overfits its examples, or has found a way to "
                f"game the `reward`: read a few episodes that score high. {keep} Use more varied `data`, or set `kl`."
            )
        else:
            text = (
                f"{facts}, and the training reward has not risen either. Training is harming the model. Lower "
                f"`lr`{self._evidence.current('lr')}, or set `kl`. {keep}"
            )
        strongest = max(map(scores.fall_over_noise, range(1, len(scores.since) + 1)))
        yield Symptom("held_out_fall", task, text, strongest > scores.threshold)
