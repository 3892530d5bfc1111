"""How much of a GPU's memory the built-in sampler's cache may take."""

import torch

from rollwright.config.settings import Settings
from rollwright.model.model import PolicyModel
from rollwright.sampler.decode import MAX_SEQUENCES, PREFILL_TOKENS

# The CUDA context, compiled kernels, the libraries' workspaces and the graphs' own memory.
_FIXED_BYTES = 1_500_000_000
_FRAGMENTATION = 0.03
# A prefill pass holds one layer's activations, which are about this many bytes for each token and unit of width.
_LAYER_BYTES = 48
# Drawing tokens holds the logits about four times in fp32.
_LOGIT_BYTES = 16
_SHARE_BESIDE_OTHERS = 0.25


def free_gpu_memory(device: torch.device) -> int | None:
    """What other processes have taken is not free. None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0])


def margin_bytes(free: int, width: int, vocabulary: int) -> int:
    """What is kept back for the sampler's passes, and for what cannot be counted."""
    one_pass = PREFILL_TOKENS["cuda"] * _LAYER_BYTES * width + MAX_SEQUENCES * _LOGIT_BYTES * vocabulary
    return _FIXED_BYTES + one_pass + int(_FRAGMENTATION * free)


def cache_share(settings: Settings) -> float:
    """Of the memory that is left for the cache. An agent or a reward with a GPU may be put on the sampler's.

    Built-in samplers never share a GPU with each other, or with a learner in another process.
    """
    has_guests = any(pool.gpus and pool.kind in ("agent", "reward") for pool in settings.pools.values())
    return _SHARE_BESIDE_OTHERS if has_guests else 1.0


def lone_cache_bytes(policy_model: PolicyModel, share: float) -> int | None:
    """For a sampler with no learner beside it, once its weights are loaded. None on a CPU."""
    if (free := free_gpu_memory(policy_model.device)) is None:
        return None
    vocabulary, width = policy_model.head.weight.shape
    # The check of a weight update brings one tensor at a time to the GPU, and compares it there.
    update = 3 * max(weight.numel() for weight in policy_model.module.parameters())
    left = free - margin_bytes(free, width, vocabulary) - update
    return int(share * max(left, free // 4))
