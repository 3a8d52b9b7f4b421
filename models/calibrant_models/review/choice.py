"""Which reports to label: for each variable in turn, one that is informative and unlike those already taken."""

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.review.wants import Want

SHORTLIST = 4  # candidates for each report that a want will get


def choose(wants: list[Want], embeddings: Floats, candidates: Ints, budget: int) -> dict[int, str]:
    """Rows, each with the reason for which it was taken."""
    budget = min(budget, len(candidates))
    ranked = [candidates[np.argsort(-want.merit[candidates], kind="stable")] for want in wants]
    centre = embeddings[candidates[:: len(candidates) // 5000 + 1]].mean(axis=0, dtype=np.float32) if budget else 0
    reach = SHORTLIST * (budget // len(wants) + 1)
    chosen: dict[int, str] = {}
    while len(chosen) < budget:
        pool = np.unique(np.concatenate([rows[:reach] for rows in ranked]))
        unit = embeddings[pool] - centre
        unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-9)
        taken = np.isin(pool, list(chosen))
        likeness = (unit @ unit[taken].T).max(axis=1, initial=0)
        shortlists = [np.searchsorted(pool, rows[:reach]) for rows in ranked]
        while len(chosen) < budget:
            turn = len(chosen) % len(wants)
            shortlist = shortlists[turn]
            if taken[shortlist].all():  # the other wants have had them
                break
            # A report's place on the shortlist is traded against its likeness to any that is already taken.
            cost = np.where(taken[shortlist], np.inf, np.linspace(0, 1, len(shortlist)) + likeness[shortlist])
            best = shortlist[cost.argmin()]
            chosen[int(pool[best])], taken[best] = wants[turn].reason, True
            likeness = np.maximum(likeness, unit @ unit[best])
        reach *= 2
    return chosen
