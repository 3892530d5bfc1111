"""The sampler's likeliest tokens, for a loss that compares more than the sampled one."""

import asyncio
import math

import pytest
import torch
from msgspec.structs import replace

from flat_reference import plain_model
from rollwright.model.loading import load_policy_model
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from rollwright.types.tokens import Tokens
from tiny_models import END, VOCABULARY, detokenize

FREE = Request(prompt_ids=[3, 4], max_tokens=4, temperature=0.7, top_logprobs=3)
CHOSEN = replace(FREE, end_ids=frozenset({END}), choice_ids=[[4, 5, END], [4, 6, END]])


def assert_close(tops, expected):
    assert [dict(top) for top in tops] == [pytest.approx(dict(top), abs=1e-4) for top in expected]
    assert [[id_ for id_, _ in top] for top in tops] == [[id_ for id_, _ in top] for top in expected]


def test_each_request_gets_its_own_k_of_the_distribution_that_it_was_drawn_from(tiny):
    requests = [
        FREE,
        replace(FREE, top_logprobs=0),
        replace(FREE, top_logprobs=999),
        replace(FREE, temperature=0),
        CHOSEN,
    ]
    free, plain, every, greedy, chosen = Sampler(load_policy_model(tiny()), detokenize).run_now(requests)
    logits = plain_model(tiny())(torch.tensor([FREE.prompt_ids + free.token_ids])).logits[0, 1:-1]
    values, ids = (logits / 0.7).log_softmax(-1).topk(3)
    assert_close(
        free.top_logprobs, [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    )
    assert plain.top_logprobs == [] and plain.token_ids == free.token_ids
    assert [len(top) for top in every.top_logprobs] == [len(VOCABULARY)] * 4
    assert greedy.top_logprobs == [[(id_, 0.0)] for id_ in greedy.token_ids]
    forced, decided, end = chosen.top_logprobs
    assert (forced, end) == ([(4, 0.0)], [(END, 0.0)]) and dict(decided).keys() == {5, 6}
    assert sum(math.exp(logprob) for _, logprob in decided) == pytest.approx(1)


@pytest.mark.parametrize("asked", [FREE, CHOSEN])
def test_a_reply_that_goes_on_in_another_sampler_keeps_them(tiny, asked):
    async def replies():
        async with open_builtin(model=tiny(), cache_tokens=64) as backend:
            pieces, begun = [], Tokens()
            whole = await backend.generate(asked, pieces.append)
            begun.extend(pieces[0])
            assert 0 < len(begun.top_logprobs) == len(begun.token_ids) < len(whole.token_ids)
            return whole, await backend.generate(replace(asked, begun=begun), lambda _: None)

    whole, resumed = asyncio.run(replies())
    assert len(whole.top_logprobs) == len(whole.token_ids)
    assert_close(resumed.top_logprobs, whole.top_logprobs)
