"""Checks on the arrays that users pass in. Each error names the offending value."""

import numpy as np
from numpy.typing import ArrayLike

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.errors import UserError

ROUNDING = 1e-6
ROW_SUM_ROUNDING = 0.01  # probabilities saved in float16, or to three decimals


def check_scores(scores: ArrayLike, name: str) -> Floats:
    """A float64 matrix; binary scores become one column."""
    matrix = _numbers(scores, name)
    if matrix.ndim not in (1, 2) or matrix.shape[1:] == (0,):
        raise UserError(f"{name} has shape {matrix.shape}. Give (n,) for binary or (n, K) for multiclass.")
    _refuse(~np.isfinite(matrix), matrix, name, "is not a finite number")
    return np.ascontiguousarray(matrix[:, None] if matrix.ndim == 1 else matrix)


def check_probabilities(scores: ArrayLike, name: str) -> Floats:
    p = check_scores(scores, name)
    shown = p[:, 0] if p.shape[1] == 1 else p
    _refuse((shown < -ROUNDING) | (shown > 1 + ROUNDING), shown, name, "is outside [0, 1]")
    if p.shape[1] > 1:
        sums = p.sum(axis=1)
        _refuse(abs(sums - 1) > ROW_SUM_ROUNDING, sums, f"the sum of {name}", "should be 1")
    return np.clip(p, 0, 1)


def check_labels(y: ArrayLike, scores: Floats) -> Ints:
    labels, classes = _one_a_row(y, "y", scores), max(scores.shape[1], 2)
    _refuse(~np.isin(labels, np.arange(classes)), labels, "y", f"is not a class from 0 to {classes - 1}")
    return labels.astype(np.int64)


def check_weights(sample_weight: ArrayLike | None, scores: Floats) -> Floats:
    if sample_weight is None:
        return np.ones(len(scores))
    weights = _one_a_row(sample_weight, "sample_weight", scores)
    _refuse(~np.isfinite(weights) | (weights < 0), weights, "sample_weight", "is not a weight of 0 or more")
    if not weights.any():
        raise UserError("Every sample_weight is 0. Give at least one row some weight.")
    return weights


def _one_a_row(values: ArrayLike, name: str, scores: Floats) -> Floats:
    vector = _numbers(values, name)
    if vector.shape != (len(scores),) or not len(scores):
        raise UserError(
            f"{name} has shape {vector.shape}, and the scores have {len(scores)} rows. "
            "Give one value a row, and at least one row."
        )
    return vector


def _numbers(values: ArrayLike, name: str) -> Floats:
    try:
        return np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be an array of numbers: {error}.") from None


def _refuse(bad: Bools, values: Floats, name: str, problem: str) -> None:
    if bad.any():
        at = np.argwhere(bad)[0]
        shown = "NaN" if np.isnan(values[tuple(at)]) else f"{values[tuple(at)]:.10g}"
        raise UserError(f"{name}{at.tolist()} = {shown} {problem}.")
