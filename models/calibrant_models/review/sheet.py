"""The sheet that goes to the people who label."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Bools, Floats
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.backend import Backend, embed
from calibrant_models.encoders.choice import open_backend
from calibrant_models.encoders.text import TextReader
from calibrant_models.encoders.weights import load_pretrained
from calibrant_models.errors import UserError
from calibrant_models.network import Network
from calibrant_models.progress import Progress, silent
from calibrant_models.review.choice import Want, choose, wants_from_scores
from calibrant_models.schema import Schema
from calibrant_models.tables.cells import parse_text
from calibrant_models.tables.labelled import REVIEW_WEIGHT
from calibrant_models.tables.reports import ReportTable
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.times import parse_time

REASON, AUDIT = "review_reason", "random audit"


@dataclass(frozen=True)
class Request:
    budget: int
    audit_share: float
    labelled: Sequence[TableSource] = ()  # their reports are not offered again
    seed: int = 0


@dataclass(frozen=True)
class _Pool:
    """Of each report, only what choosing needs: half a million of them take about 500 MB."""

    embeddings: Floats
    logits: Floats
    keyword_hits: Bools
    open: Bools  # readable, and not labelled yet
    first: Bools  # of the reports with its text


def review_sheet(
    start: Bundle | Schema, source: TableSource, request: Request, backend: str = "auto", progress: Progress = silent
) -> pa.Table:
    """With a schema and no bundle yet, reports are chosen by each variable's description and keywords."""
    if isinstance(start, Bundle):
        schema, network = start.schema, Network(start, backend)
        reader, encoder = network.reader, network.backend
    else:
        schema, weights = start, load_pretrained(start.text.encoder)
        window = min(schema.text.max_tokens, weights.architecture.max_position_embeddings)
        reader = TextReader(weights.tokenizer_json, schema.text.model_copy(update={"max_tokens": window}))
        encoder = open_backend(backend, weights)
    table = ReportTable(source, schema.columns, {})
    seen = {
        reader.normalise(text)
        for labelled in request.labelled
        for reports in ReportTable(labelled, schema.columns, {})
        for text in reports.texts
    }
    pool = _read_pool(start, schema, table, reader, encoder, seen, progress)
    if not len(open_rows := np.flatnonzero(pool.open)):
        raise UserError(f"{source.path} has no report that is readable to {schema.text.encoder} and still unlabelled.")
    if isinstance(start, Bundle):
        p = start.probabilities(pool.logits)
        wants = [want for name, span in schema.spans.items() for want in wants_from_scores(name, p[:, span])]
    else:
        wants = list(_wants_from_descriptions(schema, pool, reader, encoder))
    rng, budget = np.random.default_rng(request.seed), min(request.budget, len(open_rows))
    # The audit is drawn first, from every open report, so that nothing about the model can bias it.
    audit = rng.choice(open_rows, round(request.audit_share * budget), replace=False)
    candidates = np.setdiff1d(open_rows[pool.first[open_rows]], audit)
    reasons = dict.fromkeys(audit.tolist(), AUDIT) | choose(wants, pool.embeddings, candidates, budget - len(audit))
    sheet = _sheet(schema, table, reasons, len(open_rows) / max(len(audit), 1))
    return sheet.take(rng.permutation(len(sheet)))  # so that a sheet that is only half done is still a fair half


def _read_pool(
    start: Bundle | Schema,
    schema: Schema,
    table: ReportTable,
    reader: TextReader,
    encoder: Backend,
    seen: set[str],
    progress: Progress,
) -> _Pool:
    patterns = [_keyword_pattern(variable.keywords) for variable in schema.variables.values()]
    total, done = sum(len(reports.texts) for reports in table), 0
    pool = _Pool(
        np.zeros((total, encoder.hidden_size), np.float16),
        np.zeros((total, schema.width), np.float32),
        np.zeros((total, len(patterns)), bool),
        np.zeros(total, bool),
        np.zeros(total, bool),
    )
    met: dict[int, int] = {}
    for reports in table:
        ids, texts = reader.read(reports.texts).ids, list(map(reader.normalise, reports.texts))
        rows, embeddings = slice(done, done + len(ids)), embed(encoder, ids)
        pool.embeddings[rows] = embeddings
        pool.open[rows] = [len(tokens) > 0 and text not in seen for tokens, text in zip(ids, texts, strict=True)]
        pool.first[rows] = [met.setdefault(hash(text), row) == row for row, text in enumerate(texts, done)]
        if isinstance(start, Bundle):
            pool.logits[rows] = start.head.logits(embeddings)
        else:
            pool.keyword_hits[rows] = [[bool(p and p.search(text)) for p in patterns] for text in texts]
        done += len(ids)
        progress("Encoding", done, total)
    return pool


def _keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str] | None:
    """A keyword matches from the start of a Latin word, so "ice" finds "iced" and not "police"."""
    starts = [("(?<![a-z])" if word.isascii() else "") + re.escape(word) for word in keywords if word.strip()]
    return re.compile("|".join(starts), re.IGNORECASE) if starts else None


def _wants_from_descriptions(schema: Schema, pool: _Pool, reader: TextReader, encoder: Backend) -> Iterator[Want]:
    for hits, (name, variable) in zip(pool.keyword_hits.T, schema.variables.items(), strict=True):
        for topic in variable.classes or [variable.description or name]:
            [query] = embed(encoder, reader.read([topic.replace("_", " ")]).ids)
            blocks = (block.astype(np.float32) for block in np.array_split(pool.embeddings, len(hits) // 8192 + 1))
            likeness = np.concatenate([b @ query / np.maximum(np.linalg.norm(b, axis=1), 1e-9) for b in blocks])
            reason = f"may be {name}" if variable.binary else f"may be {name}: {topic}"
            yield Want(reason, likeness / (float(np.linalg.norm(query)) or 1.0) + hits)


def _sheet(schema: Schema, source: ReportTable, reasons: dict[int, str], audit_weight: float) -> pa.Table:
    """The reports' own columns, under the schema's names, then an empty column for each variable."""
    table, columns = source.table, schema.columns
    carried = {name: table.find(name) for name in (columns.time, *columns.keep, columns.weight) if name}
    names = {own: name for name, own in carried.items() if own}
    for given, wanted in ((source.text_columns, columns.text), (source.id_columns, columns.id)):
        names = dict(zip(given, wanted if len(given) == len(wanted) else given, strict=True)) | names
    rows = sorted(reasons)
    found: dict[str, list[str | None]] = {name: [] for name in names.values()}
    for chunk in table.chunks(list(names)):
        here = [row - chunk.before for row in rows if 0 <= row - chunk.before < len(chunk.numbers)]
        for own, name in names.items():
            # Times are spelled out, as a few rows may not show whether the day or the month comes first.
            cells = table.parse_written(chunk, own, parse_time) if name == columns.time else chunk.cells[own]
            found[name] += [parse_text(cells[row]) for row in here]
    if not source.id_columns:
        found = {columns.id[0]: [str(row + 1) for row in rows], **found}
    sheet = {name: pa.array(values, pa.string()) for name, values in found.items()}
    sheet |= {schema.label_column(name): pa.nulls(len(rows), pa.string()) for name in schema.variables}
    sheet[REASON] = pa.array([reasons[row] for row in rows])
    sheet[REVIEW_WEIGHT] = pa.array([audit_weight * (reasons[row] == AUDIT) for row in rows])
    return pa.table(sheet)
