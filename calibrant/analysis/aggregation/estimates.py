"""A group's total, with a 90% interval for the total that it really had.

Each report adds its outcome times w. For a count, w is its sampling weight; for a sum, that times its amount, which may
be negative.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from calibrant.analysis.aggregation.shifts import LEVELS, Prior, shift_quantiles
from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.shifts import add_shifted_sums
from calibrant_models.calibration.reliability import Z90

ASSUMED_CALIBRATION_ROWS = 200  # for scores whose bundle is not known
HALVINGS = 16


@dataclass(frozen=True)
class Sums:
    """Over one group's reports from one bundle, with v = p(1 − p)."""

    w: float
    negative_w: float
    wp: float
    wwv: float
    wv: float
    wv_logit: float
    wvp: float


@dataclass(frozen=True)
class ScoredRows:
    """Reports, with a column of `p` and `y` for each thing to count. NaN is a score or a label that one lacks."""

    groups: Ints
    w: Floats
    p: Floats
    y: Floats


class Estimate(NamedTuple):
    total: float
    low: float
    high: float


def calibration_sd(parts: Iterable[tuple[Sums, Floats | None]]) -> float:
    """In the total. Each part comes with the covariance of its bundle's calibration error, where that is known."""
    sd = 0.0
    for sums, error in parts:
        sensitivity = np.array([sums.wv, sums.wv_logit])
        unknown = abs(sums.wv * sums.w) / ASSUMED_CALIBRATION_ROWS
        # Bundles often share their calibration rows, so their errors are added as if they were one.
        sd += np.sqrt(unknown if error is None else sensitivity @ error @ sensitivity)
    return sd


def from_scores(parts: Sequence[tuple[Sums, Floats | None]], spread: float = 0.0) -> Estimate:
    """`spread` is the variance, in log odds, with which such groups differ beyond their scores."""
    w, negative, total, noise, wv = np.sum([(s.w, s.negative_w, s.wp, s.wwv, s.wv) for s, _ in parts], axis=0)
    half = Z90 * np.sqrt(noise + calibration_sd(parts) ** 2 + spread * wv**2)
    return Estimate(*np.clip([total, total - half, total + half], negative, w - negative).tolist())


def with_labels(
    sample: ScoredRows,
    every: Iterable[ScoredRows],
    count: int,
    priors: Sequence[Prior],
    classes: Iterable[Sequence[int]] = (),
) -> Floats:
    """An `Estimate` for each of `count` groups and each column, or NaN for a column that has no labels.

    A labelled report counts as its label, and another by its probability under its group's shift. `every` includes the
    sample. `classes` are the columns of each variable that has classes, whose totals must add up.
    """
    ratios, overdispersions = np.ones((count, len(priors), len(LEVELS))), np.full(len(priors), np.nan)
    for at, prior in enumerate(priors):
        if (rows := ~np.isnan(sample.p[:, at] + sample.y[:, at]) & (sample.w != 0)).any():
            shifts, overdispersions[at] = shift_quantiles(
                sample.groups[rows], sample.p[rows, at], sample.y[rows, at], abs(sample.w[rows]), count, prior
            )
            ratios[:, at] = np.exp(shifts)
    means, variances = np.zeros_like(ratios), np.zeros_like(ratios)
    known, unshifted, least, most = sums = np.zeros((4, count, len(priors)))
    for each in every:
        p, w = np.where(np.isnan(each.y), each.p, np.nan), each.w[:, None]
        add_shifted_sums(each.groups, each.w, p, ratios, means, variances)
        members = sparse.csr_array((np.ones(len(p)), (each.groups, np.arange(len(p)))), shape=(count, len(p)))
        terms = (
            w * each.y * ~np.isnan(each.p),
            w * p,
            np.minimum(w, 0) * ~np.isnan(p),
            np.maximum(w, 0) * ~np.isnan(p),
        )
        sums += [members @ np.nan_to_num(term) for term in terms]
    variances *= np.nan_to_num(overdispersions, nan=1)[:, None]
    doubt = variances.mean(axis=2) + means.var(axis=2)
    for columns in map(list, classes):  # each class was shifted alone, so the least certain make up the difference
        excess = (means[:, columns].mean(axis=2) - unshifted[:, columns]).sum(axis=1, keepdims=True)
        shares = doubt[:, columns] / np.maximum(doubt[:, columns].sum(axis=1, keepdims=True), 1e-300)
        means[:, columns] -= (excess * shares)[..., None]
    total, sds = means.mean(axis=2), np.sqrt(variances)
    low, high = np.minimum(_quantile(means, sds, 0.05), total), np.maximum(_quantile(means, sds, 0.95), total)
    estimates = np.stack([known + each.clip(least, most) for each in (total, low, high)], axis=-1)
    return np.where(np.isnan(overdispersions)[:, None], np.nan, estimates)


def _quantile(means: Floats, sds: Floats, level: float) -> Floats:
    """Of an even mixture of normals, along the last axis. It lies among their own."""
    own = means + ndtri(level) * sds
    low, high, sds = own.min(axis=-1), own.max(axis=-1), np.maximum(sds, 1e-300)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        below = ndtr((middle[..., None] - means) / sds).mean(axis=-1) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.asarray((low + high) / 2)
