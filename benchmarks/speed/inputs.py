"""What every section is given."""

from typing import NamedTuple

import numpy as np

from benchmarks.ciss import labelled

# Every distinct summary, shuffled.
TEXTS = (
    np.random.default_rng(0)
    .permutation(sorted({*labelled("train").reports.texts, *labelled("test").reports.texts}))
    .tolist()
)


class Bundles(NamedTuple):
    default: str
    fast: str
