"""Forecasts against outcomes, bin by bin. Offline evaluation and the monitor both measure with this."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_kernels.bins import binned_sums
from calibrant_models.errors import UserError
from calibrant_models.outcomes import named_classes

Strategy = Literal["uniform", "quantile"]
Z90 = 1.6448536269514722


@dataclass(frozen=True)
class Reliability:
    """One entry for each bin that has weight. `low` and `high` bound the observed rate at 90%."""

    count: Floats
    forecast: Floats
    observed: Floats
    low: Floats
    high: Floats
    mass: Floats  # of the weights
    effective: Floats  # rows, given the weights
    ece: float
    mce: float
    noise_floor: float  # the ECE that perfectly calibrated forecasts like these would show

    def pooled(self, least: int = 20) -> "Reliability":
        """To look at: a bin of a few rows shows only luck, so each is joined to the next until it has enough."""
        starts, held = [0], 0.0
        for at, count in enumerate(self.count):
            if held >= least and self.count[at:].sum() >= least:
                starts, held = [*starts, at], 0.0
            held += count
        counts, mass = np.add.reduceat(self.count, starts), np.add.reduceat(self.mass, starts)
        forecast, observed = (
            np.add.reduceat(self.mass * each, starts) / mass for each in (self.forecast, self.observed)
        )
        effective = mass**2 / np.add.reduceat(self.mass**2 / self.effective, starts)
        gap = float(abs(forecast - observed).max())
        return Reliability(
            counts, forecast, observed, *wilson(observed, effective), mass, effective, self.ece, gap, self.noise_floor
        )


def reliability(p: Floats, hit: Floats, w: Floats, bins: int = 15, strategy: Strategy = "uniform") -> Reliability:
    if bins < 1 or strategy not in ("uniform", "quantile"):
        raise UserError(f"bins = {bins} must be 1 or more, and strategy = {strategy!r} uniform or quantile.")
    p, hit, w = (np.ascontiguousarray(part, np.float64) for part in (p, hit, w))
    edges = np.arange(1, bins) / bins
    if strategy == "quantile":
        edges = np.quantile(p, edges, weights=w, method="inverted_cdf")
    sums = binned_sums(p, hit, w, edges)
    count, mass, mass_squared, expected, seen, variance = sums[:, sums[1] > 0]
    # The mean absolute error of a count: normal where it is large, twice its mean where it is rare.
    noise = np.minimum(np.sqrt(2 / math.pi * variance), 2 * np.minimum(expected, mass - expected))
    return Reliability(
        count,
        expected / mass,
        seen / mass,
        *wilson(seen / mass, mass**2 / mass_squared),
        mass=mass,
        effective=mass**2 / mass_squared,
        ece=float(abs(expected - seen).sum() / mass.sum()),
        mce=float((abs(expected - seen) / mass).max()),
        noise_floor=float(noise.sum() / mass.sum()),
    )


def top_label(p: Floats, codes: Ints, feedback: Bools | None = None) -> tuple[Floats, Floats]:
    """The forecast that ECE judges, and whether it came true: the positive class, or the top one.

    In the rows that are `feedback`, it is the class that their code names as right or as ruled out.
    """
    if p.shape[1] == 1:
        return p[:, 0], codes.astype(np.float64)
    judged = p.argmax(axis=1) if feedback is None else np.where(feedback, named_classes(codes), p.argmax(axis=1))
    return p[np.arange(len(p)), judged], (judged == codes).astype(np.float64)


def wilson(rate: Floats, n: Floats, z: float = Z90) -> tuple[Floats, Floats]:
    """Wilson's interval for a proportion, by default at 90%."""
    rate, pull = np.clip(rate, 0, 1), z**2 / n
    centre = (rate + pull / 2) / (1 + pull)
    half = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - half, 0, rate), np.clip(centre + half, rate, 1)


def effective_rows(w: Floats) -> float:
    """Kish's effective sample size."""
    return float(w.sum() ** 2 / (w**2).sum())
