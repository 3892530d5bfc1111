"""What a failure counts as, in the reward, the gradient, the metrics and a resumed run."""

import sys

import pytest

import rollwright as rw
from algorithms.batches import advantages, episode, group, turn
from rollwright.orchestrator.failures import Failures
from rollwright.orchestrator.metrics import outcomes
from rollwright.store.journal import JournalWriter
from rollwright.types.step import Batch
from simulation.calm import calm, metrics, task
from simulation.faults import FaultyRuntime
from simulation.virtual import Script


def rule(**options):
    return Failures([rw.Task("t", len, data=[], **options)], {})


def failure(*turns, cause="error", **fields):
    return episode(None, *turns, cause=cause, reason="why", **fields)


def overflow(outcome, *turns, **fields):
    return episode(outcome, *turns, status="truncated", **fields)


def rewards(failures, *episodes):
    return [each.reward for each in failures.settle(group(*episodes))]


@pytest.mark.parametrize("cause", ["error", "timeout", "exit", "max_calls", "overflow"])
def test_a_failure_counts_as_the_lowest_of_zero_and_all_that_its_task_has_given(cause):
    failures = rule()
    assert rewards(failures, 2, 3, failure(cause=cause)) == [2, 3, 0]
    assert rewards(failures, failure(cause=cause), -1) == [-1, -1]
    (settled,) = failures.settle([failure(cause=cause)])
    assert (settled.reward, settled.status, settled.reason) == (-1, "failed", "why")


def test_what_cannot_be_the_models_doing_is_left_out():
    silent = failure()
    silent.turns = []
    left_out = [failure(cause="unavailable"), failure(cause="no_reward"), failure(turn(train=False)), silent]
    settled = rule(failure_reward=-5).settle(group(1, *left_out))
    assert [each.reward for each in settled] == [1, None, None, None, None]
    assert [outcomes(settled)[key] for key in ("reward", "failed", "left_out")] == [1, 4, 4]


def test_failure_reward_sets_a_number_or_skips():
    assert rewards(rule(failure_reward=-7), -9, failure()) == [-9, -7]
    assert rewards(rule(failure_reward=0), -9, failure()) == [-9, 0]
    assert rewards(rule(failure_reward="skip"), -9, failure()) == [-9, None]


@pytest.mark.parametrize("value", ["drop", True, float("nan"), [0]])
def test_any_other_failure_reward_is_refused(value):
    with pytest.raises(rw.SettingsError, match='`failure_reward` must be a finite number, or "skip"'):
        rule(failure_reward=value)


@pytest.mark.parametrize("value", [-sys.float_info.max, 1e31])
def test_a_failure_reward_too_large_to_compute_with_is_refused(value):
    with pytest.raises(rw.SettingsError, match="`failure_reward` must be within ±1e"):
        rule(failure_reward=value)


def test_a_failure_does_not_wipe_out_its_penalties_nor_keep_its_gains():
    assert rewards(rule(), -1, failure(turn(-2), turn(-2))) == [-1, -4]
    assert rewards(rule(), 1, failure(turn(2))) == [1, 0]


def test_an_overflow_keeps_what_it_earned_unless_the_rest_might_have_cost_something():
    assert rewards(rule(), 3, overflow(0, turn(2))) == [3, 2]
    assert rewards(rule(), episode(0, turn(-1), turn(-1)), overflow(0, turn(-1))) == [-2, -2]
    whole = episode(1, rewards={"agent": -1, "format": 2})
    assert rewards(rule(), whole, overflow(2, rewards={"format": 2})) == [1, 0]
    assert rewards(rule(), episode(-1, rewards={"r": -1}), overflow(1, rewards={"r": 1})) == [-1, 1]


def test_an_overflow_escapes_neither_the_agents_penalty_nor_the_cost_of_further_turns():
    finished = episode(-0.5, turn(1), rewards={"agent": -0.5})
    assert rewards(rule(), finished, overflow(0, turn(1))) == [0.5, 0]
    finished = episode(0, turn(-1), turn(-1), turn(-1), rewards={"format": 0})
    assert rewards(rule(), finished, overflow(0, turn(-1), rewards={"format": 0})) == [-3, -3]


@pytest.mark.parametrize("score", [-5, 0, 1])
def test_a_prompt_that_never_fitted_is_left_out_whatever_its_rewards_say(score):
    unanswered = overflow(score, rewards={"r": score})
    unanswered.turns = []
    assert rewards(rule(), 1, unanswered, failure()) == [1, None, 0]


def test_the_means_of_parts_count_failures_too():
    good = episode(0.5, rewards={"right": 1, "format": 1, "cost": 1.5})
    settled = rule(reward_weights={"cost": -1}).settle(group(good, failure(rewards={"format": 1})))
    means = outcomes(settled)
    assert [means[f"reward/t/{part}"] for part in ("right", "format", "cost")] == [0.5, 1, 1.5]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce_pp", "rebn", "gdpo", "tmn", "gigpo", "mars"])
def test_no_advantage_puts_a_failure_above_an_honest_miss(name):
    parts = [episode(a + b, rewards={"a": a, "b": b}) for a, b in [(0, 0), (-1, 0), (0, -1)]]
    best, *misses, failed = advantages(name, rule().settle(group(*parts, failure())))
    assert failed <= min(misses) < best


def test_the_parts_that_a_failure_got_before_it_failed_do_not_lift_it_in_gdpo():
    solved, missed = (episode(3 * n, rewards=dict.fromkeys("abc", n)) for n in (1, 0))
    _, miss, failed = advantages("gdpo", rule().settle(group(solved, missed, failure(rewards={"a": 1, "b": 1}))))
    assert failed <= miss


def test_a_failure_does_not_escape_a_penalty_on_length():
    settled = rule().settle(group(1, episode(0, turn(tokens=100)), failure()))
    _, long_miss, failed = advantages("grpo", settled, shaping="overlong")
    assert failed <= long_miss


def test_the_loser_of_a_zero_sum_game_gains_nothing_by_breaking_it_off():
    finished = episode(0, turn(1, player="x"), turn(-1, player="o"))
    broken = failure(turn(player="x"), turn(player="o"))
    x_won, o_lost, x_broken, o_broken = advantages("dr_grpo", rule().settle(group(finished, broken)))
    assert x_broken < x_won and o_broken <= o_lost


def _simulate(script, **settings):
    simulation = calm([task(size=4, held_out=settings.pop("held_out", ()))], **settings)
    simulation._workload = script
    return simulation


def test_a_spare_does_not_take_the_place_of_a_failure():
    def script(job):
        return Script([(1, 0.1)], None, retryable=True, cause="error") if job.info.index == 0 else Script([(1, 1)], 1)

    life = _simulate(script, steps=1, groups_per_step=1, spare_episodes=1).live()
    assert metrics(life, "failed", "reward") == [(1, pytest.approx(2 / 3))]


def test_an_evaluation_does_not_depend_on_whether_its_failures_end_first():
    def script(job):
        fails = job.info.split == "eval" and job.example["id"] < 30
        return Script([(1, 0.1)], None, cause="error") if fails else Script([(1, 5)], -1)

    life = _simulate(script, steps=1, groups_per_step=1, held_out=[{"id": n} for n in range(40)]).live()
    assert [(row["reward"], row["failed"], row["left_out"]) for row in life.after.evaluations] == [(-1, 30, 0)] * 2


@pytest.mark.parametrize(
    ("reward", "info"),
    [
        (1.0, {"tool_errors": ["timeout"]}),
        (1.0, {"tool_errors": "many"}),
        (1.0, {"tool_errors": None}),
        (1.0, {"notice": [10**5000]}),
        (-sys.float_info.max, {}),
        (1e200, {}),
    ],
)
def test_no_value_in_a_journal_blocks_the_resume(reward, info):
    simulation = calm([task("t")], steps=2, groups_per_step=1, group_size=3)
    journal = JournalWriter(simulation.frames)
    episodes = [episode(value, turn(info=info), rewards={"agent": value}) for value in (reward, reward, 0.0)]
    for index, each in enumerate(episodes):
        each.id, each.group = f"g0.{index}", "g0"
        journal.add_episode(each, "train")
    journal.add_group("g0", episodes, [], "train", dropped=False)
    journal.add_batch(Batch(step=1, lr=1e-3, groups=["g0"], numbers=[0]))
    taught = {}

    class Listening(FaultyRuntime):
        def learn(self, groups):
            taught.update(
                {
                    train_episode.id: train_episode.advantages
                    for train_episodes in groups
                    for train_episode in train_episodes
                }
            )
            super().learn(groups)

    life = simulation.live(Listening, checked=False)
    assert life.ending == "finished" and metrics(life, "tool_errors") == [(0,), (0,)]
    assert taught["g0.2"] == [pytest.approx(-1.1547 if reward > 0 else 1.1547, abs=1e-3)]
