"""Kafka's hash of a record's key."""

import numpy as np

from calibrant_kernels.arrays import Ints
from calibrant_kernels.jit import kernel

SEED, MULTIPLIER, WORD = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


@kernel
def murmur2(data: Ints, ends: Ints) -> Ints:
    """Of each key, where their bytes lie end to end. It is the Java client's, less its sign bit."""
    hashes, start = np.empty(len(ends), np.int64), 0
    for key, end in enumerate(ends):
        h, tail = SEED ^ (end - start), end - (end - start) % 4
        for at in range(start, tail, 4):
            k = np.int64(0)
            for byte in range(4):
                k |= np.int64(data[at + byte]) << 8 * byte
            k = k * MULTIPLIER & WORD
            h = (h * MULTIPLIER ^ (k ^ k >> 24) * MULTIPLIER) & WORD
        if tail < end:
            for at in range(tail, end):
                h ^= np.int64(data[at]) << 8 * (at - tail)
            h = h * MULTIPLIER & WORD
        h = (h ^ h >> 13) * MULTIPLIER & WORD
        hashes[key], start = (h ^ h >> 15) & 0x7FFFFFFF, end
    return hashes
