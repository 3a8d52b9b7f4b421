"""A bundle's figures on labelled reports: for each variable, never pooled."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow.compute as pc

from calibrant_kernels.arrays import Ints
from calibrant_kernels.cord import cord
from calibrant_models.bundle import Bundle
from calibrant_models.calibration import metrics
from calibrant_models.calibration.maps import CORD_MARGIN, uncalibrated
from calibrant_models.evaluation.auto_coding import Acceptance, as_rule, auto_coding
from calibrant_models.evaluation.breakdown import ClassFigures, Confusion, GroupFigures, by_class, by_group, confusions
from calibrant_models.evaluation.decisions import Costs, Cuts, Goals, costs, cuts
from calibrant_models.evaluation.diagnostics import cord_note, doubtful_labels
from calibrant_models.evaluation.figures import Figures, mean, measure
from calibrant_models.evaluation.samples import Sample, unseen_sample
from calibrant_models.evaluation.teacher import TeacherFigures
from calibrant_models.evaluation.verdicts import LEAST_ROWS, Judgement, judge
from calibrant_models.identity import name_key
from calibrant_models.policy import Policy, Rule
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.cells import parse_text
from calibrant_models.reports.labelled import Labelled, read_labelled
from calibrant_models.reports.parser import weight_and_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.scoring.model import Model
from calibrant_models.stored import readable_json

GROSS_GAP = 0.1
PERIODS = {"year": "%Y", "month": "%Y-%m"}
RANDOM_SAMPLING = "There are no sampling weights, so the rows are assumed to be a random sample."


@dataclass(frozen=True)
class EvaluationOptions:
    """What to ask of a sample beyond its calibration."""

    rules: dict[str, Rule] = field(default_factory=dict)
    goals: Goals = field(default_factory=Goals)
    by: str | None = None


@dataclass(frozen=True)
class VariableFigures(Judgement, Figures):
    kind: str
    description: str
    method: str
    comparison: dict[str, float]
    cord: bool
    tpcr: float | None
    uncalibrated: Figures
    classes: dict[str, ClassFigures]
    confusions: list[Confusion]
    auto_coding: dict[str, Acceptance]
    groups: dict[str, GroupFigures]
    cuts: Cuts | None
    costs: Costs | None
    notes: list[str]


@dataclass(frozen=True)
class Evaluation:
    bundle: str
    table: str
    date: str
    rows: int
    macro_auc: float | None  # these four are means over the binary variables
    macro_average_precision: float | None
    mean_ece: float | None
    mean_ece_noise_floor: float | None
    goals: Goals
    by: str | None
    variables: dict[str, VariableFigures]
    notes: list[str]
    teacher: TeacherFigures | None = None

    def json(self) -> bytes:
        return readable_json(self)

    def auto_coding_policy(self) -> Policy:
        """For each variable that has a threshold which reaches the goal."""
        return Policy({name: rule for name, each in self.variables.items() if (rule := as_rule(each.auto_coding))})

    def headline(self) -> dict[str, Any]:
        """The few figures that a manifest keeps. It names no report."""
        kept = (
            "n",
            "verdict",
            "method",
            "cord",
            "auc",
            "accuracy",
            "ece",
            "ece_noise_floor",
            "brier",
            "log_loss",
            "tpcr",
        )
        variables = {name: {key: getattr(each, key) for key in kept} for name, each in self.variables.items()}
        return {"rows": self.rows, "macro_auc": self.macro_auc, "mean_ece": self.mean_ece, "variables": variables}


def evaluate_table(
    model: Model, source: TableSource, goals: Goals, by: str | None = None, progress: Progress = silent
) -> Evaluation:
    bundle = model.bundle
    grouping = {name: kind for name, kind in bundle.kept.items() if by and name_key(name) == name_key(by)}
    kept = {**weight_and_version(bundle.kept), **grouping}
    table, period = ReportTable(source, bundle.schema.columns, kept, need_time=False), None
    if by and not table.table.find(by) and (period := PERIODS.get(name_key(by))):
        time = bundle.schema.columns.time or "time"
        table = ReportTable(source, bundle.schema.columns.model_copy(update={"time": time}), kept)
        table.table.require(time, f"Grouping by {by} needs it.")
    column = table.table.require(by, "Give --by month, year or one of its columns.") if by and not period else None
    data = read_labelled(table, bundle.schema, [column] if column else [])
    sample, notes = unseen_sample(model, data, source.path, progress)
    if not data.weighted:
        notes.append(RANDOM_SAMPLING)
    if period:
        sample = replace(sample, groups=pc.strftime(data.reports.fields["time"], period).fill_null("").to_pylist())
    elif column:
        sample = replace(sample, groups=_groups(table, data, column))
    return evaluate(bundle, sample, EvaluationOptions(model.card.rules, goals, by), notes)


def _groups(table: ReportTable, data: Labelled, column: str) -> list[str]:
    """A kept column is read with its type, so that 26 and 26.0 are one site."""
    kept = [name for name in table.kept if table.table.find(name) == column]
    names = map(parse_text, data.reports.fields[kept[0]].to_pylist()) if kept else data.parse(column, parse_text)
    return [(name or "").strip() for name in names]


def evaluate(bundle: Bundle, sample: Sample, options: EvaluationOptions, notes: list[str]) -> Evaluation:
    """Rows of weight 0 are left out."""
    variables = {}
    for name, codes in zip(bundle.schema.variables, sample.labels.T, strict=True):
        if len(rows := np.flatnonzero((codes >= 0) & (sample.weights > 0))):
            variables[name] = _variable(bundle, name, sample, rows, codes[rows], options)
    if absent := [name for name in bundle.schema.variables if name not in variables]:
        notes = [*notes, f"These variables have no labels here, and so no figures: {', '.join(absent)}."]
    for name, each in variables.items():
        if (
            each.verdict == "too few labels to tell"
            and each.n >= LEAST_ROWS
            and each.ece > each.ece_noise_floor + GROSS_GAP
        ):
            forecast = f"{name} was forecast at {each.mean_forecast:.1%} and came true in {each.observed_rate:.1%}"
            notes = [
                *notes,
                f"Even so few labels are at odds with the bundle: {forecast}. Check them, and their sampling.",
            ]
    binary = [figures for figures in variables.values() if figures.kind == "binary"]
    return Evaluation(
        bundle=bundle.id,
        table=sample.table,
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        rows=int((sample.weights > 0).sum()),
        macro_auc=mean([each.auc for each in binary]),
        macro_average_precision=mean([each.average_precision for each in binary]),
        mean_ece=mean([each.ece for each in binary]),
        mean_ece_noise_floor=mean([each.ece_noise_floor for each in binary]),
        goals=options.goals,
        by=options.by,
        variables=variables,
        notes=notes,
    )


def _variable(
    bundle: Bundle, name: str, sample: Sample, rows: Ints, y: Ints, options: EvaluationOptions
) -> VariableFigures:
    variable, calibration, rule = bundle.schema.variables[name], bundle.calibrations[name], options.rules.get(name)
    z, w = sample.logits[rows, bundle.schema.spans[name]].astype(np.float64), sample.weights[rows]
    p = calibration.apply(z) if sample.cross_fitted is None else sample.cross_fitted[rows, bundle.schema.spans[name]]
    notes = [*calibration.notes, *doubtful_labels([sample.ids[row] for row in rows], p, y, variable.outcomes)]
    if not variable.binary:
        plain = calibration.map.apply(z)
        repaired = cord(z, plain, calibration.eta or 0.0, CORD_MARGIN)
        losses = (metrics.log_loss(each, y, sample_weight=w) for each in map(calibration.limited, (repaired, plain)))
        notes.append(cord_note(calibration, metrics.tpcr(z, plain), *losses))
    return VariableFigures(
        **vars(measure(p, y, w)),
        **vars(judge(variable.classes, p, y, w)),
        kind=variable.kind,
        description=variable.description,
        method=calibration.map.method,
        comparison=calibration.comparison,
        cord=calibration.eta is not None,
        tpcr=None if variable.binary else metrics.tpcr(z, p),
        uncalibrated=measure(uncalibrated(z), y, w),
        classes=by_class(variable.classes, p, y, w),
        confusions=confusions(variable.classes, p, y),
        auto_coding=auto_coding(p, y, w, options.goals.precision),
        groups={} if sample.groups is None else by_group([sample.groups[row] for row in rows], p, y, w),
        cuts=cuts(rule, p, y, w, options.goals) if variable.binary else None,
        costs=costs(rule, p, y, w) if rule and rule.actions else None,
        notes=notes,
    )
