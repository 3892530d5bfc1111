"""Which instance of an environment an episode faces."""

from typing import Any

from rollwright import Policy


def seeds(seed: int) -> dict[str, Any]:
    """The `data` or `eval_data` of an environment that makes its own instances: each example is a seed."""
    return {"seed": seed}


def instance_seed(policy: Policy, example: dict[str, Any]) -> int:
    """The same for all episodes of a group."""
    seed = example.get("seed")
    if seed is None:
        return policy.info.group_seed
    # Through text, because that is what a CSV file holds.
    if not str(seed).isdecimal() or int(seed) >= 2**32:
        raise ValueError(f'example["seed"] must be a whole number from 0 to 2**32 - 1, not {seed!r:.80}.')
    return int(seed)
