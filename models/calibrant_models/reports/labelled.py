"""Reports with their labels and sampling weights, and which of the rows that share an id counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.errors import UserError
from calibrant_models.lineage import TableRecord, Use
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.audits import REVIEW_DRAW, REVIEW_WEIGHT, audit_shares
from calibrant_models.reports.cells import LabelParser
from calibrant_models.reports.parser import Reports
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk
from calibrant_models.schema import Schema

T = TypeVar("T")


class NoLabels(UserError):
    """No random row has a label."""


@dataclass(frozen=True)
class Labelled:
    reports: Reports
    labels: Ints  # rows × variables, coded as in `outcomes`
    weights: Floats  # 0 for a row that stands for no others, and so may train but never calibrate or test
    weighted: bool
    chunks: tuple[Chunk, ...]  # each table's cells as read, for the further columns that were asked for
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return " + ".join(each.table.source.path.name for each in self.chunks)

    def records(self, use: Use) -> list[TableRecord]:
        return [TableRecord.of(each.table.source, use, len(each.numbers)) for each in self.chunks]

    def parse(self, column: str, parser: Callable[[Any], T]) -> list[T]:
        return [value for each in self.chunks for value in each.parse(each.table.require(column, ""), parser)]

    def place(self, row: int) -> str:
        return [f"{each.table.source.path}, row {number}" for each in self.chunks for number in each.numbers][row]

    def each_id_once(self, placeholders: Bools) -> "Labelled":
        """A report's current row takes its latest label of each variable. Its other rows get weight 0."""
        rows, versions = np.arange(len(self.labels)), self.reports.versions
        current = current_rows(self.reports.unique_ids, versions, placeholders)
        if not (repeats := int((current != rows).sum())):
            return self
        labels, weights = self.labels.copy(), np.zeros(len(rows))
        for row in np.argsort(np.nan_to_num(versions, nan=-np.inf), kind="stable"):
            labels[current[row]] = np.where(self.labels[row] == UNKNOWN, labels[current[row]], self.labels[row])
            weights[current[row]] = self.weights[row] or weights[current[row]]
        note = f"{repeats:,} rows repeat an id. Each report counts once, as its latest version."
        return replace(self, labels=labels, weights=weights, notes=(*self.notes, note))


def label_columns(source: ReportTable, schema: Schema) -> dict[str, str]:
    """The table's column for each variable that has one."""
    found = {name: source.table.find(schema.label_column(name)) or source.table.find(name) for name in schema.variables}
    return {name: column for name, column in found.items() if column}


def read_labelled(
    source: ReportTable, schema: Schema, further: Sequence[str] = (), *, need_labels: bool = True
) -> Labelled:
    return read_together([source], schema, further, need_labels=need_labels)


def read_together(
    sources: Sequence[ReportTable], schema: Schema, further: Sequence[str] = (), *, need_labels: bool = True
) -> Labelled:
    """As one table."""
    each, place = (
        [_read(source, schema, further, need_labels) for source in sources],
        places([s.table.source for s in sources]),
    )
    if len({data.weighted for data in each}) > 1:
        raise UserError(f"Of {place}, only some have the sampling weights {schema.columns.weight!r}. Give each them.")
    data = each[0] if len(each) == 1 else _joined(each)
    labelled = (data.labels != UNKNOWN).any(axis=1)
    if any(chunk.table.find(REVIEW_WEIGHT) for chunk in data.chunks):
        shares = audit_shares(data.chunks, labelled)
        note = f"{(shares == 0).sum():,} rows were chosen by review, not at random, so no figure rests on them."
        data = replace(data, weights=data.weights * shares, notes=(*data.notes, note))
    if need_labels and not data.weights[labelled].any():
        raise NoLabels(f"{place} has no labelled row with a weight above 0. Label some random rows.")
    return data


def _read(source: ReportTable, schema: Schema, further: Sequence[str], need_labels: bool) -> Labelled:
    table, columns = source.table, label_columns(source, schema)
    if need_labels and not columns:
        table.require(schema.label_column(next(iter(schema.variables))), "Add the labels of at least one variable.")
    others = [
        *(table.require(name, "Add it.") for name in further),
        *filter(None, map(table.find, (REVIEW_WEIGHT, REVIEW_DRAW))),
    ]
    chunk = table.whole([*source.columns, *columns.values(), *others])
    reports, labels = source.reports(chunk), np.full((len(chunk.numbers), len(schema.variables)), UNKNOWN, np.int64)
    for at, (name, variable) in enumerate(schema.variables.items()):
        if name in columns:
            labels[:, at] = chunk.parse(columns[name], LabelParser(name, variable))
    weights = np.ones(len(labels))
    weight_column = table.find(schema.columns.weight) if schema.columns.weight in source.kept else None
    if weight_column:
        weights = np.array(reports.fields[schema.columns.weight].to_numpy(), np.float64)
        if (blank := np.isnan(weights) & (labels != UNKNOWN).any(axis=1)).any():
            raise chunk.error(int(blank.argmax()), weight_column, "is no weight. Give each labelled row one")
    return Labelled(reports, labels, np.nan_to_num(weights), weight_column is not None, (chunk,), tuple(source.notes))


def _joined(each: Sequence[Labelled]) -> Labelled:
    fields = pa.concat_tables(data.reports.fields for data in each)
    ids = pa.array([id_ for data in each for id_ in data.reports.unique_ids], pa.string())
    return Labelled(
        Reports([text for data in each for text in data.reports.texts], fields.set_column(0, "id", ids)),
        np.vstack([data.labels for data in each]),
        np.concatenate([data.weights for data in each]),
        each[0].weighted,
        tuple(data.chunks[0] for data in each),
        tuple(f"{data.name}: {note}" for data in each for note in data.notes),
    )


def places(sources: Sequence[TableSource]) -> str:
    return " + ".join(str(source.path) for source in sources)


def current_rows(ids: Sequence[object], versions: Floats, placeholders: Bools) -> Ints:
    """For each row, the one that stands for its id: the last of the highest version that is not just a placeholder.

    `aggregate` and the monitor apply the same order in their own stores.
    """
    order = np.lexsort((np.nan_to_num(versions, nan=-np.inf), ~placeholders)).tolist()
    last = {ids[row]: row for row in order}
    return np.array([last[id_] for id_ in ids], np.int64)
