"""Whether a variable's probabilities can be trusted. Being true and being useful are judged apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration import metrics
from calibrant_models.calibration.reliability import Reliability, effective_rows, reliability, top_label
from calibrant_models.outcomes import indicators

Verdict = Literal["reliable", "honest but vague", "miscalibrated", "too few labels to tell"]
Standing = Literal["too few labels to tell", "near its floor", "above its floor"]
LEAST_ROWS, LEAST_OF_AN_OUTCOME = 100, 10
LEAST_LABELS = 50  # of a variable, to update a bundle on
HIGHEST_FLOOR = 0.05  # above it, an ECE of 0.1 would pass
TOLERATED_GAP, TOLERATED_SHARE = 0.02, 0.2  # beyond the noise floor: in all, and of a rare outcome's rate
LEAST_SKILL = 0.25


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    classes_off: list[str]  # those that are miscalibrated, which the top class's figures may not show
    vague: bool
    skill: float | None  # the share of the Brier score of always giving the usual rates that the model removes
    commonest_accuracy: float  # of always giving the commonest answer


def judge(classes: Sequence[str], p: Floats, y: Ints, w: Floats) -> Judgement:
    hits = indicators(y, p.shape[1]).astype(np.float64)
    rates = np.average(hits, axis=0, weights=w)
    usual = float((rates * (1 - rates)).sum())
    skill = 1 - metrics.brier(p, y, sample_weight=w) / usual if usual > 1e-12 else None
    off = [
        name
        for k, name in enumerate(classes)
        if max(hits[:, k].sum(), p[:, k].sum()) >= LEAST_OF_AN_OUTCOME and _is_off(p[:, k], hits[:, k], w)
    ]
    vague = (skill or 0) < LEAST_SKILL
    return Judgement(_verdict(p, y, w, bool(off), vague), off, vague, skill, float(np.bincount(y, w).max() / w.sum()))


def standing(binned: Reliability, y: Ints, w: Floats) -> Standing:
    """Of the ECE alone. A sample that could not have shown a fault does not get the benefit of the doubt."""
    if too_few(y, w):
        return "too few labels to tell"
    if binned.ece > 2 * binned.noise_floor:
        return "above its floor"
    return "near its floor" if binned.noise_floor <= HIGHEST_FLOOR else "too few labels to tell"


def luck_in_total(forecast: Floats, w: Floats) -> float:
    """Three standard errors of the observed rate, if the forecasts are true."""
    return float(3 * np.sqrt(w**2 @ (forecast * (1 - forecast))) / w.sum())


def _is_off(forecast: Floats, hit: Floats, w: Floats) -> bool:
    """By more than luck explains, and by enough to matter."""
    binned, rate = reliability(forecast, hit, w), float(np.average(hit, weights=w))
    tolerated = min(TOLERATED_GAP, TOLERATED_SHARE * min(rate, 1 - rate))
    # With few bins in use, luck alone often doubles the floor. It seldom adds three standard errors of the total.
    luck = luck_in_total(forecast, w)
    return binned.ece > max(2 * binned.noise_floor, binned.noise_floor + tolerated, luck)


def too_few(y: Ints, w: Floats, rows: int = LEAST_ROWS, of_an_outcome: int = LEAST_OF_AN_OUTCOME) -> bool:
    return bool(effective_rows(w) < rows or np.sort(np.bincount(y, minlength=2))[-2] < of_an_outcome)


def _verdict(p: Floats, y: Ints, w: Floats, class_is_off: bool, vague: bool) -> Verdict:
    if too_few(y, w):
        return "too few labels to tell"
    if class_is_off or _is_off(*top_label(p, y), w):
        return "miscalibrated"
    if reliability(*top_label(p, y), w).noise_floor > HIGHEST_FLOOR:
        return "too few labels to tell"
    return "honest but vague" if vague else "reliable"
