"""How a sampler and a learner in one process share a GPU's memory. The plan is made before any weight is loaded.

It takes the first of three arrangements in which the run's episodes fit, or else the one with the largest cache. All
three give the same weights:

1. Everything stays on the GPU. The learner runs micro-batches whenever the sampler is idle.
2. The cache takes turns with the gradients and activations. The learner starts once its step is complete. The new
   weights would empty the cache anyway, so a turn costs no extra prefill.
3. As 2, and the optimizer's state waits in the host's memory.
"""

from dataclasses import dataclass, replace

import torch

from rollwright.config.settings import Settings
from rollwright.learner.capacity import host_holds_moments
from rollwright.learner.footprint import GRADIENTS, Footprint, MemoryLayout, format_bytes
from rollwright.model.loading import default_device
from rollwright.sampler.cache_size import cache_share, free_gpu_memory, margin_bytes
from rollwright.sampler.decode import MAX_SEQUENCES

_MICRO_BATCHES = (8192, 4096, 2048, 1024, 512)
# Smaller micro-batches leave a GPU idle, which costs more than any arrangement does.
_EFFICIENT_TOKENS = 2048
# A worker that replaces another is given the tokens that the first one's cache had, and should get the same plan.
_CACHE_TOLERANCE = 0.98
_ACTIVATIONS, _CACHE = "activations", "the cache"


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    episodes: int
    """How many the run would sample at once."""
    episode_tokens: int
    parts: dict[str, int]
    """The bytes on the device, by what they hold."""
    capacity: int | None = None
    """The GPU's free memory. On a CPU it is None, and so are the sizes below: the defaults hold there."""
    cache_bytes: int | None = None
    micro_batch_tokens: int | None = None
    takes_turns: bool = False
    offloaded_bytes: int = 0
    """Of the optimizer's state, if that is in the host's memory."""
    learner_fits: bool = True
    cache_fits: bool = True

    @property
    def fits(self) -> bool:
        return self.learner_fits and self.cache_fits

    def note(self, cache_tokens: int) -> str:
        """What the user is told, once the sampler knows how many tokens its cache holds."""
        terms = ", ".join(f"{format_bytes(total)} for {name}" for name, total in self.parts.items())
        sentences = [f"Memory, of {format_bytes(self.capacity)}: {terms}." if self.capacity else f"Memory: {terms}."]
        if self.takes_turns:
            sentences.append("The cache takes turns with the gradients and activations.")
        if self.offloaded_bytes:
            sentences.append(f"The optimizer's state takes {format_bytes(self.offloaded_bytes)} of the host's memory.")
        if self.micro_batch_tokens:
            sentences.append(f"A micro-batch has {self.micro_batch_tokens:,} tokens.")
        at_once = cache_tokens // self.episode_tokens
        count = f"all {self.episodes}" if at_once >= self.episodes else f"{at_once} of {self.episodes}"
        sentences.append(
            f"The cache holds {cache_tokens:,} tokens, so {count} episodes of {self.episode_tokens:,} unshared tokens "
            "sample at once."
        )
        if not self.fits:
            sentences.append("That is more than the GPU has free, so the run may run out of memory.")
        return " ".join(sentences)


def plan_memory(settings: Settings, footprint: Footprint, layout: MemoryLayout, episode_tokens: int) -> MemoryPlan:
    groups = settings.groups_per_step * (settings.max_lag + 1) + settings.spare_groups
    episodes = min(groups * (settings.group_size + settings.spare_episodes), MAX_SEQUENCES)
    episode_tokens = min(episode_tokens, footprint.shape.context or episode_tokens)
    capacity = free_gpu_memory(default_device())
    unplanned = MemoryPlan(episodes=episodes, episode_tokens=episode_tokens, parts=footprint.memory(layout))
    if capacity is None:
        return unplanned
    arrangements = [(False, False), (True, False)]
    if host_holds_moments(footprint):
        arrangements.append((True, True))
    sizes = [settings.micro_batch_tokens] if settings.micro_batch_tokens else _MICRO_BATCHES
    plans = [
        _arrange(unplanned, settings, footprint, replace(layout, offload=offload), capacity, tokens, takes_turns)
        for takes_turns, offload in arrangements
        for tokens in sizes
    ]
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:  # The estimates may be too high, so the last arrangement is tried.
        return next((plan for plan in plans[-len(sizes) :] if plan.learner_fits), plans[-1])
    fitting.sort(key=lambda plan: (plan.micro_batch_tokens or 0) < _EFFICIENT_TOKENS)
    wanted = episodes * episode_tokens * footprint.cache_token_bytes
    return max(fitting, key=lambda plan: min(plan.cache_bytes or 0, wanted))  # The first of those that are equal.


def recomputes_activations(settings: Settings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.activation_checkpointing is None else settings.activation_checkpointing


def _arrange(
    unplanned: MemoryPlan,
    settings: Settings,
    footprint: Footprint,
    layout: MemoryLayout,
    capacity: int,
    tokens: int,
    takes_turns: bool,
) -> MemoryPlan:
    """Gives the cache all that the arrangement leaves, unless `cache_tokens` says how much."""
    parts = footprint.memory(layout)
    checkpointing = recomputes_activations(settings, default_device())
    activations = footprint.activation_bytes(tokens, unplanned.episode_tokens, layout, checkpointing=checkpointing)
    parts[_ACTIVATIONS] = max(activations, footprint.update_bytes(layout))
    margin = margin_bytes(capacity, footprint.shape.width, footprint.shape.vocabulary)
    left = capacity - margin - sum(parts.values())
    room = left + parts.get(GRADIENTS, 0) + parts[_ACTIVATIONS] if takes_turns else left
    if settings.cache_tokens:
        cache = settings.cache_tokens * footprint.cache_token_bytes
    else:
        cache = max(int(room * cache_share(settings)), unplanned.episode_tokens * footprint.cache_token_bytes)
    return replace(
        unplanned,
        parts=parts | {_CACHE: cache, "a margin": margin},
        capacity=capacity,
        cache_bytes=cache,
        micro_batch_tokens=tokens,
        takes_turns=takes_turns,
        offloaded_bytes=footprint.moment_bytes if layout.offload else 0,
        learner_fits=left >= 0,
        cache_fits=room >= _CACHE_TOLERANCE * cache,
    )
