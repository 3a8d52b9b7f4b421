"""How far a window of scores is from the bundle's reference. Significant is not enough: it must be large."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.drift.settings import MonitorSettings

Signal = Literal["calibration", "distribution", "actions", "unscored", "dead_letters", "labels", "gap"]
SCORE_TOLERANCE = 0.01  # a smaller move counts for nothing, however crowded the scores are there
KS_CRITICAL, Z_CRITICAL = 2.23, 3.9  # both at a level of 1 in 10,000
CALM_SHARE = 2 / 3  # of the threshold, below which an alert clears
LEAST_ROWS = 30


@dataclass(frozen=True)
class Shift:
    signal: Signal
    variable: str | None
    size: float
    threshold: float
    significant: bool
    story: str
    figures: dict[str, Any]

    @property
    def alarming(self) -> bool:
        return self.significant and self.size >= self.threshold

    @property
    def calm(self) -> bool:
        return self.size < CALM_SHARE * self.threshold


def shifts(card: Card, scores: Floats, settings: MonitorSettings) -> list[Shift]:
    """`scores` is a window of probabilities, with NaN in the rows of unscored records."""
    reference, p = card.reference, scores[~np.isnan(scores[:, 0])]
    share, usual = 1 - len(p) / len(scores), reference.unscored_share
    story = f"{share:.0%} of the last {len(scores):,} records got no score, against {usual:.0%} in training"
    significant = _differ(share, usual, len(scores), reference.rows)
    figures = {"share": share, "reference_share": usual}
    found = [Shift("unscored", None, share - usual, settings.rejected_share, significant, story, figures)]
    if len(p) >= LEAST_ROWS:
        ordered = np.sort(p.T, axis=1)
        distances = np.array([ks_distance(*pair) for pair in zip(ordered, reference.quantiles.T, strict=True)])
        for name, span in card.spec.spans.items():
            column = span.start + int(distances[span].argmax())
            found.append(_distribution(card, name, column, ordered[column], float(distances[column]), settings))
            if name in reference.action_shares:
                found.append(_actions(card, name, p[:, span], settings))
    return found


def ks_distance(ordered: Floats, quantiles: Floats) -> float:
    """The largest gap between two distribution functions that a move of SCORE_TOLERANCE cannot close."""
    levels = (np.arange(len(quantiles)) + 0.5) / len(quantiles)
    below, above = (np.searchsorted(ordered, quantiles + side * SCORE_TOLERANCE) / len(ordered) for side in (-1, 1))
    return float(max((below - levels).max(), (levels - above).max(), 0))


def psi(scores: Floats, quantiles: Floats) -> float:
    """The population stability index over tenths of probability. Half a row in each keeps it finite."""
    counts = (
        np.bincount((values * 10).astype(np.int64).clip(0, 9), minlength=10) + 0.5 for values in (scores, quantiles)
    )
    now, then = (count / count.sum() for count in counts)
    return float((now - then) @ np.log(now / then))


def _distribution(
    card: Card, name: str, column: int, scores: Floats, distance: float, settings: MonitorSettings
) -> Shift:
    quantiles, classes = card.reference.quantiles[:, column], card.spec.variables[name].classes
    subject = f"{name} = {classes[column - card.spec.spans[name].start]}" if classes else name
    now, then = float(scores.mean()), float(quantiles.mean())
    story = (
        f"the mean score of {subject} is {now:.1%} over the last {len(scores):,} reports, against {then:.1%} "
        f"in training (KS distance {distance:.2f})"
    )
    significant = distance > KS_CRITICAL * math.sqrt(1 / len(scores) + 1 / card.reference.rows)
    figures = {"ks": distance, "psi": psi(scores, quantiles), "mean": now, "reference_mean": then}
    return Shift("distribution", name, distance, settings.score_shift, significant, story, figures)


def _actions(card: Card, name: str, p: Floats, settings: MonitorSettings) -> Shift:
    rule, usual = card.rules[name], card.reference.action_shares[name]
    shares = rule.shares(p)
    at = int(abs(shares - usual).round(9).argmax())
    now, then = float(shares[at]), float(usual[at])
    story = (
        f"{name} got the action {rule.actions[at]} in {now:.0%} of the last {len(p):,} reports, "
        f"against {then:.0%} in training"
    )
    figures = {"action": rule.actions[at], "share": now, "reference_share": then}
    significant = _differ(now, then, len(p), card.reference.rows)
    return Shift("actions", name, abs(now - then), settings.action_shift, significant, story, figures)


def _differ(share: float, usual: float, rows: int, reference_rows: int) -> bool:
    pooled = (share * rows + usual * reference_rows) / (rows + reference_rows)
    return abs(share - usual) > Z_CRITICAL * math.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / reference_rows))
