"""Keeping probabilities from being surer than their calibration rows support.

A map is fitted to the bulk of the rows, and runs on into tails where they can show nothing: a hundred right answers
do not support 0.9999. So the surest answers are made to promise at least the errors that they showed.
"""

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.maps import limit_certainty
from calibrant_models.outcomes import both_sides, possible_classes
from calibrant_models.stored import FloatArray, Stored

NEAR_CERTAIN = 0.01  # answers with less doubt than this are always judged together
UNSEEN_ERRORS = 0.5  # Jeffreys' prior
MOST_DOUBT = 0.4  # so that the answer still leads
STEPS = 200


class Limits(Stored):
    doubts: FloatArray  # the least chance of error: of "no" and of "yes", or one for any top class
    floor: float  # the least probability of any class

    def apply(self, p: Floats) -> Floats:
        return limit_certainty(p, self.doubts, self.floor)


def fit_limits(p: Floats, codes: Ints, w: Floats) -> Limits:
    """`w` sums to the effective rows."""
    full = both_sides(p)
    answers, possible = full.argmax(axis=1), possible_classes(codes, full.shape[1])
    doubt, wrong = 1 - full.max(axis=1), ~possible[np.arange(len(p)), answers]
    sides = [answers == 0, answers == 1] if p.shape[1] == 1 else [np.ones(len(p), bool)]
    doubts = [_least_doubt(doubt[rows], wrong[rows], w[rows]) for rows in sides]
    return Limits(doubts=np.array(doubts), floor=0 if p.shape[1] == 1 else UNSEEN_ERRORS / (w.sum() + 1) / p.shape[1])


def _least_doubt(doubt: Floats, wrong: Floats, w: Floats) -> float:
    """The least that lets the answers at or below it promise the errors that they made, and half a one more."""
    for least in np.geomspace(UNSEEN_ERRORS / (w.sum() + 1 / MOST_DOUBT), MOST_DOUBT, STEPS):
        surest = w * (doubt <= max(least, NEAR_CERTAIN))
        if surest @ np.maximum(doubt, least) + least >= surest @ wrong + UNSEEN_ERRORS:
            return float(least)
    return MOST_DOUBT
