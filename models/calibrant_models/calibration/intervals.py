"""How far the truth may be from a calibrated probability, given the rows that it was calibrated on."""

import numpy as np
from scipy.special import expit, logit, softmax

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_kernels.maps import FLOOR
from calibrant_models.calibration.reliability import effective_rows, wilson
from calibrant_models.outcomes import both_sides, possible_classes
from calibrant_models.stored import FloatArray, Stored

NEIGHBOURS = 1.4  # times n^(2/3) rows around each knot, so both noise and smoothing shrink as labels grow
EVEN_KNOTS = 41
ASSUMED_SPREAD = 0.4**2  # where none was measured; about that of crash reports by site and year
SPREADS = np.r_[0, np.geomspace(0.02, 2, 60)] ** 2
PRIOR_SD = 0.5  # of a half-normal prior on the shifts' standard deviation


class Interval(Stored):
    """A 90% interval for the true rate among reports scored alike, as a lookup on the probability."""

    knots: FloatArray
    low: FloatArray
    high: FloatArray

    def around(self, p: Floats) -> tuple[Floats, Floats]:
        low, high = np.interp(p, self.knots, self.low), np.interp(p, self.knots, self.high)
        return np.minimum(low, p), np.maximum(high, p)


def fit_interval(p: Floats, y: Ints, w: Floats) -> Interval:
    """From the observed rate among neighbouring rows, so that a map of the wrong shape cannot hide in it."""
    order = np.argsort(p, kind="stable")
    p, y, w = p[order], y[order], w[order]
    even = np.linspace(0, 1, EVEN_KNOTS)
    knots = np.unique(np.r_[np.quantile(p, even), p[0] + even * (p[-1] - p[0])])
    reach = int(NEIGHBOURS * len(p) ** (2 / 3) / 2) + 1
    # Rows that tie with a knot are all its neighbours, however many they are.
    first, last = np.searchsorted(p, knots, "left"), np.searchsorted(p, knots, "right")
    near = [
        slice(max(min(a, (a + b) // 2 - reach), 0), max(b, (a + b) // 2 + reach))
        for a, b in zip(first, last, strict=True)
    ]
    forecast, observed = (np.array([np.average(v[rows], weights=w[rows]) for rows in near]) for v in (p, y))
    bounds = np.clip(wilson(observed, np.array([effective_rows(w[rows]) for rows in near])), FLOOR, 1 - FLOOR)
    # Those bounds are for the neighbours' mean forecast. The truth at the knot lies somewhere between
    # staying there and following the map all the way.
    moved = expit(logit(bounds) + logit(knots) - logit(forecast))
    low, high = np.minimum(bounds[0], moved[0]), np.maximum(bounds[1], moved[1])
    return Interval(knots=knots, low=np.maximum(low, FLOOR), high=np.minimum(high, 1 - FLOOR))


def shared_error(p: Floats, codes: Ints, w: Floats) -> Floats:
    """For each column of p, the covariance of an error in (shift, slope) on its log odds.

    Every report shares this error, so unlike the outcomes' noise it does not average away in a sum.
    """
    full = both_sides(p)
    given_label = full * possible_classes(codes, full.shape[1])
    given_label /= given_label.sum(axis=1, keepdims=True)
    information = np.maximum(full * (1 - full) - given_label * (1 - given_label), 0)[:, -p.shape[1] :]
    x = np.stack([np.ones_like(p), logit(p)], axis=-1)
    bread, meat = (np.einsum("nk,nki,nkj->kij", v[:, None] * information, x, x) for v in (w, w**2))
    # A unit prior keeps the error finite where a class was never seen.
    inverse = np.linalg.inv(bread + np.eye(2))
    return np.asarray(inverse @ (meat + np.eye(2)) @ inverse)


def group_spread(p: Floats, hits: Floats, known: Bools, w: Floats, groups: Ints) -> Floats:
    """How far groups, such as sites, differ beyond their scores: the variance of their own shifts in log odds.

    It is the posterior mean, for each column of held-out probabilities.
    """
    variance, weight = p * (1 - p), w[:, None] * known
    residual, sensitivity, noise = (
        np.array([np.bincount(groups, column) for column in terms.T])
        for terms in (weight * (hits - p), weight * variance, weight**2 * variance)
    )
    # A group that expects under one event is far from normal, and a single event there would count for too much.
    noise += np.mean(w**2) / 4
    total = noise + SPREADS[:, None, None] * sensitivity**2
    likelihood = -(np.log(total) + residual**2 / total).sum(axis=2) / 2
    prior = np.log(np.gradient(np.sqrt(SPREADS))) - SPREADS / PRIOR_SD**2 / 2
    return np.asarray(SPREADS @ softmax(likelihood + prior[:, None], axis=0))
