"""Says what is wrong with a run, from a few kinds of entry in its journal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from rollwright.monitor.evidence import Evidence, Symptom
from rollwright.monitor.generalization import HeldOut, same_answer
from rollwright.monitor.long_wait import describe_wait, early_symptoms
from rollwright.monitor.symptoms import CHECKS
from rollwright.monitor.timing import Bottleneck, TimeLeft
from rollwright.store.entries import Kind
from rollwright.types.episode import Metrics
from rollwright.types.observation import Observation, RunPlan, TaskSummary

_Key = tuple[str, str]
"""A finding's kind and its task."""

_QUIET_STEPS = 32
"""A finding that is back within so many steps is the same one, and is not said again."""


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    name: str
    """What silences it: its kind and, if it is about one task, that task's name."""
    severity: Literal["warning", "info"]
    text: str
    first_step: int
    last_step: int
    active: bool = True
    """Whether it still holds."""


class Diagnosis:
    """Takes a run's entries one at a time, at a cost that does not grow with their number."""

    kinds = frozenset({Kind.START, Kind.STEP, Kind.EVALUATION, Kind.OBSERVATION})
    """The entries that `read` takes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are as run.json has them. They count until a start brings its own, which format 1 does not."""
        self._evidence = Evidence(settings)
        self._held_out = HeldOut(self._evidence)
        self._bottleneck = Bottleneck(settings)
        self._time_left = TimeLeft()
        self._open: dict[_Key, Finding] = {}
        self._ended: defaultdict[_Key, list[Finding]] = defaultdict(list)
        self._observed: Mapping[str, TaskSummary] = {}
        """What was observed of the step whose entry comes next."""
        self._wait: Finding | None = None
        self._early: set[_Key] = set()
        """The findings that a wait has raised, and that no step has judged yet."""
        self._raised_early: set[_Key] = set()
        """Since the start. The episodes that finish first may mislead in every step, and should do so only once."""

    def read(self, kind: int, entry: Mapping[str, Any]) -> list[Finding]:
        """Takes the journal's next entry of one of `kinds`, and returns what the user should now be told."""
        if kind == Kind.START:
            findings = self._on_start(entry.get("settings", self._evidence.settings), entry.get("code", {}))
        elif kind == Kind.STEP:
            findings = self._on_step(entry["metrics"])
        elif kind == Kind.EVALUATION:
            findings = self._on_evaluation(entry["metrics"])
        else:
            findings = self._on_observation(convert(entry, Observation | RunPlan))
        return self._unsilenced(findings)

    def findings(self) -> list[Finding]:
        """In the order in which they began, then a wait that is still going on, and then the bottleneck."""
        found = sorted(chain(*self._ended.values(), self._open.values()), key=lambda finding: finding.first_step)
        return self._unsilenced([*found, self._wait] if self._wait else found) + self.bottleneck()

    def bottleneck(self) -> list[Finding]:
        """One finding, or none if the steps have no times."""
        if not (text := self._bottleneck.describe()):
            return []
        return self._unsilenced([_finding(Symptom("bottleneck", "", text, True, "info"), *self._bottleneck.steps)])

    def seconds_left(self) -> float | None:
        """As of the latest step or evaluation. None before the first step."""
        return self._time_left.seconds()

    def _on_start(self, settings: Mapping[str, Any], code: Mapping[str, str]) -> list[Finding]:
        """Returns the findings that hold, and were silenced until now."""
        said = self._unsilenced(self._open.values())
        self._evidence.start(settings)
        self._held_out.start(code)
        self._bottleneck.start(settings)
        self._time_left.start(settings)
        self._observed, self._wait, self._raised_early = {}, None, set()
        return [finding for finding in self._open.values() if finding not in said]

    def _on_step(self, metrics: Metrics) -> list[Finding]:
        evidence = self._evidence
        evidence.add(metrics, self._observed)
        evidence.holding = set(self._open)
        self._observed, self._wait, self._early = {}, None, set()
        symptoms = [symptom for check in (*CHECKS, same_answer) for symptom in check(evidence)]
        begun = self._update(symptoms + self._held_out.symptoms, evidence.step, judges=lambda _: True)
        self._time_left.add_step(evidence.step, metrics)
        self._bottleneck.add(evidence.step, metrics)
        return begun + self.bottleneck() if self._bottleneck.just_settled else begun

    def _on_evaluation(self, metrics: Metrics) -> list[Finding]:
        self._wait = None
        self._time_left.add_evaluation(metrics["step"])
        self._held_out.add(metrics)
        return self._update(self._held_out.symptoms, metrics["step"], judges=lambda key: key[0] == "held_out_fall")

    def _on_observation(self, observation: Observation | RunPlan) -> list[Finding]:
        if isinstance(observation, RunPlan):
            self._time_left.plan(observation.steps)
            return []
        if not observation.waiting_for:
            self._observed = observation.tasks
            return []
        step = observation.step
        self._wait = _finding(Symptom("long_wait", "", describe_wait(observation), True, "info"), step, step)
        symptoms = {(each.kind, each.task): each for each in early_symptoms(observation, self._evidence)}
        new = symptoms.keys() - self._open.keys() - self._raised_early
        self._early |= new
        self._raised_early |= new
        # A wait raises findings and brings their figures up to date. Only a step ends them.
        symptoms = {key: symptom for key, symptom in symptoms.items() if key in self._early}
        return [self._wait, *self._update(symptoms.values(), step, judges=symptoms.__contains__)]

    def _update(self, symptoms: Iterable[Symptom], step: int, judges: Callable[[_Key], bool]) -> list[Finding]:
        """Returns the findings that begin. One for which `judges` is true ends unless it has a symptom."""
        before = {key: self._open.pop(key) for key in list(self._open) if judges(key)}
        begun = []
        for symptom in symptoms:
            key = symptom.kind, symptom.task
            if earlier := before.pop(key, None):
                text = symptom.text if symptom.clear else earlier.text
                self._open[key] = replace(earlier, text=text, last_step=step)
            elif symptom.clear and (ended := self._ended[key]) and step - ended[-1].last_step <= _QUIET_STEPS:
                self._open[key] = replace(ended.pop(), text=symptom.text, last_step=step, active=True)
            elif symptom.clear:
                self._open[key] = _finding(symptom, step, step)
                begun.append(self._open[key])
        for key, finding in before.items():
            self._ended[key].append(replace(finding, active=False))
        return begun

    def _unsilenced(self, findings: Iterable[Finding]) -> list[Finding]:
        silence = self._evidence.settings.get("silence") or ()
        return [finding for finding in findings if finding.kind not in silence and finding.name not in silence]


def _finding(symptom: Symptom, first: int, last: int) -> Finding:
    kind, task, text, _, severity = symptom
    name = f"{kind}/{task}" if task else kind
    return Finding(kind=kind, name=name, severity=severity, text=text, first_step=first, last_step=last)
