"""What every backend offers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.batching import by_length, pad
from calibrant_models.errors import UserError


class BackendUnavailable(UserError):
    """This machine lacks the backend's hardware or libraries."""


class Backend(Protocol):
    name: str
    precision: str
    hidden_size: int
    token_budget: int
    max_rows: int

    def run(self, batches: Sequence[tuple[Ints, Ints]]) -> list[Floats]:
        """The float32 pooled embeddings of each (ids, mask) batch. Safe to call from several threads."""
        ...


def embed(backend: Backend, ids: Sequence[Ints]) -> Floats:
    """One embedding a row, in the order given; zeros for rows without tokens."""
    lengths = np.array([len(row) for row in ids], np.int64)
    present = np.flatnonzero(lengths)
    groups = [present[rows] for rows in by_length(lengths[present], backend.token_budget, backend.max_rows)]
    embeddings = np.zeros((len(ids), backend.hidden_size), np.float32)
    results = backend.run([pad([ids[row] for row in rows]) for rows in groups])
    for rows, result in zip(groups, results, strict=True):
        embeddings[rows] = result
    if not np.isfinite(embeddings).all():
        raise FloatingPointError(f"the {backend.name} backend gave an embedding that is not finite")
    return embeddings
