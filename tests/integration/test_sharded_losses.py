"""On two ranks, objectives that look past one token or one model give the gradient of flat sequences."""

import torch

from algorithms.flat_losses import CASES, algorithm_of, assert_same, flat_step, learn, stale_groups
from flat_reference import make_group, plain_model
from learner.process_groups import on_ranks
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.types.turn import replace_turn

NAMES = (
    *("minpro", "vcpo", "dart", "top_k_kl", "kl", "both_bonuses_in_two_passes"),
    *("value_head", "value_head_in_two_passes", "weights_in_minibatches"),
)


def test_two_ranks_give_the_flat_gradient_also_when_one_is_idle(tiny):
    folder, other, model = tiny(), tiny("gentle"), plain_model(tiny())
    groups = stale_groups(model)
    # A reply and its own beginning are one sequence, which leaves a rank idle.
    whole = groups[2][0].turns[0]
    cut = {key: getattr(whole, key)[:1] for key in ("token_ids", "logprobs", "versions", "top_logprobs")}
    lone = make_group([[whole], [replace_turn(whole, **cut)]], [1.0, 0.0])
    steps = [(CASES[name], groups) for name in NAMES]
    steps += [(CASES[name], [lone]) for name in ("vcpo", "both_bonuses_in_two_passes", "value_head", "top_k_tv")]
    algorithms = [algorithm_of(**settings) for settings, _ in steps]

    def work(process_group):
        policy_model, reference, outcomes = (
            load_policy_model(folder, process_group=process_group),
            load_policy_model(other, process_group=process_group, frozen=True),
            [],
        )
        for algorithm, (settings, step) in zip(algorithms, steps, strict=True):
            more = {"reference": reference} if "kl" in settings else {}
            learner = Learner(policy_model, objective=algorithm.objective, micro_batch_tokens=24, **more)
            if learner.critic:
                learner.critic.head.data = torch.linspace(-1, 1, len(learner.critic.head))
            sizes, fits = [], learner._fits
            learner._fits = lambda run, batch, sizes=sizes, fits=fits: sizes.append(batch.tokens) or fits(run, batch)
            outcomes.append((learn(learner, algorithm, step, lr=1e-3), sum(sizes)))
        return outcomes

    for (settings, step), (ours, _), (theirs, scored) in zip(steps, *on_ranks(2, work), strict=True):
        assert ours[0] | {"learner_seconds": 0} == theirs[0] | {"learner_seconds": 0}
        assert (scored > 0) == (step is groups)
        reference = plain_model(other) if "kl" in settings else None
        assert_same(ours, flat_step(model, reference, step, settings, ours[1]), lr=1e-3)
