"""A vLLM plugin for tests: plain PyTorch in place of the CPU kernels that vLLM's published wheel lacks.

The HTTP layer, scheduler, prefix cache, LoRA and weight loader stay vLLM's own. This leans on private names of the
pinned version, and covers causal attention over text with no speculative decoding.
"""

from itertools import pairwise

import torch


def _requests(rows, starts):
    """For each request of the batch: its row in vLLM's tables, and the range of its tokens in the batch."""
    return [(row, *span) for row, span in zip(rows.tolist(), pairwise(starts.tolist()), strict=False)]


def gather_block_table_cpu(table, output, rows, block_counts, _padded):
    for place, row in enumerate(rows.tolist()):
        output[place, : block_counts[row]] = table[row, : block_counts[row]]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for row, start, end in _requests(rows, starts) if enabled else ():
        places = positions[start:end]
        slots[start:end] = table[row, places // block_size] * block_size + places % block_size


def prepare_prefill_inputs_cpu(input_ids, _next_tokens, rows, starts, tokens, prompt_lengths, computed):
    for row, start, end in _requests(rows, starts):
        if (done := int(computed[row])) < prompt_lengths[row]:
            input_ids[start:end] = tokens[row, done : done + end - start]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, (row, start, end) in enumerate(_requests(rows, starts)):
        positions[start:end] = computed[row] + torch.arange(end - start)
        lengths[place] = computed[row] + end - start


def combine_sampled_and_draft_tokens_cpu(input_ids, rows, last_sampled, starts, lengths, prompt_lengths, *_drafts):
    for place, (row, _, end) in enumerate(_requests(rows, starts)):
        if lengths[place] > prompt_lengths[row]:
            input_ids[end - 1] = int(last_sampled[row])
    return starts[1 : len(rows) + 1].long() - 1


def post_update_cpu(rows, computed, last_sampled, _counts, sampled, sampled_counts, _rejected, starts, tokens, totals):
    for place, (row, start, end) in enumerate(_requests(rows, starts)):
        if row < 0:
            continue
        computed[row] += end - start
        if sampled_counts[place]:
            last_sampled[row] = tokens[row, totals[row]] = int(sampled[place, 0])
            totals[row] += 1


def apply_logit_bias_cpu(logits, rows, _positions, allowed_counts, allowed, bias_counts, biased, biases, *_min_tokens):
    for line, row in zip(logits, rows.tolist(), strict=True):
        if count := int(allowed_counts[row]):
            banned = torch.ones_like(line, dtype=torch.bool)
            banned[allowed[row, :count].long()] = False
            line[banned] = -torch.inf
        count = int(bias_counts[row])
        line[biased[row, :count].long()] += biases[row, :count]


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, apply_temperature, *_options):
    """As in vLLM's own kernels, the noise depends only on the request's seed and the token's position."""
    tokens = []
    for line, row, position in zip(logits.double(), rows.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[row]):
            generator = torch.Generator().manual_seed(hash((int(seeds[row]), position)))
            noise = -torch.empty_like(line).exponential_(generator=generator).log()
            line = (line / temperature if apply_temperature else line) + noise
        tokens.append(line.argmax())
    return torch.stack(tokens)


def cpu_attn_get_scheduler_metadata(**_shapes):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, _isa, **_scales):
    """A cache is [block, head, place in the block, channel]."""
    used = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, places] = key[used]
    value_cache[blocks, :, places] = value[used]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **_rest
):
    assert sliding_window == -1, "These kernels have no sliding windows."
    block_size = key_cache.shape[2]
    for blocks, length, (start, end) in zip(
        block_table, seq_lens.tolist(), pairwise(query_start_loc.tolist()), strict=False
    ):
        places = torch.arange(length)
        where = (blocks[places // block_size].long(), slice(None), places % block_size)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            key_cache[where].transpose(0, 1),
            value_cache[where].transpose(0, 1),
            attn_mask=places <= places[length - (end - start) :, None],
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def register():
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM insists on Triton. For other processors it has a model runner that needs only the functions above.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    # The sleep routes then stop and start the scheduler, although the CPU worker frees no memory.
    CpuPlatform.is_sleep_mode_available = lambda _: True
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name), f"This vLLM has no {name}."
            setattr(_cpu_ops, name, kernel)
