"""Reports with their labels and sampling weights, and what becomes of the labels of rows that share an id."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.encoders.text.cleaning import clean, is_null_word
from calibrant_models.errors import UserError
from calibrant_models.identity import current_rows, recency, text_key
from calibrant_models.lineage import TableRecord, Use
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.audits import REVIEW_WEIGHT, SHEET_COLUMNS, audit_shares, is_from_sheet
from calibrant_models.reports.cells import LabelParser
from calibrant_models.reports.parser import Reports
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk
from calibrant_models.schema import Schema, Variable

T = TypeVar("T")
LEAST_TICKS = 10  # on a sheet, before it is plain that its blanks were meant as answers


class NoLabels(UserError):
    """No random row has a label."""


class _Change(NamedTuple):
    """Two rows of one report that label a variable differently."""

    variable: str
    old: int
    new: int


@dataclass(frozen=True)
class Labelled:
    reports: Reports
    variables: tuple[str, ...]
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

    @cached_property
    def tables(self) -> Ints:
        """Which of the tables each row is from."""
        return np.repeat(np.arange(len(self.chunks)), [len(each.numbers) for each in self.chunks])

    def place(self, *rows: int) -> str:
        """Of rows from one table."""
        chunk, first = self.chunks[self.tables[rows[0]]], int(np.searchsorted(self.tables, self.tables[rows[0]]))
        numbers = " and ".join(str(chunk.numbers[row - first]) for row in rows)
        return f"{chunk.table.source.path}, row{'s' * (len(rows) > 1)} {numbers}"

    def each_id_once(self, placeholders: Bools | None = None) -> "Labelled":
        """A report's latest version takes its latest label of each variable. Its other rows get none, and weigh 0."""
        ids, versions, none = self.reports.unique_ids, self.reports.versions, np.zeros(len(self.labels), bool)
        # A later table that leaves the narrative out gives only labels.
        only_labels = (self.tables > 0) & [is_null_word(text or "") for text in self.reports.texts]
        current = current_rows(ids, versions, only_labels if placeholders is None else only_labels | placeholders)
        if not len(repeated := np.flatnonzero(np.bincount(current)[current] > 1)):
            return self
        labels, weights, givers = self.labels.copy(), self.weights.copy(), np.full(self.labels.shape, -1)
        labels[repeated], weights[repeated], changes = UNKNOWN, 0, []
        order = np.lexsort(recency(none, self._versions_labelled(current), np.arange(len(ids)))[::-1])
        for row in order[np.isin(order, repeated)].tolist():
            to, known = current[row], self.labels[row] != UNKNOWN
            changed = np.flatnonzero(known & (labels[to] != UNKNOWN) & (labels[to] != self.labels[row]))
            changes += [_Change(self.variables[at], int(givers[to, at]), row) for at in changed]
            labels[to, known], givers[to, known] = self.labels[row, known], row
            weights[to] = self.weights[row] or weights[to]
        reports = len(set(current[repeated]))
        note = f"{len(repeated) - reports:,} rows repeat an id. Each report counts once, as its latest version."
        notes = (*self.notes, note, *self._notes_on(changes, reports))
        return replace(self, labels=labels, weights=weights, notes=notes)

    def _versions_labelled(self, current: Ints) -> Floats:
        """A later table that gives no version corrects whichever was the latest before it."""
        versions = self.reports.versions.copy()
        for table in range(1, len(self.chunks)):
            highest, earlier = np.full(len(versions), np.nan), self.tables < table
            np.fmax.at(highest, current[earlier], versions[earlier])
            versions = np.where((self.tables == table) & np.isnan(versions), highest[current], versions)
        return versions

    def _notes_on(self, changes: Sequence[_Change], repeated_reports: int) -> Iterator[str]:
        """A label that changes with its report's text or version is an amendment, and needs no note."""
        ids, texts, versions = self.reports.ids, self.reports.texts, np.nan_to_num(self.reports.versions, nan=-np.inf)
        if corrections := [each for each in changes if self.tables[each.old] < self.tables[each.new]]:
            row = corrections[0].new
            yield (
                f"Labels that a later table corrects: {len(corrections):,}, such as {corrections[0].variable} of "
                f"{ids[row]!r} in {self.place(row)}. The correction counts."
            )
        disputes = [
            (variable, old, new)
            for variable, old, new in changes
            if (self.tables[old], versions[old]) == (self.tables[new], versions[new])
            and text_key(clean(texts[old] or "")) == text_key(clean(texts[new] or ""))
        ]
        if disputes:
            counts = Counter(variable for variable, _ in dict.fromkeys((name, ids[row]) for name, _, row in disputes))
            _, old, new = disputes[0]
            yield (
                f"Labels disagree on one text for {len({ids[row] for _, _, row in disputes}):,} of the "
                f"{repeated_reports:,} reports that have several rows "
                f"({', '.join(f'{name} {count:,}' for name, count in counts.most_common(5))}), such as {ids[new]!r} in "
                f"{self.place(old, new)}. The last row counts. To settle them otherwise, give each report one row."
            )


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
        shares = audit_shares(data.chunks, data.tables, labelled)
        note = f"{(shares == 0).sum():,} rows were chosen by review, not at random, so no figure rests on them."
        data = replace(data, weights=data.weights * shares, notes=(*data.notes, note))
    if need_labels and not data.weights[labelled].any():
        raise NoLabels(f"{place} has no labelled row with a weight above 0. Label some random rows.")
    return data


def _read(source: ReportTable, schema: Schema, further: Sequence[str], need_labels: bool) -> Labelled:
    table, columns = source.table, label_columns(source, schema)
    if need_labels and not columns:
        table.require(schema.label_column(next(iter(schema.variables))), "Add the labels of at least one variable.")
    others = [table.require(name, "Add it.") for name in further]
    of_sheet = list(filter(None, map(table.find, SHEET_COLUMNS)))
    chunk = table.whole([*source.columns, *columns.values(), *others, *of_sheet])
    on_sheet = np.zeros(len(chunk.numbers), bool)
    if of_sheet:
        on_sheet[:] = list(map(is_from_sheet, zip(*(chunk.cells[name] for name in of_sheet), strict=True)))
    reports, labels = source.reports(chunk), np.full((len(chunk.numbers), len(schema.variables)), UNKNOWN, np.int64)
    for at, (name, variable) in enumerate(schema.variables.items()):
        if name in columns:
            labels[:, at] = _labels(chunk, columns[name], name, variable, on_sheet)
    weights = np.ones(len(labels))
    weight_column = table.find(schema.columns.weight) if schema.columns.weight in source.kept else None
    if weight_column:
        weights = np.array(reports.fields[schema.columns.weight].to_numpy(), np.float64)
        if (blank := np.isnan(weights) & (labels != UNKNOWN).any(axis=1)).any():
            raise chunk.error(int(blank.argmax()), weight_column, "is no weight. Give each labelled row one")
    weighted, notes = weight_column is not None, tuple(source.notes)
    return Labelled(reports, tuple(schema.variables), labels, np.nan_to_num(weights), weighted, (chunk,), notes)


def _labels(chunk: Chunk, column: str, name: str, variable: Variable, on_sheet: Bools) -> Ints:
    parser, of_row = LabelParser(name, variable), iter(on_sheet.tolist())
    labels = np.array(chunk.parse(column, lambda cell: parser.on_sheet(cell) if next(of_row) else parser(cell)))
    given, blank = labels[on_sheet & (labels != UNKNOWN)], parser(None)
    if blank != UNKNOWN and LEAST_TICKS <= len(given) < on_sheet.sum() and blank not in given:
        meaning = variable.outcomes[blank]
        problem = (
            f"is unknown on a review sheet, though the schema's codes make it {meaning!r} elsewhere, and no row here "
            f"says {meaning!r}. Write that in each row where it is the answer"
        )
        raise chunk.error(int((on_sheet & (labels == UNKNOWN)).argmax()), column, problem)
    return labels


def _joined(each: Sequence[Labelled]) -> Labelled:
    fields = pa.concat_tables(data.reports.fields for data in each)
    ids = pa.array([id_ for data in each for id_ in data.reports.unique_ids], pa.string())
    return Labelled(
        Reports([text for data in each for text in data.reports.texts], fields.set_column(0, "id", ids)),
        each[0].variables,
        np.vstack([data.labels for data in each]),
        np.concatenate([data.weights for data in each]),
        each[0].weighted,
        tuple(data.chunks[0] for data in each),
        tuple(f"{data.name}: {note}" for data in each for note in data.notes),
    )


def places(sources: Sequence[TableSource]) -> str:
    return " + ".join(str(source.path) for source in sources)
