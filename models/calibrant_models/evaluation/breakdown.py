"""A variable's figures class by class, and group by group."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.reliability import reliability, top_label
from calibrant_models.evaluation.verdicts import TOLERATED_GAP, luck_in_total

CONFUSIONS = 5
SMALL_GROUP = 30  # rows; with fewer, only a gross fault shows


@dataclass(frozen=True)
class Rates:
    n: int
    mean_forecast: float
    observed_rate: float
    ece: float
    ece_noise_floor: float


@dataclass(frozen=True)
class ClassFigures(Rates):
    """Against the other classes. `n` counts the reports that truly have it."""

    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class GroupFigures(Rates):
    off: bool
    rank: int = 0  # 1 is the worst

    @property
    def badness(self) -> tuple[bool, float]:
        """Groups that are off come first, as a small one can show a large gap by luck."""
        return self.off, self.ece - self.ece_noise_floor


@dataclass(frozen=True)
class Confusion:
    label: str
    answer: str
    n: int


def by_class(classes: Sequence[str], p: Floats, y: Ints, w: Floats) -> dict[str, ClassFigures]:
    answers, found = p.argmax(axis=1), {}
    for k, name in enumerate(classes):
        right = w @ ((answers == k) & (y == k))
        shares = (float(right / (w @ rows)) if rows.any() else None for rows in (answers == k, y == k))
        found[name] = ClassFigures(int((y == k).sum()), *_rates(p[:, k], y == k, w), *shares)
    return found


def confusions(classes: Sequence[str], p: Floats, y: Ints) -> list[Confusion]:
    """The commonest first."""
    wrong = (p.argmax(axis=1) != y) & bool(classes)
    pairs, counts = np.unique(np.c_[y, p.argmax(axis=1)][wrong], axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS]
    return [Confusion(classes[pairs[at, 0]], classes[pairs[at, 1]], int(counts[at])) for at in commonest]


def by_group(names: Sequence[str], p: Floats, y: Ints, w: Floats) -> dict[str, GroupFigures]:
    """In their natural order."""
    member, (forecast, hit), found = np.array(names), top_label(p, y), {}
    for name in sorted(set(names), key=natural_key):
        own = forecast[rows := member == name], hit[rows], w[rows]
        found[name] = GroupFigures(int(rows.sum()), *_rates(*own), _is_off(*own))
    worst_first = sorted(found, key=lambda name: found[name].badness, reverse=True)
    ranks = {name: rank for rank, name in enumerate(worst_first, 1)}
    return {name: replace(figures, rank=ranks[name]) for name, figures in found.items()}


def natural_key(name: str) -> list[tuple[float, str]]:
    """Numbers sort as numbers, alone or inside a name: -1, 2.5, 10, site 9, site 10."""
    if re.fullmatch(r"-?\d+(\.\d+)?", name):
        return [(float(name), "")]
    return [(float(digits), "") if digits else (np.inf, rest) for digits, rest in re.findall(r"(\d+)|(\D+)", name)]


def _is_off(forecast: Floats, hit: Floats, w: Floats) -> bool:
    """In its total, or grossly in its ECE. The bar is high, as among hundreds of groups some are unlucky."""
    binned, share = reliability(forecast, hit, w), w / w.sum()
    luck = luck_in_total(forecast, w) + max(2 * share.max(), TOLERATED_GAP / 2)
    gross = binned.ece > 3 * binned.noise_floor + luck / 2
    return bool(abs(share @ (hit - forecast)) > luck or gross)


def _rates(forecast: Floats, hit: Floats, w: Floats) -> tuple[float, float, float, float]:
    binned = reliability(forecast, hit, w)
    return float(np.average(forecast, weights=w)), float(np.average(hit, weights=w)), binned.ece, binned.noise_floor
