"""The learner's loss and gradient are those of TRL's GRPOTrainer, with an observation inside each episode."""

import random

import pytest
import torch

from algorithms.flat_losses import MAX_TOKENS, algorithm_of, learn
from flat_reference import flat_logprobs, make_group, make_turn, plain_model, random_ids, relative_error
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from tiny_models import END, tokenizer

PPO = {"name": "ppo", "dual_clip": None}
REWARDS = [1.0, 0.0, 0.5, 0.2]
TRL_DEFAULTS = {
    "loss_type": "dapo",
    "epsilon_low": 0.2,
    "epsilon_high": 0.2,
    "beta": 0.0,
    "importance_sampling_level": "token",
    "use_vllm": False,
    "entropy_coef": 0.0,
}
CASES = {
    "ppo": ({"loss": PPO}, {}),
    "clip_higher": ({"loss": PPO | {"clip_high": 0.6}}, {"epsilon_high": 0.6}),
    "dual_clip": ({"loss": PPO | {"dual_clip": 1.4}}, {"delta": 1.4}),
    "episode_mean": ({"loss": PPO, "aggregation": "episode_mean"}, {"loss_type": "grpo"}),
    "episode_sum": ({"loss": PPO, "aggregation": "episode_sum"}, {"loss_type": "luspo"}),
    "fixed_length": ({"loss": PPO, "aggregation": "fixed_length"}, {"loss_type": "dr_grpo"}),
    "kl": ({"loss": PPO, "kl": 0.3}, {"beta": 0.3}),
    "entropy_bonus": ({"loss": PPO, "entropy_bonus": 0.2}, {"entropy_coef": 0.2}),
    "cispo": ({"loss": {"name": "cispo", "cap": 1.3}}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    "gspo": (
        {"loss": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
    ),
    **{
        f"{theirs}_{mode}": (
            {
                "loss": PPO,
                "loss_weights": {"name": name, "level": level, "cap": 1.3} | ({"floor": floor} if floor else {}),
            },
            {"use_vllm": True, "mode": f"{theirs}_{mode}", "clip_max": 1.3, "clip_min": floor},
        )
        for level, theirs in (("token", "token"), ("episode", "sequence"))
        for name, mode, floor in (("truncated_is", "truncate", None), ("masked_is", "mask", 0.3))
    },
    "decoupled_ppo": (
        {"loss": {"name": "decoupled_ppo", "cap": 1.3}},
        {"use_vllm": True, "mode": "token_mask", "clip_max": 1.3, "clip_min": None},
    ),
}


@pytest.fixture(scope="module")
def trainer(tiny, tmp_path_factory):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        str(tmp_path_factory.mktemp("trl")),
        use_cpu=True,
        bf16=False,
        report_to="none",
        max_completion_length=MAX_TOKENS,
        use_bias_correction_kl=False,
    )
    data = Dataset.from_list([{"prompt": "a"}] * 8)
    made = GRPOTrainer(plain_model(tiny()), lambda **_: 0, config, data, processing_class=tokenizer())
    made.model.eval()  # TRL then leaves gradient accumulation out of its denominators.
    return made


@pytest.fixture(scope="module")
def world(tiny):
    """Our models and group, and the same as TRL's padded tensors."""
    rng, model, reference = random.Random(0), plain_model(tiny()), plain_model(tiny("gentle"))
    prompt, episodes, rows = random_ids(rng, 4), [], []
    for length in (1, 2, 3, 5):
        first, seen, second = random_ids(rng, length), random_ids(rng, 2), random_ids(rng, 2)
        ids, trained = first + seen + second, [1] * length + [0, 0, 1, 1]
        sampled = [value + rng.gauss(0, 0.4) for value in flat_logprobs(model, prompt, ids).tolist()]
        later = make_turn(prompt + first + seen, second, logprobs=sampled[-2:])
        episodes.append([make_turn(prompt, first, logprobs=sampled[:length]), later])
        rows.append((ids, [1] * len(ids), trained, sampled, flat_logprobs(reference, prompt, ids).tolist()))
    names = ("completion_ids", "completion_mask", "tool_mask", "sampling_per_token_logps", "ref_per_token_logps")
    inputs = {
        name: torch.tensor([row + [END if name == names[0] else 0] * (9 - len(row)) for row in column])
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    rewards, prompts = torch.tensor(REWARDS), torch.tensor([prompt] * 4)
    inputs |= {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts)}
    inputs |= {
        "advantages": (rewards - rewards.mean()) / rewards.std(),
        "num_items_in_batch": inputs["tool_mask"].sum(),
    }
    return (
        load_policy_model(tiny()),
        load_policy_model(tiny("gentle"), frozen=True),
        make_group(episodes, REWARDS),
        inputs,
    )


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_the_gradient_are_those_of_trl(trainer, world, name):
    (settings, theirs), (policy_model, reference, group, inputs) = CASES[name], world
    algorithm = algorithm_of(**settings)
    learner = Learner(policy_model, objective=algorithm.objective, reference=reference if "kl" in settings else None)
    metrics, (update,) = learn(learner, algorithm, [group], lr=0.0)

    for key, value in (TRL_DEFAULTS | theirs).items():
        setattr(trainer, f"vllm_importance_sampling_{key}" if key in ("mode", "clip_min", "clip_max") else key, value)
    trainer.args.delta, trainer._entropy_bonus_enabled = theirs.get("delta"), "entropy_coef" in theirs
    old = None if trainer.use_vllm else inputs["sampling_per_token_logps"]
    trainer.model.zero_grad()
    trainer._metrics["eval"].clear()
    loss = trainer.compute_loss(trainer.model, inputs | {"old_per_token_logps": old})
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    if name in ("ppo", "clip_higher"):  # No advantage is 0 here, and these have no dual clip.
        (share,) = trainer._metrics["eval"]["clip_ratio/region_mean"]
        assert 0 < metrics["algorithm/loss/clipped"] == pytest.approx(share)
    assert relative_error(update.gradient, {key: w.grad for key, w in trainer.model.named_parameters()}) < 1e-4
