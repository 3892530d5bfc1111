"""A real learner and the oracle, on one tiny model and its stale groups."""

from copy import deepcopy

import torch

from algorithms.flat_losses import algorithm_of, flat_step, learn, stale_groups
from flat_reference import plain_model
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model


def tree_world(tiny):
    """The policy has moved away from the reference."""
    policy_model, reference, model = (
        load_policy_model(tiny()),
        load_policy_model(tiny(), frozen=True),
        plain_model(tiny()),
    )
    initial, noise = deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=noise)
    weights, groups = deepcopy(model.state_dict()), stale_groups(model)

    def step(settings, groups, tokens, eager=True, prepare=lambda learner: None):
        policy_model.module.load_state_dict(weights)
        algorithm = algorithm_of(**settings)
        learner = Learner(
            policy_model,
            objective=algorithm.objective,
            reference=reference if "kl" in settings else None,
            micro_batch_tokens=tokens,
        )
        if learner.critic:
            learner.critic.head.data = torch.linspace(-1, 1, len(learner.critic.head))
        prepare(learner)
        return learn(learner, algorithm, groups, eager=eager)

    def flat(settings, groups, updates):
        return flat_step(model, initial if "kl" in settings else None, groups, settings, updates)

    return step, flat, groups
