"""CORD: give a calibrated vector back the model's top class, moving as little mass as possible.

Kim, Chung and Jang, arXiv 2609.01072.
"""

import math

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_kernels.jit import kernel, summing_kernel

DELTA = 1e-10


@summing_kernel
def _sum_of_exps(z: Floats, i: int, top: float) -> float:
    """Σ exp(z − top) over a row, each term to within 1e-13. The C library's exp would not vectorise."""
    total = 0.0
    for j in range(z.shape[1]):
        x = max(z[i, j] - top, -40.0) / 256
        e = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
        for _ in range(8):
            e *= e
        total += e
    return total


@kernel
def _row(z: Floats, q: Floats, i: int, margin: float) -> tuple[int, float, float, float, float, float]:
    """The top class, its mass, its anchor, its least winning mass, the rest's mass, and δ or 0."""
    k = q.shape[1]
    a, best = 0, z[i, 0]
    for j in range(1, k):
        higher = z[i, j] > best
        a = j if higher else a
        best = z[i, j] if higher else best
    rest, before, after, least = 0.0, -1.0, -1.0, 1.0
    for j in range(k):
        v = q[i, j]
        least = v if v < least else least
        rest += v if j != a else 0.0
        before = v if (j < a) & (v > before) else before
        after = v if (j > a) & (v > after) else after
    delta = DELTA if least == 0 else 0.0
    b = (1 - delta) * q[i, a] + delta / k
    rest = (1 - delta) * rest + delta * (k - 1) / k
    rho = ((1 - delta) * max(before, after) + delta / k) / rest
    anchor = b
    if q[i, a] <= before or q[i, a] < after:
        anchor = (b + 1 / _sum_of_exps(z, i, best)) / 2
    return a, b, anchor, rho / (1 + rho) + margin, rest, delta


@kernel
def _mass(g: float, eta: float, lower: float, upper: float) -> float:
    d = math.sqrt(max((1 - eta) ** 2 + 4 * eta * g, 0.0))
    u = 2 * g / (1 - eta + d) if eta <= 1 else (eta - 1 + d) / (2 * eta)
    return min(max(u, lower), upper)


@kernel
def cord(z: Floats, q: Floats, eta: float, margin: float) -> Floats:
    """Repair calibrated rows q so that argmax z wins each by at least the margin."""
    n, k = q.shape
    out = np.empty((n, k))
    for i in range(n):
        a, _, anchor, lower, rest, delta = _row(z, q, i, margin)
        s = _mass(anchor, eta, lower, 1 - margin)
        scale, shift = (1 - s) / rest * (1 - delta), (1 - s) / rest * delta / k
        for j in range(k):
            out[i, j] = q[i, j] * scale + shift
        out[i, a] = s
    return out


@kernel
def _total_mass(anchor: Floats, lower: Floats, upper: float, w: Floats, eta: float) -> float:
    total = 0.0
    for i in range(len(anchor)):
        total += w[i] * _mass(anchor[i], eta, lower[i], upper)
    return total


@kernel
def fit_eta(z: Floats, q: Floats, w: Floats, margin: float) -> float:
    """The η nearest 0 that keeps the top classes' mean mass, or comes as close as winning allows."""
    n, upper = len(q), 1 - margin
    anchor, lower = np.empty(n), np.empty(n)
    mass, least, most = 0.0, 0.0, 0.0
    for i in range(n):
        _, b, anchor[i], lower[i], _, _ = _row(z, q, i, margin)
        mass += w[i] * b
        least += w[i] * lower[i]
        most += w[i] * upper
    slack = 1e-13 * most
    miss = min(max(mass, least), most) - _total_mass(anchor, lower, upper, w, 0.0)
    if abs(miss) <= slack:
        return 0.0
    sign, target = math.copysign(1.0, miss), min(max(mass, least), most)
    near, far = 0.0, 1.0
    while far < 1e15 and sign * (target - _total_mass(anchor, lower, upper, w, sign * far)) > slack:
        near, far = far, 2 * far
    for _ in range(60):
        middle = (near + far) / 2
        if sign * (target - _total_mass(anchor, lower, upper, w, sign * middle)) > slack:
            near = middle
        else:
            far = middle
    return sign * far
