"""What every backend offers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.batching import by_length, pad, rounded_up
from calibrant_models.encoders.weights import Architecture
from calibrant_models.errors import UserError


class BackendUnavailable(UserError):
    """This machine lacks the backend's hardware or libraries."""


class Backend(Protocol):
    name: str
    precision: str
    architecture: Architecture
    token_budget: int
    width_step: int
    max_rows: int

    def run(self, batches: Sequence[tuple[Ints, Ints]]) -> list[Floats]:
        """The float32 pooled embeddings of each (ids, mask) batch. Safe to call from several threads."""
        ...


def embed(backend: Backend, ids: Sequence[Ints]) -> Floats:
    """One embedding a row, in the order given; zeros for rows without tokens."""
    lengths = np.array([len(row) for row in ids], np.int64)
    present, widths = (
        np.flatnonzero(lengths),
        rounded_up(lengths, backend.width_step, backend.architecture.max_position_embeddings),
    )
    groups = [present[rows] for rows in by_length(widths[present], backend.token_budget, backend.max_rows)]
    embeddings = np.zeros((len(ids), backend.architecture.hidden_size), np.float32)
    results = backend.run([pad([ids[row] for row in rows], widths[rows[0]]) for rows in groups])
    for rows, result in zip(groups, results, strict=True):
        embeddings[rows] = result
    if not np.isfinite(embeddings).all():
        raise FloatingPointError(f"the {backend.name} backend gave an embedding that is not finite")
    return embeddings
