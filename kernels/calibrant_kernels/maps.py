"""Calibration maps from logits to probabilities.

No output is 0 or 1: each is squeezed by FLOOR, which float32 can still tell from both.
"""

import math

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.jit import kernel

FLOOR = 1e-7
TAIL_TILT = 0.01
DOUBT_TILT = 0.05  # of an answer's own doubt is added to the least, so that ranking survives a limit


@kernel
def affine_probabilities(z: Floats, a: Floats, b: Floats) -> Floats:
    """σ(a·z + b) for one column and softmax(a∘z + b) for several: temperature, Platt and vector scaling."""
    n, k = z.shape
    out = np.empty((n, k))
    for i in range(n):
        if k == 1:
            out[i, 0] = FLOOR + (1 - 2 * FLOOR) / (1 + math.exp(-(a[0] * z[i, 0] + b[0])))
            continue
        top = -math.inf
        for j in range(k):
            out[i, j] = a[j] * z[i, j] + b[j]
            top = max(top, out[i, j])
        total = 0.0
        for j in range(k):
            out[i, j] = math.exp(out[i, j] - top)
            total += out[i, j]
        scale = (1 - k * FLOOR) / total
        for j in range(k):
            out[i, j] = FLOOR + out[i, j] * scale
    return out


@kernel
def class_log_odds(z: Floats) -> Floats:
    """Each class's log odds against the rest, without forming 1 − p, which rounds to 0."""
    n, k = z.shape
    out = np.empty((n, k))
    for i in range(n):
        top = np.argmax(z[i])
        second = -math.inf
        for j in range(k):
            if j != top:
                second = max(second, z[i, j])
        rest = 0.0
        for j in range(k):
            if j != top:
                out[i, j] = math.exp(z[i, j] - second)
                rest += out[i, j]
        gap = math.exp(second - z[i, top])
        for j in range(k):
            if j != top:
                out[i, j] = z[i, j] - z[i, top] - math.log1p(gap * (rest - out[i, j]))
        out[i, top] = z[i, top] - second - math.log(rest)
    return out


@kernel
def lookup(x: Floats, starts: Ints, knots: Floats, values: Floats) -> Floats:
    """Interpolate column j through knots[starts[j]:starts[j + 1]], which must increase strictly.

    Past the last knot on either side the value moves by at most TAIL_TILT of its distance from 0 or 1:
    enough to keep the ranking, too little to claim what no calibration row showed.
    """
    n, k = x.shape
    out = np.empty((n, k))
    one = np.uint64(1)  # unsigned indices spare Numba a wraparound check on each access
    below = np.empty(n, np.uint64)
    column = np.empty(n)
    for j in range(k):
        first, last = np.uint64(starts[j]), np.uint64(starts[j + 1] - 1)
        for i in range(n):
            column[i] = x[i, j]
            below[i] = first
        # All rows take each step of the binary search together, with no branch to mispredict.
        span = last - first
        while span > one:
            half = span >> one
            for i in range(n):
                below[i] += half * np.uint64(knots[below[i] + half] <= column[i])
            span -= half
        lowest, highest = knots[first], knots[last]
        for i in range(n):
            v, at = column[i], below[i]
            if v <= lowest:
                out[i, j] = values[first] * (1 - TAIL_TILT + TAIL_TILT / (1 + lowest - v))
            elif v >= highest:
                out[i, j] = values[last] + (1 - values[last]) * (TAIL_TILT - TAIL_TILT / (1 + v - highest))
            else:
                share = (v - knots[at]) / (knots[at + one] - knots[at])
                out[i, j] = values[at] + share * (values[at + one] - values[at])
    return out


@kernel
def limit_binary(p: Floats, doubt_of_no: float, doubt_of_yes: float, shift: float) -> Floats:
    """Shift one column's log odds, and give each answer its least doubt. The ranking is kept."""
    out, gain = np.empty_like(p), math.exp(shift)
    for i in range(len(p)):
        q = gain * p[i, 0] / (gain * p[i, 0] + 1 - p[i, 0])
        out[i, 0] = min(max(q, doubt_of_no + DOUBT_TILT * q), 1 - doubt_of_yes - DOUBT_TILT * (1 - q))
    return out


@kernel
def limit_classes(p: Floats, doubt: float, prevalence: Floats, floor: float) -> Floats:
    """Give each top class its least doubt, sharing its excess among the others by their prevalence; then mix in
    enough of the uniform distribution to lift every class to the floor. The top class is kept.
    """
    n, k = p.shape
    out = p.copy()
    for i in range(n):
        top = np.argmax(p[i])
        excess = p[i, top] - (1 - doubt - DOUBT_TILT * (1 - p[i, top]))
        if excess > 0:
            for j in range(k):
                out[i, j] += -excess if j == top else excess * prevalence[j] / (1 - prevalence[top])
        least = out[i].min()
        if least < floor:
            for j in range(k):
                out[i, j] += (floor - least) / (1 / k - least) * (1 / k - out[i, j])
    return out
