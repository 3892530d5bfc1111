"""What the user is told about a learner."""

from rollwright._model.network import Network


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
