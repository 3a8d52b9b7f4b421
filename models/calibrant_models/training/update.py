"""A bundle's successor, and the held-out comparison that justifies it. Recalibrating makes one on the same encoder."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.calibration.reliability import Reliability, reliability, top_label
from calibrant_models.calibration.selection import clearly_worse
from calibrant_models.errors import UserError
from calibrant_models.evaluation.evaluate import Evaluation, EvaluationOptions, evaluate
from calibrant_models.evaluation.samples import Sample, unseen_sample
from calibrant_models.evaluation.verdicts import LEAST_LABELS
from calibrant_models.identity import fingerprints
from calibrant_models.lineage import Lineage, TableRecord
from calibrant_models.outcomes import UNKNOWN, label_losses
from calibrant_models.probes import with_bf16
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.labelled import places, read_together
from calibrant_models.reports.parser import weight_and_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.scoring.model import Model
from calibrant_models.training.calibrate import calibrate_variable, cross_fit
from calibrant_models.training.parts import duplicate_groups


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
    held_out: Sample  # the labels that the comparisons rest on

    @property
    def better(self) -> bool:
        return any(comparison.adopted for comparison in self.comparisons.values())

    def evaluation(self) -> Evaluation:
        """Without the variables of `judged_answers`: feedback names a report's class only where the model was right."""
        partial = (self.held_out.labels < UNKNOWN).any(axis=0)
        sample = replace(self.held_out, labels=np.where(partial, UNKNOWN, self.held_out.labels))
        return replace(evaluate(self.bundle, sample, EvaluationOptions(), []), notes=self.notes)

    def judged_answers(self) -> dict[str, Reliability]:
        """For each variable that has feedback on its classes, how often the answers that were judged came true."""
        sample, found = self.held_out, {}
        p = sample.probabilities(self.bundle)
        for (name, span), codes in zip(self.bundle.schema.spans.items(), sample.labels.T, strict=True):
            if (codes < UNKNOWN).any() and (rows := (codes != UNKNOWN) & (sample.weights > 0)).any():
                found[name] = _reliability(p[rows, span], codes[rows], sample.weights[rows])
        return found


def compare(old: Floats, new: Floats, codes: Ints, w: Floats, adopted: bool) -> Comparison:
    losses = [float(np.average(label_losses(p, codes), weights=w)) for p in (old, new)]
    eces = [_reliability(p, codes, w).ece for p in (old, new)]
    return Comparison(len(codes), losses[0], losses[1], eces[0], eces[1], adopted)


def conclude(
    old: Bundle,
    new: Bundle,
    step: str,
    tables: Sequence[TableRecord],
    comparisons: dict[str, Comparison],
    notes: list[str],
    held_out: Sample,
) -> Update:
    """The old test figures describe the old bundle, so the new one carries the comparison in their place."""
    compared = {name: asdict(comparison) for name, comparison in comparisons.items()}
    figures = {"training": old.figures.get("training"), step: {"from": old.id, "variables": compared}}
    lineage = (old.lineage or Lineage()).successor(old.id, tables)
    return Update(replace(new, figures=figures, lineage=lineage, stored_manifest=None), comparisons, notes, held_out)


def _reliability(p: Floats, codes: Ints, w: Floats) -> Reliability:
    """Of the top label; or, for feedback, of the answer that was judged."""
    return reliability(*top_label(p, codes, np.full(len(p), (codes < 0).any())), w)


def recalibrate_from_tables(model: Model, sources: Sequence[TableSource], progress: Progress = silent) -> Update:
    bundle, weight = model.bundle, model.bundle.schema.columns.weight
    tables = [
        ReportTable(each, bundle.schema.columns, weight_and_version(bundle.kept), need_time=False) for each in sources
    ]
    for source, table in zip(sources, tables, strict=True):
        if weight and not table.table.find(weight):
            raise UserError(
                f"{source.path} has no column {weight!r}, and the bundle is calibrated with those sampling weights. "
                "Add it, with 1 in each row if the rows are a random sample."
            )
    data = read_together(tables, bundle.schema)
    sample, notes = unseen_sample(model, data, places(sources), progress, to_recalibrate=True)
    texts = [model.network.reader.normalise(text) for text in data.reports.texts]
    update = recalibrate(
        bundle, sample, duplicate_groups(data.reports.unique_ids, texts), data.records("recalibration"), notes, progress
    )
    used = fingerprints(texts)[(sample.weights > 0) & (sample.labels >= 0).any(axis=1) & update.better]
    training = bundle.training.model_copy(update={"recalibrated_on": np.union1d(bundle.training.recalibrated_on, used)})
    return replace(update, bundle=replace(update.bundle, training=training))


def recalibrate(
    bundle: Bundle,
    sample: Sample,
    groups: Ints,
    tables: Sequence[TableRecord],
    notes: list[str],
    progress: Progress = silent,
    only: Collection[str] | None = None,
) -> Update:
    """Each row is judged by a map that was fitted without it, or any row of its group."""
    calibrations, comparisons, scarce = dict(bundle.calibrations), {}, []
    p = bundle.probabilities(sample.logits)
    for done, (name, codes) in enumerate(zip(bundle.schema.variables, sample.labels.T, strict=True), 1):
        if only is not None and name not in only:
            continue
        rows = np.flatnonzero((codes != UNKNOWN) & (sample.weights > 0))
        if len(set(groups[rows])) < LEAST_LABELS:
            scarce.append(f"{name} ({len(rows)})")
            continue
        z, y, w = sample.logits[rows, bundle.schema.spans[name]], codes[rows], sample.weights[rows]
        old, new = bundle.calibrations[name].apply(z), cross_fit(bundle.schema.variables[name], z, y, w, groups[rows])
        better = clearly_worse(label_losses(old, y), label_losses(new, y), w, 1)
        comparisons[name] = compare(old, new, y, w, better)
        if better:
            calibrations[name] = calibrate_variable(bundle.schema.variables[name], z, y, w)
            p[rows, bundle.schema.spans[name]] = new
        progress("Calibrating", done, len(calibrations))
    if not comparisons:
        raise UserError(
            " ".join([f"Recalibrating needs {LEAST_LABELS} labels of a variable; found {', '.join(scarce)}.", *notes])
        )
    if scarce:
        notes = [*notes, f"Fewer than {LEAST_LABELS} labels, so unchanged: {', '.join(scarce)}."]
    changed = with_bf16(replace(bundle, calibrations=calibrations), None)  # a steeper map magnifies its rounding
    return conclude(bundle, changed, "recalibrated", tables, comparisons, notes, replace(sample, cross_fitted=p))
