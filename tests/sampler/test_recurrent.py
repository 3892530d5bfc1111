"""Recurrent states in the prefix cache."""

import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exactness import largest_gap
from flat_reference import make_turn, plain_model, random_ids
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler import decode
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from tiny_models import detokenize


@cache
def sampling_model(folder):
    return sampling_copy(load_policy_model(folder, precision="fp32"))


def sample(sampler, prompts, max_tokens=4):
    requests = [Request(prompt_ids=ids, max_tokens=max_tokens, seed=seed) for seed, ids in enumerate(prompts)]
    for index, request in enumerate(requests):
        sampler.add(index, request)
    done = {}
    while sampler.busy:
        done |= sampler.step()
    return [done[index].token_ids for index in range(len(prompts))]


def test_streams_of_any_length_decode_as_one_batch(tiny):
    sampler, rng, batches = Sampler(sampling_model(tiny("qwen3_5")), detokenize), random.Random(0), []
    projection = sampler.policy_model.module.model.layers[0].linear_attn.out_proj
    with projection.register_forward_pre_hook(lambda _, inputs: batches.append(tuple(inputs[0].shape[:2]))):
        sample(sampler, [[3 + index, *random_ids(rng, 5 + index)] for index in range(6)])
    assert batches[6:] == [(6, 1)] * 3


def test_later_turns_and_other_groups_go_on_from_cached_states(tiny):
    sampler, rng = Sampler(sampling_model(tiny("qwen3_5")), detokenize), random.Random(0)
    system = random_ids(rng, 50)

    def computed(prompts):
        before = sampler.decoder.tokens_computed
        replies = sample(sampler, prompts)
        return sampler.decoder.tokens_computed - before, replies

    tokens, (reply, _) = computed([[*system, 3, 4], [*system, 5, 6]])
    assert tokens == 50 + 2 * (2 + 3)
    assert computed([[*system, 7, 8]])[0] == 2 + 3
    assert computed([[*system, 3, 4, *reply, 9]])[0] == 2 + 3
    # No request has left the tree here before, so the first goes back to the start and the next does not.
    assert computed([[*system[:20], 0]])[0] == 21 + 3
    assert computed([[*system[:20], 1]])[0] == 1 + 3


@pytest.mark.parametrize("name", ["qwen3_5", "bloom"])
@settings(max_examples=8)
@given(seed=st.integers(0, 10_000), capacity=st.sampled_from([40, 150, 2000]), prefill=st.sampled_from([3, 512]))
def test_any_arrivals_are_exact_within_the_budget(tiny, name, seed, capacity, prefill):
    rng, turns, waiting = random.Random(seed), [], {}
    sampler = Sampler(sampling_model(tiny(name)), detokenize, cache_tokens=capacity)
    known = [random_ids(rng, 12)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(decode.PREFILL_TOKENS, "cpu", prefill)
        for number in range(1000):
            if number < 14 and rng.random() < 0.7:
                earlier = rng.choice(known)
                waiting[number] = earlier[: rng.randint(1, 30)] + random_ids(rng, rng.randint(0, 2))
                sampler.add(number, Request(prompt_ids=waiting[number], max_tokens=4, seed=rng.randrange(3)))
            for key, reply in sampler.step().items():
                turns.append(make_turn(waiting.pop(key), reply.token_ids, logprobs=reply.logprobs))
                known.append(turns[-1].prompt_ids + reply.token_ids)
            assert sampler.decoder.state_bytes <= sampler.decoder.state_budget
            if number >= 14 and not waiting:
                break
    assert not waiting
    assert largest_gap(plain_model(tiny(name)), [turns]) < 1e-4


def test_episodes_keep_their_states_between_turns_when_the_sampler_is_full(tiny):
    sampler, rng = Sampler(sampling_model(tiny("qwen3_5")), detokenize, cache_tokens=2000), random.Random(0)
    assert not sampler.notes
    decoder = sampler.decoder
    decoder.state_budget = 27 * decoder._fixed_state_bytes
    prompts = [[3 + index, *random_ids(rng, 5)] for index in range(decoder.most_running)]
    for _ in range(4):
        prompts = [[*prompt, *reply, 3] for prompt, reply in zip(prompts, sample(sampler, prompts), strict=True)]
    assert decoder.tokens_computed == sum(len(prompt) - 2 for prompt in prompts)


def test_the_user_is_told_when_few_replies_fit(tiny):
    (note,) = Sampler(sampling_model(tiny("qwen3_5")), detokenize, cache_tokens=200).notes
    assert "replies at a time" in note and "`cache_tokens`" in note
