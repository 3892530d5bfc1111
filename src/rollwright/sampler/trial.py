"""The sampler's trial at start: its cached path against whole sequences, on its own copy of the model."""

import sys

import numpy as np
import torch
from torch import Tensor

from rollwright.model.comparisons import RecordingPlan, attention_fault, in_each_precision, outputs_agree
from rollwright.model.compatibility import attempt, leave_tree_attention
from rollwright.model.model import PolicyModel
from rollwright.model.plan import Layer
from rollwright.sampler.cache import CachePlan, KeyValueStore, QuerySpan
from rollwright.sampler.decode import Decoder
from rollwright.sampler.sequence import Sequence
from rollwright.types.request import Request
from rollwright.types.token_tree import TokenTree

_CAPACITY = 128


@torch.no_grad()
def prove_cached_path(policy_model: PolicyModel) -> list[str]:
    """If it differs, the model is sampled with no cache from here on. Returns what the user should know."""
    if policy_model.unshared_because or not (fault := attempt(policy_model, lambda: _fault(policy_model))):
        return []
    leave_tree_attention(policy_model, fault)
    policy_model.unshared_because, policy_model.stepwise = fault, False
    return [f"The sampler cannot use its cache: {fault}. It computes each sequence anew, which is exact but slow."]


def _fault(policy_model: PolicyModel) -> str | None:
    cached, whole, plans = zip(*in_each_precision(policy_model, lambda: _two_turns(policy_model)), strict=True)
    if not outputs_agree(policy_model, cached, whole):
        return "its outputs from the cache differ from those of whole sequences"
    return attention_fault(policy_model, plans[-1], _attend_on_cache)


def _two_turns(policy_model: PolicyModel) -> tuple[Tensor, Tensor, RecordingPlan]:
    """Hidden states from the cache, those from whole sequences, and the plan of the latter.

    There is a prompt of 33 tokens, replies that decode together, and prompts that leave them in several places.
    """
    ids = (np.arange(3, 60) % policy_model.vocabulary).tolist()
    first = [ids[:33], ids[:33], [*ids[:5], ids[40]]]
    replies = [ids[33:35], ids[41:43], ids[43:45]]
    second = [ids[:37], [*ids[:34], *ids[45:47]], [*ids[:2], ids[47]]]
    decoder = Decoder(policy_model, _CAPACITY)
    decoder.state_budget = sys.maxsize
    seen = _decode(decoder, first, replies) | _decode(decoder, second, [[ids[48]]] * len(second))
    tree = TokenTree([np.array(tokens) for tokens in seen])
    plan = RecordingPlan(tree.whole, policy_model.device)
    expected = policy_model.hidden(plan)[[path[-1] for path in tree.paths]]
    return torch.stack(list(seen.values())), expected, plan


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


def _attend_on_cache(tree: TokenTree, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """With each node in the slot of its number, and all of them new."""
    spans, done = [], np.zeros(len(tree), dtype=bool)
    for path in tree.paths:
        spans.append(QuerySpan(tree.tokens[path[~done[path]]].tolist(), path))
        done[path] = True
    plan = CachePlan(KeyValueStore(len(tree)), spans, query.device)
    return plan.attend(layer, query[plan.slots], key[plan.slots], value[plan.slots])[plan.slots.argsort()]
