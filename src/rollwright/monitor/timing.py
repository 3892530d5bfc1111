"""Where a run's time goes, and how much of it is left."""

from collections import Counter, deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rollwright.config.settings import is_supervised
from rollwright.monitor.evidence import number, span
from rollwright.monitor.symptoms import RESTARTS_FIX
from rollwright.types.episode import Metrics

_SETTLED_STEPS = 10
"""After so many steps, start-up no longer decides the bottleneck."""
_MAX_STEPS = 100
_TIMED_STEPS = 10
_TIMED_EVALUATIONS = 3

# The stages that a step can wait for.
_SAMPLER = "the sampler"
_LEARNER = "the learner"
_ENVIRONMENT = "the environment"
_REWARD = "the reward"
_QUEUE = "a free slot"
_RETRIES = "failed attempts"
_RESTARTS = "lost workers"
_COMPONENTS = {
    "selection": "the selection",
    "group_filter": "the group filter",
    "shaping": "the shaping",
    "advantage": "the advantage",
    "replay": "the replay",
    "memory": "the memory function",
    "callbacks": "the callbacks",
}
_WAITS = {
    "learner": _LEARNER,
    "weights": "weight transfer",
    "evaluation": "evaluation",
    "reward": _REWARD,
    "driver": "the driver",
    **_COMPONENTS,
}
"""The stage of each `wait_seconds/` metric."""
_PHASES = {
    "waiting": _SAMPLER,
    "sampling": _SAMPLER,
    "environment": _ENVIRONMENT,
    "reward": _REWARD,
    "queued": _QUEUE,
    "retries": _RETRIES,
    "restarts": _RESTARTS,
}
"""The stage of each `straggler_seconds/` metric."""
_FIXES = {
    _SAMPLER: "Add `replicas` to the sampler pool, raise `max_lag`, or lower `max_tokens`.",
    _LEARNER: "Add `replicas` to the learner pool, or raise `micro_batch_tokens`.",
    _ENVIRONMENT: "Raise `max_lag` so that more episodes run at once, set `spare_episodes`, or add agent `replicas`.",
    _REWARD: "Add `replicas` to a reward pool, or raise `max_lag`.",
    _QUEUE: (
        "Episodes wait before they can begin. Raise the task's `max_concurrent` if it has one, or give the agent pool "
        "more `replicas` or memory."
    ),
    _RETRIES: (
        "Episodes fail, back off and are played again. The log has the cause. Mend it or, if attempts hang, lower the "
        "task's `timeout`."
    ),
    _RESTARTS: f"Their episodes start again. {RESTARTS_FIX}",
    "weight transfer": "Raise `max_lag`, set `lora`, or use a faster `weight_store`.",
    "evaluation": "Raise `eval_every`, lower `eval_samples`, or use less `eval_data`.",
    "the driver": "It makes the examples and writes the journal. Look for a slow `data` function, or a slow disk.",
    **{
        stage: f"The code of `{key}` runs in the driver, and all else waits for it. Make it faster."
        for key, stage in _COMPONENTS.items()
    },
}
_TAKING_TURNS = "The sampler and the learner take turns on one device. With more devices, give each its own in `pools`."
# Nothing is sampled, and the only work of an episode is to tokenise its example.
_SUPERVISED_FIXES = {
    _LEARNER: "Raise `micro_batch_tokens` or, with more devices, the `replicas` of a learner pool.",
    _ENVIRONMENT: "Here that is the tokenising of examples. Raise `max_lag`, or add agent `replicas`.",
    _QUEUE: "Examples wait to be tokenised. Add agent `replicas`.",
}


class Bottleneck:
    """Finds the stage that the latest steps spent the most time waiting for."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._rows: deque[tuple[int, Metrics]] = deque(maxlen=_MAX_STEPS)
        self.start(settings)

    def start(self, settings: Mapping[str, Any]) -> None:
        pools = (settings.get("pools") or {}).values()
        split = any(pool.get("kind") in ("sampler", "learner") for pool in pools)
        self._fixes = _FIXES
        if is_supervised(settings.get("loss")):
            self._fixes = _FIXES | _SUPERVISED_FIXES
        elif not split or any(pool.get("takes_turns") for pool in pools):
            self._fixes = _FIXES | dict.fromkeys((_SAMPLER, _LEARNER), _TAKING_TURNS)

    def add(self, step: int, metrics: Metrics) -> None:
        self._rows.append((step, metrics))

    @property
    def just_settled(self) -> bool:
        """Whether this is the first step at which start-up no longer decides it."""
        return len(self._rows) == _SETTLED_STEPS

    @property
    def steps(self) -> tuple[int, int]:
        return self._rows[0][0], self._rows[-1][0]

    def describe(self) -> str | None:
        stages: Counter[str] = Counter()
        for _, metrics in self._rows:
            stages.update(_stage_seconds(metrics))
        stages = +stages  # Drops those with no time.
        if not stages:
            return None
        ranked = stages.most_common()
        total = stages.total()
        shares = ", ".join(f"{seconds / total:.0%} for {stage}" for stage, seconds in ranked if seconds >= total / 100)
        slowest = ranked[0][0]
        mean = total / len(self._rows)
        fix = self._fixes[slowest]
        return f"The bottleneck is {slowest}. In {span(*self.steps)}, a step waited {mean:.3g} s: {shares}. {fix}"


def _stage_seconds(metrics: Metrics) -> dict[str, float]:
    """A step's waits by stage. Its wait for episodes is divided as the time of the last one to finish was."""
    stages = dict.fromkeys(_FIXES, 0.0)
    for wait, stage in _WAITS.items():
        stages[stage] += number(metrics.get(f"wait_seconds/{wait}")) or 0
    # Format 1 has only the mean of its groups.
    prefix = (
        "straggler_seconds/"
        if any(f"straggler_seconds/{phase}" in metrics for phase in _PHASES)
        else "episode_seconds/"
    )
    phases = {phase: number(metrics.get(prefix + phase)) or 0 for phase in _PHASES}
    if total := sum(phases.values()):
        for phase, seconds in phases.items():
            stages[_PHASES[phase]] += (number(metrics.get("wait_seconds/episodes")) or 0) * seconds / total
    return stages


class TimeLeft:
    """The steps and the evaluations that remain, each at the mean time of the latest ones."""

    def __init__(self) -> None:
        self._total: int | None = None
        self._eval_every: int | None = None
        self._step = 0
        self._evaluated: int | None = None
        self._steps: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._evaluations: deque[float] = deque(maxlen=_TIMED_EVALUATIONS)
        self._steps_since_start = 0
        self._cycle = 1
        """So many steps may be sampled together, of which the first then takes long and the others no time."""
        self._step_seconds: float | None = None
        self._has_warmed_up = False
        self._first_evaluation = 0.0
        """It includes warming up, and counts only until there are others."""

    def start(self, settings: Mapping[str, Any]) -> None:
        self._eval_every, self._steps_since_start = settings.get("eval_every"), 0
        self._cycle = min((settings.get("max_lag") or 0) + 1, _TIMED_STEPS)

    def plan(self, steps: int) -> None:
        self._total = steps

    def add_evaluation(self, step: int) -> None:
        self._evaluated = step

    def add_step(self, step: int, metrics: Metrics) -> None:
        # The waits leave out the evaluation before training, and a learner's recovery.
        waited = sum(number(value) or 0 for key, value in metrics.items() if key.startswith("wait_seconds/"))
        evaluation = number(metrics.get("wait_seconds/evaluation")) or 0
        if step == 1:
            self._first_evaluation = max((number(metrics.get("seconds")) or 0) - waited, 0)
        if evaluation and self._steps_since_start:
            self._evaluations.append(evaluation)
        self._step = step
        self._steps.append(waited - evaluation)
        self._steps_since_start += 1
        # A start's first cycle warms up and, after a resume, has episodes that were played before.
        cycles = min(self._steps_since_start - self._cycle, _TIMED_STEPS) // self._cycle
        if cycles > 0:
            self._step_seconds, self._has_warmed_up = fmean(list(self._steps)[-cycles * self._cycle :]), True
        elif not self._has_warmed_up:
            self._step_seconds = fmean(self._steps)

    def seconds(self) -> float | None:
        if self._total is None or (each_step := self._step_seconds) is None:
            return None
        each_evaluation = fmean(self._evaluations) if self._evaluations else self._first_evaluation
        return max(self._total - self._step, 0) * each_step + self._evaluations_left(self._total) * each_evaluation

    def _evaluations_left(self, total: int) -> int:
        if self._evaluated is None:
            return 0
        first = self._step + (self._evaluated == self._step)
        if first > total:
            return 0
        every = self._eval_every
        return 1 + ((total - 1) // every - (first - 1) // every if every else 0)
