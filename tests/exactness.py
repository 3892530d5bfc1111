"""Two turns and a weight update on the real sampler and learner, against plain transformers."""

import random
from dataclasses import dataclass

import torch

from flat_reference import (
    flat_gradients,
    flat_logprobs,
    make_group,
    make_turn,
    plain_model,
    random_ids,
    relative_error,
    train_episodes,
)
from rollwright.config.settings import Settings
from rollwright.learner.footprint import count_weights
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.decode import Decoder
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from tiny_models import detokenize

EPISODES, REPLY = 3, 4


@dataclass
class Comparison:
    policy_model: object
    logprob_error: float
    """The largest, before and after the update."""
    gradient_error: float
    distinct_tokens: int
    learner_tokens: int
    sampler_tokens: int
    sampler_notes: list[str]
    planned_cache: float
    """What the memory plan counts for a token of the cache, over what the sampler does."""


def compare(folder, prompt_length=12, micro_batch_tokens=16):
    policy_model, plain = load_policy_model(folder, precision="fp32"), plain_model(folder)
    sampler = Sampler(sampling_copy(policy_model), detokenize, cache_tokens=200_000, compile=True)
    learner = Learner(policy_model, micro_batch_tokens=micro_batch_tokens)
    planned = count_weights(Settings.model_construct(model=folder, precision="fp32")).cache_token_bytes
    prompt = random_ids(random.Random(0), prompt_length)
    episodes = two_turns(sampler, prompt)
    sampler_tokens, before = sampler.decoder.tokens_computed, largest_gap(plain, episodes)

    group = make_group(episodes, [0.0, 1.0, 0.25])
    learner.add(train_episodes(group))
    while learner.has_work:
        learner.work()
    count = EPISODES * 2 * REPLY
    ours = {name: w.grad.to_dense() / count for name, w in policy_model.trainable().items() if w.grad is not None}
    expected = flat_gradients(plain, [group])[1]
    # An expert that got no token has no gradient, or one of zeros.
    names = ours.keys() | expected.keys()
    zeros = {name: torch.zeros_like(weight) for name, weight in plain.named_parameters() if name in names}
    gradient_error = relative_error(zeros | ours, zeros | expected)

    learner_tokens = learner.finish_step(1e-2).metrics["tokens_computed"]
    sampler.load_weights(1, policy_model.trainable())
    plain.load_state_dict(policy_model.module.state_dict())
    after = largest_gap(plain, two_turns(sampler, prompt))
    rows = [turn.prompt_ids + turn.token_ids[:-1] for turns in episodes for turn in turns]
    distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    error = max(before, after)
    share = planned / (10**9 / Decoder(sampler.policy_model, None, 10**9).capacity)
    tokens = distinct, learner_tokens, sampler_tokens
    return Comparison(policy_model, error, gradient_error, *tokens, sampler.notes, share)


def way_in_bf16(folder):
    """Whether it runs on its own cache, whether token by token, and why it is unshared if it is."""
    sampler = Sampler(sampling_copy(load_policy_model(folder, precision="bf16", lora=2)), detokenize, cache_tokens=64)
    model = sampler.policy_model
    return bool(model.own_cache_because), model.stepwise, model.unshared_because or ""


def two_turns(sampler, prompt):
    """The last episode's second turn leaves its first reply halfway, as when a template drops the reasoning."""
    rng, episodes, prompts = random.Random(1), [[] for _ in range(EPISODES)], [prompt] * EPISODES
    for _ in range(2):
        for index, ids in enumerate(prompts):
            sampler.add(index, Request(prompt_ids=ids, max_tokens=REPLY, seed=rng.randrange(1000)))
        done = {}
        while sampler.busy:
            done |= sampler.step()
        for index, turns in enumerate(episodes):
            turns.append(make_turn(prompts[index], done[index].token_ids, logprobs=done[index].logprobs))
        kept = [REPLY] * (EPISODES - 1) + [REPLY // 2]
        prompts = [
            prompt + turns[0].token_ids[:length] + random_ids(rng, 2 + index)
            for index, (turns, length) in enumerate(zip(episodes, kept, strict=True))
        ]
    return episodes


@torch.no_grad()
def largest_gap(plain, episodes):
    turns = [turn for turns in episodes for turn in turns]
    gaps = [flat_logprobs(plain, turn.prompt_ids, turn.token_ids) - torch.tensor(turn.logprobs) for turn in turns]
    return float(torch.cat(gaps).abs().max())
