import random
from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flat_reference import flat_logprobs, make_turn, plain_model, random_ids
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from tiny_models import ALL_MODELS, END, VOCABULARY, detokenize


def make_sampler(folder, **options):
    return Sampler(sampling_copy(load_policy_model(folder, precision="fp32")), detokenize, **options)


@cache
def unchanging(folder):
    """The plain model and the sampler's, loaded once for tests that only read them."""
    return plain_model(folder), sampling_copy(load_policy_model(folder, precision="fp32"))


def serve(sampler, requests):
    for index, request in enumerate(requests):
        sampler.add(index, request)
    done = {}
    while sampler.busy:
        done |= sampler.step()
    return [done[index] for index in range(len(requests))]


def assert_exact(model, request, completion):
    with torch.no_grad():
        expected = flat_logprobs(
            model, request.prompt_ids, completion.token_ids, request.temperature, request.choice_ids
        )
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def learner_gap(policy_model, requests, completions):
    turns = [
        make_turn(r.prompt_ids, c.token_ids, logprobs=c.logprobs, temperature=r.temperature, choice_ids=r.choice_ids)
        for r, c in zip(requests, completions, strict=True)
    ]
    return Learner(policy_model).logprob_gap(turns)


def mixed_requests(prompt_length=20):
    rng = random.Random(0)
    system = random_ids(rng, prompt_length)
    prompts = [system, system, system + random_ids(rng, 6), system[:4], random_ids(rng, 30)]
    return [
        Request(prompt_ids=prompt, max_tokens=6 + seed, seed=seed, temperature=[1.0, 0.6][seed % 2])
        for seed, prompt in enumerate(prompts)
    ]


def fix_logits(policy_model, logits):
    values = torch.full((len(policy_model.head.weight),), -1e4, device=policy_model.device)
    values[list(logits)] = torch.tensor(list(logits.values()), device=policy_model.device)
    policy_model.head.weight = torch.nn.Parameter(torch.zeros_like(policy_model.head.weight))
    policy_model.head.bias = torch.nn.Parameter(values)


@pytest.mark.parametrize("name", [*ALL_MODELS, "capped_attention"])
def test_logprobs_match_transformers_and_the_learner(tiny, name):
    requests, model = mixed_requests(), plain_model(tiny(name))
    completions = serve(make_sampler(tiny(name)), requests)
    for request, completion in zip(requests, completions, strict=True):
        assert (len(completion.token_ids), completion.finish_reason) == (request.max_tokens, "length")
        assert_exact(model, request, completion)
    assert learner_gap(load_policy_model(tiny(name), precision="fp32"), requests, completions) < 1e-5


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "qwen3_5"])
def test_the_gap_in_16_bits_is_only_rounding(tiny, name, lora):
    def gap(precision):
        policy_model = load_policy_model(tiny(name), precision=precision, lora=lora)
        completions = serve(Sampler(sampling_copy(policy_model), detokenize), mixed_requests())
        return learner_gap(policy_model, mixed_requests(), completions)

    assert gap("fp16") < 5e-3
    assert gap("bf16") < 5e-2


def test_a_prompt_longer_than_one_pass_is_prefilled_in_pieces_while_others_go_on(tiny):
    sampler, requests = make_sampler(tiny("gemma3")), mixed_requests(prompt_length=1300)
    for request, completion in zip(requests, serve(sampler, requests), strict=True):
        assert_exact(unchanging(tiny("gemma3"))[0], request, completion)
    assert sampler.decoder.tokens_computed < 1400


@settings(max_examples=30)
@given(seed=st.integers(0, 10_000), capacity=st.integers(24, 90))
def test_joining_aborting_and_evicting_never_change_a_reply(tiny, seed, capacity):
    rng = random.Random(seed)
    model, policy_model = unchanging(tiny("mistral"))
    sampler, quiet = (Sampler(policy_model, detokenize, cache_tokens=tokens) for tokens in (capacity, 1000))
    histories, requests, aborted, done = [random_ids(rng, 8)], [], set(), {}
    while len(requests) < 12 or sampler.busy:
        if len(requests) < 12 and rng.random() < 0.6:
            prompt = rng.choice(histories)[: rng.randint(1, 16)] + random_ids(rng, rng.randint(0, 2))
            requests.append(Request(prompt_ids=prompt, max_tokens=rng.randint(1, 6), seed=rng.randrange(3)))
            sampler.add(len(requests) - 1, requests[-1])
        elif rng.random() < 0.1 and (victims := sorted(set(range(len(requests))) - done.keys())):
            aborted.add(victim := rng.choice(victims))
            sampler.abort(victim)
        else:
            done |= (finished := sampler.step())
            histories += [requests[key].prompt_ids + completion.token_ids for key, completion in finished.items()]
    assert done.keys() == set(range(12)) - aborted
    for key, completion in done.items():
        assert completion.token_ids == quiet.run_now([requests[key]])[0].token_ids
        assert_exact(model, requests[key], completion)
    assert sampler.decoder._tree.held == 0


def test_a_prefix_is_stored_and_computed_once_within_a_batch_and_across_turns(tiny):
    # The cache could not hold two copies of the prompt.
    sampler, prompt = make_sampler(tiny(), cache_tokens=150), random_ids(random.Random(0), 100)
    for seed in range(8):
        sampler.add(seed, Request(prompt_ids=prompt, max_tokens=3, seed=seed))
    replies = [completion.token_ids for _ in range(3) for completion in sampler.step().values()]
    assert len(replies) == 8
    computed = 100 + len({tuple(reply[:end]) for reply in replies for end in (1, 2)})
    assert sampler.decoder.tokens_computed == computed
    serve(
        sampler,
        [Request(prompt_ids=prompt + replies[0] + [5, 6], max_tokens=1), Request(prompt_ids=prompt, max_tokens=1)],
    )
    assert sampler.decoder.tokens_computed == computed + 3


def test_a_request_that_can_never_fit_is_refused(tiny):
    with pytest.raises(ValueError, match="cannot fit a cache of 10"):
        make_sampler(tiny(), cache_tokens=10).add(0, Request(prompt_ids=[3] * 8, max_tokens=4))


def test_tokens_are_drawn_from_the_recorded_distribution(tiny):
    sampler, policy_model = make_sampler(tiny()), load_policy_model(tiny(), precision="fp32")
    for side in (sampler.policy_model, policy_model):
        fix_logits(side, {3: 2.0, 4: 1.0, 5: 0.0})
    requests = [Request(prompt_ids=[3], max_tokens=10, temperature=0.5, seed=seed) for seed in range(400)]
    completions = serve(sampler, requests)
    drawn = Counter(
        pair for c in completions for pair in zip(c.token_ids, [round(x, 4) for x in c.logprobs], strict=True)
    )
    shares = {pair: count / 4000 for pair, count in drawn.items()}
    assert shares == pytest.approx({(3, -0.1429): 0.867, (4, -2.1429): 0.117, (5, -4.1429): 0.016}, abs=0.015)
    assert learner_gap(policy_model, requests, completions) < 1e-6


def test_temperature_zero_is_greedy_decoding(tiny):
    (completion,) = serve(make_sampler(tiny("qwen3")), [Request(prompt_ids=[5, 6], max_tokens=8, temperature=0)])
    greedy = plain_model(tiny("qwen3")).generate(torch.tensor([[5, 6]]), max_new_tokens=8, eos_token_id=None)
    assert completion.token_ids == greedy[0, 2:].tolist()


def test_any_end_token_stops_a_reply_and_keeps_its_own_logprob(tiny):
    sampler, ends = make_sampler(tiny()), frozenset({END, 7, 8})
    requests = [Request(prompt_ids=[5], max_tokens=300, seed=seed, end_ids=ends) for seed in range(30)]
    completions = serve(sampler, requests)
    assert {completion.token_ids[-1] for completion in completions} == ends
    for completion in completions:
        assert completion.finish_reason == "stop"
        assert not ends & set(completion.token_ids[:-1])
        assert completion.logprobs[-1] < -1
    assert learner_gap(load_policy_model(tiny(), precision="fp32"), requests, completions) < 1e-5


def test_a_stop_string_may_span_tokens_but_not_reach_into_the_prompt(tiny):
    sampler, (a, b) = make_sampler(tiny()), map(VOCABULARY.index, "ab")
    fix_logits(sampler.policy_model, {a: 0.0, b: 0.0})
    requests = [Request(prompt_ids=[a, b], max_tokens=200, seed=seed, stop=("zz", "abb")) for seed in range(20)]
    for completion in serve(sampler, requests):
        text = detokenize(completion.token_ids)
        assert (text.index("abb"), completion.finish_reason) == (len(text) - 3, "stop")


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_choices_form_a_distribution_over_exactly_those_replies(tiny, name):
    choices = [[4, 5, 9, 9, END], [4, 6, END], [4, END], [7, 9, 9, 3, END], [7, 9, 9, 4, END]]
    options = {"max_tokens": 5, "temperature": 3.0, "end_ids": frozenset({END}), "choice_ids": choices}
    requests = [Request(prompt_ids=[3, 3], seed=seed, **options) for seed in range(50)]
    by_reply = {tuple(c.token_ids): c for c in serve(make_sampler(tiny(name)), requests)}
    assert by_reply.keys() == set(map(tuple, choices))
    assert sum(torch.tensor(c.logprobs).sum().exp() for c in by_reply.values()) == pytest.approx(1, abs=1e-5)
    for completion in by_reply.values():
        assert_exact(unchanging(tiny(name))[0], requests[0], completion)


def test_ids_beyond_the_tokenizer_are_never_sampled_and_the_learner_agrees(tiny):
    requests = mixed_requests()
    completions = serve(make_sampler(tiny("wide_head")), requests)
    assert max(max(completion.token_ids) for completion in completions) < len(VOCABULARY)
    assert learner_gap(load_policy_model(tiny("wide_head"), precision="fp32"), requests, completions) < 1e-5
