"""Lossless differences between two buckets of the same size.

A small update leaves most of a number's bits as they were, above all its sign and exponent. So the XOR of the two is
mostly zeros, and sorting its bytes by their place in a number puts like with like for the compressor.
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Suits numbers of one, two and four bytes alike, so a bucket may mix them.
_PLANES = 4


def encode(before: Bytes, after: Bytes) -> bytes:
    planes = np.empty((_PLANES, len(after) // _PLANES), np.uint8)
    for place, plane in enumerate(planes):
        np.bitwise_xor(before[place::_PLANES], after[place::_PLANES], out=plane)
    return zstandard.ZstdCompressor(level=1).compress(planes.data)


def apply(delta: bytes | memoryview, bucket: Bytes) -> None:
    planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(delta), np.uint8).reshape(_PLANES, -1)
    for place, plane in enumerate(planes):
        bucket[place::_PLANES] ^= plane
