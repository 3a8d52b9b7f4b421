"""Updating a bundle's head from right/wrong feedback."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.maps import Calibration
from calibrant_models.calibration.selection import FOLDS, clearly_worse
from calibrant_models.encoders.head import Head
from calibrant_models.errors import UserError
from calibrant_models.evaluation.samples import Sample, encode_unseen
from calibrant_models.identity import current_rows, fingerprints
from calibrant_models.lineage import TableRecord
from calibrant_models.outcomes import UNKNOWN, label_losses
from calibrant_models.probes import ROWS_TO_TRY, settle_precision
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.feedback import feedback_codes, feedback_columns, read_feedback
from calibrant_models.reports.parser import Reports, weight_and_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk
from calibrant_models.schema import Variable
from calibrant_models.scoring.model import Model
from calibrant_models.training.calibrate import calibrate_variable
from calibrant_models.training.linear import Features, Objective, Problem, fit_linear, log_loss, rlcd
from calibrant_models.training.parts import duplicate_groups, group_folds
from calibrant_models.training.update import Update, compare, conclude

Method = Literal["likelihood", "rlcd"]
LEAST_ANSWERS = 50
TEST_FOLDS = 8  # one of them decides whether the new head is better
LEAST_CHANCE = 0.02  # caps RLCD's importance weights at 50


@dataclass(frozen=True)
class Answers:
    """The feedback on one variable."""

    embeddings: Floats
    codes: Ints
    importance: Floats  # in the head's loss
    weights: Floats  # sampling weights, for calibration
    groups: Ints


def learn(
    model: Model,
    source: TableSource,
    texts: TableSource | None,
    method: Method,
    seed: int = 0,
    progress: Progress = silent,
) -> Update:
    """`texts` is a table of reports to join by id, for feedback that does not carry its texts."""
    bundle, schema = model.bundle, model.bundle.schema
    table = ReportTable(source, schema.columns, {}, need_text=texts is None, need_time=False)
    if schema.columns.weight:
        table.table.require("weight", "The bundle is calibrated with sampling weights, so each answer needs one.")
    chunk = table.table.whole([*table.columns, *feedback_columns(table.table)])
    reports, feedback = table.reports(chunk), read_feedback(table.table, chunk, schema)
    narratives = reports.texts if texts is None else _join(model, table, chunk, reports, texts)
    encoded, seen, notes = encode_unseen(model, narratives, progress, to_refit=True)
    ids = reports.ids
    plain = [model.network.reader.normalise(text) for text in narratives]
    groups = duplicate_groups(ids, plain)
    if unscored := int((~encoded.ok & ~seen).sum()):
        notes.append(f"{unscored:,} rows have no text that gets a score, and are left out.")
    # An answer that is judged again is a correction, not more evidence.
    latest = {key: row for row, key in enumerate(zip(feedback.variables, ids, feedback.answers, strict=True))}

    weight, bias, reference = bundle.head.weight.copy(), bundle.head.bias.copy(), bundle.held_out.logits.copy()
    calibrations, comparisons = dict(bundle.calibrations), {}
    tested = np.full((len(ids), len(schema.variables)), UNKNOWN)
    for at, (name, variable) in enumerate(schema.variables.items()):
        rows = np.array([row for key, row in latest.items() if key[0] == name and encoded.ok[row]], np.int64)
        if len(set(groups[rows][feedback.weights[rows] > 0])) < LEAST_ANSWERS:
            notes += [f"{name} has fewer than {LEAST_ANSWERS} answers, and is unchanged."] if len(rows) else []
            continue
        codes = feedback_codes(feedback.answers[rows], feedback.correct[rows], binary=variable.binary)
        # Feedback on a binary variable is a full label, whichever answer was shown.
        by_rlcd = method == "rlcd" and not variable.binary
        importance = 1 / np.maximum(feedback.chances[rows], LEAST_CHANCE) if by_rlcd else np.ones(len(rows))
        answers = Answers(encoded.embeddings[rows], codes, importance, feedback.weights[rows], groups[rows])
        span, test = schema.spans[name], (group_folds(groups[rows], TEST_FOLDS, seed) == 0)
        prior = Head(weight[:, span], bias[span])
        head, calibration, logits = update_head(variable, prior, answers, ~test, rlcd if by_rlcd else log_loss)
        test &= answers.weights > 0
        old = calibrations[name].apply(encoded.logits[rows[test], span])
        new, y, w = calibration.apply(head.logits(answers.embeddings[test])), codes[test], answers.weights[test]
        better = clearly_worse(label_losses(old, y), label_losses(new, y), w, 1)
        comparisons[name], tested[rows[test], at] = compare(old, new, y, w, better), y
        if better:
            weight[:, span], bias[span], calibrations[name] = head.weight, head.bias, calibration
            reference[:, span] = np.random.default_rng(seed).choice(logits, len(reference)).round(4)
    if not comparisons:
        need = f"{source.path}: learning needs {LEAST_ANSWERS} answers on different texts for some variable."
        raise UserError(" ".join([need, *notes]))
    held_out = bundle.held_out.model_copy(update={"logits": reference})
    changed = replace(bundle, head=Head(weight, bias), calibrations=calibrations, held_out=held_out)
    if (known := bundle.training.fingerprints) is not None:
        judged = fingerprints([text for text, ok in zip(plain, encoded.ok, strict=True) if ok])
        prints = {
            "fingerprints": np.union1d(known, judged),
            "calibrated_on": np.setdiff1d(bundle.training.calibrated_on, judged),
        }
        changed = replace(changed, training=bundle.training.model_copy(update=prints))
    changed = settle_precision(changed, model.network.reader.read(narratives[: 2 * ROWS_TO_TRY]).ids)
    weights, tables = feedback.weights * (tested != UNKNOWN).any(axis=1), [TableRecord.of(source, "feedback", len(ids))]
    sample = Sample(ids, changed.head.logits(encoded.embeddings), tested, weights, source.path.name)
    return conclude(bundle, changed, "learned", tables, comparisons, notes, sample)


def update_head(
    variable: Variable, prior: Head, answers: Answers, rows: Bools, objective: Objective
) -> tuple[Head, Calibration, Floats]:
    """A head near the prior, its calibration, and the cross-fitted logits on which that was fitted."""
    fold = group_folds(answers.groups, FOLDS, 1)
    problem = Problem(Features.of(answers.embeddings), prior, answers.codes, answers.importance, objective)
    folds = [(rows & (fold != each), rows & (fold == each)) for each in range(FOLDS)]
    head, logits = fit_linear(problem, prior.logits(answers.embeddings), folds, rows)
    return head, calibrate_variable(variable, logits[rows], answers.codes[rows], answers.weights[rows]), logits[rows]


def _join(model: Model, feedback: ReportTable, chunk: Chunk, reports: Reports, texts: TableSource) -> list[str | None]:
    source = ReportTable(texts, model.bundle.schema.columns, weight_and_version(model.bundle.kept), need_time=False)
    feedback.require_ids()
    source.require_ids()
    ids = reports.ids
    wanted = set(ids)
    rows = [row for each in source for row in zip(each.ids, each.texts, each.versions, strict=True) if row[0] in wanted]
    placeholders = np.array([model.network.reader.is_placeholder(text) for _, text, _ in rows], bool)
    current = current_rows([row[0] for row in rows], np.array([row[2] for row in rows]), placeholders)
    found = {rows[row][0]: rows[row][1] for row in current.tolist()}
    for row, id_ in enumerate(ids):
        if id_ not in found:
            problem = f"is not an id in {source.table.source.path}. Correct it, or remove the row"
            raise chunk.error(row, feedback.columns[0], problem)
    return [found[id_] for id_ in ids]
