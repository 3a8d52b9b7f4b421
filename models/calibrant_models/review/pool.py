"""The reports to choose from, encoded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.backend import Backend, embed
from calibrant_models.encoders.text import TextReader
from calibrant_models.progress import Progress
from calibrant_models.schema import Schema
from calibrant_models.tables.reports import ReportTable


@dataclass(frozen=True)
class Pool:
    """Of each report, only what choosing needs: half a million of them take about 500 MB."""

    embeddings: Floats
    logits: Floats
    keyword_hits: Bools
    open: Bools  # readable, and not labelled yet
    first: Bools  # of the reports with its text


def read_pool(
    start: Bundle | Schema,
    schema: Schema,
    table: ReportTable,
    reader: TextReader,
    encoder: Backend,
    seen: set[str],
    progress: Progress,
) -> Pool:
    patterns = [_keyword_pattern(variable.keywords) for variable in schema.variables.values()]
    total, done = sum(len(reports.texts) for reports in table), 0
    pool = Pool(
        np.zeros((total, encoder.architecture.hidden_size), np.float16),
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
