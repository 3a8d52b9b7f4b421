"""The reports to choose from, encoded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.network import Encoded
from calibrant_models.progress import Progress
from calibrant_models.reports.amendments import current_rows
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Schema


@dataclass(frozen=True)
class Pool:
    """Of each report, only what choosing needs: half a million of them take about 500 MB."""

    embeddings: Floats
    logits: Floats
    keyword_hits: Bools
    open: Bools  # gets a score, is the current version of its report, and is not labelled yet
    first: Bools  # of the open reports with its text


def read_pool(
    schema: Schema,
    table: ReportTable,
    reader: TextReader,
    encode: Callable[[Sequence[str | None]], Encoded],
    seen: set[str],
    progress: Progress,
) -> Pool:
    patterns = [_keyword_pattern(variable.keywords) for variable in schema.variables.values()]
    total, done = sum(len(reports.texts) for reports in table), 0
    pool = Pool(
        np.zeros((total, encode([]).embeddings.shape[1]), np.float16),
        np.zeros((total, schema.width), np.float32),
        np.zeros((total, len(patterns)), bool),
        np.zeros(total, bool),
        np.zeros(total, bool),
    )
    ids, digests = np.zeros(total, np.int64), np.zeros(total, np.int64)
    versions, placeholders = np.zeros(total), np.zeros(total, bool)
    for reports in table:
        encoded, texts = encode(reports.texts), list(map(reader.normalise, reports.texts))
        rows = slice(done, done + len(texts))
        pool.embeddings[rows], pool.logits[rows] = encoded.embeddings, encoded.logits
        pool.open[rows] = encoded.ok & [text not in seen for text in texts]
        pool.keyword_hits[rows] = [[bool(p and p.search(text)) for p in patterns] for text in texts]
        ids[rows], digests[rows] = list(map(hash, reports.unique_ids)), list(map(hash, texts))
        versions[rows], placeholders[rows] = reports.versions, encoded.placeholders
        done += len(texts)
        progress("Encoding", done, total)
    pool.open[current_rows(ids.tolist(), versions, placeholders) != np.arange(total)] = False
    open_rows = np.flatnonzero(pool.open)
    pool.first[open_rows[np.unique(digests[open_rows], return_index=True)[1]]] = True
    return pool


def _keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str] | None:
    """A keyword matches from the start of a Latin word, so "ice" finds "iced" and not "police"."""
    starts = [("(?<![a-z])" if word.isascii() else "") + re.escape(word) for word in keywords if word.strip()]
    return re.compile("|".join(starts), re.IGNORECASE) if starts else None
