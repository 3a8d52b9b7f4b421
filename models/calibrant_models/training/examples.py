"""What an encoder is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.training.targets import Targets


@dataclass(frozen=True)
class Examples:
    ids: Sequence[Ints]
    targets: Targets
    embeddings: Floats | None = None  # a teacher's, to imitate; NaN in the rows that have none
