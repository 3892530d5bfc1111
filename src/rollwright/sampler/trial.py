"""The sampler's trials at start, on its own copy of the model. A path that fails gives way, with a note.

1. The cache, against whole sequences.
2. The kernels for the device, against their formulas and against whole sequences.
3. Replays of decoding passes, against the same passes run anew.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollwright.model.comparisons import RecordingPlan, attention_fault, close, in_each_precision, outputs_agree
from rollwright.model.compatibility import attempt, leave_tree_attention
from rollwright.model.experts import experts_of, grouped_experts
from rollwright.model.model import PolicyModel
from rollwright.model.plan import UNLIMITED, Layer, Reach
from rollwright.sampler import cpu_kernels
from rollwright.sampler.cache import KeyValueStore, QuerySpan, TiledPlan
from rollwright.sampler.cpu_graphs import CpuGraphs
from rollwright.sampler.cuda_graphs import CudaGraphs
from rollwright.sampler.decode import Decoder
from rollwright.sampler.paged import FastPaths, PagedKernel, PagedPlan, PagedRunner, note_on_replays
from rollwright.sampler.sequence import Sequence
from rollwright.types.request import Request
from rollwright.types.token_tree import TokenTree

_CAPACITY = 128
# A smaller model would not repay the second that a CPU's kernels take to compile.
_LEAST_WEIGHTS_FOR_KERNELS = 10**6
# Long enough for a kernel to split the keys, and for a window or a chunk to matter.
_LONG_PATH = 9001
_AWKWARD_ROWS = (1, 7, 18)


@torch.no_grad()
def prove_cached_path(policy_model: PolicyModel) -> None:
    """If it differs, the model is sampled with no cache from here on."""
    if policy_model.unshared_because or not (fault := attempt(policy_model, lambda: _cache_fault(policy_model))):
        return
    leave_tree_attention(policy_model, fault)
    policy_model.unshared_because, policy_model.stepwise = fault, False
    policy_model.notes.append(
        f"The sampler cannot use its cache: {fault}. It computes each sequence anew, which is exact but slow."
    )


@torch.no_grad()
def prove_kernels(policy_model: PolicyModel, compile: bool | None) -> FastPaths | None:
    """Also gives a model on a CPU the fastest linear layers that prove themselves."""
    module, on_cpu = policy_model.module, policy_model.device.type == "cpu"
    if on_cpu and policy_model.dtype != torch.float32:
        return None
    if compile is None:
        compile = not on_cpu or sum(weight.numel() for weight in module.parameters()) >= _LEAST_WEIGHTS_FOR_KERNELS
    fast = None

    def find_fault() -> str | None:
        nonlocal fast
        if on_cpu and (fault := _linear_fault(policy_model)):
            return fault
        if policy_model.own_cache_because:
            return None
        fast = FastPaths(_paged_kernel(policy_model.device))
        return _cache_fault(policy_model, fast)

    fault = attempt(policy_model, find_fault) if compile else None
    if on_cpu:
        cpu_kernels.use_linear(module, kernel=compile and not fault)
    if fault:
        policy_model.notes.append(f"The sampler runs without its own kernels, which is exact but slower: {fault}.")
    return None if fault else fast


@torch.inference_mode()
def prove_graphs(policy_model: PolicyModel, fast: FastPaths) -> FastPaths:
    """After the layers are compiled, since a graph holds their kernels."""
    on_cuda, known = policy_model.device.type == "cuda", len(policy_model.notes)
    on_trial = replace(fast, new_capture=partial(CudaGraphs, on_trial=True) if on_cuda else CpuGraphs)

    def try_graphs() -> None:
        if fault := attempt(policy_model, lambda: _graph_fault(policy_model, on_trial)):
            policy_model.notes.append(note_on_replays(fault))

    try_graphs()
    if experts_of(policy_model.module):
        # Where `grouped_mm` cannot be captured, transformers copies each token's experts: gigabytes for a large batch.
        with grouped_experts(policy_model.module):
            try_graphs()
    del policy_model.notes[known + 1 :]  # A capture that fails leaves a note for its size, and one will do.
    if policy_model.notes[known:]:
        return fast
    return replace(fast, new_capture=CudaGraphs if on_cuda else CpuGraphs)


def _graph_fault(policy_model: PolicyModel, fast: FastPaths) -> str | None:
    """A replay runs the same kernels on the same shapes, so it may differ only by the order of atomic sums."""
    replayed, run_anew = (
        torch.stack(list(_two_turns(policy_model, paths).values()))
        for paths in (fast, replace(fast, new_capture=lambda: _run_anew))
    )
    tolerance = 1e-4 if policy_model.dtype == torch.float32 else 5e-2
    if all(close(ours, reference, tolerance) for ours, reference in zip(replayed, run_anew, strict=True)):
        return None
    return "a replayed pass differs from one that is run anew"


def _run_anew(run: Callable[[], None]) -> Callable[[], None]:
    run()
    return run


def _paged_kernel(device: torch.device) -> PagedKernel:
    if device.type == "cpu":
        return cpu_kernels.paged_attention
    from rollwright.sampler.triton_attention import paged_attention  # Only CUDA builds of torch come with Triton.

    return paged_attention


def _linear_fault(policy_model: PolicyModel) -> str | None:
    generator = torch.Generator().manual_seed(0)
    by_shape = {layer.weight.shape: layer.weight for layer in cpu_kernels.linear_layers(policy_model.module)}
    for weight in by_shape.values():
        inputs = torch.randn(max(_AWKWARD_ROWS), weight.shape[1], generator=generator).to(weight)
        expected = inputs @ weight.T
        for rows in _AWKWARD_ROWS:
            if not close(cpu_kernels.linear(inputs[:rows], weight), expected[:rows], 1e-5):
                return f"their product of {rows} rows and a matrix of {list(weight.shape)} is wrong"
    return None


def _cache_fault(policy_model: PolicyModel, fast: FastPaths | None = None) -> str | None:
    cached, whole, plans = zip(*in_each_precision(policy_model, lambda: _both_ways(policy_model, fast)), strict=True)
    if not outputs_agree(policy_model, cached, whole):
        return "its outputs from the cache differ from those of whole sequences"
    fault = attention_fault(policy_model, plans[-1], partial(_attend_on_cache, policy_model, fast))
    if fast and not fault:
        agree = (_agrees_on_a_long_path(policy_model, fast, *kind) for kind in plans[-1].kinds.values())
        return None if all(agree) else f"its attention to {_LONG_PATH:,} keys differs from the plain path's"
    return fault


def _both_ways(policy_model: PolicyModel, fast: FastPaths | None) -> tuple[Tensor, Tensor, RecordingPlan]:
    """Hidden states from the cache, those from whole sequences, and the plan of the latter."""
    seen = _two_turns(policy_model, fast)
    tree = TokenTree([np.array(tokens) for tokens in seen])
    plan = RecordingPlan(tree.whole, policy_model.device)
    expected = policy_model.hidden(plan)[[path[-1] for path in tree.paths]]
    return torch.stack(list(seen.values())), expected, plan


def _two_turns(policy_model: PolicyModel, fast: FastPaths | None) -> dict[tuple[int, ...], Tensor]:
    """There is a prompt of 33 tokens, replies that decode together, and prompts that leave them in several places."""
    ids = (np.arange(3, 60) % policy_model.vocabulary).tolist()
    first = [ids[:33], ids[:33], [*ids[:5], ids[40]]]
    replies = [ids[33:35], ids[41:43], ids[43:45]]
    second = [ids[:37], [*ids[:34], *ids[45:47]], [*ids[:2], ids[47]]]
    decoder = Decoder(policy_model, _CAPACITY, fast=fast, sequences=4)
    decoder.state_budget = sys.maxsize
    return _decode(decoder, first, replies) | _decode(decoder, second, [[ids[48]]] * len(second))


def _decode(decoder: Decoder, prompts: list[list[int]], replies: list[list[int]]) -> dict[tuple[int, ...], Tensor]:
    """The hidden state after each prompt, and after each token of its reply."""
    length = len(replies[0])
    sequences = [Sequence(Request(prompt_ids=prompt, max_tokens=length + 1), str) for prompt in prompts]
    seen = {}
    for sequence in sequences:
        decoder.admit(sequence)
    for place in range(length + 1):
        rows: dict[Sequence, int] = {}
        while len(rows) < len(sequences):
            rows, hidden = decoder.advance(sequences)
        for sequence, reply in zip(sequences, replies, strict=True):
            seen[tuple(sequence.tokens)] = hidden[rows[sequence]]
            sequence.tokens += reply[place : place + 1]
    for sequence in sequences:
        decoder.release(sequence)
    return seen


def _attend_on_cache(
    policy_model: PolicyModel, fast: FastPaths | None, tree: TokenTree, layer: Layer, *inputs: Tensor
) -> Tensor:
    """With each node in the slot of its number, and all of them new."""
    spans, done = [], np.zeros(len(tree), dtype=bool)
    for row, path in enumerate(tree.paths):
        spans.append(QuerySpan(tree.tokens[path[~done[path]]].tolist(), path, row=row))
        done[path] = True
    return _attend(policy_model, fast, KeyValueStore(len(tree)), spans, layer, *inputs)


def _agrees_on_a_long_path(policy_model: PolicyModel, fast: FastPaths, layer: Layer, like: list[Tensor]) -> bool:
    """Tokens that decode early and late on one path of scattered slots, and a span between them."""
    if layer.reach is not UNLIMITED:  # The trial's own mask function may know only the positions of its short pass.
        layer = replace(layer, reach=_reach_of_a_long_pass(policy_model, layer.reach.number))
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(_LONG_PATH, *row.shape, generator=generator).to(row) for row in like)
    store, slots = KeyValueStore(_LONG_PATH), np.random.default_rng(0).permutation(_LONG_PATH)
    store.write(layer.index, torch.arange(_LONG_PATH, device=key.device), key, value)
    stops = {_LONG_PATH: 1, 700: 1, _LONG_PATH - 500: 5}
    spans = [QuerySpan([0] * count, slots[:stop], row=row) for row, (stop, count) in enumerate(stops.items())]
    # A larger query makes a few keys matter, so that a key that is left out or let in shows.
    ours, plain = (_attend(policy_model, paths, store, spans, layer, 3 * query, key, value) for paths in (fast, None))
    tolerance = 1e-4 if query.dtype == torch.float32 else 5e-2
    return all(close(row, expected, tolerance) for row, expected in zip(ours, plain, strict=True))


def _reach_of_a_long_pass(policy_model: PolicyModel, number: int) -> Reach:
    plan = RecordingPlan(TokenTree([np.arange(2)]).whole, policy_model.device)
    plan.longest = _LONG_PATH
    policy_model.hidden(plan)
    return next(layer.reach for layer, _ in plan.kinds.values() if layer.reach.number == number)


def _attend(
    policy_model: PolicyModel,
    fast: FastPaths | None,
    store: KeyValueStore,
    spans: list[QuerySpan],
    layer: Layer,
    *inputs: Tensor,
) -> Tensor:
    """`inputs` are the query, the key and the value of each slot. The result is in the order of the spans' slots."""
    plan: PagedPlan | TiledPlan
    if fast:
        plan = PagedRunner(policy_model, store, fast, len(spans), max(len(span.slots) for span in spans)).plan(spans)
    else:
        plan = TiledPlan(store, spans, policy_model.device)
    return plan.attend(layer, *(each[plan.slots] for each in inputs))[plan.slots.argsort()]
