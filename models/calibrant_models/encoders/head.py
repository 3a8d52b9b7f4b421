"""The matrix from embeddings to logits, and the region in which it was fitted.

It stands outside the graph, so a new head needs no new engine.
"""

from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_models.stored import FloatArray, Stored

SHRINKAGE = 0.1  # of the mean variance is added in every direction
MARGIN = 1.25  # beyond the oddest thousandth of held-out reports


@dataclass(frozen=True)
class Head:
    weight: Floats  # hidden × logits
    bias: Floats

    def logits(self, embeddings: Floats) -> Floats:
        # einsum, because a BLAS call would wake threads that then spin on the encoder's cores.
        weight = np.ascontiguousarray(self.weight.T, np.float32)
        return np.asarray(np.einsum("nh,kh->nk", embeddings, weight) + self.bias, np.float32)


class Extent(Stored):
    """Of a frozen encoder's embeddings. Outside it a linear head only extrapolates, and is sure of what it finds."""

    centre: FloatArray
    whitening: FloatArray
    limit: float  # on the squared Mahalanobis distance

    @classmethod
    def learn(cls, reports: Floats, sentences: Floats) -> "Extent":
        """Wide enough for held-out reports, and for nearly all of their sentences when those stand alone."""
        halves = (reports[::2], reports[1::2])
        held_out = np.concatenate([cls._around(one).distances(other) for one, other in (halves, halves[::-1])])
        whole = cls._around(reports)
        limit = max(MARGIN * np.quantile(held_out, 0.999), np.quantile(whole.distances(sentences), 0.99))
        return whole.model_copy(update={"limit": float(limit)})

    @classmethod
    def _around(cls, embeddings: Floats) -> "Extent":
        unit = _unit(embeddings).astype(np.float64)
        variances, axes = np.linalg.eigh(np.cov(unit.T))
        whitening = (axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-9)).T
        return cls(centre=unit.mean(axis=0).round(6), whitening=whitening.round(3), limit=0)

    def distances(self, embeddings: Floats) -> Floats:
        centred = (_unit(embeddings) - self.centre).astype(np.float32)
        whitened = np.einsum("nh,kh->nk", centred, self.whitening.astype(np.float32))  # as in the head, without BLAS
        return np.asarray((whitened**2).sum(axis=1))

    def holds(self, embeddings: Floats) -> Bools:
        return self.distances(embeddings) <= self.limit


def _unit(embeddings: Floats) -> Floats:
    return np.asarray(embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-9))
