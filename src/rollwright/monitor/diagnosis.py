"""Says what is wrong with a run, from its step metrics and its settings alone."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from rollwright.config.settings import is_supervised
from rollwright.monitor.symptoms import CHECKS, Evidence, number, span
from rollwright.store.entries import Kind
from rollwright.types.episode import Metrics

_SETTLED_STEPS = 10
"""After so many steps, start-up no longer decides the bottleneck."""
_MAX_STEPS = 100

# The stages that a step can wait for.
_SAMPLER = "the sampler"
_LEARNER = "the learner"
_ENVIRONMENT = "the environment"
_REWARD = "the reward"
_COMPONENTS = {
    "selection": "the selection",
    "group_filter": "the group filter",
    "shaping": "the shaping",
    "advantage": "the advantage",
    "replay": "the replay",
    "memory": "the memory function",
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
_PHASES = {"waiting": _SAMPLER, "sampling": _SAMPLER, "environment": _ENVIRONMENT, "reward": _REWARD}
"""The stage of each `episode_seconds/` metric."""
_FIXES = {
    _SAMPLER: "Add `replicas` to the sampler pool, raise `max_lag`, or lower `max_tokens`.",
    _LEARNER: "Add `replicas` to the learner pool, or raise `micro_batch_tokens`.",
    _ENVIRONMENT: "Raise `max_lag` so that more episodes run at once, set `spare_episodes`, or add agent `replicas`.",
    _REWARD: "Add `replicas` to a reward pool, or raise `max_lag`.",
    "weight transfer": "Raise `max_lag`, set `lora`, or use a faster `weight_store`.",
    "evaluation": "Raise `eval_every`, lower `eval_samples`, or use less `eval_data`.",
    "the driver": "It makes the examples and writes the journal. Look for a slow `data` function, or a slow disk.",
    **{
        stage: f"The code of `{key}` runs in the driver, and all else waits for it. Make it faster."
        for key, stage in _COMPONENTS.items()
    },
}
_TAKING_TURNS = "The sampler and the learner take turns on one device. With more devices, give each its own in `pools`."
_SLOTS = "If the log says that episodes wait for a slot, raise `max_concurrent` first."
# Nothing is sampled, and the only work of an episode is to tokenise its example.
_SUPERVISED_FIXES = {
    _LEARNER: "Raise `micro_batch_tokens` or, with more devices, the `replicas` of a learner pool.",
    _ENVIRONMENT: "Here that is the tokenising of examples. Raise `max_lag`, or add agent `replicas`.",
}


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    severity: Literal["warning", "info"]
    text: str
    first_step: int
    last_step: int
    active: bool
    """Whether it still held at the latest step."""


class Diagnosis:
    """Takes a run's steps one at a time, at a cost that does not grow with their number."""

    kinds = frozenset({Kind.START, Kind.STEP, Kind.EVALUATION})
    """The entries that `read` takes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are as run.json has them."""
        self._evidence = Evidence(settings)
        self._bottleneck = Bottleneck(settings)
        self._open: dict[tuple[str, str], Finding] = {}
        self._ended: list[Finding] = []

    def read(self, kind: int, entry: Mapping[str, Any]) -> list[Finding]:
        """Takes the journal's next entry of one of `kinds`, and returns the findings that begin with it."""
        return self.add(entry["metrics"]) if kind == Kind.STEP else []

    def seconds_left(self) -> float | None:
        return None

    def add(self, metrics: Metrics) -> list[Finding]:
        """Returns the findings that begin with this step."""
        self._evidence.add(metrics)
        step = self._evidence.step
        before, self._open = self._open, {}
        self._evidence.holding = set(before)
        begun = []
        for symptom in (symptom for check in CHECKS for symptom in check(self._evidence)):
            earlier = before.pop((symptom.kind, symptom.subject), None)
            if not earlier and not symptom.clear:
                continue
            finding = Finding(
                kind=symptom.kind,
                severity=symptom.severity,
                text=earlier.text if earlier and not symptom.clear else symptom.text,
                first_step=earlier.first_step if earlier else step,
                last_step=step,
                active=True,
            )
            self._open[symptom.kind, symptom.subject] = finding
            if not earlier:
                begun.append(finding)
        self._ended += [replace(finding, active=False) for finding in before.values()]
        self._bottleneck.add(step, metrics)
        if self._bottleneck.just_settled:
            begun += self.bottleneck()
        return begun

    def bottleneck(self) -> list[Finding]:
        """One finding, or none if the steps have no times."""
        if not (text := self._bottleneck.describe()):
            return []
        first, last = self._bottleneck.steps
        return [Finding(kind="bottleneck", severity="info", text=text, first_step=first, last_step=last, active=True)]

    def findings(self) -> list[Finding]:
        """In the order in which they began, and then the bottleneck."""
        return sorted([*self._ended, *self._open.values()], key=lambda finding: finding.first_step) + self.bottleneck()


class Bottleneck:
    """Finds the stage that the latest steps spent the most time waiting for."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        pools = (settings.get("pools") or {}).values()
        split = any(pool.get("kind") in ("sampler", "learner") for pool in pools)
        self._fixes = _FIXES
        if is_supervised(settings.get("loss")):
            self._fixes = _FIXES | _SUPERVISED_FIXES
        elif not split or any(pool.get("takes_turns") for pool in pools):
            self._fixes = _FIXES | dict.fromkeys((_SAMPLER, _LEARNER), _TAKING_TURNS)
        if any(task.get("max_concurrent") for task in settings.get("tasks") or ()):
            self._fixes = self._fixes | {stage: f"{_SLOTS} {self._fixes[stage]}" for stage in (_SAMPLER, _ENVIRONMENT)}
        self._rows: deque[tuple[int, Metrics]] = deque(maxlen=_MAX_STEPS)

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
    """A step's waits by stage. Its wait for episodes is divided in proportion to where those spent their time."""
    stages = dict.fromkeys(_FIXES, 0.0)
    for wait, stage in _WAITS.items():
        stages[stage] += number(metrics.get(f"wait_seconds/{wait}")) or 0
    phases = {phase: number(metrics.get(f"episode_seconds/{phase}")) or 0 for phase in _PHASES}
    if total := sum(phases.values()):
        for phase, seconds in phases.items():
            stages[_PHASES[phase]] += (number(metrics.get("wait_seconds/episodes")) or 0) * seconds / total
    return stages
