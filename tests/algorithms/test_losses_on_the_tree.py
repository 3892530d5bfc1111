"""The gradient stays that of flat sequences at the edges. tests/integration/test_every_objective.py has the rest."""

from copy import deepcopy

import pytest
import torch
from peft import PeftModel

from algorithms.flat_losses import CASES, algorithm_of, assert_same, flat_step, learn, stale_groups
from algorithms.tree_world import tree_world
from flat_reference import make_group, make_turn, plain_model, relative_error
from rollwright.algorithms import needs
from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.learner import forward
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from rollwright.types.errors import RunError


@pytest.fixture(scope="module")
def world(tiny):
    return tree_world(tiny)


@pytest.mark.parametrize("name", ["gspo", "vcpo", "value_head_in_two_passes"])
def test_running_out_of_memory_in_the_second_pass_changes_nothing(world, monkeypatch, name):
    (step, flat, groups), failures = world, [torch.OutOfMemoryError("out of memory")]

    def prepare(learner):
        score = forward.score

        def failing(*arguments, **options):
            if failures and torch.is_grad_enabled() and learner.policy_model.head.weight.grad is not None:
                raise failures.pop()
            return score(*arguments, **options)

        monkeypatch.setattr(forward, "score", failing)

    outcome = step(CASES[name], groups, 40, prepare=prepare)
    assert not failures
    assert_same(outcome, flat(CASES[name], groups, outcome[1]))


@pytest.mark.parametrize("name", ["minpro", "vcpo", "truncated_is_episode"])
def test_an_episode_that_a_replay_draws_twice_counts_as_two(world, name):
    step, flat, groups = world
    outcome = step(CASES[name] | {"replay": lambda fresh: [fresh + fresh[:2]]}, groups, 24, eager=False)
    copies = deepcopy(groups[:2])
    for episode in (episode for group in copies for episode in group):
        episode.id += " again"
    assert_same(outcome, flat(CASES[name], groups + copies, outcome[1]))


def test_a_users_loss_that_raises_stops_the_run_unless_memory_ran_out(world):
    step, _, groups = world
    failures = [torch.OutOfMemoryError("out of memory")]

    @needs("token")
    def mine(batch):
        if failures:
            raise failures.pop()
        return batch.logprobs @ batch.advantages[1:]

    with pytest.raises(RunError, match=r"(?s)`loss` or `loss_weights` raised.*@ batch.advantages.*RuntimeError"):
        step({"loss": mine}, groups, 1000)


@pytest.mark.parametrize("loss", ["ppo", "gspo"])
@pytest.mark.parametrize("turns", [1, 2])
def test_an_update_in_which_all_is_clipped_does_not_coast_on_momentum(tiny, loss, turns):
    def group(winner, loser):
        episodes = [[make_turn([3], [4 + n], logprobs=[logprob])] * turns for n, logprob in enumerate((winner, loser))]
        return make_group(episodes, [1.0, 0.0])

    algorithm = algorithm_of(loss=loss)
    learner = Learner(load_policy_model(tiny()), objective=algorithm.objective)
    assert learn(learner, algorithm, [group(-0.1, -0.1)])[0]["grad_norm"] > 0
    metrics, (update,) = learn(learner, algorithm, [group(-15.0, -0.1)])
    assert (
        metrics["grad_norm"]
        == 0
        == relative_error({name: w.detach() for name, w in learner.policy_model.trainable().items()}, update.weights)
    )


def test_under_lora_the_reference_is_the_model_without_its_adapter(tiny, tmp_path):
    policy_model, settings = load_policy_model(tiny(), lora=2, seed=1), CASES["kl"]
    algorithm, groups = algorithm_of(**settings), stale_groups(plain_model(tiny()))
    learner = Learner(policy_model, objective=algorithm.objective, reference=policy_model, micro_batch_tokens=24)
    assert learn(learner, algorithm, groups)[0]["kl"] == 0
    save_model(policy_model, tiny(), tmp_path / "model", tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(plain_model(tiny()), tmp_path / "adapter", is_trainable=True).eval()
    outcome = learn(learner, algorithm, groups)
    assert abs(outcome[0]["kl"]) > 1e-4
    assert_same(outcome, flat_step(adapted.get_base_model(), plain_model(tiny()), groups, settings, outcome[1]))


def test_no_built_in_loss_or_weight_lacks_a_case():
    parts = [part for case in CASES.values() for part in (case["loss"], *case.get("loss_weights", ()))]
    # tests/rollout has the supervised loss.
    assert {part["name"] for part in parts} == {*BUILT_INS["loss"], *BUILT_INS["loss_weights"]} - {"supervised"}
