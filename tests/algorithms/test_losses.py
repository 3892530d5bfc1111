"""Each loss and weight against numbers that were worked out from its formula."""

import math

import pytest
import torch

import rollwright as rw
from algorithms.flat_losses import algorithm_of
from rollwright.algorithms import TokenBatch, needs
from rollwright.utils.tally import Tally


def tokens(
    now, sampled=None, advantages=1.0, *, start=None, episodes=None, turns=None, entropy=1.0, rewards=1.0, **top
):
    """From probabilities. One number stands for all tokens."""

    def column(values):
        return torch.as_tensor(values, dtype=torch.float32).expand(len(now)).clone()

    logprobs, sampled = column(now).log().requires_grad_(), column(now if sampled is None else sampled).log()
    episodes = torch.tensor(episodes or [0] * len(now))
    return TokenBatch(
        logprobs=logprobs,
        sampled_logprobs=sampled,
        start_logprobs=column(now if start is None else start).log(),
        old_logprobs=sampled,
        advantages=column(advantages),
        entropy=column(entropy),
        rewards=column(rewards),
        episodes=episodes,
        turns=torch.tensor(turns) if turns else episodes,
        **{name: torch.tensor(rows) for name, rows in top.items()},
    )


def run(name, batch, **options):
    """Values, gradients and the factor on the learning rate."""
    values, factor = algorithm_of(loss={"name": name, **options}).objective(batch, None)
    return values.tolist(), torch.autograd.grad(values.sum(), batch.logprobs)[0].tolist(), factor


def grad_outputs(name, batch, **options):
    return pytest.approx(run(name, batch, **options)[1], rel=1e-4)


def weights(name, batch, **options):
    objective = algorithm_of(loss="ppo", loss_weights={"name": name, **options}).objective
    return pytest.approx(objective.weights[0].build(objective.run)(batch).tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "options", "value", "derivative"),
    [
        (1.1, 2, {}, -2.2, -2.2),
        (1.25, 2, {}, -2.4, 0),
        (1.25, 2, {"clip_high": 0.28}, -2.5, -2.5),
        (0.5, 2, {}, -1, -1),
        (0.5, -2, {}, 1.6, 0),
        (0.5, -2, {"clip_low": 0.6}, 1, 1),
        (2.5, -2, {}, 5, 5),
        (4, -2, {}, 6, 0),
        (4, -2, {"dual_clip": None}, 8, 8),
        (4, 0, {}, 0, 0),
    ],
)
def test_ppo_clips_on_the_side_of_the_push_and_bounds_negative_advantages(ratio, advantage, options, value, derivative):
    (got_value,), (got_derivative,), _ = run("ppo", tokens([0.1 * ratio], 0.1, advantage), **options)
    assert (got_value, got_derivative) == pytest.approx((value, derivative), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        ("ppo", 3),
        ("decoupled_ppo", 0),
        ("gspo", 2),
        ("dppo", 2),
        ("dppo_kl", 2),
        ("cispo", 2),
        ("minpro", 2),
        ("vcpo", 2),
    ],
)
def test_the_clipped_share_is_of_the_tokens_that_have_an_advantage(loss, count):
    """The ratios are 9, 9, 0.5, 0.5, 1 and 9, each in an episode of its own. The step's first update has not moved."""
    now, advantages = [0.9, 0.9, 0.3, 0.3, 0.1, 0.9], [1, -1, 1, -1, 1, 0]
    batch = tokens(now, [0.1, 0.1, 0.6, 0.6, 0.1, 0.1], advantages, episodes=list(range(6)))
    algorithm_of(loss=loss).objective(batch, None, logged := Tally())
    assert logged.read().means() == {"loss/clipped": count / 5}


def test_decoupled_ppo_clips_around_the_start_and_masks_tokens_far_from_the_sampler():
    batch = tokens([0.44, 0.52, 0.6, 0.05], 0.1, start=[0.4, 0.4, 0.6, 0.05])
    values, gradient, _ = run("decoupled_ppo", batch)
    assert values == pytest.approx([-4.4, -4.8, 0, -0.5], rel=1e-5)
    assert gradient == pytest.approx([-4.4, 0, 0, -0.5], rel=1e-5)


def test_cispo_keeps_a_gradient_on_every_token():
    batch = tokens([0.9, 0.2, 0.01], 0.1, [1, -1, 2])
    assert grad_outputs("cispo", batch) == [-5, 2, -0.2]
    assert grad_outputs("cispo", batch, floor=0.8, cap=1.2) == [-1.2, 1.2, -1.6]
    assert run("cispo", batch)[0][0] == pytest.approx(-5 * math.log(0.9), rel=1e-5)


def test_gspo_keeps_or_drops_an_episode_by_its_geometric_mean():
    now, episodes = [0.4, 0.025, 0.4, 0.1, 0.4, 0.1], [0, 0, 1, 1, 2, 2]
    values, gradient, _ = run("gspo", tokens(now, 0.1, [1, 3, 1, 1, -1, -1], episodes=episodes))
    assert values == pytest.approx([-1, -3, -1.0004, -1.0004, 2, 2], rel=1e-5)
    assert gradient == pytest.approx([-1, -3, 0, 0, 2, 2], rel=1e-5)
    assert run("gspo", tokens([0.5], 1e-30, -1))[:2] == ([pytest.approx(math.exp(10))], [0])


@pytest.mark.parametrize(
    ("sampled", "now", "advantage", "derivative"),
    [
        (0.5, 0.6, 2, -2.4),
        (0.5, 0.7, 2, 0),
        (0.5, 0.7, -2, 2.8),
        (0.5, 0.3, -2, 0),
        (0.5, 0.3, 2, -1.2),
        (0.001, 0.1, 1, -10),
    ],
)
def test_dppo_masks_only_large_moves_in_the_direction_of_the_push(sampled, now, advantage, derivative):
    assert grad_outputs("dppo", tokens([now], sampled, advantage)) == [derivative]


def test_dppo_kl_is_stricter_near_certainty():
    # The divergences are 0.0472, 0.0872, 0.0872, 0.0713, 0.105 and 0.
    batch = tokens([0.65, 0.7, 0.7, 0.9, 0.9, 1], [0.5, 0.5, 0.5, 0.99, 1, 1], [1, 1, -1, -1, -1, 1])
    assert grad_outputs("dppo_kl", batch) == [-1.3, 0, 1.4, 0, 0, -1]


@pytest.mark.parametrize(("divergence", "first", "second"), [("tv", 0.2, 0.15), ("kl", 0.1903, 0.0710)])
def test_top_k_sees_mass_move_among_other_tokens_and_into_the_rest(divergence, first, second):
    p, q = [[0.5, 0.3, 0.1], [0.5, 0.4, 0], [1, 0, 0]], [[0.55, 0.1, 0.1], [0.55, 0.25, 0], [1, 0, 0]]
    batch = tokens([0.55, 0.55, 1], [0.5, 0.5, 1], sampled_top_probs=p, top_probs=q)
    for delta, expected in ((first + 1e-3, [-1.1, -1.1]), (first - 1e-3, [0, -1.1]), (second + 1e-3, [0, -1.1])):
        assert grad_outputs("dppo_top_k", batch, divergence=divergence, delta=delta) == [*expected, -1]
    assert grad_outputs("dppo_top_k", batch, divergence=divergence, delta=second - 1e-3) == [0, 0, -1]
    assert run("dppo_top_k", batch, divergence=divergence)[1][0] == 0
    assert grad_outputs("dppo", batch) == [-1.1, -1.1, -1]


def test_minpro_weighs_by_the_least_earlier_ratio_of_the_same_episode():
    ratios, episodes = [2, 1.5, 0.5, 4, 3, 2, 1e-12, 1], [0, 0, 0, 0, 1, 1, 2, 3]
    batch = tokens([0.1 * ratio for ratio in ratios], 0.1, episodes=episodes, turns=list(range(8)))
    assert grad_outputs("minpro", batch) == [-2, -3, -0.75, -2, -3, -5, -math.exp(-20), -1]


def test_vcpo_truncates_episode_weights_but_takes_its_step_from_the_whole_ones():
    batch = tokens([0.4, 0.4, 0.1, 0.05], 0.1, [1, 1, -1, 0], episodes=[0, 0, 1, 2])
    ess = 17.5**2 / (3 * 257.25)
    assert grad_outputs("vcpo", batch) == [-8, -8, 1, 0]
    factors = [run("vcpo", batch, reference_ess=reference)[2] for reference in (1.0, 0.55, 0.3)]
    assert factors == pytest.approx([ess**0.5, (ess / 0.55) ** 0.5, 1], rel=1e-5)


@pytest.mark.parametrize(("now", "sampled", "derivative"), [(0.9, 0.01, -8), (0.01, 0.9, 0)])
def test_vcpo_survives_weights_that_no_float_holds(now, sampled, derivative):
    _, gradient, factor = run("vcpo", tokens([now] * 2000, sampled, episodes=[0] * 1000 + [1] * 1000))
    assert set(gradient) == {derivative} and factor == pytest.approx(1)


@pytest.mark.parametrize("name", ["dppo", "dppo_kl", "ppo", "decoupled_ppo", "cispo", "gspo", "minpro", "vcpo"])
def test_nan_where_nothing_is_pushed_reaches_neither_the_loss_nor_the_gradient(name):
    batch = tokens([0.5, math.nan, 0], 0.5, [1, 0, 0], start=0.5, episodes=[0, 1, 2])
    values, gradient, factor = run(name, batch)
    assert math.isfinite(values[0] + factor) and values[1:] == [0, 0] and gradient == pytest.approx([-1, 0, 0])


@pytest.mark.parametrize(
    ("level", "truncated", "masked"),
    [
        ("token", [2, 0.25, 1.5, 1.5], [0, 0, 1.5, 1.5]),
        ("episode", [1, 1, 2, 2], [1, 1, 0, 0]),
        ("geometric", [1, 1, 1.5, 1.5], [1, 1, 1.5, 1.5]),
    ],
)
def test_importance_weights_compare_the_start_of_the_step_with_the_sampler(level, truncated, masked):
    batch = tokens([0.9] * 4, 0.1, start=[0.4, 0.025, 0.15, 0.15], episodes=[0, 0, 1, 1])
    assert weights("truncated_is", batch, level=level) == truncated
    assert weights("masked_is", batch, level=level, floor=0.5, cap=2) == masked
    scope = algorithm_of(loss="ppo", loss_weights={"name": "masked_is", "level": level}).objective.scope
    assert scope == ("token" if level == "token" else "episode")


def test_an_episode_weight_that_overflows_is_truncated_or_masked():
    batch = tokens([0.9] * 100, 0.01)
    assert weights("truncated_is", batch, level="episode") == [2] * 100
    assert weights("masked_is", batch, level="episode") == [0] * 100


def test_dart_keeps_whole_turns_by_mean_entropy_and_all_that_tie():
    batch = tokens([0.5] * 6, entropy=[3, 0, 2, 1, 0.5, 1], turns=[0, 0, 1, 2, 3, 4])
    assert weights("dart", batch) == [1, 1, 1, 1, 0, 1]
    assert weights("dart", batch, keep=0.6) == [1, 1, 1, 1, 0, 1]
    assert weights("dart", batch, keep=0.2) == [0, 0, 1, 0, 0, 0]
    assert weights("dart", batch, keep=0.1) == [1] * 6


def test_ulorl_masks_only_sure_tokens_of_calm_successful_episodes():
    episodes, entropy, rewards = [0, 0, 1, 1, 2], [0.3, 0, 0.1, 0.4, 0], [1, 1, 1, 1, 0]
    batch = tokens([0.995, 0.9, 0.995, 0.995, 0.995], episodes=episodes, entropy=entropy, rewards=rewards)
    assert weights("ulorl", batch) == [0, 1, 1, 1, 1]


def test_a_mask_leaves_the_kl_term_and_the_entropy_bonus():
    objective = algorithm_of(loss="ppo", loss_weights="masked_is", kl=0.5, entropy_bonus=0.1).objective
    values, _ = objective(tokens([0.4], 0.1, entropy=2), torch.tensor([0.2]).log())
    assert values.item() == pytest.approx(0.5 * (0.5 + math.log(2) - 1) - 0.2, rel=1e-5)


@needs("token", top_k=True)
def without_k(batch):
    return batch.logprobs


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *(
            ({"loss": loss, "loss_weights": "truncated_is"}, "corrected twice")
            for loss in ("dppo", "dppo_kl", "dppo_top_k", "decoupled_ppo", "minpro", "vcpo")
        ),
        ({"loss": "ppo", "loss_weights": ["truncated_is", "masked_is"]}, "corrected twice"),
        ({"loss": "ppo", "loss_weights": {"name": "masked_is", "cap": 1}}, "half of all fresh tokens"),
        ({"loss": "ppo", "loss_weights": {"name": "masked_is", "floor": 1.5}}, "`floor` is 1.5.*less than 1"),
        ({"loss": "ppo", "loss_weights": {"name": "masked_is", "level": "sequence"}}, "'episode' or 'geometric'"),
        ({"loss_weights": {"name": "dart", "keep": 0}}, "`keep` is 0"),
        ({"loss": {"name": "decoupled_ppo", "cap": 1}}, "half of all fresh tokens"),
        ({"loss": {"name": "ppo", "dual_clip": 1}}, "`dual_clip` is 1.*greater than 1"),
        ({"loss": {"name": "ppo", "clip_low": 1.2}}, "`clip_low` is 1.2"),
        ({"loss": {"name": "ppo", "clip_hihg": 0.3}}, "no option `clip_hihg`.*clip_high"),
        ({"loss": {"name": "cispo", "cap": 0.2}}, "`cap` is 0.2"),
        ({"loss": {"name": "vcpo", "reference_ess": 2}}, "`reference_ess` is 2"),
        ({"loss": {"name": "dppo_top_k", "k": 1}}, "only the sampled token"),
        ({"loss": without_k}, "needs an option `k`"),
        ({"loss_weights": without_k}, "only a loss"),
        ({"loss": needs("group")(lambda batch: 0)}, "token or episode or batch"),
        ({"loss": lambda batch, other: 0}, "exactly one positional"),
        ({"minibatches": 9}, "only 8 groups"),
        *(
            ({"loss": "dppo_top_k", "pools": {"s": {"kind": "sampler", "backend": backend}}}, "only the built-in")
            for backend in ("vllm", "sglang")
        ),
    ],
)
def test_senseless_settings_are_refused_with_the_reason(settings, reason):
    with pytest.raises(rw.SettingsError, match=reason):
        algorithm_of(**settings)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda batch: batch.logprobs.sum(), "Do not sum"),
        (needs("token")(lambda batch: (batch.logprobs, 0.5)), "returned tuple"),
        (lambda batch: (batch.logprobs, math.nan), "nan as the factor"),
        (lambda batch: (batch.logprobs, -1), "-1.0 as the factor"),
    ],
)
def test_a_users_loss_is_told_what_it_must_return(loss, reason):
    with pytest.raises(rw.RunError, match=reason):
        algorithm_of(loss=loss).objective(tokens([0.5, 0.5]), None)


def test_a_weight_cannot_set_the_learning_rate():
    with pytest.raises(rw.RunError, match="returned tuple"):
        algorithm_of(loss_weights=lambda batch: (batch.logprobs, 0.5)).objective(tokens([0.5]), None)
