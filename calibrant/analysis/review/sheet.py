"""The sheet that goes to the people who label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from calibrant.analysis.review.choice import choose, criteria_from_descriptions, criteria_from_scores, read_pool
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.encoders.encoder import Backend, embed
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import UserError
from calibrant_models.network import Encoded, Network
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.cells import parse_text
from calibrant_models.reports.labelled import REVIEW_WEIGHT
from calibrant_models.reports.parser import version_of
from calibrant_models.reports.reports import REVIEW_ROW, ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import Schema

REASON, AUDIT = "review_reason", "random audit"


@dataclass(frozen=True)
class Request:
    budget: int
    audit_share: float
    labelled: Sequence[TableSource] = ()  # their reports are not offered again
    seed: int = 0


def review_sheet(
    start: Bundle | Schema, source: TableSource, request: Request, backend: str = "auto", progress: Progress = silent
) -> pa.Table:
    """With a schema and no bundle yet, reports are chosen by each variable's description and keywords."""
    if isinstance(start, Bundle):
        schema, network = start.schema, Network(start, backend)
        reader, encoder = network.reader, network.backend
        encode: Callable[[Sequence[str | None]], Encoded] = network.encode
    else:
        schema, weights = start, load_pretrained(start.text.encoder)
        settings = schema.text.for_encoder(schema.text.encoder, weights.architecture.max_position_embeddings)
        reader = TextReader(weights.tokenizer_json, settings)
        encoder = open_backend(backend, weights)
        encode = partial(_encode_without_head, schema, reader, encoder)
    table = ReportTable(source, schema.columns, version_of(schema.columns))
    seen = {
        reader.normalise(text)
        for labelled in request.labelled
        for reports in ReportTable(labelled, schema.columns, {}, need_time=False)
        for text in reports.texts
    }
    pool = read_pool(schema, table, reader, encode, seen, progress)
    if not len(open_rows := np.flatnonzero(pool.open)):
        raise UserError(f"{source.path} has no report that is readable to {schema.text.encoder} and still unlabelled.")
    if isinstance(start, Bundle):
        p = start.probabilities(pool.logits)
        criteria = [
            criterion for name, span in schema.spans.items() for criterion in criteria_from_scores(name, p[:, span])
        ]
    else:
        criteria = list(criteria_from_descriptions(schema, pool, reader, encoder))
    rng, budget = np.random.default_rng(request.seed), min(request.budget, len(open_rows))
    # The audit is drawn first, from every open report, so that nothing about the model can bias it.
    audit = rng.choice(open_rows, round(request.audit_share * budget), replace=False)
    candidates = np.setdiff1d(open_rows[pool.first[open_rows]], audit)
    reasons = dict.fromkeys(audit.tolist(), AUDIT) | choose(criteria, pool.embeddings, candidates, budget - len(audit))
    sheet = _sheet(schema, table, reasons, len(open_rows) / max(len(audit), 1))
    return sheet.take(rng.permutation(len(sheet)))  # so that a sheet that is only half done is still a fair half


def _encode_without_head(schema: Schema, reader: TextReader, encoder: Backend, texts: Sequence[str | None]) -> Encoded:
    tokens = reader.read(texts)
    return Encoded(embed(encoder, tokens.ids), np.zeros((len(texts), schema.width)), tokens.status, tokens.truncated)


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
    sheet[REASON] = pa.array([reasons[row] for row in rows])
    sheet[REVIEW_WEIGHT] = pa.array([audit_weight * (reasons[row] == AUDIT) for row in rows])
    return pa.table(sheet)
