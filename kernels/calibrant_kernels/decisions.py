"""From probabilities to actions."""

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.jit import kernel

TIE = 1e-12


@kernel
def least_cost(p: Floats, costs: Floats) -> Ints:
    """The action (a row of costs, one cost a class) with the least expected cost.

    Ties go to the earlier action, and costs that differ only by rounding are tied.
    """
    n, k = p.shape
    actions = np.zeros(n, np.int64)
    for i in range(n):
        best = np.inf
        for action in range(len(costs)):
            cost = 0.0
            for j in range(k):
                cost += p[i, j] * costs[action, j]
            if cost < best * (1 - TIE):
                best, actions[i] = cost, action
    return actions


@kernel
def draw(p: Floats, u: Floats) -> Ints:
    """The class in whose stretch of the cumulative distribution each uniform number falls."""
    n, k = p.shape
    classes = np.full(n, k - 1, np.int64)
    for i in range(n):
        total = 0.0
        for j in range(k):
            total += p[i, j]
            if u[i] < total:
                classes[i] = j
                break
    return classes
