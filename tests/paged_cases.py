"""Awkward inputs for the Triton kernel, and attention by its formula. They run in Triton's interpreter and on a GPU."""

from dataclasses import dataclass

import torch

from rollwright.model.attention import additive_mask, unfused_attention
from rollwright.model.plan import Layer

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    spans: tuple[tuple[int, int], ...]
    """For each sequence, how many tokens are already in the cache and how many are new."""
    heads: int = 4
    key_heads: int = 2
    size: int = 16
    value_size: int | None = None
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False
    loudness: float = 1.0

    def arguments(self, dtype, device="cpu"):
        """Sequences share a prefix, and their slots are scattered among others that hold NaN."""
        random = torch.Generator().manual_seed(0)
        lengths = [cached + new for cached, new in self.spans]
        slots = torch.randperm(2 * sum(lengths), generator=random) + 1
        paths = slots[: sum(lengths)].split(lengths)
        shared = min(cached for cached, _ in self.spans)
        table = torch.zeros(len(paths) + 1, max(lengths) + 3, dtype=torch.int32)
        table_rows = torch.randperm(len(table), generator=random).tolist()
        rows, positions = [], []
        for row, path, (cached, new) in zip(table_rows, paths, self.spans, strict=False):
            table[row, : len(path)] = torch.cat([paths[0][:shared], path[shared:]])
            rows += [row] * new
            positions += range(cached, cached + new)
        rows, positions = torch.tensor(rows), torch.tensor(positions)
        firsts = torch.zeros_like(positions)
        if self.window:
            firsts = (positions - self.window + 1).clamp(min=0)
        if self.chunk:
            firsts = positions // self.chunk * self.chunk

        keys = torch.randn(len(slots) + 1, self.key_heads, self.size, generator=random)
        values = torch.randn(len(keys), self.key_heads, self.value_size or self.size, generator=random)
        unseen = torch.ones(len(keys), dtype=torch.bool)
        for row, first, position in zip(rows, firsts, positions, strict=True):
            unseen[table[row, first : position + 1]] = False
        keys[unseen] = values[unseen] = torch.nan
        query = torch.randn(self.heads, len(rows), self.size, generator=random) * self.loudness
        counts = [new for _, new in self.spans]
        return {
            "query": query.to(device, dtype).transpose(0, 1),
            "keys": keys.to(device, dtype),
            "values": values.to(device, dtype),
            "table": table.to(device),
            "rows": rows.to(device),
            "firsts": firsts.to(device),
            "positions": positions.to(device),
            "bounds": torch.tensor([0, *counts], device=device).cumsum(0) if max(counts) > 1 else None,
            "longest": max(counts),
            "scale": 0.9 * self.size**-0.5,
            "softcap": self.softcap,
            "sinks": (3 * torch.randn(self.heads, generator=random)).to(device, dtype) if self.sinks else None,
        }


def decoding(*cached):
    return tuple((count, 1) for count in cached)


CASES = {
    "a first token": Case(decoding(0), heads=1, key_heads=1, size=8),
    "decoding at the edges of blocks": Case(decoding(63, 64, 130), heads=3, key_heads=1, size=24),
    "decoding with several blocks to a split": Case(decoding(2200), heads=2, key_heads=1, sinks=True),
    "decoding in a window, capped": Case(decoding(5, 150), heads=2, window=70, softcap=2.0),
    "decoding a group wider than a tile": Case(decoding(40), heads=35, key_heads=1),
    "decoding narrower values": Case(decoding(70), heads=2, key_heads=1, size=192, value_size=128),
    "prompts among decoding sequences": Case(((9, 1), (7, 70), (130, 1), (20, 2), (8, 33)), heads=6),
    "spans that fill their tiles": Case(((0, 64), (0, 128), (3, 64))),
    "a window shorter than a tile": Case(((100, 150), (0, 3)), heads=2, window=5, sinks=True),
    "chunks": Case(((30, 100), (47, 2)), heads=5, key_heads=1, size=40, chunk=48),
    "large scores": Case(((60, 20),), loudness=20.0),
    "large scores, capped, with sinks": Case(((60, 20),), loudness=100.0, softcap=5.0, sinks=True),
    "the widest heads": Case(((35, 37),), heads=2, key_heads=1, size=256),
}


def by_the_formula(query, keys, values, table, rows, firsts, positions, bounds, longest, scale, softcap, sinks):
    """One token at a time, in fp32."""
    layer = Layer(0, scale, softcap=softcap, sinks=sinks)
    outputs = []
    for token, (row, first, last) in enumerate(zip(rows.tolist(), firsts.tolist(), positions.tolist(), strict=True)):
        slots = table[row, first : last + 1]
        mask = additive_mask(torch.ones(1, len(slots), dtype=torch.bool, device=query.device), torch.float32)
        outputs.append(
            unfused_attention(query[token, None].float(), keys[slots].float(), values[slots].float(), mask, layer)
        )
    return torch.cat(outputs)


def assert_follows_the_formula(output, arguments):
    dtype = arguments["query"].dtype
    assert output.dtype == dtype and output.is_contiguous()
    torch.testing.assert_close(output.float(), by_the_formula(**arguments), atol=TOLERANCES[dtype], rtol=0)
