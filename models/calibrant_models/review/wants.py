"""The reasons to label a report: from a bundle's scores or, before there is one, from the schema's words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_models.encoders.backend import Backend, embed
from calibrant_models.encoders.text import TextReader
from calibrant_models.review.pool import Pool
from calibrant_models.schema import Schema

RARE = 0.1  # a class with less than this share of the reports


@dataclass(frozen=True)
class Want:
    """A reason to label reports, and how well each report serves it."""

    reason: str
    merit: Floats


def wants_from_scores(name: str, p: Floats) -> list[Want]:
    """The reports of which the model is least sure and, for rare classes, those likely to be examples."""
    if p.shape[1] == 1:
        # A rare variable's informative reports are its likeliest ones, which may all be below 0.5.
        reason = f"may be rare {name}" if p.mean() < RARE else f"uncertain {name}"
        return [Want(reason, -abs(p[:, 0] - 0.5))]
    top_two = np.partition(p, -2, axis=1)[:, -2:]
    wants = [Want(f"uncertain {name}", top_two[:, 0] - top_two[:, 1])]
    if len(rare := np.flatnonzero(p.mean(axis=0) < RARE / 2)):
        lift = p[:, rare] * (1 - p[:, rare]) / np.sqrt(p[:, rare].mean(axis=0))
        wants.append(Want(f"may be a rare class of {name}", lift.max(axis=1)))
    return wants


def wants_from_descriptions(schema: Schema, pool: Pool, reader: TextReader, encoder: Backend) -> Iterator[Want]:
    for hits, (name, variable) in zip(pool.keyword_hits.T, schema.variables.items(), strict=True):
        for topic in variable.classes or [variable.description or name]:
            [query] = embed(encoder, reader.read([topic.replace("_", " ")]).ids)
            blocks = (block.astype(np.float32) for block in np.array_split(pool.embeddings, len(hits) // 8192 + 1))
            likeness = np.concatenate([b @ query / np.maximum(np.linalg.norm(b, axis=1), 1e-9) for b in blocks])
            reason = f"may be {name}" if variable.binary else f"may be {name}: {topic}"
            yield Want(reason, likeness / (float(np.linalg.norm(query)) or 1.0) + hits)
