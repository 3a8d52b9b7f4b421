"""A variable's latest labels beside their forecasts, and the figures that people read from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from calibrant_kernels.arrays import Floats
from calibrant_models.calibration.reliability import Reliability, reliability
from calibrant_models.card import Card
from calibrant_models.drift.store import State

LAST = 2**62
JUDGED = "l.id, l.seq, l.value, l.correct, coalesce(l.weight, r.weight), r.weight, r.p"


@dataclass(frozen=True)
class Judged:
    """Each label as a forecast and whether it came true: of yes, of the top class, or of the answer shown."""

    ids: Sequence[str]
    seqs: Sequence[int]
    forecast: Floats
    hit: Floats
    weights: Floats
    report_weights: Floats
    class_forecasts: Floats  # labels × classes; no columns for a binary variable
    class_hits: Floats  # NaN for the classes that feedback did not ask about

    @classmethod
    def of(cls, card: Card, variable: str, rows: Sequence[Sequence[Any]]) -> "Judged":
        """`rows` have the columns JUDGED."""
        ids, seqs, values, correct, weights, report_weights, blobs = zip(*rows, strict=True) if rows else [()] * 7
        spec = card.spec.variables[variable]
        p = np.frombuffer(b"".join(blobs), np.float64).reshape(-1, card.spec.width)[:, card.spec.spans[variable]]
        codes = np.array([spec.outcomes.index(value) for value in values], np.int64)
        feedback, right = (
            np.array(flags, bool) for flags in ([c is not None for c in correct], [c != 0 for c in correct])
        )
        named = codes[:, None] == np.arange(len(spec.classes))
        # That an answer was right tells of the other classes too, but counting only those rows would bias them.
        class_hits = np.where(feedback[:, None] & ~named, np.nan, named & right[:, None])
        if spec.binary:
            forecast, hit = p[:, 0], (codes == 1) == right
        else:
            judged = np.where(feedback, codes, p.argmax(axis=1))
            forecast, hit = p[np.arange(len(p)), judged], (judged == codes) & right
        return cls(
            ids,
            seqs,
            np.ascontiguousarray(forecast),
            hit.astype(np.float64),
            np.array(weights),
            np.array(report_weights),
            p[:, : len(spec.classes)],
            class_hits,
        )


@dataclass(frozen=True)
class WindowFigures:
    window: int
    ece: float
    ece_noise_floor: float
    mce: float
    brier: float
    auc: float | None
    mean_forecast: float
    observed_rate: float
    reliability: Reliability

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reliability"}


def window(state: State, bundle: str, variable: str, size: int, after: int = -1, until: int = LAST) -> Judged:
    """The latest labels, oldest first, of those first matched after one `seq` and up to another."""
    rows = state.all(
        f"SELECT {JUDGED} FROM labels l JOIN reports r USING (id) "
        "WHERE l.bundle = ? AND variable = ? AND seq > ? AND seq <= ? ORDER BY seq DESC LIMIT ?",
        *(bundle, variable, after, until, size),
    )
    return Judged.of(state.card(bundle), variable, rows[::-1])


def window_figures(judged: Judged) -> WindowFigures | None:
    p, hit, w = judged.forecast, judged.hit, judged.weights
    if not w.any():
        return None
    binned = reliability(p, hit, w)
    return WindowFigures(
        window=len(p),
        ece=binned.ece,
        ece_noise_floor=binned.noise_floor,
        mce=binned.mce,
        brier=float(np.average((p - hit) ** 2, weights=w)),
        auc=float(roc_auc_score(hit, p, sample_weight=w)) if 0 < hit[w > 0].mean() < 1 else None,
        mean_forecast=float(np.average(p, weights=w)),
        observed_rate=float(np.average(hit, weights=w)),
        reliability=binned,
    )
