"""Which reports to label: by a model's scores or, before there are any, by the schema's words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrant.analysis.review.pool import Pool, Pretrained
from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.schema import Schema

SHORTLIST = 4  # candidates for each report that a criterion will get
RARE = 0.1  # a class with less than this share of the reports


@dataclass(frozen=True)
class Criterion:
    """A reason to label reports, and how well each report serves it."""

    reason: str
    merit: Floats


def criteria_from_scores(name: str, p: Floats) -> list[Criterion]:
    """The reports of which the model is least sure and, for rare classes, those likely to be examples.

    Rows of NaN have no scores, and come last.
    """
    if np.isnan(p).all():
        return []
    share = np.nanmean(p, axis=0)
    if p.shape[1] == 1:
        # A rare variable's informative reports are its likeliest ones, which may all be below 0.5.
        reason = f"may be rare {name}" if share[0] < RARE else f"uncertain {name}"
        return [Criterion(reason, -abs(p[:, 0] - 0.5))]
    top_two = np.partition(p, -2, axis=1)[:, -2:]
    criteria = [Criterion(f"uncertain {name}", top_two[:, 0] - top_two[:, 1])]
    if len(rare := np.flatnonzero(share < RARE / 2)):
        lift = p[:, rare] * (1 - p[:, rare]) / np.sqrt(share[rare] + 1e-12)
        criteria.append(Criterion(f"may be a rare class of {name}", lift.max(axis=1)))
    return criteria


def criteria_from_descriptions(
    schema: Schema, name: str, pool: Pool, embeddings: Floats, encoder: Pretrained
) -> Iterator[Criterion]:
    variable, hits = schema.variables[name], pool.keyword_hits[:, list(schema.variables).index(name)]
    for topic in variable.classes or [variable.description or name]:
        [query] = encoder.encode([variable.class_descriptions.get(topic, topic.replace("_", " "))]).embeddings
        blocks = (block.astype(np.float32) for block in np.array_split(embeddings, len(hits) // 8192 + 1))
        likeness = np.concatenate([b @ query / np.maximum(np.linalg.norm(b, axis=1), 1e-9) for b in blocks])
        reason = f"may be {name}" if variable.binary else f"may be {name}: {topic}"
        yield Criterion(reason, likeness / (float(np.linalg.norm(query)) or 1.0) + hits)


def choose(criteria: list[Criterion], embeddings: Floats, candidates: Ints, budget: int) -> dict[int, str]:
    """Rows with their reasons: for each criterion in turn, one that serves it and is unlike those already taken."""
    budget = min(budget, len(candidates))
    ranked = [candidates[np.argsort(-criterion.merit[candidates], kind="stable")] for criterion in criteria]
    centre = embeddings[candidates[:: len(candidates) // 5000 + 1]].mean(axis=0, dtype=np.float32) if budget else 0
    reach = SHORTLIST * (budget // len(criteria) + 1)
    chosen: dict[int, str] = {}
    while len(chosen) < budget:
        pool = np.unique(np.concatenate([rows[:reach] for rows in ranked]))
        unit = embeddings[pool] - centre
        unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-9)
        taken = np.isin(pool, list(chosen))
        likeness = (unit @ unit[taken].T).max(axis=1, initial=0)
        shortlists = [np.searchsorted(pool, rows[:reach]) for rows in ranked]
        while len(chosen) < budget:
            turn = len(chosen) % len(criteria)
            shortlist = shortlists[turn]
            if taken[shortlist].all():  # the other criteria have had them
                break
            # A report's place on the shortlist is traded against its likeness to any that is already taken.
            cost = np.where(taken[shortlist], np.inf, np.linspace(0, 1, len(shortlist)) + likeness[shortlist])
            best = shortlist[cost.argmin()]
            chosen[int(pool[best])], taken[best] = criteria[turn].reason, True
            likeness = np.maximum(likeness, unit @ unit[best])
        reach *= 2
    return chosen
