"""Per-token losses. The learner sums them, and divides by the token count of the whole step."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

_MAX_SHIFT = 0.15
_MAX_RATIO = 10.0


def dppo(logprobs: Tensor, sampled_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """DPPO with binary total variation: no push on a token whose probability has already moved far that way."""
    with torch.no_grad():
        shift = logprobs.exp() - sampled_logprobs.exp()
        masked = (advantages == 0) | (shift * advantages.sign() > _MAX_SHIFT)
        ratio = (logprobs - sampled_logprobs).exp().clamp(max=_MAX_RATIO)
        weight = torch.where(masked, 0.0, ratio * advantages)
    # Selecting, unlike multiplying by 0, keeps a NaN or -inf at a masked token out of the loss and the gradient.
    return -weight * torch.where(weight == 0, 0.0, logprobs)


LOSSES: dict[str, Loss] = {"dppo": dppo}
