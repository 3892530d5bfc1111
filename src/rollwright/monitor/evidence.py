"""What the checks of the diagnosis look at, and what they give."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple

from rollwright.types.episode import Metrics
from rollwright.types.observation import CommonAnswer, TaskSummary

WINDOW = 8
"""The steps that a check looks back on."""
MIN_COUNT = 8
"""Fewer groups, episodes or replies than this show nothing."""
SOLVED = 0.8
"""A reward this far up its task's range counts as solving it."""
_MAX_ANSWER_GROUPS = 512
_NOTHING = TaskSummary()


class Symptom(NamedTuple):
    kind: str
    task: str
    """Empty if it is about the whole run."""
    text: str
    clear: bool
    """Only a clear symptom begins a finding. A faint one keeps it going, so that it does not flicker at a threshold."""
    severity: Literal["warning", "info"] = "warning"


def number(value: object) -> float | None:
    """A metric's value, or None if it is not a finite number."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def span(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def quoted(text: str) -> str:
    """Text from a model or an error, on one line and with escapes. Backticks in a finding mark our own names."""
    return repr(text).replace("`", r"\x60")


class Trend:
    """A metric over the steps that have it. Its level is the mean of the latest half window."""

    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=WINDOW // 2)
        self.level: float | None = None
        self.first = self.peak = 0.0
        self._levels: deque[float] = deque(maxlen=WINDOW // 2 + 1)

    def add(self, value: float | None) -> None:
        if value is None:
            return
        self.values.append(value)
        if len(self.values) == self.values.maxlen:
            level = sum(self.values) / len(self.values)
            if self.level is None:
                self.first = self.peak = level
            self.level, self.peak = level, max(self.peak, level)
            self._levels.append(level)

    @property
    def rise(self) -> float | None:
        """How much the level has risen since half a window ago."""
        return self._levels[-1] - self._levels[0] if len(self._levels) == self._levels.maxlen else None


class Evidence:
    """What the checks look at: the settings, the metrics of the last `WINDOW` steps, and a few longer trends."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.step = 0
        self.holding: Container[tuple[str, str]] = ()
        """The kind and the task of each finding that held at the step before."""
        self.series = {key: Trend() for key in ("sampled_entropy", "logprob_gap", "ess", "lag_mean")}
        self.rewards: dict[str, Trend] = {}
        self.answers: defaultdict[str, deque[tuple[int, CommonAnswer]]] = defaultdict(deque)
        """For each task, the latest steps in a row whose episodes mostly gave the same answer."""
        self.retry_causes: dict[str, str] = {}
        """For each task, the commonest one in the latest step that had retries."""
        self._extremes: dict[str, tuple[float, float]] = {}
        self._rows: deque[Metrics] = deque(maxlen=WINDOW)
        self._counts: dict[str, deque[float]] = {}
        self.start(settings)

    def start(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.tasks: dict[str, Mapping[str, Any]] = {task["name"]: task for task in settings.get("tasks") or ()}
        self.rewards = {task: self.rewards.get(task) or Trend() for task in self.tasks}

    def add(self, metrics: Metrics, observed: Mapping[str, TaskSummary]) -> None:
        self.step = int(number(metrics.get("step")) or self.step + 1)
        # Format 1 left out every failure, and so had no count of its own for them.
        metrics = {f"left_out/{task}": metrics.get(f"failed/{task}") for task in self.tasks} | metrics
        for task in self.tasks:
            summary = observed.get(task, _NOTHING)
            if summary.retries:
                metrics[f"retries/{task}"], self.retry_causes[task] = summary.retries.total, summary.retries.cause
            if summary.groups:  # Not the step's own, which may have finished before the last step did.
                self._add_answer(task, summary.answer)
        self._rows.append(metrics)
        for key, counts in self._counts.items():
            counts.append(number(metrics.get(key)) or 0)
        for key, series in self.series.items():
            series.add(number(metrics.get(key)))
        for task, series in self.rewards.items():
            series.add(number(metrics.get(f"reward/{task}")))
            low = number(metrics.get(f"reward_min/{task}"))
            high = number(metrics.get(f"reward_max/{task}"))
            if low is not None and high is not None:
                lowest, highest = self._extremes.get(task, (low, high))
                self._extremes[task] = min(lowest, low), max(highest, high)

    def _add_answer(self, task: str, answer: CommonAnswer | None) -> None:
        streak = self.answers[task]
        if streak and (not answer or answer.key != streak[-1][1].key):
            streak.clear()
        if answer:
            streak.append((self.step, answer))
            while sum(len(each.groups) for _, each in streak) > _MAX_ANSWER_GROUPS:
                streak.popleft()

    @property
    def steps(self) -> int:
        """How many steps the window has so far."""
        return len(self._rows)

    @property
    def when(self) -> str:
        return span(self.step - self.steps + 1, self.step)

    def counts(self, key: str) -> deque[float]:
        """One for each step of the window, with 0 where it is missing."""
        if key not in self._counts:
            self._counts[key] = deque((number(row.get(key)) or 0 for row in self._rows), maxlen=WINDOW)
        return self._counts[key]

    def total(self, key: str) -> float:
        return sum(self.counts(key))

    def reward_range(self, task: str) -> tuple[float, float]:
        """A reward's scale is not declared. It is taken to span 0 to 1 and all that was seen, unless it is a cost."""
        lowest, highest = self._extremes.get(task, (0, 1))
        return (lowest, highest) if lowest < highest <= 0 else (min(lowest, 0), max(highest, 1))

    def highest(self, task: str) -> float:
        return self._extremes.get(task, (0, 0))[1]

    def constant_answer(self, task: str) -> str | None:
        """The answer that nearly all episodes of the window gave, if that was wrong for several examples."""
        answers = [answer for step, answer in self.answers[task] if step > self.step - self.steps]
        groups = [group for answer in answers for group in answer.groups]
        same, others = sum(group.same for group in groups), sum(len(group.others) for group in groups)
        wrong = {each.prompt for each in groups if each.best is not None and self.attained(task, each.best) < SOLVED}
        return answers[-1].text if len(groups) >= MIN_COUNT and len(wrong) > 1 and same >= 9 * others else None

    def has_given_more(self, task: str, reward: float) -> bool:
        return task in self._extremes and self.highest(task) > reward

    def current(self, key: str) -> str:
        """Such as " (now 0.03)", to follow a setting's name."""
        return "" if self.settings.get(key) is None else f" (now {self.settings[key]})"

    def attained(self, task: str, reward: float) -> float:
        """0 at the bottom of the task's range, and 1 at the top."""
        bottom, top = self.reward_range(task)
        return (reward - bottom) / (top - bottom)
