"""What must hold of the calls and events that passed between the loop and the runtime."""

import math
import re
from collections import Counter

from rollwright.orchestrator import ports
from rollwright.types.errors import RunError
from rollwright.types.step import StepResult
from simulation.ledger import is_training

_STOP_SECONDS, _CHECKPOINT_SECONDS = 8, 600


def _events(life, *kinds):
    return [happening for happening in life.log if isinstance(happening.what, kinds)]


def _tokens(episode):
    return sum(len(turn.token_ids) for turn in episode.turns)


def nothing_is_played_twice_but_retries(run, life):
    retries = {task.name: task.retries for task in life.settings.tasks}
    plays, failed_at, cancelled = Counter(), {}, set()
    for time, written, kind, what in life.log:
        if kind == "cancel":
            cancelled.add(what)
        elif kind == "play":
            name, attempt = what.info.episode_id, what.info.attempt
            assert life.after.written.get(name, math.inf) >= written, f"{name} is journalled, and played again"
            assert name not in cancelled and attempt == plays[name] <= retries[what.task], f"{name} is played too often"
            if attempt:
                longest = min(2 ** (attempt - 1), 60)
                assert longest / 2 <= time - failed_at.pop(name) <= longest, f"{name} does not back off"
                run.counts["retry"] += 1
            plays[name] += 1
        elif isinstance(what, ports.Stop):
            late = [name for name, place in life.after.written.items() if place >= written]
            assert not late, f"{late[0]} is journalled after the stop"
            break
        elif isinstance(what, ports.EpisodeScored):
            name = what.episode.id
            if name in cancelled:
                run.counts["episode that outran its cancellation"] += 1
            elif what.retryable and plays[name] <= retries[what.episode.task]:
                failed_at[name] = time
            elif life.ending != "crashed" or written < len(life.after.entries):
                assert life.after.written.get(name) == written, f"{name} is not journalled as it ends"
    for name in failed_at.keys() & life.after.episodes.keys():
        assert life.after.episodes[name]["status"] == "cancelled", f"{name} has retries left, and is not played again"


def admission_is_bounded(run, life):
    settings, ledger = life.settings, life.after
    # Groups that were started under looser settings are kept, if they can still be used.
    lag, spares = (max(getattr(each.settings, key) for each in run.lives) for key in ("max_lag", "spare_groups"))
    epochs_in_reach = min(settings.epochs or 1, lag + 1)
    most = (lag + 1) * settings.groups_per_step + spares * epochs_in_reach
    ends = ledger.batched | ledger.dropped
    started = {group for group in life.before.groups if is_training(group)}
    for _, written, kind, job in life.log:
        if kind == "play" and is_training(job.group) and job.group not in started:
            started = {group for group in started if ends.get(group, math.inf) >= written} | {job.group}
            assert len(started) <= most, f"{len(started)} groups are open"


def slots_are_bounded_used_and_given_to_the_oldest(run, life):
    limits = {task.name: task.max_concurrent or math.inf for task in life.settings.tasks}
    waiting, running, ages, before = {}, {}, {}, 0.0
    for time, _, kind, what in life.log:
        if time > before:
            before, counts = time, Counter(running.values())
            for task in {job.task for job in waiting.values()}:
                assert counts[task] == limits[task], f"an episode of {task} waits beside a free slot"
                assert sum(f"task {task!r} wait for a slot" in note for note in life.notes) <= 1, "a wait is said twice"
                run.counts["wait for a slot"] += 1
        if kind == "play":
            waiting[what.info.episode_id] = what
            ages.setdefault(what.group, len(ages))
        elif kind == "cancel":
            run.counts["waiting episode cancelled"] += waiting.pop(what, None) is not None
        elif kind == "stopped":
            del running[what]
        elif kind == "begin":
            running[what.info.episode_id] = waiting.pop(what.info.episode_id).task
            assert Counter(running.values())[what.task] <= limits[what.task], f"{what.task} passes `max_concurrent`"
            older = [job for job in waiting.values() if job.task == what.task and ages[job.group] < ages[what.group]]
            assert not older, f"{what.info.episode_id} overtakes {older[0].info.episode_id}"


def a_stop_is_quick_and_saves(run, life):
    stops = _events(life, ports.Stop)
    assert stops or life.ending != "stopped"
    if not stops:
        return
    waited, steps = life.log[-1].time - stops[0].time, len(life.after.steps)
    assert waited <= _STOP_SECONDS + 1e-6, "the stop is late"
    if life.ending != "stopped" or max((position.step for position in run.disk.checkpoints), default=0) == steps:
        run.counts["stop with a checkpoint"] += 1
        return
    version, asked = None, False
    for _, _, kind, what in life.log:
        if kind == "learner death":
            version = None
        elif isinstance(what, ports.LearnerStarted):
            version, asked = what.version, False
        elif isinstance(what, StepResult) and version is not None:
            version = what.metrics["step"]
        elif kind == "checkpoint":
            asked = what.step == steps
    assert version != steps or (asked and waited >= _STOP_SECONDS - 1e-6), "the stop did not wait for a checkpoint"


def checkpoints_are_made_when_due(run, life):
    """One that is asked for behind the next update is ignored, and must not count."""
    every, updating, saved, saved_at, due = life.settings.checkpoint_every, 0, 0, 0.0, None
    on_disk = 0
    for time, written, kind, what in life.log:
        if isinstance(what, ports.LearnerStarted):
            updating, saved, on_disk, due = what.version, what.version, what.version, None
        elif kind == "checkpoint" and what.step >= updating:
            saved, due = what.step, None
        elif isinstance(what, ports.Saved):
            on_disk, saved_at = what.step, time
        elif kind == "checkpoint":
            run.counts["ignored checkpoint"] += 1
        elif kind == "finish step":
            assert due is None, f"the checkpoint of step {due} is not made"
            updating = what.step
        elif isinstance(what, StepResult):
            step = what.metrics["step"]
            rested = on_disk == saved and time - saved_at >= _CHECKPOINT_SECONDS
            if step <= len(life.after.steps) and life.after.steps[step - 1]["index"] < written:
                run.counts["step learned again"] += 1
            elif step > saved and (step % every == 0 if every else rested):
                due = step


def only_a_hopeless_task_stops_the_run(run, life):
    if not isinstance(life.ending, RunError):
        return
    split, task = re.match(r"No (\w+) episode of task '(\w+)'", str(life.ending)).groups()
    ledger, before = life.after, life.before
    groups = [g for g in ledger.settled if ledger.groups[g][0]["task"] == task and is_training(g) == (split == "train")]
    # A resumed run judges afresh, and a group that was dropped says nothing.
    if split == "eval":
        done = tuple(f"eval{metrics['step']}-" for metrics in before.evaluations)
        groups = [group for group in groups if not group.startswith(done)]
    taught = [ledger.teaches(g) for g in groups if g not in before.batched and g not in before.dropped]
    assert taught and not any(taught[-32:]), f"{task} is not hopeless"
    if split == "train" and before.steps:
        assert len(taught) >= 8, f"{task} is given up too soon"


def waste_adds_up(run, life):
    if len(run.lives) > 1 or life.before.entries or life.ending != "finished" or life.early:
        return
    ledger, retries = life.after, {task.name: task.retries for task in life.settings.tasks}
    expected, attempts, cancelled = Counter(), {}, set()
    for _, written, kind, what in life.log:
        if written > ledger.steps[-1]["index"]:
            break
        if kind == "play":
            attempts[what.info.episode_id] = what.info.attempt
        elif kind == "cancel":
            cancelled.add(what)
        elif isinstance(what, ports.Cancelled):
            expected["tokens_wasted"] += what.tokens
        elif isinstance(what, ports.Restarted):
            expected["restarts"] += what.episodes
        elif isinstance(what, ports.EpisodeScored):
            episode = what.episode
            again = what.retryable and attempts[episode.id] < retries[episode.task] and episode.id not in cancelled
            expected["retries"] += again
            expected["tokens_wasted"] += _tokens(episode) * (again or is_training(episode.group))
    trained = [episode for batch in ledger.batches for episode in ledger.trained(batch)]
    expected["tokens_wasted"] -= sum(len(turn["token_ids"]) for episode in trained for turn in episode["turns"])
    expected["cancelled"] = sum(episode["status"] == "cancelled" for episode in ledger.episodes.values())
    for key in ("tokens_wasted", "restarts", "retries", "cancelled"):
        assert sum(step["metrics"][key] for step in ledger.steps) == expected[key], f"`{key}` does not add up"
    run.counts["run with no resume"] += 1


ALL = [
    nothing_is_played_twice_but_retries,
    admission_is_bounded,
    slots_are_bounded_used_and_given_to_the_oldest,
    a_stop_is_quick_and_saves,
    checkpoints_are_made_when_due,
    only_a_hopeless_task_stops_the_run,
    waste_adds_up,
]
