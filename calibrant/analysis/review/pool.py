"""The reports of a table that could be labelled, whether by people or by a teacher."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.identity import current_rows, each_text_once, fingerprints
from calibrant_models.progress import Progress
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.status import Status
from calibrant_models.schema import Schema
from calibrant_models.scoring.network import Encoded


@dataclass(frozen=True)
class Pool:
    """Of each row, only what choosing needs."""

    keyword_hits: Bools
    fingerprints: Ints
    open: Bools  # can be read, is the current version of its report, and is not labelled yet
    first: Bools  # of the open reports with its text
    tickets: Ints  # random numbers that only a report's id and text, and the seed, decide

    @property
    def shuffled(self) -> Ints:
        """The open rows."""
        rows = np.flatnonzero(self.open)
        return np.asarray(rows[np.argsort(self.tickets[rows])])


def read_pool(schema: Schema, table: ReportTable, reader: TextReader, seed: int, seen: Ints | tuple[()] = ()) -> Pool:
    """`seen` are the fingerprints of the texts that have labels."""
    patterns = [_keyword_pattern(variable.keywords) for variable in schema.variables.values()]
    pieces = []
    for reports in table:
        status, texts = reader.read(reports.texts).status, list(map(reader.normalise, reports.texts))
        prints, ids = fingerprints(texts), reports.unique_ids
        tickets = (
            hashlib.blake2b(f"{seed} {print_} {id_}".encode(), digest_size=8).digest()
            for print_, id_ in zip(prints, ids, strict=True)
        )
        pieces.append(
            (
                np.array([[bool(p and p.search(text)) for p in patterns] for text in texts]),
                prints,
                status == Status.OK,
                (np.frombuffer(b"".join(tickets), "<u8") >> 24).astype(np.int64),
                np.array(list(map(hash, ids))),
                reports.versions,
                status == Status.PLACEHOLDER,
            )
        )
    if not pieces:
        table.table.whole(table.columns)  # says that there are no rows
    hits, prints, open_, lots, id_hashes, versions, placeholders = map(np.concatenate, zip(*pieces, strict=True))
    open_ &= ~np.isin(prints, seen)
    open_ &= current_rows(id_hashes.tolist(), versions, placeholders) == np.arange(len(open_))
    first = np.zeros(len(open_), bool)
    first[each_text_once(np.flatnonzero(open_), prints)] = True
    return Pool(hits, prints, open_, first, lots)


def _keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str] | None:
    """A keyword matches from the start of a Latin word, so "ice" finds "iced" and not "police"."""
    starts = [("(?<![a-z])" if word.isascii() else "") + re.escape(word) for word in keywords if word.strip()]
    return re.compile("|".join(starts), re.IGNORECASE) if starts else None


def encode_rows(
    table: ReportTable, wanted: Bools, encode: Callable[[Sequence[str | None]], Encoded], progress: Progress
) -> tuple[Floats, Floats, Bools]:
    """Every row's embedding and logits, which are 0 unless it is wanted, and whether it got them.

    Half a million rows take about 500 MB.
    """
    empty, start, done = encode([]), 0, 0
    embeddings = np.zeros((len(wanted), empty.embeddings.shape[1]), np.float16)
    logits, ok = np.zeros((len(wanted), empty.logits.shape[1]), np.float32), np.zeros(len(wanted), bool)
    for reports in table:
        here = np.flatnonzero(wanted[start : start + len(reports.texts)])
        encoded, rows = encode([reports.texts[row] for row in here.tolist()]), start + here
        embeddings[rows], logits[rows], ok[rows] = encoded.embeddings, encoded.logits, encoded.ok
        start, done = start + len(reports.texts), done + len(here)
        progress("Encoding", done, int(wanted.sum()))
    return embeddings, logits, ok


class Pretrained:
    """The schema's encoder as it was published, which stands in before there is a bundle."""

    def __init__(self, schema: Schema, backend: str) -> None:
        weights = load_pretrained(schema.text.encoder)
        settings = schema.text.for_encoder(schema.text.encoder, weights.architecture.max_position_embeddings)
        self.reader, self.backend = TextReader(weights.tokenizer_json, settings), open_backend(backend, weights)

    def encode(self, texts: Sequence[str | None]) -> Encoded:
        tokens = self.reader.read(texts)
        return Encoded(embed(self.backend, tokens.ids), np.zeros((len(texts), 0)), tokens.status, tokens.truncated)
