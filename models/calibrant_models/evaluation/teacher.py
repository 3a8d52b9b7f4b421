"""A teacher and the bundle that it taught, side by side on people's labels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.reliability import top_label
from calibrant_models.evaluation.figures import macro_auc
from calibrant_models.outcomes import label_losses

Use = Literal["taught", "the labels teach more", "no better than chance", "too few answers"]
MOST_LOSS = -np.log(0.001)  # for one label, as a teacher may answer only 0 or 1


@dataclass(frozen=True)
class Side:
    auc: float | None
    log_loss: float
    mean_forecast: float  # of yes, or of the top class
    observed_rate: float


@dataclass(frozen=True)
class SideBySide:
    use: Use
    n: int  # random labels on reports that the teacher answered
    teacher: Side | None
    bundle: Side | None


@dataclass(frozen=True)
class TeacherFigures:
    name: str
    variables: dict[str, SideBySide]


def side_by_side(use: Use, teacher: Floats, bundle: Floats, codes: Ints, w: Floats) -> SideBySide:
    if not (rows := (codes >= 0) & (w > 0) & ~np.isnan(teacher[:, 0])).any():
        return SideBySide(use, 0, None, None)
    return SideBySide(use, int(rows.sum()), *(_side(p[rows], codes[rows], w[rows]) for p in (teacher, bundle)))


def _side(p: Floats, y: Ints, w: Floats) -> Side:
    means = (float(np.average(each, weights=w)) for each in (label_losses(p, y).clip(max=MOST_LOSS), *top_label(p, y)))
    return Side(macro_auc(p, y, w), *means)
