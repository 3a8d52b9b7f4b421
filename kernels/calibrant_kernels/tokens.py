"""Sums over the tokens of texts that lie end to end."""

import math

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.jit import kernel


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
