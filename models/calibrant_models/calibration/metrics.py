"""Calibration metrics for any model's probabilities.

`p` is (n,) for a binary variable or (n, K) for a multiclass one, and `y` holds class numbers from 0.

>>> round(ece([0.92, 1.0], [1, 0], bins=10), 2)
0.46
"""

import numpy as np
from numpy.typing import ArrayLike

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.checks import check_labels, check_probabilities, check_scores, check_weights
from calibrant_models.calibration.reliability import Reliability, Strategy, reliability, top_label
from calibrant_models.errors import UserError
from calibrant_models.outcomes import indicators, label_losses


def ece(
    p: ArrayLike,
    y: ArrayLike,
    bins: int = 15,
    *,
    strategy: Strategy = "uniform",
    sample_weight: ArrayLike | None = None,
) -> float:
    """Expected calibration error: of the positive class if binary, else of the top label.

    Bins are right-closed, of equal width or, with strategy="quantile", of equal mass.
    """
    return _binned(p, y, bins, strategy, sample_weight).ece


def mce(
    p: ArrayLike,
    y: ArrayLike,
    bins: int = 15,
    *,
    strategy: Strategy = "uniform",
    sample_weight: ArrayLike | None = None,
) -> float:
    """The largest gap between forecast and outcome in any of ECE's bins."""
    return _binned(p, y, bins, strategy, sample_weight).mce


def ece_noise_floor(
    p: ArrayLike, bins: int = 15, *, strategy: Strategy = "uniform", sample_weight: ArrayLike | None = None
) -> float:
    """The ECE to expect from these forecasts if they were perfectly calibrated."""
    return _binned(p, np.zeros(np.shape(p)[:1]), bins, strategy, sample_weight).noise_floor


def classwise_ece(p: ArrayLike, y: ArrayLike, bins: int = 15, *, sample_weight: ArrayLike | None = None) -> float:
    """The mean over classes of each one's ECE against the rest."""
    q, labels, w = _checked(p, y, sample_weight)
    hits = indicators(labels, q.shape[1]).astype(np.float64)
    return float(np.mean([reliability(q[:, k], hits[:, k], w, bins).ece for k in range(q.shape[1])]))


def brier(p: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Mean squared error, summed over the classes if multiclass."""
    q, labels, w = _checked(p, y, sample_weight)
    return float(np.average(((q - indicators(labels, q.shape[1])) ** 2).sum(axis=1), weights=w))


def log_loss(p: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """In nats. A true class given probability 0 counts as given 1e-300."""
    q, labels, w = _checked(p, y, sample_weight)
    return float(np.average(label_losses(q, labels), weights=w))


def tpcr(before: ArrayLike, after: ArrayLike) -> float:
    """The share of rows whose top class changed. Multiclass rows may be logits; binary ones are cut at 0.5."""
    if np.shape(before) != np.shape(after):
        raise UserError(f"before has shape {np.shape(before)} and after {np.shape(after)}. They must match.")
    if np.ndim(before) == 2 and np.shape(before)[1] > 1:
        changed = check_scores(before, "before").argmax(axis=1) != check_scores(after, "after").argmax(axis=1)
    else:
        changed = (check_probabilities(before, "before") > 0.5) != (check_probabilities(after, "after") > 0.5)
    return float(np.mean(changed))


def net_benefit(p: ArrayLike, y: ArrayLike, thresholds: ArrayLike, *, sample_weight: ArrayLike | None = None) -> Floats:
    """TP/n − (FP/n)·t/(1 − t) when flagging p ≥ t, for each threshold t (Vickers and Elkin's decision curve)."""
    q, labels, w = _checked(p, y, sample_weight)
    t = check_probabilities(np.atleast_1d(thresholds), "thresholds")[:, 0]
    if q.shape[1] > 1 or (t == 1).any():
        raise UserError(f"net_benefit takes binary p, not shape {np.shape(p)}, and thresholds below 1, not {t.max()}.")
    flagged = [w * (q[:, 0] >= cut) for cut in t]
    true, false = (np.array([f[labels == side].sum() for f in flagged]) / w.sum() for side in (1, 0))
    return np.asarray(true - false * t / (1 - t))


def _checked(p: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None) -> tuple[Floats, Ints, Floats]:
    q = check_probabilities(p, "p")
    return q, check_labels(y, q), check_weights(sample_weight, q)


def _binned(p: ArrayLike, y: ArrayLike, bins: int, strategy: Strategy, weights: ArrayLike | None) -> Reliability:
    q, labels, w = _checked(p, y, weights)
    return reliability(*top_label(q, labels), w, bins, strategy)
