"""The Numba kernels against NumPy and scikit-learn, on 256 × 20 scores."""

import itertools

import numpy as np
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

from benchmarks.measuring import best_seconds
from benchmarks.output import show
from benchmarks.speed.targets import at_least
from calibrant_kernels.cord import cord
from calibrant_kernels.maps import lookup
from tests.support import twins

ROWS, CLASSES = 256, 20


def kernels(_):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (40, ROWS, CLASSES))  # taken in turn, or the branch predictor would learn the one batch
    yield from _lookup(logits, rng)
    yield _cord("after vector scaling", logits, 0.7 * logits + rng.normal(0, 0.3, (len(logits), 1, CLASSES)))
    yield _cord("where nearly every top class has changed", logits, rng.normal(0, 2, logits.shape))


def _lookup(logits, rng):
    z, batches = rng.normal(0, 2, (CLASSES, 5000)), itertools.cycle(logits)
    fits = [IsotonicRegression(out_of_bounds="clip").fit(row, rng.logistic(size=5000) < row) for row in z]
    curves = (
        np.cumsum([0, *(len(fit.X_thresholds_) for fit in fits)]),
        np.concatenate([fit.X_thresholds_ for fit in fits]),
        np.concatenate([fit.y_thresholds_ for fit in fits]),
    )
    ours, numpy, sklearn = best_seconds(
        lambda: lookup(next(batches), *curves),
        lambda: twins.lookup(next(batches), *curves),
        lambda: [fit.predict(column) for fit, column in zip(fits, next(batches).T, strict=True)],
    )
    show(["calibration lookup, µs", "NumPy", "scikit-learn"], [[ours * 1e6, numpy * 1e6, sklearn * 1e6]])
    yield at_least("calibration lookup, × scikit-learn", sklearn / ours, 12)
    yield at_least("calibration lookup, × NumPy", numpy / ours, 2)


def _cord(case, logits, calibrated_logits):
    batches = itertools.cycle(zip(logits, softmax(calibrated_logits, axis=2), strict=True))
    ours, numpy = best_seconds(lambda: cord(*next(batches), -0.1, 1e-6), lambda: twins.cord(*next(batches), -0.1, 1e-6))
    show([f"CORD {case}, µs", "NumPy"], [[ours * 1e6, numpy * 1e6]])
    return at_least(f"CORD {case}, × NumPy", numpy / ours, 3)
