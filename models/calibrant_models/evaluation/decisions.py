"""What acting on a variable's probabilities would cost, and where to cut them."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import precision_recall_curve

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.metrics import net_benefit
from calibrant_models.outcomes import both_sides
from calibrant_models.policy import Rule

THRESHOLDS = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Goals:
    recall: float = 0.9
    precision: float = 0.9


@dataclass(frozen=True)
class CutOff:
    """The probabilities of a binary variable at which a rule takes an action."""

    action: str
    start: float
    end: float


@dataclass(frozen=True)
class Costs:
    """Costs are means for one report, and None for a rule without any."""

    action_shares: dict[str, float]
    realised_cost: float | None
    expected_cost: float | None
    cost_if_always: dict[str, float]  # "flag" is flag all, and "pass" is flag none
    accepted_accuracy: float | None
    cut_offs: list[CutOff]
    min_probability: float | dict[str, float] | None


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    recall: float
    precision: float


@dataclass(frozen=True)
class Cuts:
    """For a binary variable. None where no threshold reaches the goal, or nothing is flagged."""

    for_recall: OperatingPoint | None
    for_precision: OperatingPoint | None
    review_budget: float | None
    thresholds: Floats
    net_benefit: Floats
    net_benefit_flag_all: Floats


def costs(rule: Rule, p: Floats, y: Ints, w: Floats) -> Costs:
    actions, share, full = rule.decide(p), w / w.sum(), both_sides(p)
    shares = dict(zip(rule.actions, rule.shares(p, w).tolist(), strict=True))
    stretches = cut_offs(rule) if p.shape[1] == 1 else []
    if not rule.cost_table:
        accepted = share * (actions == rule.actions.index("accept"))
        accuracy = float(np.average(full.argmax(axis=1) == y, weights=accepted)) if accepted.any() else None
        return Costs(shares, None, None, {}, accuracy, stretches, rule.min_probability)
    table = np.array(list(rule.cost_table.values()))
    always = dict(zip(rule.actions, (table[:, y] @ share).tolist(), strict=True))
    return Costs(
        shares,
        float(share @ table[actions, y]),
        float(share @ (table[actions] * full).sum(axis=1)),
        always,
        None,
        stretches,
        None,
    )


def cut_offs(rule: Rule) -> list[CutOff]:
    """As the rule itself decides, to five decimals."""
    edges = np.arange(100_001) / 100_000
    actions = rule.decide((edges[:-1, None] + edges[1:, None]) / 2)
    starts = np.flatnonzero(np.diff(actions, prepend=-1))
    ends = np.r_[starts[1:], len(actions)]
    return [
        CutOff(rule.actions[actions[a]], float(edges[a]), float(edges[b])) for a, b in zip(starts, ends, strict=True)
    ]


def cuts(rule: Rule | None, p: Floats, y: Ints, w: Floats, goals: Goals) -> Cuts:
    points = []
    if y.any():
        precision, recall, threshold = precision_recall_curve(y, p[:, 0], sample_weight=w)
        points = [OperatingPoint(*map(float, point)) for point in zip(threshold, recall, precision, strict=False)]
    flagged = rule.decide(p) == rule.actions.index("flag") if rule and "flag" in rule.actions else p[:, 0] >= 0.5
    return Cuts(
        for_recall=next((point for point in reversed(points) if point.recall >= goals.recall - 1e-12), None),
        for_precision=next((point for point in points if point.precision >= goals.precision - 1e-12), None),
        review_budget=review_budget(p[:, 0], y, w, flagged, goals.precision),
        thresholds=THRESHOLDS,
        net_benefit=net_benefit(p, y, THRESHOLDS, sample_weight=w),
        net_benefit_flag_all=net_benefit(np.ones(len(y)), y, THRESHOLDS, sample_weight=w),
    )


def review_budget(p: Floats, y: Ints, w: Floats, flagged: Bools, precision: float) -> float | None:
    """The share of flagged reports, least sure first, to check so that the rest reach the precision."""
    if not flagged.any():
        return None
    surest_first = np.flatnonzero(flagged)[np.argsort(-p[flagged], kind="stable")]
    unchecked = np.cumsum(w[surest_first])
    enough = np.cumsum((w * y)[surest_first]) >= (precision - 1e-12) * unchecked
    return float(1 - unchecked[enough].max(initial=0) / unchecked[-1])
