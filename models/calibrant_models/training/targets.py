"""What an encoder is trained on: token ids, and labels laid out like the logits that are to predict them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.outcomes import indicators
from calibrant_models.schema import Schema

SURE = 0.8
Loss = Literal["log", "brier"]


@dataclass(frozen=True)
class Targets:
    """Two rows × logits matrices: the probabilities to aim at, and where they are known."""

    values: Floats
    known: Bools

    @classmethod
    def of(cls, schema: Schema, labels: Ints) -> "Targets":
        values = np.zeros((len(labels), schema.width), np.float32)
        known = np.zeros(values.shape, bool)
        for codes, span in zip(labels.T, schema.spans.values(), strict=True):
            values[:, span] = indicators(codes, span.stop - span.start)
            known[:, span] = codes[:, None] >= 0
        return cls(values, known)

    def __getitem__(self, rows: Ints) -> "Targets":
        return Targets(self.values[rows], self.known[rows])

    def hardened(self) -> "Targets":
        """As labels, where they are all but sure."""
        known = self.known & (abs(self.values - 0.5) > SURE - 0.5)
        return Targets(self.values.round() * known, known)

    def prevalence(self) -> Floats:
        return np.asarray(self.values.sum(axis=0) / np.maximum(self.known.sum(axis=0), 1), np.float32)

    def prevalence_bias(self, schema: Schema) -> Floats:
        """The logit, or log, of each class's prevalence."""
        rate = (self.values.sum(axis=0) + 0.5) / (self.known.sum(axis=0) + 1)
        binary = np.concatenate([[v.binary] * v.width for v in schema.variables.values()])
        return np.asarray(np.log(rate) - np.where(binary, np.log1p(-rate), 0), np.float32)


@dataclass(frozen=True)
class Examples:
    ids: Sequence[Ints]
    targets: Targets
    embeddings: Floats | None = None  # a teacher's, to imitate; NaN in the rows that have none

    def take(self, rows: Ints) -> "Examples":
        return Examples([self.ids[row] for row in rows], self.targets[rows])

    def joined(self, more: "Examples") -> "Examples":
        own, others = self.targets, more.targets
        targets = Targets(np.vstack([own.values, others.values]), np.vstack([own.known, others.known]))
        return Examples([*self.ids, *more.ids], targets)
