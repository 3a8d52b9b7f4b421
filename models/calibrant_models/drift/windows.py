"""A variable's latest labels beside their forecasts, and the figures that people read from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration import metrics
from calibrant_models.calibration.reliability import Reliability, reliability, top_label
from calibrant_models.card import Card
from calibrant_models.drift.detectors import Forecasts
from calibrant_models.drift.labels import class_codes
from calibrant_models.drift.store import LAST_SEQ, Pair, Store
from calibrant_models.evaluation.figures import macro_auc
from calibrant_models.evaluation.verdicts import Standing, standing
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.feedback import feedback_codes


@dataclass(frozen=True)
class Window:
    """Each label as a forecast and whether it came true: of yes, of the top class, or of the answer shown."""

    pairs: Sequence[Pair]
    forecasts: Forecasts
    p: Floats  # labels × the variable's probability columns
    truth: Ints  # the class; -1 for feedback on a class, which would give a biased sample of them
    off_list: Bools  # it names a class that the bundle lacks, so the answer was wrong

    @classmethod
    def of(cls, card: Card, variable: str, pairs: Sequence[Pair]) -> "Window":
        spec, scores = card.spec.variables[variable], b"".join(pair.p or b"" for pair in pairs)
        p = np.frombuffer(scores, np.float64).reshape(-1, card.spec.width)[:, (span := card.spec.spans[variable])]
        if late := [row for row, pair in enumerate(pairs) if pair.scored_by != card.bundle]:
            logits = np.frombuffer(b"".join(pairs[row].logits or b"" for row in late), np.float32)
            (p := p.copy())[late] = card.maps[variable].apply(logits.reshape(len(late), -1)[:, span])
        codes = np.array(class_codes(variable, spec, [pair.value for pair in pairs]), np.int64)
        feedback = np.array([pair.correct is not None for pair in pairs], bool)
        right = np.array([pair.correct != 0 for pair in pairs], bool)
        labels = feedback_codes(codes, right, binary=spec.binary)
        forecast, hit = top_label(p, np.where(off_list := codes == UNKNOWN, 0, labels), feedback)
        named = codes[:, None] == np.arange(len(spec.classes))
        # That an answer was right tells of the other classes too, but counting only those rows would bias them.
        class_hits = np.where(feedback[:, None] & ~named, np.nan, named & right[:, None])
        forecasts = Forecasts(
            np.column_stack([forecast, p[:, : len(spec.classes)]]),
            np.column_stack([hit * ~off_list, class_hits]),
            np.array([pair.weight for pair in pairs]),
            np.minimum(np.array([pair.report_weight for pair in pairs]) / card.reference.large_weight, 1.0),
        )
        return cls(pairs, forecasts, p, labels if spec.binary else np.where(feedback, -1, labels), off_list)

    @property
    def forecast(self) -> Floats:
        return self.forecasts.p[:, 0]

    @property
    def hit(self) -> Floats:
        return self.forecasts.hit[:, 0]


@dataclass(frozen=True)
class WindowFigures:
    """They mean what they do in the report. Brier and AUC need the true class, so feedback on a class gives none."""

    window: int
    ece: float
    ece_noise_floor: float
    mce: float
    brier: float | None
    auc: float | None
    mean_forecast: float
    observed_rate: float
    reliability: Reliability
    standing: Standing

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("reliability", "standing")}


def window(store: Store, bundle: str, variable: str, size: int, after: int = -1, until: int = LAST_SEQ) -> Window:
    return Window.of(store.card(bundle), variable, store.window(bundle, variable, size, after, until))


def window_figures(labels: Window) -> WindowFigures | None:
    if not (w := labels.forecasts.weights).any():
        return None
    binned, known = reliability(labels.forecast, labels.hit, w), (labels.truth >= 0) & (w > 0)
    p, y = labels.p[known], labels.truth[known]
    return WindowFigures(
        window=len(w),
        ece=binned.ece,
        ece_noise_floor=binned.noise_floor,
        mce=binned.mce,
        brier=metrics.brier(p, y, sample_weight=w[known]) if len(y) else None,
        auc=macro_auc(p, y, w[known]),
        mean_forecast=float(np.average(labels.forecast, weights=w)),
        observed_rate=float(np.average(labels.hit, weights=w)),
        reliability=binned,
        standing=standing(binned, y if known.all() else labels.hit.astype(np.int64), w),
    )
