"""Two bundles on the same labelled reports. Differences are paired, and are the new one's minus the old one's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.reliability import effective_rows
from calibrant_models.errors import UserError
from calibrant_models.evaluation.samples import Sample, unseen_sample
from calibrant_models.evaluation.verdicts import too_few
from calibrant_models.outcomes import both_sides, label_losses
from calibrant_models.policy import Rule
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.parser import weight_and_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.scoring.model import Model

LEAST_ROWS, LEAST_OF_AN_OUTCOME = 30, 5


@dataclass(frozen=True)
class Difference:
    old: float
    new: float
    low: float  # these two bound new − old at 95%
    high: float


@dataclass(frozen=True)
class VariableComparison:
    verdict: Literal["better", "worse", "cannot tell"]  # on log loss, which judges ranking and calibration together
    n: int
    log_loss: Difference
    auc: Difference | None
    cost: Difference | None  # under a rule that has costs
    changed: float  # the share of actions or, without a rule, of answers


@dataclass(frozen=True)
class BundleComparison:
    old: str
    new: str
    variables: dict[str, VariableComparison]
    notes: list[str]


def compare_bundles(old: Model, new: Model, source: TableSource, progress: Progress = silent) -> BundleComparison:
    """On the reports that both score and that neither was fitted on, with the new bundle's labels and weights."""
    before, after = old.bundle.schema, new.bundle.schema
    shared = [
        n
        for n, v in after.variables.items()
        if n in before.variables and set(before.variables[n].classes) == set(v.classes)
    ]
    if not shared:
        raise UserError(
            "The two bundles have no variable with the same name and classes, so there is nothing to compare."
        )
    (earlier, old_notes), (later, new_notes) = (_sample(model, source, progress) for model in (old, new))
    weights, variables = later.weights * (earlier.weights > 0), {}
    for name in shared:
        codes, classes = later.labels[:, list(after.variables).index(name)], after.variables[name].classes
        if (rows := (codes >= 0) & (weights > 0)).any():
            order = [before.variables[name].classes.index(each) for each in classes] or [0]
            p = old.bundle.calibrations[name].apply(earlier.logits[rows, before.spans[name]])[:, order]
            q = new.bundle.calibrations[name].apply(later.logits[rows, after.spans[name]])
            variables[name] = compare_variable(p, q, codes[rows], weights[rows], new.card.rules.get(name))
    if not variables:
        raise UserError(f"{source.path} has no labelled report that is new to both bundles and that both score.")
    notes = [note for note in new_notes if note in old_notes]
    notes += [
        f"{model.bundle.id}: {note}"
        for model, own in ((old, old_notes), (new, new_notes))
        for note in own
        if note not in notes
    ]
    if left := [name for name in before.variables | after.variables if name not in variables]:
        notes.append(f"Not compared, as they lack labels or differ between the bundles: {', '.join(left)}.")
    return BundleComparison(old.bundle.id, new.bundle.id, variables, notes)


def compare_variable(old: Floats, new: Floats, y: Ints, w: Floats, rule: Rule | None) -> VariableComparison:
    share, rule = w / w.sum(), rule if rule and rule.actions else None
    log_loss, cost, auc = _paired(label_losses(old, y), label_losses(new, y), share), None, None
    first, second = (rule.decide(p) if rule else both_sides(p).argmax(axis=1) for p in (old, new))
    if rule and rule.cost_table:
        table = np.array(list(rule.cost_table.values()))
        cost = _paired(table[first, y], table[second, y], share)
    if len(np.unique(y)) > 1:
        auc = _paired(_auc_terms(old, y, share), _auc_terms(new, y, share), share)
    enough = not too_few(y, w, LEAST_ROWS, LEAST_OF_AN_OUTCOME)
    better, worse = enough and log_loss.high < 0, enough and log_loss.low > 0
    changed = float(share @ (first != second))
    return VariableComparison(
        "better" if better else "worse" if worse else "cannot tell", len(y), log_loss, auc, cost, changed
    )


def _sample(model: Model, source: TableSource, progress: Progress) -> tuple[Sample, list[str]]:
    bundle = model.bundle
    table = ReportTable(source, bundle.schema.columns, weight_and_version(bundle.kept), need_time=False)
    return unseen_sample(model, read_labelled(table, bundle.schema), source.path, progress)


def _paired(old: Floats, new: Floats, share: Floats) -> Difference:
    """Of two weighted means."""
    mean, n = share @ (new - old), effective_rows(share)
    half = stats.t.ppf(0.975, max(n - 1, 1)) * np.sqrt(((share * (new - old - mean)) ** 2).sum())
    return Difference(float(share @ old), float(share @ new), float(mean - half), float(mean + half))


def _auc_terms(p: Floats, y: Ints, share: Floats) -> Floats:
    """A term for each row, whose mean is the macro AUC and whose spread gives its error, as in DeLong's test."""
    terms = []
    for k in [1] if p.shape[1] == 1 else np.unique(y):
        at, true = np.unique(both_sides(p)[:, k], return_inverse=True)[1], y == k
        yes, no = (np.bincount(at, share * rows) / (share @ rows) for rows in (true, ~true))
        placements = np.where(true, (np.cumsum(no) - no / 2)[at], (1 - np.cumsum(yes) + yes / 2)[at])
        auc = np.average(placements, weights=share * true)
        terms.append(auc + (placements - auc) / np.where(true, share @ true, share @ ~true))
    return np.asarray(np.mean(terms, axis=0))
