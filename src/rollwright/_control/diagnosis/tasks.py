"""Faults of one task: in its replies, its episodes and its share of the run."""

from collections.abc import Iterator

from rollwright._config.imitation import is_supervised
from rollwright._control.diagnosis.evidence import FEWEST, WINDOW, Evidence, Sign, number

_FAINT = 0.6
"""Of a check's threshold."""


def truncated_replies(seen: Evidence) -> Iterator[Sign]:
    for task, settings in seen.tasks.items():
        if share := _share(seen, task, "cut_off_replies", "replies", 0.25):
            text = (
                f"Task {task!r}: {share[0]} were cut off before their end. Raise the task's `max_tokens` (now "
                f"{settings.get('max_tokens')}) or, if the model thinks at length, set `enable_thinking` to false in "
                "`template_args`."
            )
            yield Sign("truncated_replies", task, text, share[1])
        if share := _share(seen, task, "truncated", "episodes", 0.25):
            text = (
                f"Task {task!r}: {share[0]} ran out of context. Raise the task's `max_context`, and `cache_tokens` "
                "if that caps it, or shorten the prompts and the tools' results."
            )
            yield Sign("truncated_episodes", task, text, share[1])


def unparsed_calls(seen: Evidence) -> Iterator[Sign]:
    """Given replies are learned as they are written, whatever they hold."""
    for task in () if is_supervised(seen.settings.get("loss")) else seen.tasks:
        if share := _share(seen, task, "unparsed_replies", "calling_replies", 0.25, "replies with a tool call"):
            text = (
                f"Task {task!r}: {share[0]} could not be parsed. Pass `tools` to `policy.chat`, show the model a "
                "worked call in its template's format, or lower `temperature`."
            )
            yield Sign("unparsed_tool_calls", task, text, share[1])


def failing_task(seen: Evidence) -> Iterator[Sign]:
    for task, settings in seen.tasks.items():
        if share := _share(seen, task, "failed", "episodes", 0.2):
            left_out = seen.total(f"left_out/{task}")
            fate = "were not trained on" if left_out >= seen.total(f"failed/{task}") else "count against the model"
            if 0 < left_out < seen.total(f"failed/{task}"):
                fate += f", except {left_out:g} that were left out"
            text = (
                f"Task {task!r}: {share[0]} failed, and {fate}. Each one's `reason` has the cause. Mend that, or "
                f"raise the task's `timeout` (now {settings.get('timeout')}) or `retries` (now "
                f"{settings.get('retries')})."
            )
            yield Sign("failing_task", task, text, share[1])


def task_mix(seen: Evidence) -> Iterator[Sign]:
    """With `epochs`, weights only set the order."""
    if len(seen.tasks) < 2 or seen.settings.get("epochs") or seen.steps < WINDOW:
        return
    weights = {task: number(settings.get("weight")) or 1 for task, settings in seen.tasks.items()}
    # In groups, since a selection may give one task larger groups than another.
    failing = {task: seen.total(f"left_out/{task}") / (seen.total(f"episodes/{task}") or 1) for task in weights}
    scored = {task: seen.total(f"groups/{task}") * max(1 - failing[task], 0) for task in weights}
    groups = sum(seen.total(f"groups/{task}") for task in weights)
    all_weights, all_scored = sum(weights.values()), sum(scored.values())
    for task in weights if all_scored else ():
        wanted, got = weights[task] / all_weights, scored[task] / all_scored
        if got >= 0.8 * wanted:
            continue
        if failing[task] > 0.2:
            fix = "Its episodes fail. Mend that, or raise its `weight`."
        else:
            fix = "Fast tasks overtake slow ones. Lower `max_lag` or `spare_groups`, or give the slow ones a `pool`."
        text = (
            f"Task {task!r} had {got:.0%} of what was trained on in {seen.when}, where its `weight` asks for "
            f"{wanted:.0%}. {fix}"
        )
        yield Sign("task_mix", task, text, got < 0.6 * wanted and wanted * groups >= FEWEST)


def _share(seen: Evidence, task: str, part: str, whole: str, limit: float, noun: str = "") -> tuple[str, bool] | None:
    """The evidence in words, and whether it is clear. A fault that training is already curing is not."""
    count = seen.total(f"{part}/{task}")
    if not count or count < _FAINT * limit * (total := seen.total(f"{whole}/{task}")):
        return None
    half = WINDOW // 2
    late, late_total = (sum(list(seen.counts(f"{key}/{task}"))[-half:]) for key in (part, whole))
    if seen.steps < WINDOW:
        clear = seen.steps >= 2 and count >= 3 * limit * total
    else:
        falling = late * (total - late_total) < 0.75 * (count - late) * late_total
        clear = count >= limit * total and late >= limit * late_total and not falling
    return f"{count:g} of {total:g} {noun or whole} in {seen.when}", clear and count >= FEWEST


CHECKS = (truncated_replies, unparsed_calls, failing_task, task_mix)
