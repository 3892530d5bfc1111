"""What must hold of the journal and the saved weights, whenever the driver ends."""

import math
from collections import Counter
from statistics import fmean

from rollwright.orchestrator import ports
from rollwright.store.entries import Kind
from simulation.ledger import is_training, versions
from simulation.scenario import epoch_steps, total_steps


def _new(life, entries):
    return [entry for entry in entries if entry["index"] >= len(life.before.entries)]


def tokens_are_within_the_lag(run, life):
    for batch in _new(life, life.after.batches):
        lags = [batch["step"] - 1 - version for e in life.after.trained(batch) for version in versions(e)]
        assert min(lags, default=0) >= 0, f"step {batch['step']} has a token from the future"
        assert max(lags, default=0) <= life.settings.max_lag, f"step {batch['step']} has a token past the bound"
        run.counts["token at the bound"] += 0 < life.settings.max_lag in lags


def weights_follow_from_the_journal(run, life):
    chain = life.after.weights()
    for episode in life.after.episodes.values():
        for turn in episode["turns"]:
            assert turn["token_ids"] == [chain[v] for v in turn["versions"]], f"wrong weights sampled {episode['id']}"
            run.counts["reply across an update"] += len(set(turn["versions"])) > 1
    for position, weights in run.disk.checkpoints.items():
        assert weights == chain[position.step], f"wrong weights in checkpoint {position.step}"
        numbers = {number for batch in life.after.batches[: position.step] for number in batch["numbers"]}
        assert set(range(position.reached)) - set(position.passed) == numbers, "a checkpoint has the wrong position"
    if life.ending == "finished":
        assert run.disk.model == chain[-1], "wrong weights in the model"
        saved = (ports.Saved(len(chain) - 1), ports.LearnerStarted(len(chain) - 1))
        assert any(happening.what in saved for happening in life.log), "no last checkpoint"


def steps_report_their_batches(run, life):
    for step in _new(life, life.after.steps):
        metrics = step["metrics"]
        batch = life.after.batches[metrics["step"] - 1]
        trained, used = life.after.trained(batch), life.after.used(batch["groups"])
        assert list(step["advantages"]) == [episode["id"] for episode in trained], "a step trained on other episodes"
        assert (metrics["episodes"], metrics["left_out"]) == (len(used), len(used) - len(trained))
        assert metrics["failed"] == sum(episode["status"] == "failed" for episode in used)
        assert metrics["lag_max"] == max((batch["step"] - 1 - v for e in trained for v in versions(e)), default=0)
        assert metrics["lr"] == batch["lr"]
        assert all(len(life.after.used([group])) >= life.settings.group_size for group in batch["groups"])


def episodes_are_accounted_for(run, life):
    ledger = life.after
    evaluated = {f"eval{metrics['step']}" for metrics in ledger.evaluations}
    for name, episode in ledger.episodes.items():
        group = episode["group"]
        if episode["status"] == "failed":
            assert episode["reason"] and episode["cause"], f"{name} has no reason"
        elif episode["status"] == "cancelled":
            assert episode["reason"] and episode["reward"] is None, f"{name} has a reward, or no reason"
        elif episode["status"] == "filtered":
            assert episode["reason"] and episode["reward"] is not None, f"{name} has no reward, or no reason"
        else:
            assert episode["reward"] is not None and group not in ledger.dropped
            used = group in ledger.batched or group.partition("-")[0] in evaluated
            is_spare = life.early and group in ledger.settled and is_training(group)
            assert used or is_spare or life.ending != "finished", f"{name} is lost"
    if life.ending != "finished":
        return
    # What was under way at a crash left no trace. It must be played again, unless its place is gone.
    for each in reversed(run.lives):
        if each.power_cut or each.settings != life.settings or (life.early and each is not life):
            break
        for job in (happening.what for happening in each.log if happening.kind == "play"):
            gone = each is not life and job.group in ledger.dropped
            assert gone or job.info.episode_id in ledger.episodes, f"{job.info.episode_id} is not accounted for"


def the_model_never_gains_by_failing(run, life):
    ledger, rules = life.after, {task.name: task.failure_reward for task in life.settings.tasks}
    lowest = dict.fromkeys(rules, 0.0)
    for kind, entry in ledger.entries:
        if kind is not Kind.GROUP or not entry["scores"]:
            continue
        task = ledger.episodes[entry["scores"][0]["id"]]["task"]
        lowest[task] = min([lowest[task], *(s["reward"] or 0.0 for s in entry["scores"] if s["status"] != "failed")])
        for score in (score for score in entry["scores"] if score["status"] == "failed"):
            blamed = (
                score["cause"] in ("error", "timeout", "exit", "max_calls") and ledger.episodes[score["id"]]["turns"]
            )
            expected = lowest[task] if rules[task] is None else rules[task]
            expected = expected if blamed and expected != "skip" else None
            assert score["reward"] == expected, f"{score['id']} counts as {score['reward']}, not {expected}"
            run.counts["failure left out" if expected is None else "failure that counts"] += 1
    for metrics in ledger.evaluations:
        groups = [g for g in ledger.groups if g.startswith(f"eval{metrics['step']}-") and g not in ledger.dropped]
        scored = [episode for episode in ledger.used(groups) if episode["reward"] is not None]
        for failure in (e for e in scored if e["status"] == "failed" and rules[e["task"]] is None):
            worst = min(e["reward"] for e in scored if e["task"] == failure["task"])
            assert failure["reward"] == worst, f"{failure['id']} counts as more than an episode of its evaluation"


def each_example_is_trained_once_an_epoch(run, life):
    settings, data, ledger = life.settings, run.scenario.data, life.after
    steps = [[ledger.groups[group][0]["example"]["id"] for group in batch["groups"]] for batch in ledger.batches]
    numbers = [number for batch in ledger.batches for number in batch["numbers"]]
    assert len(set(numbers)) == len(numbers), "an example is trained twice"
    assert all(episode["example"] == group[0]["example"] for group in ledger.groups.values() for episode in group)
    if life.ending == "finished" and not life.early:
        assert len(ledger.steps) == total_steps(settings, data)
        assert sorted(numbers) == list(range(len(numbers))) or not run.unchanged, "an example is skipped"
    if settings.epochs is None:
        assert all(len(step) == settings.groups_per_step for step in steps)
        return
    length, examples = epoch_steps(settings, data), Counter(e["id"] for task in data for e in task.train)
    for start in range(0, len(steps), length):
        seen = Counter(example for step in steps[start : start + length] for example in step)
        whole = start + length <= len(steps)
        assert seen == examples if whole else seen <= examples, f"epoch {start // length} skips or repeats an example"


def rates_are_those_of_an_unbroken_run(run, life):
    settings = life.settings
    steps, warmup = total_steps(settings, run.scenario.data), settings.warmup_steps
    factors = [(done + 1) / warmup for done in range(warmup)]
    for done in range(steps - warmup):
        part = done / (steps - warmup)
        factors.append({"none": 1, "linear": 1 - part, "cosine": math.cos(part * math.pi / 2) ** 2}[settings.lr_decay])
    for batch in _new(life, life.after.batches):
        assert math.isclose(batch["lr"], settings.lr * factors[batch["step"] - 1]), f"wrong rate at {batch['step']}"


def evaluations_see_one_version_once(run, life):
    ledger, settings = life.after, life.settings
    steps = [metrics["step"] for metrics in ledger.evaluations]
    assert steps == sorted(set(steps)), "an evaluation is repeated"
    lists = [map(t.held_out, range(100)) if callable(t.held_out) else t.held_out for t in run.scenario.data]
    held_out = Counter([example["id"] for examples in lists for example in examples] * settings.eval_samples)
    for metrics in ledger.evaluations:
        groups = [g for g in ledger.groups if g.startswith(f"eval{metrics['step']}-") and g not in ledger.dropped]
        episodes = ledger.used(groups)
        assert Counter(episode["example"]["id"] for episode in episodes) == held_out
        assert all(set(versions(e)) <= {e["step"]} == {metrics["step"]} for e in episodes), "an evaluation is mixed"
        rewards = [episode["reward"] for episode in episodes if episode["reward"] is not None]
        assert metrics["reward"] == (fmean(rewards) if rewards else None)
    if life.ending == "finished" and held_out:
        last = len(ledger.steps)
        due = {0, last, *range(0, last, settings.eval_every or last)}
        assert due == set(steps) if run.unchanged else due <= set(steps), "an evaluation is missing, or was not due"


def only_what_the_settings_allow_is_cancelled(run, life):
    settings, ledger = life.settings, life.after
    resumed = next((happening.written for happening in life.log if happening.kind == "first wait"), math.inf)
    for group, index in ledger.dropped.items():
        if index < len(life.before.entries) or group in ledger.filtered:
            continue
        if index < resumed and group in life.before.groups and not life.before.teaches(group):
            run.counts["failed group played again at a resume"] += 1
            continue
        assert is_training(group), f"{group} is dropped"
        if any("ended early" in (episode["reason"] or "") for episode in ledger.groups[group]):
            assert settings.patience or run.scenario.enough, f"{group} is cancelled for no early end"
            run.counts["group cancelled at an early end"] += 1
            continue
        if any("resumed" in episode["reason"] for episode in ledger.groups[group]):
            assert not run.unchanged, f"{group} was waiting, and is not used after the resume"
            run.counts["group dropped for changed settings"] += 1
            continue
        assert settings.stragglers == "abort" or settings.spare_groups, f"{group} is not waited for"
        name, _, round_ = group.partition("r")
        before = f"{name}r{int(round_ or 0) - 1}".removesuffix("r0")
        assert not round_ or before in ledger.filtered, f"{group} is aborted, though its example was given up before"
        run.counts["group aborted"] += 1
    for name, index in ledger.written.items():
        episode = ledger.episodes[name]
        if index >= len(life.before.entries) and episode["status"] == "cancelled":
            had_spares = episode["group"] in life.before.groups and not run.unchanged
            assert settings.spare_episodes or had_spares or episode["group"] in ledger.dropped, f"{name} is cancelled"
            run.counts["episode cancelled"] += 1


ALL = [
    tokens_are_within_the_lag,
    weights_follow_from_the_journal,
    steps_report_their_batches,
    episodes_are_accounted_for,
    the_model_never_gains_by_failing,
    each_example_is_trained_once_an_epoch,
    rates_are_those_of_an_unbroken_run,
    evaluations_see_one_version_once,
    only_what_the_settings_allow_is_cancelled,
]
