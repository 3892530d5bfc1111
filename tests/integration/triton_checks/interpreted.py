"""The kernel's results, from Triton's interpreter. Its products do not know bf16."""

import random

import pytest
import torch

from exactness import largest_gap, two_turns
from flat_reference import plain_model, random_ids
from paged_cases import CASES, assert_follows_the_formula
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler import engine, paged, triton_attention
from rollwright.sampler.triton_attention import paged_attention
from tiny_models import detokenize

IN_FP32 = ["decoding narrower values", "chunks", "large scores, capped, with sinks"]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float16) for name in CASES), *((name, torch.float32) for name in IN_FP32)]
)
def test_the_kernel_follows_the_formula(name, dtype):
    arguments = CASES[name].arguments(dtype)
    assert_follows_the_formula(paged_attention(**arguments), arguments)


@pytest.mark.parametrize("name", ["capped_attention", "sinks"])
def test_the_sampler_is_exact_through_it(name, tiny, monkeypatch):
    spans = set()

    def kernel(*arguments):
        spans.add("decoding" if arguments[7] is None else "prompt")
        return paged_attention(*arguments)

    # The interpreter would be slow over the trial at start, and over many splits.
    monkeypatch.setattr(engine, "prove_kernels", lambda *_: paged.FastPaths(kernel))
    monkeypatch.setattr(triton_attention, "_PROGRAMS", 8)
    monkeypatch.setattr(paged, "_MAX_SPAN_ON_A_CPU", 512)
    sampler = engine.Sampler(sampling_copy(load_policy_model(tiny(name))), detokenize, cache_tokens=256)
    episodes = two_turns(sampler, random_ids(random.Random(0), 35))
    assert largest_gap(plain_model(tiny(name)), episodes) < 1e-4
    assert spans == {"decoding", "prompt"}
