"""The checks of the diagnosis. Each looks at the recent steps' metrics for one fault."""

from collections.abc import Iterator, Sequence
from operator import add

from rollwright.config.code import is_supervised
from rollwright.monitor.evidence import FEWEST, SOLVED, WINDOW, Evidence, Sign, number

# Tasks whose groups give little to learn from, because their rewards are equal or a filter rejects them.


def idle_groups(seen: Evidence) -> Iterator[Sign]:
    """A filter takes the flat groups out of a step, so that they are only seen in what it rejects."""
    for task in seen.tasks:
        groups, flat, rejected = (seen.counts(f"{key}/{task}") for key in ("groups", "flat_groups", "filtered_groups"))
        played = list(map(add, groups, rejected))
        if _most(rejected, played):
            reward = _mean(seen.counts(f"reward/{task}"), played)
            facts = (
                f"`group_filter` rejected {sum(rejected):g} of {sum(played):g} groups in {seen.when}, so most of the "
                "sampling is wasted. The mean reward of them all is"
            )
            yield _sign(seen, "filtered_groups", task, facts, reward, _is_clear(seen, rejected, played))
        elif _most(flat, groups):
            reward = _mean(seen.counts(f"flat_reward/{task}"), flat)
            facts = (
                f"{sum(flat):g} of {sum(groups):g} groups in {seen.when} had equal rewards, and so gave no gradient. "
                "Their mean reward is"
            )
            yield _sign(seen, "flat_groups", task, facts, reward, _is_clear(seen, flat, groups))


def _sign(seen: Evidence, kind: str, task: str, facts: str, reward: float, clear: bool) -> Sign:
    attained, (bottom, top) = seen.attained(task, reward), seen.reward_range(task)
    facts += f" {reward:.3g}, on a range of {bottom:.3g} to {top:.3g}."
    if attained >= (SOLVED - 0.1 if ("solved", task) in seen.holding else SOLVED):
        text = f"Task {task!r} is mostly solved: {facts} To learn more, give it harder `data` or a lower `weight`."
        return Sign("solved", task, text, clear, "info")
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
    return Sign(kind, task, f"Task {task!r}: {facts} {fix}", clear)


def _most(some: Sequence[float], groups: Sequence[float]) -> bool:
    return 0 < sum(some) >= 0.6 * sum(groups)


def _is_clear(seen: Evidence, some: Sequence[float], groups: Sequence[float]) -> bool:
    return sum(some) >= max(0.8 * sum(groups), FEWEST if seen.steps == WINDOW else 3 * FEWEST)


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


# Faults of the policy, and of the way from the sampler to the learner.


def entropy_collapse(seen: Evidence) -> Iterator[Sign]:
    """Entropy also falls in a run that goes well. It is a fault where a reward has stalled short of its top."""
    entropy = seen.series["sampled_entropy"]
    if entropy.level is None or entropy.level >= 0.2 * entropy.peak:
        return
    unsolved = []
    for task, reward in seen.rewards.items():
        if reward.level is not None and (attained := seen.attained(task, reward.level)) < SOLVED:
            bottom, top = seen.reward_range(task)
            stalled = reward.rise is not None and reward.rise < 0.02 * (top - bottom) and attained < SOLVED - 0.1
            unsolved.append((not stalled, attained, task, reward.level, top))
    if unsolved:
        hopeful, _, task, level, top = min(unsolved)
        text = (
            f"Entropy has collapsed, from {entropy.peak:.3g} to {entropy.level:.2g} per token by step {seen.step}, "
            f"while the reward of task {task!r} has stalled at {level:.3g} of {top:.3g}. The model no longer explores. "
            f"Start again with a lower `lr`{_now(seen, 'lr')}, or raise `entropy_bonus`, `groups_per_step` or "
            "`temperature`."
        )
        yield Sign("entropy_collapse", "", text, entropy.level < 0.1 * entropy.peak and not hopeful)


def growing_gap(seen: Evidence) -> Iterator[Sign]:
    """A gap that is wide from the start is the learner's to report, since it knows its precision."""
    gap = seen.series["logprob_gap"]
    # Rounding moves the gap about below these: the first in fp32, the second in 16 bits.
    limit = max(3 * gap.first, 1e-3 if gap.first < 1e-4 else 2e-2)
    if gap.level is not None and gap.level > 0.6 * limit:
        text = (
            f"The gap between the sampler's and the learner's log-probabilities has grown from {gap.first:.2g} to "
            f"{gap.level:.2g} by step {seen.step}, for the same version of the weights. This biases the gradient. Set "
            "`precision` to fp16 or fp32 if it is coarser, take any quantisation out of `engine_args`, or lower `lr`."
        )
        yield Sign("growing_gap", "", text, min(gap.values) > limit)


def low_ess(seen: Evidence) -> Iterator[Sign]:
    ess, lag = seen.series["ess"].level, seen.series["lag_mean"].level
    if ess is None or ess >= 0.7:
        return
    # Each of these lets the policy move between the sampling of a token and its gradient.
    causes = [f"`max_lag`{_now(seen, 'max_lag')}"] if lag else []
    causes += [f"`{key}`{_now(seen, key)}" for key in ("passes", "minibatches") if seen.settings.get(key, 1) > 1]
    causes += ["the age of what `replay` keeps"] if seen.settings.get("replay") else []
    if causes:
        fix = (
            "The policy moves too far between the sampling of a token and its gradient. "
            f"Lower {', '.join(causes)} or `lr`{_now(seen, 'lr')}."
        )
    else:
        fix = "No token lags, so the sampler and the learner disagree. Check `precision` and `engine_args`."
    text = (
        f"The effective sample size is down to {ess:.0%} of the tokens by step {seen.step}, so a few of them carry "
        f"the gradient. {fix}"
    )
    yield Sign("low_ess", "", text, ess < 0.5)


def _now(seen: Evidence, key: str) -> str:
    return "" if seen.settings.get(key) is None else f" (now {seen.settings[key]})"


LEARNING_CHECKS = (entropy_collapse, growing_gap, low_ess)


# Faults of one task: in its replies, its episodes and its share of the run.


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


TASK_CHECKS = (truncated_replies, unparsed_calls, failing_task, task_mix)
