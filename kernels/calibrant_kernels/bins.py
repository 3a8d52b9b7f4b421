"""The binned sums behind ECE, MCE and reliability diagrams."""

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_kernels.jit import kernel


@kernel
def binned_sums(p: Floats, y: Floats, w: Floats, edges: Floats) -> Floats:
    """Rows of n, Σw, Σw², Σwp, Σwy and Σw²p(1 − p), with one column a bin.

    Bins are right-closed and the first includes 0. `edges` holds the inner edges only.
    """
    sums = np.zeros((6, len(edges) + 1))
    for i in range(len(p)):
        at = np.searchsorted(edges, p[i])
        sums[0, at] += 1
        sums[1, at] += w[i]
        sums[2, at] += w[i] * w[i]
        sums[3, at] += w[i] * p[i]
        sums[4, at] += w[i] * y[i]
        sums[5, at] += w[i] * w[i] * p[i] * (1 - p[i])
    return sums
