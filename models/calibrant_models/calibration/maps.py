"""Fitted maps from a variable's logits (rows × 1 if binary, else rows × K) to its probabilities, as they are stored."""

from typing import Literal

import numpy as np
from pydantic import Field

from calibrant_kernels.arrays import Floats
from calibrant_kernels.cord import cord
from calibrant_kernels.maps import affine_probabilities, class_log_odds, lookup
from calibrant_models.calibration.certainty import Limits
from calibrant_models.calibration.intervals import Interval
from calibrant_models.stored import FloatArray, IntArray, Stored

CORD_MARGIN = 1e-6  # the top class still wins after a trip through float32


class AffineMap(Stored):
    method: Literal["identity", "temperature", "platt", "vector"]
    slope: FloatArray
    shift: FloatArray

    def apply(self, z: Floats) -> Floats:
        return affine_probabilities(z, self.slope, self.shift)


class IsotonicMap(Stored):
    """Each class's knots, end to end; class j has those from starts[j] to starts[j + 1]."""

    method: Literal["isotonic"] = "isotonic"
    starts: IntArray
    knots: FloatArray
    values: FloatArray

    def apply(self, z: Floats) -> Floats:
        if z.shape[1] == 1:
            return lookup(z, self.starts, self.knots, self.values)
        p = lookup(class_log_odds(z), self.starts, self.knots, self.values)
        return np.asarray(p / p.sum(axis=1, keepdims=True))


Map = AffineMap | IsotonicMap


def uncalibrated(z: Floats) -> Floats:
    """The model's own probabilities."""
    width = z.shape[1]
    return affine_probabilities(np.ascontiguousarray(z, np.float64), np.ones(width), np.zeros(width))


class FullMap(Stored):
    """All that turns a variable's logits into its probabilities."""

    map: Map = Field(discriminator="method")
    eta: float | None  # CORD's scalar; None where CORD is off
    limits: Limits | None = None  # None for a method that was asked for by name

    def apply(self, logits: Floats) -> Floats:
        z = np.ascontiguousarray(logits, np.float64)
        q = self.map.apply(z)
        return self.limited(q if self.eta is None else cord(z, q, self.eta, CORD_MARGIN))

    def limited(self, p: Floats) -> Floats:
        return p if self.limits is None else self.limits.apply(p)


class Calibration(FullMap):
    """With what was learnt in fitting it."""

    interval: Interval | None  # binary variables only
    shared_error: FloatArray
    rows: int
    comparison: dict[str, float]  # the cross-validated log loss of each method tried
    notes: tuple[str, ...]
