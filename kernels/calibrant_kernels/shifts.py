"""Sums of probabilities whose log odds are shifted."""

import math

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.jit import kernel


@kernel
def add_shifted_sums(groups: Ints, w: Floats, p: Floats, odds_ratios: Floats, means: Floats, variances: Floats) -> None:
    """Add wq to `means` and w²q(1 − q) to `variances`, where q is p with its odds times each of its group's ratios.

    `p` is rows × columns, and a NaN in it is skipped. The last three are groups × columns × ratios.
    """
    for row, group in enumerate(groups):
        for column in range(p.shape[1]):
            chance = p[row, column]
            if not math.isnan(chance):
                for at in range(odds_ratios.shape[2]):
                    raised = chance * odds_ratios[group, column, at]
                    q = raised / (raised + 1 - chance)
                    means[group, column, at] += w[row] * q
                    variances[group, column, at] += w[row] * w[row] * q * (1 - q)
