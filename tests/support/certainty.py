"""Whether near-certain answers keep their promise."""

import numpy as np
from scipy.stats import poisson

from calibrant_models.outcomes import both_sides


def near_certain(p, y):
    """Among the answers above 0.99, a binary "no" included: their number, the errors promised, and those made."""
    p = both_sides(p[y >= 0])
    sure = p.max(axis=1) > 0.99
    return np.array([sure.sum(), (1 - p.max(axis=1))[sure].sum(), (p.argmax(axis=1) != y[y >= 0])[sure].sum()])


def most_errors(promised):
    return int(poisson.ppf(0.99, promised))
