"""Each bug is planted in the real code, and one of the seeds that the suite runs must find it."""

import math

import pytest
from msgspec.structs import replace

from rollwright.orchestrator.episode_queue import EpisodeQueue
from rollwright.orchestrator.failures import Failures
from rollwright.orchestrator.learner_sync import LearnerSync
from rollwright.orchestrator.life import RunLife
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.orchestrator.rollouts import RolloutManager
from rollwright.orchestrator.scheduler import Scheduler
from rollwright.store.journal import JournalWriter
from simulation.harness import Simulation


def deadline_off_by_one(real):
    return lambda self, group, version: real(self, group, version + 1)


def resume_skips_overtaken_examples(real):
    def init(self, *args, position, **options):
        real(self, *args, position=replace(position, passed=()), **options)

    return init


def late_episode_is_journalled(real):
    def on_episode(self, episode, retryable):
        if episode.group not in self._running:
            self._journal.add_episode(episode, "train")
        real(self, episode, retryable)

    return on_episode


def relearning_has_the_wrong_rate(real):
    return lambda self, after: ((replace(batch, lr=1e-3), groups) for batch, groups in real(self, after))


def new_learner_misses_the_open_step(real):
    def send_next_step(self):
        batch, self.batch = self.batch, None
        real(self)
        self.batch = batch

    return send_next_step


def aborted_example_is_not_waited_for(real):
    def give_up(self):
        groups = real(self)
        self._given_up.clear()
        return groups

    return give_up


def resume_forgets_what_components_saw(real):
    return lambda self: (entry for entry in real(self) if not isinstance(entry, list) or entry[0].status == "filtered")


def rejected_slot_is_lost(real):
    return lambda self, group: self._release(group)


def resume_forgets_the_lowest_reward(real):
    return lambda self, tasks, seen: real(self, tasks, {})


def cancelled_episode_frees_its_slot_twice(real):
    def remove(self, episode_id):
        if job := self._waiting.get(episode_id):
            self._running_by_task[job.task] -= 1
        return real(self, episode_id)

    return remove


def retry_goes_to_the_back(real):
    return lambda self, job: (math.inf, 0) if job.info.attempt else real(self, job)


def update_does_not_wait_for_the_best_model(real):
    return property(lambda self: bool(self._evaluation))


def resume_forgets_the_scores(real):
    return lambda self, settings, steps, state, *rest: real(self, settings, steps, replace(state, scores=[]), *rest)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (Scheduler, "_deadline", deadline_off_by_one, "past the bound|groups are open"),
        (Scheduler, "__init__", resume_skips_overtaken_examples, "deadlock|not used after the resume|skip"),
        (RolloutManager, "on_episode", late_episode_is_journalled, "journalled (twice|after its group)"),
        (JournalWriter, "batches", relearning_has_the_wrong_rate, "wrong weights"),
        (LearnerSync, "_send_next_step", new_learner_misses_the_open_step, "deadlock"),
        (Scheduler, "give_up", aborted_example_is_not_waited_for, "given up before"),
        (JournalWriter, "replay_log", resume_forgets_what_components_saw, "wrong (pick|example|memory)"),
        (Failures, "__init__", resume_forgets_the_lowest_reward, "counts as"),
        (Scheduler, "reject", rejected_slot_is_lost, "deadlock"),
        (EpisodeQueue, "remove", cancelled_episode_frees_its_slot_twice, "passes `max_concurrent`"),
        (EpisodeQueue, "rank", retry_goes_to_the_back, "overtakes"),
        (TrainingLoop, "_holding_update", update_does_not_wait_for_the_best_model, "best"),
        (RunLife, "__init__", resume_forgets_the_scores, "best|patience"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_replays(monkeypatch, owner, method, bug, finding):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=finding) as first:
        for seed in range(300):
            (simulation := Simulation.of_seed(seed)).run()
    with pytest.raises(AssertionError) as second:
        (replay := Simulation.of_seed(seed)).run()
    assert (str(first.value), simulation.trace()) == (str(second.value), replay.trace())
