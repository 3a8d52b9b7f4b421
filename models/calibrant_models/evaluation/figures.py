"""The quality of one variable's probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logit
from sklearn.metrics import average_precision_score, roc_auc_score

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration import metrics
from calibrant_models.calibration.fitters import fit_logistic
from calibrant_models.calibration.reliability import Z90, Reliability, reliability, top_label
from calibrant_models.outcomes import both_sides


@dataclass(frozen=True)
class Figures:
    """Ranking figures are macro means over the classes present; they are None where only one is."""

    n: int
    ece: float
    ece_noise_floor: float
    classwise_ece: float
    mce: float
    brier: float
    log_loss: float
    accuracy: float
    auc: float | None
    average_precision: float | None
    calibration_slope: float | None
    calibration_intercept: float | None
    mean_forecast: float  # of the positive class, or of the top one
    observed_rate: float
    reliability: Reliability


def measure(p: Floats, y: Ints, w: Floats) -> Figures:
    forecast, hit = top_label(p, y)
    binned, full = reliability(forecast, hit, w), both_sides(p)
    slope, intercept = fit_logistic(logit(forecast), hit, w) if 0 < hit.mean() < 1 else (None, None)
    return Figures(
        n=len(y),
        ece=binned.ece,
        ece_noise_floor=binned.noise_floor,
        classwise_ece=metrics.classwise_ece(p, y, sample_weight=w),
        mce=binned.mce,
        brier=metrics.brier(p, y, sample_weight=w),
        log_loss=metrics.log_loss(p, y, sample_weight=w),
        accuracy=float(np.average(full.argmax(axis=1) == y, weights=w)),
        auc=macro_auc(p, y, w),
        average_precision=_over_classes(average_precision_score, p, y, w),
        calibration_slope=slope,
        calibration_intercept=intercept,
        mean_forecast=float(np.average(forecast, weights=w)),
        observed_rate=float(np.average(hit, weights=w)),
        reliability=binned,
    )


def macro_auc(p: Floats, y: Ints, w: Floats) -> float | None:
    return _over_classes(roc_auc_score, p, y, w)


def beats_chance(scores: Floats, y: Ints) -> bool:
    """Whether the macro AUC is above 0.5 with 95% confidence, by Mann and Whitney's test."""
    counts = np.bincount(y)
    if (auc := macro_auc(scores, y, np.ones(len(y)))) is None:
        return False
    counts = counts[1:] if scores.shape[1] == 1 else counts[counts > 0]
    deviation = np.sqrt(np.mean((len(y) + 1) / (12 * counts * (len(y) - counts))) / max(len(counts) - 1, 1))
    return bool(auc > 0.5 + Z90 * deviation)


def _over_classes(score: Callable[..., float], p: Floats, y: Ints, w: Floats) -> float | None:
    present = np.unique(y)
    ranked = [] if len(present) < 2 else [1] if p.shape[1] == 1 else present.tolist()
    return mean([score(y == k, both_sides(p)[:, k], sample_weight=w) for k in ranked])


def mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
