"""A bundle's successor, and the held-out comparison that justifies it."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.calibration.reliability import reliability, top_label
from calibrant_models.outcomes import label_losses


@dataclass(frozen=True)
class Comparison:
    n: int
    log_loss_before: float
    log_loss_after: float
    ece_before: float
    ece_after: float
    adopted: bool


@dataclass(frozen=True)
class Update:
    bundle: Bundle
    comparisons: dict[str, Comparison]
    notes: list[str]

    @property
    def better(self) -> bool:
        return any(comparison.adopted for comparison in self.comparisons.values())


def compare(old: Floats, new: Floats, codes: Ints, w: Floats, adopted: bool) -> Comparison:
    losses = [float(np.average(label_losses(p, codes), weights=w)) for p in (old, new)]
    return Comparison(len(codes), losses[0], losses[1], _ece(old, codes, w), _ece(new, codes, w), adopted)


def conclude(old: Bundle, new: Bundle, step: str, comparisons: dict[str, Comparison], notes: list[str]) -> Update:
    """The old test figures describe the old bundle, so the new one carries the comparison in their place."""
    compared = {name: asdict(comparison) for name, comparison in comparisons.items()}
    figures = {"training": old.figures.get("training"), step: {"from": old.id, "variables": compared}}
    return Update(replace(new, figures=figures, stored_manifest=None), comparisons, notes)


def _ece(p: Floats, codes: Ints, w: Floats) -> float:
    """Of the top label; or, for feedback, of the answer that was judged."""
    return reliability(*top_label(p, codes, np.full(len(p), (codes < 0).any())), w).ece
