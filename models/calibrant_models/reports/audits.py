"""The random rows of review sheets, and how much each counts when several sheets are used together."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.reports.cells import is_missing, parse_text, parse_weight
from calibrant_models.reports.table import Chunk

REVIEW_REASON, REVIEW_WEIGHT, REVIEW_DRAW = SHEET_COLUMNS = ("review_reason", "review_weight", "review_draw")


class Draw(NamedTuple):
    """A report's place in the random order from which audits are taken, one after another."""

    source: str  # the same for sheets that sample the same reports
    seed: int
    ticket: int

    def __str__(self) -> str:
        return f"t{self.source}/{self.seed}/{self.ticket}"  # which no spreadsheet takes for a number or a date


def parse_draw(cell: Any) -> Draw | None:
    found = re.fullmatch(r"t(\w+)/(\d+)/(\d+)", (parse_text(cell) or "").strip())
    return found and Draw(found[1], int(found[2]), int(found[3]))


def is_from_sheet(cells: Iterable[Any]) -> bool:
    """Of a row's cells in `SHEET_COLUMNS`. A sheet may have been pasted under another table."""
    return not all(map(is_missing, cells))


def review_weights(chunk: Chunk) -> Floats:
    """NaN for a row that is from no sheet."""
    column = chunk.table.find(REVIEW_WEIGHT)
    return np.array(chunk.parse_written(column, parse_weight) if column else [None] * len(chunk.numbers), np.float64)


def audit_shares(chunks: Sequence[Chunk], tables: Ints, labelled: Bools) -> Floats:
    """A weight for each row of all the tables: 0 if it was chosen, and on average 1 if it is random.

    `tables` says which of them each row is from.

    A later audit passes over reports that an earlier sheet chose, which are mostly the rare cases. So those that it
    would have drawn count as part of it.
    """
    weights = np.concatenate(list(map(review_weights, chunks)))
    draws = [draw or Draw(f"table {at}", 0, -1) for at, chunk in enumerate(chunks) for draw in _draws(chunk)]
    sources, seeds, tickets = map(np.array, zip(*draws, strict=True))
    audit, shares = weights > 0, np.isnan(weights).astype(np.float64)
    for source in np.unique(sources[audit]):
        own, drawn = sources == source, audit & (sources == source)
        sheets = [
            drawn & (tables == table) & (seeds == seed)
            for table, seed in set(zip(tables[drawn], seeds[drawn], strict=True))
        ]
        for sheet in sheets:
            within = (tickets > tickets[sheet].min()) & (tickets < tickets[sheet].max())
            drawn = drawn | (own & within & (seeds == seeds[sheet][0]) & (weights == 0))
        population = max(weights[sheet].sum() for sheet in sheets)
        shares[drawn] = population / max((drawn & labelled).sum(), 1) if len(chunks) > 1 else 1
    random = (shares > 0) & ~np.isnan(weights)
    shares[random] /= shares[random & labelled].mean() if (random & labelled).any() else 1
    return np.asarray(shares)


def _draws(chunk: Chunk) -> list[Draw | None]:
    column = chunk.table.find(REVIEW_DRAW)
    return chunk.parse(column, parse_draw) if column else [None] * len(chunk.numbers)
