"""Fused attention over the sampler's cache on CUDA, in Triton. It has no backward pass.

A page is one token, so a table gives the slot of every position. One program takes a tile of queries that share a key
head: its rows are (token, query head) pairs, so a key is read once for its whole group. It walks their keys in blocks
with a running softmax, as FlashAttention does. When decoding, several programs split a token's keys, and a second
kernel merges their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A decoding pass is split until it has about this many programs: a few waves of a large card, so that neither a small
# batch nor one long sequence leaves most of it idle.
_PROGRAMS = 2048
_MOST_SPLITS = 32
# The least size of each side of `tl.dot`.
_LEAST_BLOCK = 16
# Scores are kept in base 2, which is the hardware's.
_LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts finite, or a row that sees nothing of a block would compute inf - inf.
_LOWEST = tl.constexpr(-1e30)


class _TileShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    firsts: Tensor,
    positions: Tensor,
    bounds: Tensor | None,
    longest: int,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Token t attends to the slots `table[rows[t], firsts[t] : positions[t] + 1]`, and no other slot is read.

    `query` is [tokens, heads, size], `keys` is [slots, key heads, size] and `values` is [slots, key heads, value size].
    Tokens `bounds[i] : bounds[i + 1]` are a span: at most `longest` consecutive positions of one row. With no `bounds`,
    each token is a span. The result is [tokens, heads, value size].

    The launch depends on shapes alone, so a CUDA graph can hold it. A model's shape compiles once for decoding and once
    for longer spans.
    """
    tokens, heads, size = query.shape
    _, key_heads, value_size = values.shape
    if not (keys.is_contiguous() and values.is_contiguous() and table.stride(1) == 1):
        raise ValueError("The keys, the values and each row of the table must be contiguous.")
    output = query.new_empty(tokens, heads, value_size)
    if not tokens:
        return output
    if longest == 1:
        bounds = None
    group = heads // key_heads
    tile = _choose_tile(_padded(max(size, value_size)), query.element_size(), group, decoding=bounds is None)
    if bounds is None:
        spans = tokens
        tiles = tokens * triton.cdiv(group, tile.queries)
        splits = min(triton.cdiv(_PROGRAMS, tiles * key_heads), _MOST_SPLITS)
        parts = query.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
        log_totals = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    else:
        spans = len(bounds) - 1
        tiles = tokens * group // tile.queries + spans
        splits, parts, log_totals = 1, output, None
    with torch.cuda.device_of(query):
        _attend[tiles * key_heads, splits](
            query.contiguous(),
            keys,
            values,
            table,
            rows.contiguous(),
            firsts.contiguous(),
            positions.contiguous(),
            None if bounds is None else bounds.contiguous(),
            None if sinks is None else sinks.contiguous(),
            parts,
            log_totals,
            table.stride(0),
            spans,
            float(scale),
            None if softcap is None else float(softcap),
            KEY_HEADS=key_heads,
            GROUP=group,
            SIZE=size,
            VALUE_SIZE=value_size,
            PADDED_SIZE=_padded(size),
            PADDED_VALUE_SIZE=_padded(value_size),
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if bounds is None:
            _merge[(tokens * heads,)](parts, log_totals, output, splits, value_size, _padded(value_size), _MOST_SPLITS)
    return output


def _padded(size: int) -> int:
    return max(_LEAST_BLOCK, 1 << (size - 1).bit_length())


def _choose_tile(size: int, element_bytes: int, group: int, decoding: bool) -> _TileShape:
    """Each fits in the 99 KB of shared memory that consumer cards have, for heads of up to 256."""
    if element_bytes == 4:
        # IEEE products do not run on tensor cores, and larger tiles would spill their operands from the registers.
        return _TileShape(queries=16, keys=32 if size <= 64 else 16, warps=8, stages=2)
    keys = max(_LEAST_BLOCK, min(8192 // size, 64))
    if decoding:
        return _TileShape(queries=min(_padded(group), 32), keys=keys, warps=4, stages=3)
    if size <= 128:
        return _TileShape(queries=128, keys=keys, warps=8, stages=3)
    return _TileShape(queries=max(_LEAST_BLOCK, 16384 // size), keys=keys, warps=4, stages=3)


# Triton would otherwise compile again whenever one of these became 1, a multiple of 16, or differently aligned.
@triton.jit(do_not_specialize=["table", "rows", "firsts", "positions", "bounds", "table_stride", "spans"])
def _attend(
    query,
    keys,
    values,
    table,
    rows,
    firsts,
    positions,
    bounds,
    sinks,
    parts,
    log_totals,
    table_stride,
    spans,
    scale,
    softcap,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Writes one split's attention to `parts`, [tokens, heads, splits, value size], and its softmax's log total."""
    key_head = tl.program_id(0) % KEY_HEADS
    # A span's last tiles have the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KEY_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if bounds is None:
        tiles_of_token = (GROUP + QUERIES - 1) // QUERIES
        start = tile // tiles_of_token
        stop = start + 1
        tile = tile % tiles_of_token
    else:
        start, stop, tile = _find_span(bounds, spans, tile, GROUP, QUERIES)
    if tile * QUERIES >= (stop - start) * GROUP:
        return

    # Rows past the span's end repeat its last token, and are not stored.
    pair = tile * QUERIES + tl.arange(0, QUERIES)
    stored = start + pair // GROUP < stop
    token = tl.minimum(start + pair // GROUP, stop - 1)
    head = key_head * GROUP + pair % GROUP
    query_index = token.to(tl.int64) * (KEY_HEADS * GROUP) + head
    queries = _load_rows(query, query_index, stored, SIZE, PADDED_SIZE)
    first = tl.load(firsts + token).to(tl.int32)
    last = tl.load(positions + token).to(tl.int32)
    path = table + tl.load(rows + start).to(tl.int64) * table_stride

    low, high = tl.min(first, 0), tl.max(last, 0) + 1
    share = tl.cdiv(high - low, splits * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    top = tl.full([QUERIES], _LOWEST, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, PADDED_VALUE_SIZE], tl.float32)
    if sinks is not None:
        # A sink is one more key of the first split, with no value.
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, -float("inf"))
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)

    for block in range(low, high, KEYS):
        position = block + tl.arange(0, KEYS)
        present = position < high
        key_index = tl.load(path + position, mask=present, other=0).to(tl.int64) * KEY_HEADS + key_head
        key = _load_rows(keys, key_index, present, SIZE, PADDED_SIZE)
        value = _load_rows(values, key_index, present, VALUE_SIZE, PADDED_VALUE_SIZE)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if softcap is None:
            scores *= scale * _LOG2_E
        else:
            # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        visible = (first[:, None] <= position[None, :]) & (position[None, :] <= last[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(value.dtype), value, result * decay[:, None], input_precision="ieee")
        top = new_top

    # A split with no keys gives zeros, and its lowest `top` gives them no weight.
    total = tl.where(total == 0, 1.0, total)
    part_index = query_index * splits + split
    column = tl.arange(0, PADDED_VALUE_SIZE)
    tl.store(
        parts + part_index[:, None] * VALUE_SIZE + column[None, :],
        (result / total[:, None]).to(parts.dtype.element_ty),
        mask=stored[:, None] & (column[None, :] < VALUE_SIZE),
    )
    if log_totals is not None:
        tl.store(log_totals + part_index, top + tl.log2(total), mask=stored)


@triton.jit
def _find_span(bounds, spans, tile, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """The bounds of the span that has this tile, and the tile's number within it.

    Span i's tiles start at `bounds[i] * GROUP // QUERIES + i`. That leaves at most one idle tile for each span, where a
    grid of spans by the longest span would be nearly all idle when one prompt joins many decoding sequences.
    """
    low = tl.zeros([], tl.int32)
    high = spans
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(bounds + middle) * GROUP // QUERIES + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(bounds + low).to(tl.int32)
    stop = tl.load(bounds + low + 1).to(tl.int32)
    return start, stop, tile - (start * GROUP // QUERIES + low)


@triton.jit
def _load_rows(matrix, index, present, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    """`matrix[index]` for rows of `SIZE`, with zeros for padding and for the rows that are not `present`."""
    column = tl.arange(0, PADDED_SIZE)
    mask = present[:, None] & (column[None, :] < SIZE)
    return tl.load(matrix + index[:, None] * SIZE + column[None, :], mask=mask, other=0.0)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_totals, output, splits, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MOST_SPLITS: tl.constexpr):
    """Averages the splits of one head of one token, each by its share of the softmax."""
    query_index = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MOST_SPLITS)
    part_index = query_index * splits + split
    log_total = tl.load(log_totals + part_index, mask=split < splits, other=-float("inf"))
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    part = _load_rows(parts, part_index, split < splits, SIZE, PADDED_SIZE)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    column = tl.arange(0, PADDED_SIZE)
    tl.store(output + query_index * SIZE + column, result.to(output.dtype.element_ty), mask=column < SIZE)
