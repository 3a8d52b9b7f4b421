"""The matrix from embeddings to logits. It stands outside the graph, so a new head needs no new engine."""

from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Floats


@dataclass(frozen=True)
class Head:
    weight: Floats  # hidden × logits
    bias: Floats

    def logits(self, embeddings: Floats) -> Floats:
        # einsum, because a BLAS call would wake threads that then spin on the encoder's cores.
        weight = np.ascontiguousarray(self.weight.T, np.float32)
        return np.asarray(np.einsum("nh,kh->nk", embeddings, weight) + self.bias, np.float32)
