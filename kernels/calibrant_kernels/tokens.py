"""Packing, pooling and summing the tokens of texts that lie end to end."""

import math

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.jit import kernel, summing_kernel


@kernel
def token_means(ids: Ints, ends: Ints, table: Floats) -> Floats:
    """Each text's mean of its tokens' rows in the table. Rows of NaN are skipped; a text with no other gets NaN."""
    means, start = np.zeros((len(ends), table.shape[1])), 0
    for text, end in enumerate(ends):
        counted = 0
        for token in ids[start:end]:
            if not math.isnan(table[token, 0]):
                counted += 1
                for column in range(table.shape[1]):
                    means[text, column] += table[token, column]
        means[text] /= counted
        start = end
    return means


@kernel
def pack(ids: Ints, lengths: Ints, size: int, gap: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Texts in order, `gap` apart, in packs of `size` tokens. No text is longer than a pack.

    Gives the packs, their masks, each text's start in its pack, and each pack's first text and then their number.
    """
    starts, firsts, packs, free = np.empty(len(lengths), np.int64), np.empty(len(lengths) + 1, np.int64), 0, size
    for text, length in enumerate(lengths):
        if free + length > size:
            firsts[packs], packs, free = text, packs + 1, 0
        starts[text], free = free, free + length + gap
    firsts[packs] = len(lengths)
    packed, masks, taken = np.zeros((packs, size), np.int32), np.zeros((packs, size), np.int32), 0
    for at in range(packs):
        for text in range(firsts[at], firsts[at + 1]):
            for place in range(starts[text], starts[text] + lengths[text]):
                packed[at, place], masks[at, place], taken = ids[taken], 1, taken + 1
    return packed, masks, starts, firsts[: packs + 1]


@summing_kernel
def pooled_layer(vectors: Floats, starts: Ints, lengths: Ints, weight: Floats, bias: Floats) -> Floats:
    """For each text, ReLU(weight · (mean, max) + bias) of its tokens' vectors. A NaN among them stays NaN."""
    width, out = vectors.shape[1], np.empty((len(starts), len(bias)), np.float32)
    mean, most = np.empty(width, np.float32), np.empty(width, np.float32)
    for text in range(len(starts)):
        mean[:], most[:] = 0, -np.inf
        for token in range(starts[text], starts[text] + lengths[text]):
            for column in range(width):
                value = vectors[token, column]
                mean[column] += value
                most[column] = value if value > most[column] else most[column]
        mean /= np.float32(lengths[text])
        for unit in range(len(bias)):
            total = bias[unit]
            for column in range(width):
                total += weight[unit, column] * mean[column] + weight[unit, width + column] * most[column]
            out[text, unit] = 0 if total < 0 else total
    return out
