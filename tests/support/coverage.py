"""Simulated models whose true rates are known, and how often their intervals hold those rates."""

import warnings

import numpy as np
from scipy.special import expit, logit

from calibrant import Calibrator
from calibrant.analysis.aggregation.doubts import UNMEASURED_SPREAD
from calibrant.analysis.aggregation.estimates import ScoredRows, Sums, calibration_sd, from_scores, with_labels
from calibrant.analysis.aggregation.shifts import Prior

CALIBRATION_ROWS = 1100
# The mean and spread of the model's logits, and the true rate at each.
TRUTHS = {
    "common": (0, 2, lambda z: expit(0.7 * z - 0.3)),
    "rare": (-5, 2, lambda z: expit(0.8 * z - 0.4)),
    "no sigmoid": (0, 2.5, lambda z: 0.08 + 0.35 * expit(3 * (z + 1.5)) + 0.4 * expit(3 * (z - 2))),
}


def draw(truth, rng, rows):
    mean, spread, rate = TRUTHS[truth]
    z = rng.normal(mean, spread, rows)
    return z, rate(z), rng.uniform(size=rows) < rate(z)


def fitted(truth, rng):
    z, _, y = draw(truth, rng, CALIBRATION_ROWS)
    with warnings.catch_warnings(action="ignore"):
        return Calibrator().fit(z, y)


def probability_coverage(truth, sets=200):
    """The share of new reports whose interval holds their true rate, and the mean width."""
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(sets):
        z, rate, _ = draw(truth, rng, 1000)
        low, high = fitted(truth, rng).predict_interval(z)
        covered.append(np.mean((low <= rate) & (rate <= high)))
        widths.append(np.mean(high - low))
    return np.mean(covered), np.mean(widths)


def pooled(groups, p, y, labelled, common=0.1**2, spread=0.3**2, w=None):
    """Each group's total and interval, given the labels of those rows."""
    known, w, v = np.full(len(y), np.nan), np.ones(len(y)) if w is None else w, p * (1 - p)
    known[labelled] = y[labelled]
    every = ScoredRows(groups, w, p[:, None], known[:, None])
    prior = Prior(common + UNMEASURED_SPREAD / 2, spread + UNMEASURED_SPREAD / 2, v @ (1 - 2 * p) / v.sum())
    return with_labels(every, [every], groups.max() + 1, [prior])[:, 0]


def far_out_coverage(runs, others, labels=30, size=300, spread=0.5):
    """How often the interval holds the real count of a group that is forecast at 20% and occurs at 80%.

    `spread` is that of the scores' log odds, which that group's outcomes ignore.
    """
    rng, groups, covered = np.random.default_rng(2), np.repeat(np.arange(others + 1), size), []
    for _ in range(runs):
        p = expit(rng.normal(logit(0.2) * np.sqrt(1 + spread**2 / 3), spread, len(groups)))
        y = rng.uniform(size=len(p)) < np.where(groups == 0, 0.8, p)
        _, low, high = pooled(groups, p, y, np.arange(len(p)) % size < labels)[0]
        covered.append(low <= y[:size].sum() <= high)
    return np.mean(covered)


def aggregate_coverage(truth, sizes, sets=200):
    """For groups of each size: how often the interval holds the real rate, without labels and with a tenth."""
    rng, covered = np.random.default_rng(1), []
    for _ in range(sets):
        calibrator, row = fitted(truth, rng), []
        for size in sizes:
            z, _, y = draw(truth, rng, size)
            p, sample = calibrator.predict_proba(z), slice(size // 10)
            v = p * (1 - p)
            parts = [
                (Sums(size, 0, p.sum(), v.sum(), v.sum(), v @ logit(p), v @ p), calibrator.calibration_.shared_error[0])
            ]
            [corrected] = pooled(np.zeros(size, int), p, y, sample, (calibration_sd(parts) / v.sum()) ** 2, 0)
            row.append([low <= y.sum() <= high for _, low, high in (from_scores(parts), corrected)])
        covered.append(row)
    return np.mean(covered, axis=0)
