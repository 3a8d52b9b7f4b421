"""The sheet that goes to the people who label."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calibrant.analysis.review.choice import choose, criteria_from_descriptions, criteria_from_scores
from calibrant.analysis.review.pool import Pool, Pretrained, encode_rows, read_pool
from calibrant_kernels.arrays import Floats
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import UserError
from calibrant_models.identity import fingerprints
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.audits import REVIEW_DRAW, REVIEW_REASON, REVIEW_WEIGHT, Draw, parse_draw
from calibrant_models.reports.cells import parse_text
from calibrant_models.reports.parser import version_of
from calibrant_models.reports.reports import REVIEW_ROW, ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import Schema
from calibrant_models.scoring.network import Network
from calibrant_models.teachers.answers import read_answers

AUDIT, SUGGESTED = "random audit", "_suggested"


@dataclass(frozen=True)
class Request:
    budget: int
    audit_share: float
    labelled: Sequence[TableSource] = ()  # their reports are not offered again
    seed: int = 0
    answers: TableSource | None = None  # a teacher's
    suggest: bool = False


def review_sheet(
    start: Bundle | Schema, source: TableSource, request: Request, backend: str = "auto", progress: Progress = silent
) -> pa.Table:
    """With no bundle yet, reports are chosen by a teacher's answers, or by each variable's description and keywords."""
    schema = start.schema if isinstance(start, Bundle) else start
    if request.suggest and not (request.answers or isinstance(start, Bundle)):
        raise UserError("--suggest needs a model's scores. Give a bundle in place of the schema, or --answers.")
    if request.suggest and not any(variable.classes for variable in schema.variables.values()):
        raise UserError("--suggest shows classes, and every variable here is yes or no. Leave it out.")
    encoder = Network(start, backend) if isinstance(start, Bundle) else Pretrained(schema, backend)
    reader, table = encoder.reader, ReportTable(source, schema.columns, version_of(schema.columns))
    seen = fingerprints(
        reader.normalise(text)
        for labelled in request.labelled
        for reports in ReportTable(labelled, schema.columns, {}, need_time=False)
        for text in reports.texts
    )
    pool = read_pool(schema, table, reader, request.seed, seen)
    wanted, p = pool.open, None
    if request.answers:
        p = read_answers(schema, request.answers, reader.normalise).about(pool.fingerprints)
        if not (wanted := pool.open & ~np.isnan(p).all(axis=1)).any():
            raise UserError(f"{request.answers.path} answers none of the unlabelled reports of {source.path}.")
    embeddings, logits, encoded = encode_rows(table, wanted, encoder.encode, progress)
    if not len(shuffled := pool.shuffled[(encoded | ~wanted)[pool.shuffled]]):
        raise UserError(f"{source.path} has no report that is readable to {schema.text.encoder} and still unlabelled.")
    if p is None and isinstance(start, Bundle):
        p = np.where(encoded[:, None], start.probabilities(logits), np.nan)
    criteria = []
    for name, span in schema.spans.items():
        own = [] if p is None else criteria_from_scores(name, p[:, span])
        if not own and isinstance(encoder, Pretrained):
            own = list(criteria_from_descriptions(schema, name, pool, embeddings, encoder))
        criteria += own
    # The audit is drawn first, from every open report, so that nothing about the model can bias it. `ask` reads
    # reports in the same order, so a teacher has answered the audit too, and can be judged on it.
    budget = min(request.budget, len(shuffled))
    audit = shuffled[: round(request.audit_share * budget)]
    candidates = np.setdiff1d(np.flatnonzero(encoded & pool.first), audit)
    chosen = choose(criteria, embeddings, candidates, budget - len(audit))
    if request.answers and len(audit) + len(chosen) < budget:  # the teacher read too few, so the audit is longer
        taken = np.isin(shuffled, list(chosen))
        audit = shuffled[: np.searchsorted(np.cumsum(~taken), budget - len(chosen)) + 1]
    reasons = chosen | dict.fromkeys(audit.tolist(), AUDIT)
    sheet = _sheet(schema, table, reasons, len(shuffled) / max(len(audit), 1))
    source_name = _source_name(pool, schema, reader, request.labelled)
    draws = [str(Draw(source_name, request.seed, ticket)) for ticket in pool.tickets[sorted(reasons)].tolist()]
    sheet = sheet.append_column(REVIEW_DRAW, pa.array(draws, pa.string()))
    for name, variable in schema.variables.items():
        if request.suggest and variable.classes and p is not None:  # a suggestion sways, so the audit gets none
            scores = [None if reasons[row] == AUDIT else p[row, schema.spans[name]] for row in sorted(reasons)]
            at, shown = sheet.column_names.index(schema.label_column(name)), _suggestions(variable.classes, scores)
            sheet = sheet.add_column(at + 1, name + SUGGESTED, pa.array(shown, pa.string()))
    order = np.random.default_rng(request.seed).permutation(len(sheet))
    return sheet.take(order)  # so that a sheet that is only half done is still a fair half


def _source_name(pool: Pool, schema: Schema, reader: TextReader, labelled: Sequence[TableSource]) -> str:
    """That of an earlier sheet from the same reports, though more may have come since; or else a digest of them."""
    for earlier in (ReportTable(each, schema.columns, {}, need_time=False) for each in labelled):
        if column := earlier.table.find(REVIEW_DRAW):
            chunk = earlier.table.whole([*earlier.text_columns, column])
            prints = fingerprints(list(map(reader.normalise, earlier.parser.texts(chunk))))
            if np.isin(prints, pool.fingerprints).mean() > 0.5 and (draw := chunk.parse(column, parse_draw)[0]):
                return draw.source
    return hashlib.sha256(np.sort(pool.fingerprints).tobytes()).hexdigest()[:8]


def _suggestions(classes: Sequence[str], rows: Sequence[Floats | None]) -> list[str | None]:
    return [
        None if p is None or np.isnan(p[0]) else "; ".join(classes[k] for k in np.argsort(-p, kind="stable")[:3])
        for p in rows
    ]


def _sheet(schema: Schema, source: ReportTable, reasons: dict[int, str], audit_weight: float) -> pa.Table:
    """The reports' own columns, under the schema's names, then an empty column for each variable."""
    table, columns = source.table, schema.columns
    carried = {
        name: table.find(name) for name in (columns.time, columns.version, *columns.keep, columns.weight) if name
    }
    names = {own: name for name, own in carried.items() if own}
    for given, wanted in ((source.text_columns, columns.text), (source.id_columns, columns.id)):
        names = dict(zip(given, wanted if len(given) == len(wanted) else given, strict=True)) | names
    rows = sorted(reasons)
    found: dict[str, list[str | None]] = {name: [] for name in names.values()}
    for chunk in table.chunks(list(names)):
        here = [row - chunk.before for row in rows if 0 <= row - chunk.before < len(chunk.numbers)]
        for own, name in names.items():
            # Times are spelled out, as a few rows may not show whether the day or the month comes first.
            cells = chunk.parse_written(own, parse_time) if name == columns.time else chunk.cells[own]
            found[name] += [parse_text(cells[row]) for row in here]
    if not source.id_columns:
        found = {REVIEW_ROW: [str(row + 1) for row in rows], **found}
    sheet = {name: pa.array(values, pa.string()) for name, values in found.items()}
    sheet |= {schema.label_column(name): pa.nulls(len(rows), pa.string()) for name in schema.variables}
    sheet[REVIEW_REASON] = pa.array([reasons[row] for row in rows])
    sheet[REVIEW_WEIGHT] = pa.array([audit_weight * (reasons[row] == AUDIT) for row in rows])
    return pa.table(sheet)
