"""The C kernels against their formulas in fp64, and the recorder against the code that it records."""

import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwright.sampler import cpu_kernels
from rollwright.sampler.cpu_graphs import CpuGraphs
from rollwright.sampler.paged import NotCaptured


@settings(max_examples=60)
@given(rows=st.integers(0, 70), columns=st.integers(1, 23), size=st.integers(1, 70), transposed=st.booleans())
def test_a_product_of_any_shape(rows, columns, size, transposed):
    generator = torch.Generator().manual_seed(rows)
    inputs, weight = torch.randn(size, rows, generator=generator).T, torch.randn(columns, size, generator=generator)
    weight = weight.T.contiguous().T if transposed else weight
    assert torch.allclose(cpu_kernels.linear(inputs, weight).double(), inputs.double() @ weight.double().T, atol=2e-5)


def test_a_rows_product_does_not_depend_on_its_neighbours():
    inputs, weight = torch.randn(33, 100), torch.randn(50, 100)
    assert cpu_kernels.linear(inputs, weight)[31].equal(cpu_kernels.linear(inputs[31:32], weight)[0])


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    heads=st.sampled_from([(1, 1), (1, 9), (2, 4), (3, 3)]),
    sizes=st.sampled_from([(8, 8), (64, 64), (24, 80), (130, 7)]),
    scale=st.sampled_from([0.1, 8.0]),
    softcap=st.sampled_from([None, 2.0]),
    has_sinks=st.booleans(),
)
def test_attention_reads_its_own_keys_and_no_others(seed, heads, sizes, scale, softcap, has_sinks):
    torch.manual_seed(seed)
    (key_heads, group), slots, tokens = heads, 500, 5
    table = torch.randperm(slots)[:400].view(2, 200).int()
    rows, positions = torch.randint(2, (tokens,)), torch.tensor([0, 63, 64, 199, seed % 200])
    firsts = (positions * torch.rand(tokens) * torch.randint(2, (tokens,))).long()
    paths = [table[row, first : last + 1].long() for row, first, last in zip(rows, firsts, positions, strict=True)]
    keys, values = (torch.full((slots, key_heads, size), torch.nan) for size in sizes)
    for path in paths:
        keys[path], values[path] = torch.randn_like(keys[path]), torch.randn_like(values[path])
    query = torch.randn(key_heads * group, tokens, sizes[0]).transpose(0, 1)
    sinks = torch.randn(key_heads * group) if has_sinks else None

    output = cpu_kernels.paged_attention(
        query, keys, values, table, rows, firsts, positions, None, 1, scale, softcap, sinks
    )
    for token, path in enumerate(paths):
        key, value = (each[path].double().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("hd,khd->hk", query[token].double(), key) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        shares = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1] if has_sinks else scores.softmax(1)
        expected = torch.einsum("hk,khd->hd", shares, value)
        assert torch.allclose(output[token].double(), expected, atol=1e-5 * max(1, 5 * scale))


def test_graphs_that_share_buffers_follow_their_inputs():
    inputs, weight, outputs = torch.zeros(6, 8), torch.randn(8, 8), torch.zeros(6, 8)

    def formula(x):
        early = x.pow(2).mean(-1, keepdim=True)  # It outlives many other tensors.
        values, order = torch.cat([-x[:, 4:], x[:, :4]], 1).sort(1)
        total = torch.zeros_like(x).add_(values).scatter_add_(1, order, cpu_kernels.linear(x.double().float(), weight))
        return torch.nn.functional.silu(total.T.contiguous().T) * torch.rsqrt(early + 1)

    capture = CpuGraphs()
    replays = {rows: capture(lambda rows=rows: outputs[:rows].copy_(formula(inputs[:rows]))) for rows in (6, 3)}
    for rows in (6, 3, 3, 6):
        inputs.normal_()
        weight.normal_()
        replays[rows]()
        assert torch.allclose(outputs[:rows], formula(inputs[:rows]), atol=1e-6)


def test_recording_keeps_no_dead_tensor_and_a_replay_needs_only_the_live_ones():
    values, storages, capture = torch.ones(1000), [], CpuGraphs()

    def run():
        x = values
        for _ in range(20):
            x = x + 1
            storages.append(weakref.ref(x.untyped_storage()))
        assert sum(each() is not None for each in storages) == 1
        values.copy_(x)

    capture(run)()
    assert values.eq(41).all() and [len(buffers) for buffers in capture._buffers.values()] == [2]


SMALL_OPERATIONS = [
    lambda x, y: x + y,
    lambda x, y: y * x,
    lambda x, y: torch.add(x, y, alpha=3),
    lambda x, y: (-x * 0.3 + 2).pow(2) + x.pow(3),
    lambda x, y: x * (y > 0),
    lambda x, y: torch.rsqrt(x),
    lambda x, y: torch.nn.functional.silu(x * 60) + torch.nn.functional.silu(x.log()),
    lambda x, y: x.mean(-1, keepdim=True) + x.mean(0, keepdim=True) + x.mean(),
    lambda x, y: torch.cat([x[..., 1:], x[..., :1], x], -1),
    lambda x, y: torch.cat([x, x.double(), torch.empty(0)]),
]


@settings(max_examples=40)
@given(shape=st.lists(st.sampled_from([1, 2, 3, 37]), min_size=1, max_size=5), seed=st.integers(0, 999))
def test_small_operations_are_replayed_as_torch_computes_them_in_any_layout(shape, seed):
    rng = random.Random(seed)
    shape = [min(size, 3) for size in shape[:-2]] + shape[-2:]

    def laid_out(sizes):
        order = rng.sample(range(len(sizes)), len(sizes)) if rng.random() < 0.4 else list(range(len(sizes)))
        whole = torch.randn([sizes[axis] + 1 for axis in order]).permute([order.index(n) for n in range(len(sizes))])
        return whole[tuple(slice(1, None) for _ in sizes)]

    x, y = laid_out(shape), laid_out([rng.choice([1, size]) for size in shape[rng.randrange(len(shape)) :]])
    outputs = [operation(x, y) for operation in SMALL_OPERATIONS]
    pairs = list(zip(outputs, SMALL_OPERATIONS, strict=True))
    replay = CpuGraphs()(lambda: [output.copy_(operation(x, y)) for output, operation in pairs])
    x.normal_()
    y.normal_()
    replay()
    for output, operation in pairs:
        assert torch.allclose(output, operation(x, y), atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x if x.max() > 1 else -x,
        lambda x: x[: x[1]],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.split([x[1], x[2]]),
        lambda x: x.repeat_interleave(x),
    ],
)
def test_a_pass_that_depends_on_values_is_never_recorded(read):
    with pytest.raises(NotCaptured, match="reads back"), torch.inference_mode():
        CpuGraphs()(lambda: read(torch.arange(3)))
