"""One variable's calibration, as it is stored and applied."""

import numpy as np
from pydantic import Field

from calibrant_kernels.arrays import Floats
from calibrant_kernels.cord import cord
from calibrant_models.calibration.certainty import Limits
from calibrant_models.calibration.intervals import Interval
from calibrant_models.calibration.maps import Map
from calibrant_models.stored import FloatArray, Stored

CORD_MARGIN = 1e-6  # the top class still wins after a trip through float32


class Calibration(Stored):
    map: Map = Field(discriminator="method")
    eta: float | None  # CORD's scalar; None where CORD is off
    limits: Limits | None = None  # None for a method that was asked for by name
    interval: Interval | None  # binary variables only
    shared_error: FloatArray
    rows: int
    comparison: dict[str, float]  # the cross-validated log loss of each method tried
    notes: tuple[str, ...]

    def apply(self, logits: Floats) -> Floats:
        z = np.ascontiguousarray(logits, np.float64)
        q = self.map.apply(z)
        return self.limited(q if self.eta is None else cord(z, q, self.eta, CORD_MARGIN))

    def limited(self, p: Floats) -> Floats:
        return p if self.limits is None else self.limits.apply(p)
