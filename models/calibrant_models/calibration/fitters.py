"""One function a method. Each takes logits, label codes and weights that sum to the effective rows."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import integrate, optimize
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.likelihood import partial_log_loss
from calibrant_kernels.maps import FLOOR, class_log_odds, lookup
from calibrant_models.calibration.maps import AffineMap, IsotonicMap, Map
from calibrant_models.outcomes import all_logits, possible_classes

LEAST_SLOPE = 1e-4  # on standardised logits: a calibrator may flatten a ranking but never reverse it
SLOPE_PRIOR_SD = 0.25  # how far vector scaling is expected to stray from temperature
SHIFT_PRIOR_SD = 1.0
RANK_SHARE = 1e-4  # of an isotonic value comes from the knot's rank, so that no stretch is flat
RAMP = 0.3  # an isotonic step is spread this far to each side, in logits as Platt would scale them
TIGHT = {"ftol": 1e-14, "gtol": 1e-9, "maxiter": 500}
_controller = cache(ThreadpoolController)


def fit_identity(z: Floats, codes: Ints, w: Floats) -> AffineMap:
    return AffineMap(method="identity", slope=np.ones(z.shape[1]), shift=np.zeros(z.shape[1]))


def fit_temperature(z: Floats, codes: Ints, w: Floats) -> AffineMap:
    full = all_logits(z)
    full = full - full.max(axis=1, keepdims=True)
    possible = possible_classes(codes, full.shape[1])
    # With no wrong answer the best temperature is 0. Allow for one error that was not seen, as Platt does.
    faultless = possible[np.arange(len(z)), full.argmax(axis=1)].all()
    doubt = 1 / (w.sum() + 2) if faultless else 0.0
    weighted = full * w[:, None]

    def derivative(log_slope: float) -> float:
        gradient = partial_log_loss(np.exp(log_slope) * full, possible)[1]
        return float((gradient * weighted).sum() - doubt * weighted.mean(axis=1).sum())

    scale = float(np.abs(full).mean()) or 1.0
    least, most = (0.0 if faultless else min(0.0, np.log(LEAST_SLOPE / scale))), max(0.0, np.log(1e3 / scale))
    if derivative(least) >= 0:
        log_slope = least if full.any() else 0.0
    else:
        log_slope = most if derivative(most) <= 0 else optimize.brentq(derivative, least, most, xtol=1e-12)
    return AffineMap(method="temperature", slope=np.full(z.shape[1], np.exp(log_slope)), shift=np.zeros(z.shape[1]))


def fit_platt(z: Floats, codes: Ints, w: Floats) -> AffineMap:
    yes, no = np.sum(codes == 1), np.sum(codes == 0)
    slope, shift = fit_logistic(z[:, 0], np.where(codes == 1, (yes + 1) / (yes + 2), 1 / (no + 2)), w, LEAST_SLOPE)
    return AffineMap(method="platt", slope=np.array([slope]), shift=np.array([shift]))


def fit_logistic(z: Floats, targets: Floats, w: Floats, least_slope: float | None = None) -> tuple[float, float]:
    """The slope and shift of a logistic regression on one feature, whatever its scale."""
    centre, scale = float(z.mean()), float(z.std()) or 1.0
    x, share = (z - centre) / scale, w / w.sum()

    def objective(theta: Floats) -> tuple[float, Floats]:
        u = theta[0] * x + theta[1]
        residual = share * (expit(u) - targets)
        return float(share @ (np.logaddexp(0, u) - targets * u)), np.array([residual @ x, residual.sum()])

    bounds = [(least_slope, None), (None, None)]
    with one_blas_thread():
        a, b = optimize.minimize(objective, [1.0, 0.0], jac=True, method="L-BFGS-B", bounds=bounds, options=TIGHT).x
    return float(a / scale), float(b - a * centre / scale)


def fit_vector(z: Floats, codes: Ints, w: Floats) -> AffineMap:
    k, common = z.shape[1], fit_temperature(z, codes, w).slope
    x, possible = z * common, possible_classes(codes, k)
    prior = np.repeat([1.0, 0.0], k)
    precision = np.repeat([SLOPE_PRIOR_SD**-2, SHIFT_PRIOR_SD**-2], k)

    def objective(theta: Floats) -> tuple[float, Floats]:
        losses, gradient = partial_log_loss(x * theta[:k] + theta[k:], possible)
        pull = precision * (theta - prior)
        return float(w @ losses + pull @ (theta - prior) / 2), np.r_[w @ (gradient * x), w @ gradient] + pull

    bounds = [(LEAST_SLOPE, None)] * k + [(None, None)] * k
    with one_blas_thread():
        theta = optimize.minimize(objective, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
    return AffineMap(method="vector", slope=theta[:k] * common, shift=theta[k:])


def fit_isotonic(z: Floats, codes: Ints, w: Floats) -> IsotonicMap:
    if z.shape[1] == 1:
        reach = RAMP * min(1 / fit_platt(z, codes, w).slope[0], float(z.std()))
        curves = [_isotonic_curve(z[:, 0], codes == 1, w, reach)]
    else:  # ramps would leak mass to every runner-up, and renormalising would take it from the top class
        curves = [_isotonic_curve(odds, codes == k, w, 0) for k, odds in enumerate(class_log_odds(z).T)]
    knots, values = zip(*curves, strict=True)
    starts = np.cumsum([0, *map(len, knots)])
    return IsotonicMap(starts=starts, knots=np.concatenate(knots), values=np.concatenate(values))


def _isotonic_curve(x: Floats, hit: Floats, w: Floats, reach: float) -> tuple[Floats, Floats]:
    """Knots at both ends of each block of the isotonic fit."""
    points, at = np.unique(x, return_inverse=True)
    mass, hits = np.bincount(at, w), np.bincount(at, w * hit)
    blocks = optimize.isotonic_regression(hits / mass, weights=mass).blocks
    mass, hits = np.add.reduceat(mass, blocks[:-1]), np.add.reduceat(hits, blocks[:-1])
    # Half a row of each outcome keeps a pure block off 0 and 1. That can reorder small blocks, so pool again.
    doubt = (hits <= 0) | (hits >= mass * (1 - 1e-12))
    levels = optimize.isotonic_regression((hits + doubt / 2) / (mass + doubt), weights=mass + doubt).x
    ends = np.unique(np.r_[blocks[:-1], blocks[1:] - 1])
    knots, values = points[ends], np.repeat(levels, np.diff(blocks))[ends]
    if len(points) == 1:
        return np.array([points[0], np.nextafter(points[0], np.inf)]), np.repeat(values, 2)
    if reach:
        knots, values = _soften(knots, values, reach)
    values = (1 - RANK_SHARE) * values + RANK_SHARE * (np.arange(len(knots)) + 0.5) / len(knots)
    return knots, 2 * FLOOR + (1 - 4 * FLOOR) * values


def _soften(knots: Floats, values: Floats, reach: float) -> tuple[Floats, Floats]:
    """The curve's moving average. A cliff would turn a backend's rounding into a different probability."""
    grid = np.unique(np.r_[knots - reach, knots, knots + reach].clip(knots[0], knots[-1]))
    knots, values = np.r_[knots[0] - 2 * reach, knots, knots[-1] + 2 * reach], np.r_[values[0], values, values[-1]]
    areas = integrate.cumulative_trapezoid(values, knots, initial=0)

    def area_up_to(x: Floats) -> Floats:
        at = np.clip(np.searchsorted(knots, x, "right") - 1, 0, len(knots) - 2)
        height = lookup(x[:, None], np.array([0, len(knots)]), knots, values)[:, 0]
        return np.asarray(areas[at] + (x - knots[at]) * (values[at] + height) / 2)

    means = (area_up_to(grid + reach) - area_up_to(grid - reach)) / (2 * reach)
    return grid, np.maximum.accumulate(means.clip(values[0], values[-1]))


FITTERS: dict[str, Callable[[Floats, Ints, Floats], Map]] = {
    "identity": fit_identity,
    "temperature": fit_temperature,
    "platt": fit_platt,
    "vector": fit_vector,
    "isotonic": fit_isotonic,
}
"""From the simplest to the most flexible."""


def one_blas_thread() -> Any:
    """For small fits. More threads only wait for each other, and on a busy machine for very long."""
    return _controller().limit(limits=1, user_api="blas")
