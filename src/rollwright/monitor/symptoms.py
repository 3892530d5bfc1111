"""The checks on the latest steps' metrics. Each looks for one fault."""

from collections.abc import Iterator, Sequence
from operator import add
from typing import NamedTuple

from rollwright.config.settings import is_supervised
from rollwright.monitor.evidence import MIN_COUNT, SOLVED, WINDOW, Evidence, Symptom, number, quoted

_FAINT_SHARE = 0.6
"""From this share of a check's threshold on, there is a faint symptom."""

CONTEXT_FIX = (
    "Raise the task's `max_context`, and `cache_tokens` if that caps it, or shorten the prompts and the tools' results."
)
UNPARSED_FIX = (
    "Pass `tools` to `policy.chat`, show the model a worked call in its template's format, or lower `temperature`."
)
RESTARTS_FIX = (
    "The log says why each worker was lost or ran short of memory. Mend that, or lower the task's `max_concurrent`."
)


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
    # Whichever of the two findings holds has the benefit of the doubt.
    threshold = SOLVED + 0.1 * ((kind, task) in evidence.holding) - 0.1 * (("solved", task) in evidence.holding)
    constant = evidence.constant_answer(task)
    if attained >= threshold:
        text = f"Task {task!r} is mostly solved: {facts} To learn more, give it harder `data` or a lower `weight`."
        return Symptom("solved", task, text, clear and constant is None, "info")
    if attained <= 1 - SOLVED and 2 * evidence.total(f"cut_off_replies/{task}") > evidence.total(f"replies/{task}"):
        fix = "Most replies were cut off by `max_tokens`, which is the likely cause."
    elif ("same_answer", task) in evidence.holding:
        fix = "The cause is that the model gives one answer whatever it is asked."
    elif constant is not None:
        fix = f"Nearly every episode answered {quoted(constant)}, also where that scored low. {constant_fix(evidence)}"
    elif attained <= 1 - SOLVED:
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


def constant_fix(evidence: Evidence) -> str:
    return (
        "Balance the answers in `data`, and check that `reward` does not pay for a constant. Then start again with a "
        f"lower `lr`{evidence.current('lr')}, or with `kl` or `entropy_bonus`."
    )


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
        if reward.level is None or ("same_answer", task) in evidence.holding:  # That finding says more.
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
            f"Start again with a lower `lr`{evidence.current('lr')}, or raise `entropy_bonus`, "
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
    causes = [f"`max_lag`{evidence.current('max_lag')}"] if lag else []
    causes += [
        f"`{key}`{evidence.current(key)}" for key in ("passes", "minibatches") if evidence.settings.get(key, 1) > 1
    ]
    if evidence.settings.get("replay"):
        causes.append("the age of what `replay` keeps")
    if causes:
        fix = (
            "The policy moves too far between the sampling of a token and its gradient. "
            f"Lower {', '.join(causes)} or `lr`{evidence.current('lr')}."
        )
    else:
        fix = "No token lags, so the sampler and the learner disagree. Check `precision` and `engine_args`."
    text = (
        f"The effective sample size is down to {ess:.0%} of the tokens by step {evidence.step}, so a few of them carry "
        f"the gradient. {fix}"
    )
    yield Symptom("low_ess", "", text, ess < 0.5)


def truncated_replies(evidence: Evidence) -> Iterator[Symptom]:
    for task in evidence.tasks:
        if share := _share(evidence, task, "cut_off_replies", "replies", 0.25):
            text = f"Task {task!r}: {share.words} were cut off before their end. {cut_off_fix(evidence, task)}"
            yield Symptom("truncated_replies", task, text, share.clear)
        if share := _share(evidence, task, "truncated", "episodes", 0.25):
            text = f"Task {task!r}: {share.words} ran out of context. {CONTEXT_FIX}"
            yield Symptom("truncated_episodes", task, text, share.clear)


def cut_off_fix(evidence: Evidence, task: str) -> str:
    return (
        f"Raise the task's `max_tokens` (now {evidence.tasks[task].get('max_tokens')}) or, if the model thinks at "
        "length, set `enable_thinking` to false in `template_args`."
    )


def unparsed_calls(evidence: Evidence) -> Iterator[Symptom]:
    """Given replies are learned as they are written, whatever they hold."""
    if is_supervised(evidence.settings.get("loss")):
        return
    for task in evidence.tasks:
        if share := _share(evidence, task, "unparsed_replies", "calling_replies", 0.25, "replies with a tool call"):
            text = f"Task {task!r}: {share.words} could not be parsed. {UNPARSED_FIX}"
            yield Symptom("unparsed_tool_calls", task, text, share.clear)


def failing_task(evidence: Evidence) -> Iterator[Symptom]:
    for task in evidence.tasks:
        if share := _share(evidence, task, "failed", "episodes", 0.2):
            left_out = evidence.total(f"left_out/{task}")
            fate = "were not trained on" if left_out >= evidence.total(f"failed/{task}") else "count against the model"
            if 0 < left_out < evidence.total(f"failed/{task}"):
                fate += f", except {left_out:g} that were left out"
            text = (
                f"Task {task!r}: {share.words} failed, and {fate}. Each one's `reason` has the cause. "
                f"{failures_fix(evidence, task)}"
            )
            yield Symptom("failing_task", task, text, share.clear)


def failures_fix(evidence: Evidence, task: str) -> str:
    timeout, retries = (evidence.tasks[task].get(key) for key in ("timeout", "retries"))
    return f"Mend that, or raise the task's `timeout` (now {timeout}) or `retries` (now {retries})."


def repeated_episodes(evidence: Evidence) -> Iterator[Symptom]:
    """Episodes that succeed in the end leave no trace in the rewards, but cost time."""
    for task in evidence.tasks:
        if _share(evidence, task, "failed", "episodes", 0.2):  # Their failure is the finding.
            continue
        if share := _share(evidence, task, "retries", "episodes", 0.2):
            text = (
                f"Task {task!r}: {evidence.total(f'retries/{task}'):g} attempts failed and were played again, for "
                f"{evidence.total(f'episodes/{task}'):g} episodes in {evidence.when}. Lately the commonest cause is "
                f"{quoted(evidence.retry_causes[task])}. {retries_fix(evidence, task)}"
            )
            yield Symptom("retries", task, text, share.clear)
    restarts, episodes = evidence.counts("restarts"), evidence.total("episodes")
    if restarts and sum(restarts) > _FAINT_SHARE * 0.2 * episodes:
        text = (
            f"{sum(restarts):g} episodes started again through no fault of their own, for {episodes:g} that were "
            f"trained on in {evidence.when}. {RESTARTS_FIX}"
        )
        # One lost worker is an accident, which the log has reported already.
        recurs = sum(count > 0 for count in restarts) >= 3
        yield Symptom("restarts", "", text, recurs and sum(restarts) >= max(0.2 * episodes, MIN_COUNT))


def retries_fix(evidence: Evidence, task: str) -> str:
    return (
        "Each costs its own time and a back-off, and the episodes that get through may not be typical. Mend the "
        f"cause, or raise the task's `timeout` (now {evidence.tasks[task].get('timeout')}) if attempts need longer."
    )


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
        taught_nothing = 0 < evidence.total(f"groups/{task}") == evidence.total(f"flat_groups/{task}")
        clear = (evidence.steps >= 2 or taught_nothing) and count >= 3 * limit * total
    else:
        falling = late * (total - late_total) < 0.75 * (count - late) * late_total
        clear = count >= limit * total and late >= limit * late_total and not falling
    return _Share(f"{count:g} of {total:g} {noun or whole} in {evidence.when}", clear and count >= MIN_COUNT)


CHECKS = (
    idle_groups,
    truncated_replies,
    unparsed_calls,
    failing_task,
    repeated_episodes,
    task_mix,
    entropy_collapse,
    growing_gap,
    low_ess,
)
