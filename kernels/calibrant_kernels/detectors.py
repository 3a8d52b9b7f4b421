"""A sequential test of calibration: the e-detector of Shin, Ramdas and Rinaldo, arXiv 2203.03532."""

import math

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_kernels.jit import kernel

# Where the model forecasts σ(z), a rival forecasts σ(slope·z + shift), or its floor if that is more. A floor finds
# an outcome that turns up where the model all but rules it out. Stored sums follow this order, so add only at the end.
RIVAL_SLOPES = np.array([1.0, 1.0, 1.0, 1.0, 0.25, 0.6, 1.5, 2.5, 1.0])
RIVAL_SHIFTS = np.array([0.6, -0.6, 1.2, -1.2, 0.0, 0.0, 0.0, 0.0, 0.0])
RIVAL_FLOORS = np.array([1e-15] * 8 + [0.04])
LOGIT_TOLERANCE = 0.25
RATE_TOLERANCE = 0.005


@kernel
def log_evidence(p: Floats, y: Floats, stake: Floats) -> Floats:
    """log e of each label (row) for each rival (column), against the nearest tolerated forecast.

    A stake below 1 bets only that share, e = 1 + stake·(e − 1), which is how unevenly sampled rows
    keep an expectation of at most 1.
    """
    out = np.zeros((len(p), len(RIVAL_SLOPES)))
    for i in range(len(p)):
        z = math.log(p[i]) - math.log1p(-p[i])
        low = 1 / (1 + math.exp(LOGIT_TOLERANCE - z)) - RATE_TOLERANCE
        high = 1 / (1 + math.exp(-LOGIT_TOLERANCE - z)) + RATE_TOLERANCE
        for r in range(len(RIVAL_SLOPES)):
            q = min(max(1 / (1 + math.exp(-RIVAL_SLOPES[r] * z - RIVAL_SHIFTS[r])), RIVAL_FLOORS[r]), 1 - 1e-15)
            null = min(max(q, low), high)
            e = q / null if y[i] else (1 - q) / (1 - null)
            out[i, r] = math.log(1 - stake[i] + stake[i] * e)
    return out


@kernel
def first_alarm(log_e: Floats, log_r: Floats, threshold: float) -> int:
    """Run R ← (R + 1)·e in place, up to the row at which the mean R reaches the threshold.

    Returns that row, or the number of rows if there is none.
    """
    n, rivals = log_e.shape
    for i in range(n):
        total = 0.0
        for r in range(rivals):
            log_r[r] = np.logaddexp(log_r[r], 0.0) + log_e[i, r]
            total += math.exp(log_r[r])
        if total >= threshold * rivals:
            return i
    return int(n)
