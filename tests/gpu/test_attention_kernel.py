"""The Triton kernel on the card, against attention's formula."""

import pytest
import torch

from paged_cases import CASES, Case, assert_follows_the_formula, decoding

DEVICE = "cuda"
QWEN = {"heads": 32, "key_heads": 8, "size": 128}
LARGE_CASES = {
    "many long streams": Case(decoding(*range(1, 3000, 47)), **QWEN),
    "a long prompt": Case(((1500, 700), (2000, 1), (900, 131)), **QWEN),
}
pytestmark = pytest.mark.cuda_only


@pytest.fixture
def paged_attention():
    from rollwright.sampler.triton_attention import paged_attention

    return paged_attention


@pytest.mark.parametrize("name", CASES | LARGE_CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_follows_the_formula(paged_attention, name, dtype):
    arguments = (CASES | LARGE_CASES)[name].arguments(dtype, DEVICE)
    assert_follows_the_formula(paged_attention(**arguments), arguments)


@torch.inference_mode()  # As in the sampler, whose graphs may be alive: torch cannot mix the two.
def test_a_graph_of_it_follows_the_lengths(paged_attention):
    arguments = Case(decoding(900, 70, 2500), **QWEN).arguments(torch.bfloat16, DEVICE)
    lengths = arguments["positions"].clone()
    arguments["positions"].zero_()
    paged_attention(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = paged_attention(**arguments)
    arguments["positions"].copy_(lengths)
    graph.replay()
    assert_follows_the_formula(output, arguments)


def test_it_reaches_slots_past_32_bit_offsets(paged_attention):
    arguments = Case(decoding(200), **QWEN).arguments(torch.bfloat16, DEVICE)
    skipped = 2**31 // arguments["keys"][0].numel()
    cache = arguments["keys"].new_empty(skipped + len(arguments["keys"]), *arguments["keys"].shape[1:])
    cache[skipped:] = arguments["keys"]
    arguments |= {"keys": cache, "values": cache, "table": arguments["table"] + skipped}
    assert_follows_the_formula(paged_attention(**arguments), arguments)
