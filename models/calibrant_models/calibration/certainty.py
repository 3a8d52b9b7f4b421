"""Keeping probabilities from being surer than their calibration rows support.

A map is fitted to the bulk of the rows, and runs on into tails where they can show nothing: a hundred right answers
do not support 0.9999. So the surest answers are made to promise at least the errors that they showed.
"""

import numpy as np
from scipy.optimize import brentq

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.maps import limit_binary, limit_classes
from calibrant_models.outcomes import both_sides, possible_classes
from calibrant_models.stored import FloatArray, Stored

NEAR_CERTAIN = 0.01  # answers with less doubt than this are always judged together
ORDINARY_DOUBT = 0.02  # above it the map has rows of its own, and is overruled only by more errors than luck explains
UNSEEN_ERRORS = 0.5  # Jeffreys' prior
MOST_DOUBT = 0.4  # so that the answer still leads
MOST_SHIFT = 1.0
STEPS = 200


class BinaryLimits(Stored):
    doubt_of_no: float  # the least chance that such an answer is wrong
    doubt_of_yes: float
    shift: float  # in log odds; it takes back from the other rows what the limits add to the total

    def apply(self, p: Floats) -> Floats:
        return limit_binary(p, self.doubt_of_no, self.doubt_of_yes, self.shift)


class ClassLimits(Stored):
    doubt: float  # the least chance that the top class is wrong
    prevalence: FloatArray
    floor: float  # the least probability of any class

    def apply(self, p: Floats) -> Floats:
        return limit_classes(p, self.doubt, self.prevalence, self.floor)


Limits = BinaryLimits | ClassLimits


def fit_limits(p: Floats, codes: Ints, w: Floats) -> Limits:
    """`w` sums to the effective rows."""
    full, classes = both_sides(p), p.shape[1]
    answers, possible = full.argmax(axis=1), possible_classes(codes, full.shape[1])
    doubt, wrong = 1 - full.max(axis=1), ~possible[np.arange(len(p)), answers]
    if classes > 1:
        prevalence = (w @ p + UNSEEN_ERRORS) / (w.sum() + UNSEEN_ERRORS * classes)
        floor = UNSEEN_ERRORS / (w.sum() + 1) / classes
        return ClassLimits(doubt=_least_doubt(doubt, wrong, w), prevalence=prevalence, floor=floor)
    no, yes = (_least_doubt(doubt[rows], wrong[rows], w[rows]) for rows in (answers == 0, answers == 1))

    def imbalance(shift: float) -> float:
        """With a unit prior on the shift, for rows that are all too sure to be moved by one."""
        return float(w @ (limit_binary(p, no, yes, shift) - p)[:, 0] + shift)

    ends = [end for end in (-MOST_SHIFT, MOST_SHIFT) if imbalance(end) * end <= 0]
    shift = ends[0] if ends else brentq(imbalance, -MOST_SHIFT, MOST_SHIFT)
    return BinaryLimits(doubt_of_no=no, doubt_of_yes=yes, shift=shift)


def _least_doubt(doubt: Floats, wrong: Floats, w: Floats) -> float:
    """The least that lets the answers at or below it promise the errors that they made, and half a one more."""
    for least in np.geomspace(UNSEEN_ERRORS / (w.sum() + 1 / MOST_DOUBT), MOST_DOUBT, STEPS):
        surest = w * (doubt <= max(least, NEAR_CERTAIN))
        promised = surest @ np.maximum(doubt, least) + least
        luck = 2 * np.sqrt(promised) if least > ORDINARY_DOUBT else 0
        if promised >= max(float(surest @ wrong - luck), 0.0) + UNSEEN_ERRORS:
            return float(least)
    return MOST_DOUBT
