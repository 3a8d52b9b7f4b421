"""From a group's sums to its rate and a 90% interval for the rate that it really had."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from calibrant_kernels.arrays import Floats
from calibrant_models.calibration.reliability import Z90, effective_rows

ASSUMED_CALIBRATION_ROWS = 200  # for scores whose bundle is not known


@dataclass(frozen=True)
class Sums:
    """Over one group's reports from one bundle, with v = p(1 − p)."""

    w: float
    wp: float
    wwv: float
    wv: float
    wv_logit: float


@dataclass(frozen=True)
class Estimate:
    rate: float
    low: float
    high: float


def from_scores(parts: list[tuple[Sums, Floats | None]], spread: float = 0.0) -> Estimate:
    """Each part comes with the covariance of its bundle's calibration error, where that is known.

    `spread` is the variance, in log odds, with which such groups differ beyond their scores.
    """
    weight, calibration_sd = sum(sums.w for sums, _ in parts), 0.0
    for sums, error in parts:
        sensitivity = np.array([sums.wv, sums.wv_logit])
        unknown = sums.wv * sums.w / ASSUMED_CALIBRATION_ROWS
        # Bundles often share their calibration rows, so their errors are added as if they were one.
        calibration_sd += np.sqrt(unknown if error is None else sensitivity @ error @ sensitivity)
    group_variance = spread * sum(sums.wv for sums, _ in parts) ** 2
    sd = np.sqrt(sum(sums.wwv for sums, _ in parts) + calibration_sd**2 + group_variance) / weight
    return _bounded(sum(sums.wp for sums, _ in parts) / weight, Z90 * sd)


def with_labels(parts: list[Sums], reports: int, residuals: Floats, w: Floats) -> Estimate:
    """Prediction-powered: the mean score plus the mean of y − p over the group's labelled reports."""
    weight, n = sum(sums.w for sums in parts), effective_rows(w)
    correction = float(np.average(residuals, weights=w))
    seen = float(((w * (residuals - correction)) ** 2).sum() / w.sum() ** 2) * n / max(n - 1, 1)
    # A few labels often miss a rare outcome altogether, so their spread counts for no less than the model's.
    expected = sum(sums.wv for sums in parts) / weight / n
    sd = np.sqrt(max(seen, expected) * max(1 - len(w) / reports, 0))
    quantile = stats.t.ppf(0.95, n - 1) if seen > expected and n > 2 else Z90
    return _bounded(sum(sums.wp for sums in parts) / weight + correction, quantile * sd)


def _bounded(rate: float, half_width: float) -> Estimate:
    return Estimate(*np.clip([rate, rate - half_width, rate + half_width], 0, 1).tolist())
