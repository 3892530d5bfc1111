"""A real learner against plain transformers, with GAE as its defining sum and a value head of the test's own."""

import pytest
import torch

from algorithms.batches import algorithm
from flat_reference import plain_model, random_groups, relative_error
from rollwright.learner.batching import Sample
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.orchestrator.batch_builder import BatchBuilder
from tiny_models import VOCABULARY

GAMMA, LAM, VALUE_WEIGHT = 0.9, 0.8, 0.7
GAE = {"name": "gae", "gamma": GAMMA, "lam": LAM, "value_weight": VALUE_WEIGHT, "value_lr": 0.05}


def games(seed):
    """With turn rewards, two players, a turn that is not trained and an episode that failed."""
    groups = random_groups(seed)
    for number, episode in enumerate(episode for group in groups for episode in group):
        for index, turn in enumerate(episode.turns):
            turn.reward, turn.player = 0.3 * index - 0.1, "xo"[index % 2] if number % 2 else None
            episode.reward += turn.reward
    max(groups[0], key=lambda episode: len(episode.turns)).turns[0].train = False
    groups[1][2].reward = None
    return groups


def learner_of(folder, tokens=20):
    return Learner(load_policy_model(folder), objective=algorithm(advantage=GAE).objective, micro_batch_tokens=tokens)


def learn(learner, groups, lr=0.01):
    for train_episodes in BatchBuilder(algorithm(advantage=GAE)).add(groups):
        learner.add(train_episodes)
    return learner.finish_step(lr)


def flat_sides(model, head, groups):
    """For each player of each episode: its tokens' log-probabilities now and when sampled, values and rewards."""
    for episode in (episode for group in groups for episode in group if episode.reward is not None):
        shared = episode.reward - sum(turn.reward for turn in episode.turns)
        for player in dict.fromkeys(turn.player for turn in episode.turns if turn.train):
            own, rows = [turn for turn in episode.turns if turn.player == player], []
            for turn in (turn for turn in own if turn.train):
                output = model(input_ids=torch.tensor([turn.prompt_ids + turn.token_ids]), output_hidden_states=True)
                for depth, token in enumerate(turn.token_ids):
                    at, last = len(turn.prompt_ids) - 1 + depth, depth == len(turn.token_ids) - 1
                    logprob = (output.logits[0, at, : len(VOCABULARY)] / turn.temperature).log_softmax(0)[token]
                    state = output.hidden_states[-1][0, at]
                    value = state @ head[:-1] / state.norm() + head[-1]
                    rows.append([logprob, torch.tensor(turn.logprobs[depth]), value, torch.tensor(turn.reward * last)])
            rows[-1][3] += shared + sum(turn.reward for turn in own if not turn.train)
            yield torch.stack([torch.stack(row) for row in rows])


def flat_loss(model, head, groups):
    sides, estimates = list(flat_sides(model, head, groups)), []
    for side in sides:
        values, rewards = [*side[:, 2].tolist(), 0.0], side[:, 3].tolist()
        errors = [reward + GAMMA * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
        estimates += [sum((GAMMA * LAM) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))]
    now, sampled, values, _ = torch.cat(sides).unbind(1)
    raw, p, q = torch.tensor(estimates), sampled.detach().exp(), now.detach().exp()
    advantages = (raw - raw.mean()) / raw.std()
    passes = torch.where(advantages > 0, q - p, p - q) <= 0.15
    policy = -(q / p).clamp(max=10) * passes * advantages * now
    return (policy + VALUE_WEIGHT * 0.5 * (values - (values.detach() + raw)) ** 2).mean()


@pytest.mark.parametrize("tokens", [20, 512])
def test_the_gradients_of_the_policy_and_the_value_head_are_those_of_the_formula(tiny, tokens):
    learner, model, groups = learner_of(tiny(), tokens), plain_model(tiny()), games(0)
    head = torch.randn(len(learner.critic.head), generator=torch.Generator().manual_seed(0)).requires_grad_()
    learner.critic.head.data.copy_(head)
    (loss := flat_loss(model, head, groups)).backward()
    metrics = learn(learner, groups).metrics
    # After one step, Adam's first moment is a tenth of the gradient. The policy's was clipped to a norm of 1.
    moments, unclip = learner.optimizer.moments(), 10 * max(metrics["grad_norm"], 1)
    ours = {name: unclip * moments[f"{name}/exp_avg"] for name in learner.policy_model.trainable()}
    assert relative_error(ours, {name: weight.grad for name, weight in model.named_parameters()}) < 1e-4
    assert relative_error({"head": 10 * learner.critic.state()["exp_avg"]}, {"head": head.grad}) < 1e-4
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_the_value_head_learns_the_returns(tiny):
    learner = learner_of(tiny(), 512)
    errors = [learn(learner, games(0), lr=0.0).metrics["value_error"] for _ in range(12)]
    assert errors[-1] < errors[0] / 2


def test_the_value_head_and_its_moments_survive_a_checkpoint(tiny, tmp_path):
    unbroken, resumed = learner_of(tiny(), 512), learner_of(tiny(), 512)
    learn(unbroken, games(0))
    save_learner(unbroken, tiny(), tmp_path)
    load_learner(resumed, tmp_path)
    for seed in (1, 2):
        assert learn(resumed, games(seed)).advantages == learn(unbroken, games(seed)).advantages
    ours, theirs = (each.critic.state() | each.policy_model.trainable() for each in (resumed, unbroken))
    assert ours["head"].any() and all(ours[name].equal(theirs[name]) for name in theirs)


def test_a_value_that_has_moved_half_a_unit_towards_its_target_is_pushed_no_further(tiny):
    sample = Sample(games(0)[0][0].turns[0], 0.0, values=[0.0] * 3, targets=[2.0] * 3)
    values = torch.tensor([0.4, 0.6, -1.0], requires_grad=True)
    learner_of(tiny()).critic.losses([sample], values).sum().backward()
    assert values.grad.tolist() == pytest.approx([-1.6 * VALUE_WEIGHT, 0, -3 * VALUE_WEIGHT])
