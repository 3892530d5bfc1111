"""What a step that is still open has shown so far, and the faults that can be told from that."""

from collections.abc import Iterator

from rollwright.config.settings import is_supervised
from rollwright.monitor.evidence import MIN_COUNT, SOLVED, Evidence, Symptom, quoted
from rollwright.monitor.symptoms import CONTEXT_FIX, UNPARSED_FIX, cut_off_fix, failures_fix, retries_fix
from rollwright.types.observation import Commonest, Observation, TaskSummary

_MIN_EXAMPLES = 4
_PATIENCE_SECONDS = 240.0
"""A run with no step yet is then judged on the episodes that it has, however few of all they are."""


def describe_wait(observation: Observation) -> str:
    """A line for the wait, and one for each task."""
    lines = [f"Still waiting after {observation.seconds:.0f} s: {observation.waiting_for}."]
    return "\n".join(lines + [f"Task {task!r}: {_describe(seen)}" for task, seen in observation.tasks.items()])


def _describe(seen: TaskSummary) -> str:
    head = f"{seen.finished} of {seen.finished + seen.playing} started episodes have finished"
    parts = [f"{head}, after {seen.tokens:.0f} sampled tokens on average" if seen.finished else head]
    if seen.rewards:
        lowest, mean, highest = seen.rewards
        spread = (
            f"{mean:.3g} each" if lowest == highest else f"{mean:.3g} on average, from {lowest:.3g} to {highest:.3g}"
        )
        parts.append(f"{seen.scored} scored {spread}")
    if seen.cut_off:
        parts.append(f"{seen.cut_off} had a reply cut off")
    if seen.truncated:
        parts.append(f"{seen.truncated} ran out of context")
    if seen.failures:
        parts.append(f"{seen.failures.total} failed, {_with_cause(seen.failures)}")
    if seen.retries:
        parts.append(f"{seen.retries.total} attempts were played again, {_with_cause(seen.retries)}")
    if seen.rejected:
        parts.append(f"`group_filter` rejected {seen.rejected} of {seen.groups} groups")
    return "; ".join(parts) + "."


def _with_cause(causes: Commonest) -> str:
    count = "all" if causes.with_cause == causes.total else causes.with_cause
    return f"{count} with a cause like {quoted(causes.cause)}"


def early_symptoms(observation: Observation, evidence: Evidence) -> Iterator[Symptom]:
    """Quick episodes finish first, and they are often the bad ones. So those under way count as good."""
    step = observation.step
    when = f"so far in step {step}" if observation.split == "train" else f"so far in the evaluation at step {step}"
    for task, seen in observation.tasks.items():
        if task not in evidence.tasks:
            continue
        least = max(MIN_COUNT, 0.2 * (seen.finished + seen.playing))
        overdue = not evidence.steps and observation.seconds >= _PATIENCE_SECONDS
        if seen.failures and seen.failures.total >= max(MIN_COUNT if overdue else least, 0.6 * seen.finished):
            text = (
                f"Task {task!r}: {seen.failures.total} of the {seen.finished} episodes that have finished {when} "
                f"failed, {_with_cause(seen.failures)}. {failures_fix(evidence, task)}"
            )
            yield Symptom("failing_task", task, text, True)
        elif seen.retries and seen.retries.total >= max(least, 0.6 * seen.finished):
            text = (
                f"Task {task!r}: {seen.retries.total} attempts have failed and been played again {when}, "
                f"{_with_cause(seen.retries)}. {retries_fix(evidence, task)}"
            )
            yield Symptom("retries", task, text, True)
        representative = seen.scored >= least and seen.examples >= _MIN_EXAMPLES
        # A later evaluation that scores nothing keeps no step from learning.
        matters = observation.split == "train" or not evidence.steps
        if matters and (representative or (overdue and seen.scored >= MIN_COUNT)):
            yield from _no_signal(task, seen, when, evidence)


def _no_signal(task: str, seen: TaskSummary, when: str, evidence: Evidence) -> Iterator[Symptom]:
    """Equal rewards, with what their episodes have in common as the likely cause, or a filter that keeps little."""
    if not seen.rewards or is_supervised(evidence.settings.get("loss")):
        return
    lowest, mean, highest = seen.rewards
    # If a step has had better episodes, these are only the quick ones. Should they be all, the steps will show it.
    if lowest == highest and evidence.attained(task, mean) < SOLVED and not evidence.has_given_more(task, highest):
        facts = (
            f"Task {task!r}: all {seen.scored} episodes that have been scored {when} got {mean:.3g}, after "
            f"{seen.tokens:.0f} sampled tokens on average. Equal rewards give no gradient."
        )
        causes = (
            ("truncated_replies", seen.cut_off, "had a reply cut off", cut_off_fix(evidence, task)),
            ("truncated_episodes", seen.truncated, "ran out of context", CONTEXT_FIX),
            ("unparsed_tool_calls", seen.unparsed, "ended on a tool call that could not be parsed", UNPARSED_FIX),
        )
        kind, count, what, fix = max(causes, key=lambda cause: cause[1])
        if 2 * count > seen.scored:
            yield Symptom(kind, task, f"{facts} The likely cause is that {count} {what}. {fix}", True)
            return
        fix = (
            f"One reply ends in {quoted(seen.ending)}. Check that the `reward` finds the answer in such a reply. If "
            "it does, the task may be too hard: give partial credit, or use easier `data`."
        )
        yield Symptom("filtered_groups" if seen.rejected else "flat_groups", task, f"{facts} {fix}", True)
    elif seen.rejected >= max(3 * MIN_COUNT, 0.8 * seen.groups) or seen.rejected == seen.groups >= MIN_COUNT:
        facts = (
            f"Task {task!r}: `group_filter` has rejected {seen.rejected} of {seen.groups} groups {when}, and each is "
            f"replaced before the step can end. The mean reward is {mean:.3g}."
        )
        if evidence.attained(task, mean) >= SOLVED:
            fix = "The task is mostly solved. To learn more, give it harder `data` or a lower `weight`."
            yield Symptom("solved", task, f"{facts} {fix}", True, "info")
        else:
            fix = "Loosen the filter or, if it rejects equal rewards, raise `temperature` or `group_size`."
            yield Symptom("filtered_groups", task, f"{facts} {fix}", True)
