"""The checks of the diagnosis, and the evidence that they look at. Each check looks for one fault."""

import math
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from operator import add
from typing import Any, Literal, NamedTuple

from rollwright.config.settings import is_supervised
from rollwright.types.episode import Metrics

WINDOW = 8
"""The steps that a check looks back on."""
MIN_COUNT = 8
"""Fewer groups, episodes or replies than this show nothing."""
SOLVED = 0.8
"""A reward this far up its task's range counts as solving it."""
_FAINT_SHARE = 0.6
"""From this share of a check's threshold on, there is a faint symptom."""


class Symptom(NamedTuple):
    kind: str
    subject: str
    """Tells findings of one kind apart, as a task's name does."""
    text: str
    clear: bool
    """Only a clear symptom begins a finding. A faint one keeps it going, so that it does not flicker at a threshold."""
    severity: Literal["warning", "info"] = "warning"


def number(value: object) -> float | None:
    """A metric's value, or None if it is not a finite number."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def span(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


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
        self.settings = settings
        self.tasks: dict[str, Mapping[str, Any]] = {task["name"]: task for task in settings.get("tasks") or ()}
        self.step = 0
        self.holding: Container[tuple[str, str]] = ()
        """The kind and the subject of each finding that held at the step before."""
        self.series = {key: Trend() for key in ("sampled_entropy", "logprob_gap", "ess", "lag_mean")}
        self.rewards = {task: Trend() for task in self.tasks}
        self._extremes: dict[str, tuple[float, float]] = {}
        self._rows: deque[Metrics] = deque(maxlen=WINDOW)
        self._counts: dict[str, deque[float]] = {}

    def add(self, metrics: Metrics) -> None:
        self.step = int(number(metrics.get("step")) or self.step + 1)
        # Format 1 left out every failure, and so had no count of its own for them.
        metrics = {f"left_out/{task}": metrics.get(f"failed/{task}") for task in self.tasks} | metrics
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

    def attained(self, task: str, reward: float) -> float:
        """0 at the bottom of the task's range, and 1 at the top."""
        bottom, top = self.reward_range(task)
        return (reward - bottom) / (top - bottom)


def idle_groups(evidence: Evidence) -> Iterator[Symptom]:
    """Tasks whose groups give little to learn from, because their rewards are equal or a filter rejects them.

    A filter takes the flat groups out of a step, so they then show only in what it rejects.
    """
    for task in evidence.tasks:
        groups, flat, rejected = (
            evidence.counts(f"{key}/{task}") for key in ("groups", "flat_groups", "filtered_groups")
        )
        sampled = list(map(add, groups, rejected))
        if _is_majority(rejected, sampled):
            reward = _weighted_mean(evidence.counts(f"reward/{task}"), sampled)
            facts = (
                f"`group_filter` rejected {sum(rejected):g} of {sum(sampled):g} groups in {evidence.when}, so most "
                "of the sampling is wasted. The mean reward of them all is"
            )
            yield _idle_symptom(
                evidence, "filtered_groups", task, facts, reward, _is_clear(evidence, rejected, sampled)
            )
        elif _is_majority(flat, groups):
            reward = _weighted_mean(evidence.counts(f"flat_reward/{task}"), flat)
            facts = (
                f"{sum(flat):g} of {sum(groups):g} groups in {evidence.when} had equal rewards, and so gave no "
                "gradient. Their mean reward is"
            )
            yield _idle_symptom(evidence, "flat_groups", task, facts, reward, _is_clear(evidence, flat, groups))


def _idle_symptom(evidence: Evidence, kind: str, task: str, facts: str, reward: float, clear: bool) -> Symptom:
    """The mean reward of the idle groups tells whether the task is solved, too hard, or short of variety."""
    attained = evidence.attained(task, reward)
    bottom, top = evidence.reward_range(task)
    facts += f" {reward:.3g}, on a range of {bottom:.3g} to {top:.3g}."
    threshold = SOLVED - 0.1 if ("solved", task) in evidence.holding else SOLVED
    if attained >= threshold:
        text = f"Task {task!r} is mostly solved: {facts} To learn more, give it harder `data` or a lower `weight`."
        return Symptom("solved", task, text, clear, "info")
    if attained <= 1 - SOLVED:
        fix = (
            "Hardly an episode succeeds. Read a few, to check the `reward`. Then give partial credit, use easier "
            "`data`, or raise `group_size`."
        )
    elif kind == "filtered_groups":
        fix = "Loosen the filter or, if it rejects equal rewards, raise `temperature` or `group_size`."
    else:
        fix = (
            "The model does the same on each try at an example, whether right or wrong. Raise `temperature` or "
            "`group_size`, or use a `reward` with finer steps."
        )
    return Symptom(kind, task, f"Task {task!r}: {facts} {fix}", clear)


def _is_majority(some: Sequence[float], groups: Sequence[float]) -> bool:
    return sum(some) > 0 and sum(some) >= 0.6 * sum(groups)


def _is_clear(evidence: Evidence, some: Sequence[float], groups: Sequence[float]) -> bool:
    least = MIN_COUNT if evidence.steps == WINDOW else 3 * MIN_COUNT
    return sum(some) >= max(0.8 * sum(groups), least)


def _weighted_mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


def entropy_collapse(evidence: Evidence) -> Iterator[Symptom]:
    """Entropy also falls in a run that goes well. It is a fault where a reward has stalled short of its top."""
    entropy = evidence.series["sampled_entropy"]
    if entropy.level is None or entropy.level >= 0.2 * entropy.peak:
        return
    unsolved = []
    for task, reward in evidence.rewards.items():
        if reward.level is None:
            continue
        attained = evidence.attained(task, reward.level)
        if attained < SOLVED:
            bottom, top = evidence.reward_range(task)
            stalled = reward.rise is not None and reward.rise < 0.02 * (top - bottom) and attained < SOLVED - 0.1
            unsolved.append((not stalled, attained, task, reward.level, top))
    if unsolved:
        hopeful, _, task, level, top = min(unsolved)
        text = (
            f"Entropy has collapsed, from {entropy.peak:.3g} to {entropy.level:.2g} per token by step {evidence.step}, "
            f"while the reward of task {task!r} has stalled at {level:.3g} of {top:.3g}. The model no longer explores. "
            f"Start again with a lower `lr`{_current_value(evidence, 'lr')}, or raise `entropy_bonus`, "
            "`groups_per_step` or `temperature`."
        )
        yield Symptom("entropy_collapse", "", text, entropy.level < 0.1 * entropy.peak and not hopeful)


def growing_gap(evidence: Evidence) -> Iterator[Symptom]:
    """A gap that is wide from the start is the learner's to report, since it knows its precision."""
    gap = evidence.series["logprob_gap"]
    # Rounding moves the gap about below these: the first in fp32, the second in 16 bits.
    limit = max(3 * gap.first, 1e-3 if gap.first < 1e-4 else 2e-2)
    if gap.level is not None and gap.level > 0.6 * limit:
        text = (
            f"The gap between the sampler's and the learner's log-probabilities has grown from {gap.first:.2g} to "
            f"{gap.level:.2g} by step {evidence.step}, for the same version of the weights. This biases the gradient. "
            "Set `precision` to fp16 or fp32 if it is coarser, take any quantisation out of `engine_args`, or lower "
            "`lr`."
        )
        yield Symptom("growing_gap", "", text, min(gap.values) > limit)


def low_ess(evidence: Evidence) -> Iterator[Symptom]:
    ess = evidence.series["ess"].level
    lag = evidence.series["lag_mean"].level
    if ess is None or ess >= 0.7:
        return
    # Each of these lets the policy move between the sampling of a token and its gradient.
    causes = [f"`max_lag`{_current_value(evidence, 'max_lag')}"] if lag else []
    causes += [
        f"`{key}`{_current_value(evidence, key)}"
        for key in ("passes", "minibatches")
        if evidence.settings.get(key, 1) > 1
    ]
    if evidence.settings.get("replay"):
        causes.append("the age of what `replay` keeps")
    if causes:
        fix = (
            "The policy moves too far between the sampling of a token and its gradient. "
            f"Lower {', '.join(causes)} or `lr`{_current_value(evidence, 'lr')}."
        )
    else:
        fix = "No token lags, so the sampler and the learner disagree. Check `precision` and `engine_args`."
    text = (
        f"The effective sample size is down to {ess:.0%} of the tokens by step {evidence.step}, so a few of them carry "
        f"the gradient. {fix}"
    )
    yield Symptom("low_ess", "", text, ess < 0.5)


def _current_value(evidence: Evidence, key: str) -> str:
    return "" if evidence.settings.get(key) is None else f" (now {evidence.settings[key]})"


def truncated_replies(evidence: Evidence) -> Iterator[Symptom]:
    for task, settings in evidence.tasks.items():
        if share := _share(evidence, task, "cut_off_replies", "replies", 0.25):
            text = (
                f"Task {task!r}: {share.words} were cut off before their end. Raise the task's `max_tokens` (now "
                f"{settings.get('max_tokens')}) or, if the model thinks at length, set `enable_thinking` to false in "
                "`template_args`."
            )
            yield Symptom("truncated_replies", task, text, share.clear)
        if share := _share(evidence, task, "truncated", "episodes", 0.25):
            text = (
                f"Task {task!r}: {share.words} ran out of context. Raise the task's `max_context`, and `cache_tokens` "
                "if that caps it, or shorten the prompts and the tools' results."
            )
            yield Symptom("truncated_episodes", task, text, share.clear)


def unparsed_calls(evidence: Evidence) -> Iterator[Symptom]:
    """Given replies are learned as they are written, whatever they hold."""
    if is_supervised(evidence.settings.get("loss")):
        return
    for task in evidence.tasks:
        if share := _share(evidence, task, "unparsed_replies", "calling_replies", 0.25, "replies with a tool call"):
            text = (
                f"Task {task!r}: {share.words} could not be parsed. Pass `tools` to `policy.chat`, show the model a "
                "worked call in its template's format, or lower `temperature`."
            )
            yield Symptom("unparsed_tool_calls", task, text, share.clear)


def failing_task(evidence: Evidence) -> Iterator[Symptom]:
    for task, settings in evidence.tasks.items():
        if share := _share(evidence, task, "failed", "episodes", 0.2):
            left_out = evidence.total(f"left_out/{task}")
            fate = "were not trained on" if left_out >= evidence.total(f"failed/{task}") else "count against the model"
            if 0 < left_out < evidence.total(f"failed/{task}"):
                fate += f", except {left_out:g} that were left out"
            text = (
                f"Task {task!r}: {share.words} failed, and {fate}. Each one's `reason` has the cause. Mend that, or "
                f"raise the task's `timeout` (now {settings.get('timeout')}) or `retries` (now "
                f"{settings.get('retries')})."
            )
            yield Symptom("failing_task", task, text, share.clear)


def task_mix(evidence: Evidence) -> Iterator[Symptom]:
    """With `epochs`, weights only set the order."""
    if len(evidence.tasks) < 2 or evidence.settings.get("epochs") or evidence.steps < WINDOW:
        return
    weights = {task: number(settings.get("weight")) or 1 for task, settings in evidence.tasks.items()}
    # In groups, since a selection may give one task larger groups than another.
    failing = {task: evidence.total(f"left_out/{task}") / (evidence.total(f"episodes/{task}") or 1) for task in weights}
    scored = {task: evidence.total(f"groups/{task}") * max(1 - failing[task], 0) for task in weights}
    groups = sum(evidence.total(f"groups/{task}") for task in weights)
    if not any(scored.values()):
        return
    for task in weights:
        wanted = weights[task] / sum(weights.values())
        got = scored[task] / sum(scored.values())
        if got >= 0.8 * wanted:
            continue
        if failing[task] > 0.2:
            fix = "Its episodes fail. Mend that, or raise its `weight`."
        else:
            fix = "Fast tasks overtake slow ones. Lower `max_lag` or `spare_groups`, or give the slow ones a `pool`."
        text = (
            f"Task {task!r} had {got:.0%} of what was trained on in {evidence.when}, where its `weight` asks for "
            f"{wanted:.0%}. {fix}"
        )
        yield Symptom("task_mix", task, text, got < 0.6 * wanted and wanted * groups >= MIN_COUNT)


class _Share(NamedTuple):
    words: str
    """Such as "30 of 64 replies in steps 3 to 10"."""
    clear: bool


def _share(evidence: Evidence, task: str, part: str, whole: str, limit: float, noun: str = "") -> _Share | None:
    """The metric `part` as a share of `whole`, if that is near `limit`. It is not clear while it is falling."""
    count = evidence.total(f"{part}/{task}")
    total = evidence.total(f"{whole}/{task}")
    if not count or count < _FAINT_SHARE * limit * total:
        return None
    half = WINDOW // 2
    late, late_total = (sum(list(evidence.counts(f"{key}/{task}"))[-half:]) for key in (part, whole))
    if evidence.steps < WINDOW:
        clear = evidence.steps >= 2 and count >= 3 * limit * total
    else:
        falling = late * (total - late_total) < 0.75 * (count - late) * late_total
        clear = count >= limit * total and late >= limit * late_total and not falling
    return _Share(f"{count:g} of {total:g} {noun or whole} in {evidence.when}", clear and count >= MIN_COUNT)


CHECKS = (
    idle_groups,
    truncated_replies,
    unparsed_calls,
    failing_task,
    task_mix,
    entropy_collapse,
    growing_gap,
    low_ess,
)
