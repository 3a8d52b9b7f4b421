"""What a labelled sample says of how far off each group is, with the groups pooled (partial pooling).

A group's reports come true as if their log odds were all moved by one *shift*. The shifts are normal around a common
mean, but for a group that is far out. Their mean and spread are estimated from all groups' labels, so a few labels
move a group little, and many overrule the model. Every distribution is held on a grid.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, ndtr, softmax

from calibrant_kernels.arrays import Floats, Ints

LEVELS = (np.arange(24) + 0.5) / 24  # of the quantiles that stand for a shift's distribution
FURTHEST = 10.0  # of any shift: from 1 in 150 to 149 in 150
FAR_OUT_SD = 4.0  # so wide that a far-out group's own labels place it
FAR_OUT_NOISE = 4 / 3  # its overdispersion beyond what its labels show, as a shift seldom describes it well
# The prior chance that a group is far out grows with the square of its labels, up to this chance at this many. A few
# surprises may all be slips or luck, however sure the model was.
FAR_OUT_CHANCE, LABELS_TO_OVERRULE = 0.15, 30
SPREAD_SCORES, SPREAD_DOUBT = np.linspace(-2.5, 2.5, 9), 0.5  # the log of the spread's root is normal, with that SD
MEAN_LEVELS, ZOOMS = ndtr(np.linspace(-3.5, 3.5, 25)), 3
LOGIT_STEP = 0.02  # reports whose log odds are this close are taken together
SLIPS = 0.001  # no label is taken as less likely than that, since people make slips
NOISE_DOUBT = 5  # outcomes' worth of belief that they are as noisy as their probabilities say


@dataclass(frozen=True)
class Prior:
    """What was known of the shifts before any label."""

    common: float  # the variance of their mean, which has the heavy tails of Student's t with 3 degrees of freedom
    spread: float  # their variance around it
    skew: float  # the mean of 1 − 2p, weighted by p(1 − p). By that, shifts around 0 would raise a rare outcome's total


def shift_quantiles(groups: Ints, p: Floats, y: Floats, w: Floats, count: int, prior: Prior) -> tuple[Floats, float]:
    """From labelled rows: `LEVELS` of the shift of each of `count` groups, and the overdispersion.

    That is how many times noisier the outcomes are than even the shifted probabilities say, as when the model is too
    sure of both yes and no. Labels then tell that much less.
    """
    present, at = np.unique(groups, return_inverse=True)
    w = w * (np.bincount(at, w) / np.bincount(at, w**2))[at]  # a group's now sum to its effective number of labels
    p = np.where(y, np.maximum(p, SLIPS), np.minimum(p, 1 - SLIPS))
    q = expit(logit(p) + _posterior(at, logit(p), y, w, prior, 1.0, 1.0).mean(axis=1)[at])
    seen, expected = (np.append(np.bincount(at, w * each), 0) for each in ((y - q) ** 2, q * (1 - q)))
    overdispersion = max(1.0, float((seen.sum() + NOISE_DOUBT) / (expected.sum() + NOISE_DOUBT)))
    far_out_noise = FAR_OUT_NOISE * np.maximum((seen + 1) / (expected + 1) / overdispersion, 1)[:, None]
    quantiles = _posterior(at, logit(p), y, w, prior, overdispersion, far_out_noise)
    every = np.tile(quantiles[-1], (count, 1))
    every[present] = quantiles[:-1]
    return every, overdispersion


def _posterior(
    groups: Ints, z: Floats, y: Floats, w: Floats, prior: Prior, overdispersion: float, far_out_noise: Floats | float
) -> Floats:
    """`LEVELS` for each group, and then for one that has no labels."""
    labels = np.append(np.bincount(groups, w), 0)
    step = float(np.clip(2 / np.sqrt(labels.max()), 0.01, 0.08))  # no shift is known more closely than that
    shifts = np.arange(-FURTHEST, FURTHEST + step, step)
    likelihood = softmax(_log_likelihood(groups, z, y, w, shifts) / overdispersion, axis=1)
    far_out = FAR_OUT_CHANCE * np.minimum(labels / LABELS_TO_OVERRULE, 1)[:, None] ** 2
    wide = _normal(shifts, 0, FAR_OUT_SD)
    sds = np.maximum(np.sqrt(prior.spread) * np.exp(SPREAD_DOUBT * SPREAD_SCORES), step)
    means = FURTHEST * np.sinh(np.linspace(-4, 4, len(MEAN_LEVELS))) / np.sinh(4)  # closest together near 0
    for _ in range(ZOOMS):  # each time on the means that were likely the time before
        mean, sd = (each.reshape(-1, 1) for each in np.meshgrid(means, sds))
        usual = _normal(shifts, mean, sd)
        evidence = (1 - far_out) * (likelihood @ usual.T) + far_out * (likelihood @ wide[:, None]) + 1e-300
        log_prior = -2 * np.log1p((mean + prior.skew * sd**2 / 2) ** 2 / prior.common).reshape(len(sds), -1)
        log_prior += np.log(np.gradient(means)) - SPREAD_SCORES[:, None] ** 2 / 2
        belief = softmax(np.log(evidence).sum(axis=0) + log_prior.ravel())
        [means] = _quantiles(means, belief.reshape(log_prior.shape).sum(axis=0, keepdims=True), MEAN_LEVELS)
    by_others = belief / evidence  # what the other groups' labels say of the mean and the spread
    if_usual, if_far_out = (1 - far_out) * (by_others @ usual) * likelihood, wide * likelihood ** (1 / far_out_noise)
    if_far_out *= (1 - if_usual.sum(axis=1, keepdims=True)).clip(0) / if_far_out.sum(axis=1, keepdims=True)
    return _quantiles(shifts, if_usual + if_far_out, LEVELS)


def _log_likelihood(groups: Ints, z: Floats, y: Floats, w: Floats, shifts: Floats) -> Floats:
    """Groups × shifts, less what no shift changes."""
    count, (bins, of_row) = groups.max() + 2, np.unique(np.round(z / LOGIT_STEP), return_inverse=True)
    weights = sparse.csr_array((w, (groups, of_row)), shape=(count, len(bins)))
    normalisers = weights @ np.log1p(np.outer(np.exp(LOGIT_STEP * bins), np.exp(shifts)))
    return np.asarray(np.outer(np.bincount(groups, w * y, count), shifts) - normalisers)


def _normal(points: Floats, mean: Floats | float, sd: Floats | float) -> Floats:
    return np.asarray(softmax(-(((points - mean) / sd) ** 2) / 2, axis=-1))


def _quantiles(points: Floats, masses: Floats, levels: Floats) -> Floats:
    """Of each row. A point's mass is spread evenly as far as halfway to its neighbours."""
    edges = np.r_[points[0], (points[1:] + points[:-1]) / 2, points[-1]]
    cumulative = np.pad(masses.cumsum(axis=1), ((0, 0), (1, 0)))
    return np.array([np.interp(levels * row[-1], row, edges) for row in cumulative])
