"""Auto-coding: accepting the answers above a threshold, and sending the rest to people."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.reliability import effective_rows
from calibrant_models.outcomes import BINARY_CLASSES, both_sides
from calibrant_models.policy import Rule

ANY_CLASS = "any"
# To hold with 95% confidence on the next sample, whose luck is as large as this one's, takes √2 times the margin.
DOUBT = float(stats.norm.sf(np.sqrt(2) * stats.norm.ppf(0.95)))
STEPS = 40


@dataclass(frozen=True)
class Point:
    threshold: float  # the least probability of the answer
    accepted: float  # as a share of all reports
    precision: float  # of those accepted, in this sample
    precision_low: float  # what it holds to
    missed: float | None  # for no: the share of the true cases that it accepts as no


@dataclass(frozen=True)
class Acceptance:
    chosen: Point | None  # None where no threshold reaches the goal
    curve: list[Point]


def auto_coding(p: Floats, y: Ints, w: Floats, precision: float) -> dict[str, Acceptance]:
    """A binary variable's yes and no are judged apart, or the many easy noes would cover for the yeses."""
    answers, sureness = both_sides(p).argmax(axis=1), both_sides(p).max(axis=1)
    cases = float(np.average(y == 1, weights=w))
    sides = {ANY_CLASS: answers >= 0} if p.shape[1] > 1 else {BINARY_CLASSES[code]: answers == code for code in (1, 0)}
    return {
        side: _acceptance(
            sureness[rows], (answers == y)[rows], w[rows] / w.sum(), precision, cases if side == "no" else None
        )
        for side, rows in sides.items()
    }


def as_rule(sides: dict[str, Acceptance]) -> Rule | None:
    thresholds = {side: each.chosen.threshold for side, each in sides.items() if each.chosen}
    return Rule(min_probability=thresholds.get(ANY_CLASS, thresholds)) if thresholds else None


def _acceptance(sureness: Floats, right: Bools, shares: Floats, goal: float, cases: float | None) -> Acceptance:
    if not len(sureness):
        return Acceptance(None, [])
    levels = np.quantile(sureness, np.arange(STEPS) / STEPS, method="lower")
    curve = []
    for threshold in np.unique(np.floor(levels * 1e4) / 1e4):
        rows = sureness >= threshold
        n, precision = effective_rows(shares[rows]), float(np.average(right[rows], weights=shares[rows]))
        low = stats.beta.ppf(DOUBT, n * precision, n * (1 - precision) + 1) if precision else 0  # Clopper and Pearson
        missed = None if cases is None else float(shares[rows & ~right].sum() / (cases or 1))
        curve.append(Point(float(threshold), float(shares[rows].sum()), precision, float(low), missed))
    return Acceptance(next((point for point in curve if point.precision_low >= goal), None), curve)
