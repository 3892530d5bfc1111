"""Seeds that depend on what a thing is, never on when it ran."""

from hashlib import blake2b


def _hash64(parts: tuple[int | str, ...]) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


def derive_seed(*parts: int | str) -> int:
    """A seed below 2**31, which every library accepts."""
    return _hash64(parts) >> 33


def derive_uniform(*parts: int | str) -> float:
    """A number in [0, 1)."""
    return (_hash64(parts) >> 11) / 2**53
