"""Simulated models whose true rates are known, and how often their intervals hold those rates."""

import warnings

import numpy as np
from scipy.special import expit, logit

from calibrant import Calibrator
from calibrant.analysis.aggregation.estimates import Sums, from_scores, with_labels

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


def aggregate_coverage(truth, sizes, sets=200):
    """For groups of each size: how often the interval holds the real rate, without labels and with a tenth."""
    rng, covered = np.random.default_rng(1), []
    for _ in range(sets):
        calibrator, row = fitted(truth, rng), []
        for size in sizes:
            z, _, y = draw(truth, rng, size)
            p, sample = calibrator.predict_proba(z), slice(size // 10)
            v = p * (1 - p)
            sums = Sums(size, p.sum(), v.sum(), v.sum(), v @ logit(p))
            plain = from_scores([(sums, calibrator.calibration_.shared_error[0])])
            corrected = with_labels([sums], size, (y - p)[sample], np.ones(size)[sample])
            row.append([each.low <= y.mean() <= each.high for each in (plain, corrected)])
        covered.append(row)
    return np.mean(covered, axis=0)
