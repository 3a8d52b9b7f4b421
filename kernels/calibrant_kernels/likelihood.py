"""The log likelihood of labels that may only narrow the class down."""

import math

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_kernels.jit import kernel


@kernel
def partial_log_loss(z: Floats, possible: Bools) -> tuple[Floats, Floats]:
    """Each row's −log of the softmax's mass on its possible classes, and the gradient in z."""
    n, k = z.shape
    losses, gradient = np.empty(n), np.empty((n, k))
    allowed = np.empty(k)
    for i in range(n):
        top, top_possible = -math.inf, -math.inf
        for j in range(k):
            top = max(top, z[i, j])
            top_possible = max(top_possible, z[i, j]) if possible[i, j] else top_possible
        total, total_possible = 0.0, 0.0
        for j in range(k):
            gradient[i, j] = math.exp(z[i, j] - top)
            allowed[j] = math.exp(z[i, j] - top_possible) if possible[i, j] else 0.0
            total += gradient[i, j]
            total_possible += allowed[j]
        for j in range(k):
            gradient[i, j] = gradient[i, j] / total - allowed[j] / total_possible
        losses[i] = top - top_possible + math.log(total / total_possible)
    return losses, gradient
