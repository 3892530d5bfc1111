"""What the user is told about a learner."""

import torch

from rollwright._model.network import Network

# Rounding alone keeps the mean gap well under these.
_GAP_LIMITS = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def describe(network: Network, ranks: int = 1) -> list[str]:
    trained = sum(weight.numel() for weight in network.trainable().values())
    precision = str(network.dtype).removeprefix("torch.")
    action = f"Training {trained:,} weights of" if trained else "Running"
    place = network.device if ranks == 1 else f"{ranks} {network.device.type} ranks"
    notes = [f"{action} {type(network.module).__name__} on {place} in {precision}."]
    if network.unshared_because:
        notes.append(
            f"This model cannot run on a token tree: {network.unshared_because}. "
            "It is sampled and trained on unshared sequences, which is exact but slower."
        )
    return notes


class GapWatch:
    """Warns once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._limit = _GAP_LIMITS[dtype]
        self._warned = False

    def notes(self, gap: float | None) -> list[str]:
        if gap is None or gap <= self._limit or self._warned:
            return []
        self._warned = True
        return [
            f"The sampler's and the learner's log-probabilities differ by {gap:.2g} on average, where {self._limit:g} "
            "is the most that rounding explains. This biases the gradient. Set `precision` to fp16 or fp32 if it is "
            "coarser."
        ]
