"""How far groups of reports, such as sites, differ beyond what their scores say.

Each group is taken to have its own shift in log odds, drawn around 0. The spread is that shift's variance.
"""

import numpy as np
from scipy.special import softmax

from calibrant_kernels.arrays import Bools, Floats, Ints

ASSUMED_SPREAD = 0.4**2  # where none was measured; about that of crash reports by site and year
SPREADS = np.r_[0, np.geomspace(0.02, 2, 60)] ** 2
PRIOR_SD = 0.5  # of a half-normal prior on the shifts' standard deviation


def group_spread(p: Floats, hits: Floats, known: Bools, w: Floats, groups: Ints) -> Floats:
    """For each column of held-out probabilities, the posterior mean of the spread."""
    variance, weight = p * (1 - p), w[:, None] * known
    residual, sensitivity, noise = (
        np.array([np.bincount(groups, column) for column in terms.T])
        for terms in (weight * (hits - p), weight * variance, weight**2 * variance)
    )
    # A group that expects under one event is far from normal, and a single event there would count for too much.
    noise += np.mean(w**2) / 4
    total = noise + SPREADS[:, None, None] * sensitivity**2
    likelihood = -(np.log(total) + residual**2 / total).sum(axis=2) / 2
    prior = np.log(np.gradient(np.sqrt(SPREADS))) - SPREADS / PRIOR_SD**2 / 2
    return np.asarray(SPREADS @ softmax(likelihood + prior[:, None], axis=0))
