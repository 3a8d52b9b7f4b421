"""Fitted maps from a variable's logits (rows × 1 if binary, else rows × K) to its probabilities."""

from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_kernels.maps import affine_probabilities, class_log_odds, lookup
from calibrant_models.stored import FloatArray, IntArray, Stored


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
