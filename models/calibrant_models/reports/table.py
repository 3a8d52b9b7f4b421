"""The one way in which tables are read: in chunks, by tolerant column names, with errors that say where."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import length_hint
from typing import Any, TypeVar

from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.cells import Ambiguous, BadCell, is_missing, usual_mark
from calibrant_models.reports.parser import Notation, reads_times
from calibrant_models.reports.source import DateOrder, Row, TableSource
from calibrant_models.reports.times import date_orders, parse_time, run_together

T = TypeVar("T")
CHUNK_ROWS, CHUNK_BYTES = 2048, 16_000_000  # a chunk ends with the row that reaches either
HUGE_ROW, MOST_IN_HUGE_ROWS = 100_000, 200_000_000  # bytes, in a table that is held whole


@dataclass(frozen=True)
class Chunk:
    table: "Table"
    before: int  # how many rows of data came earlier
    numbers: Sequence[int]  # the rows, as an editor shows them
    cells: dict[str, Sequence[Any]]

    def parse(self, column: str, parser: Callable[[Any], T]) -> list[T]:
        values = []
        try:
            for cell in self.cells[column]:
                values.append(parser(cell))
        except BadCell as problem:
            raise self.error(len(values), column, str(problem)) from None
        return values

    def parse_written(self, column: str, parser: Callable[[Any, Any], T]) -> list[T]:
        """Parse times or numbers, whose notation the user or the rest of the column may have to settle."""
        as_stated = self.table.stated.applied_to(parser)

        def parse(cell: Any) -> Any:
            try:
                return as_stated(cell)
            except Ambiguous:
                return self.table.notation_of(column, timed=reads_times(parser)).applied_to(parser)(cell)

        values, cells = self.parse(column, parse), self.cells[column]
        guessed = parser is parse_time and not self.before and not self.table.stated.time_format
        if guessed and (layouts := run_together(cells)):
            raise self.error(
                next(row for row, cell in enumerate(cells) if not is_missing(cell)),
                column,
                "may be seconds since 1970, or a date and time run together, and so may those below it. "
                f"Give [columns] time_format or --time-format as {' or '.join([*layouts, 'epoch_s'])}",
            )
        return values

    def error(self, row: int, column: str, problem: str) -> UserError:
        cell = self.cells[column][row]
        shown = "an empty cell" if cell in (None, "") else repr(cell)[:80]
        return UserError(f"{self.table.source.path}, row {self.numbers[row]}, column {column!r}: {shown} {problem}.")


class Table:
    """`usual_order` is for dates whose order neither the user nor their column settles."""

    def __init__(self, source: TableSource, expected: Sequence[str] = (), usual_order: DateOrder | None = None) -> None:
        self.source, self._usual_order = source, usual_order
        self._format = source.open(expected)
        self.names, self.tiers = self._format.names, self._format.tiers
        self.untyped, self.semicolons = self._format.delimiter is not None, self._format.delimiter == ";"
        self.stated = Notation(source.date_order, source.time_format, source.decimal)
        self._notations: dict[str, Notation] = {}

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name."""
        key = name_key(name)
        found = (
            [own for own in self.names if own == name]
            or [own for own in self.names if name_key(own) == key]
            or [own for own, (upper, lower) in self.tiers.items() if key in (name_key(lower), name_key(upper + lower))]
        )
        if len(found) > 1:
            remedy = f"Name one: {', '.join(map(repr, found))}" if found[0] in self.tiers else "Rename or remove one"
            raise UserError(f"{self.source.path} has {len(found)} columns named {name!r}. {remedy}.")
        return found[0] if found else None

    def require(self, name: str, remedy: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        close = difflib.get_close_matches(name, self.names, 1)
        listed = ", ".join(own[:40] for own in self.names[:30]) + (", …" if len(self.names) > 30 else "")
        raise UserError(
            f"{self.source.path} has no column {name!r}; it has {listed or 'none'}. "
            + (f"Is it {close[0]!r}? " if close else "")
            + remedy
        )

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        part: list[Row] = []
        before = held = 0
        for row, size in self._rows(columns):
            part.append(row)
            if (held := held + size) >= CHUNK_BYTES or len(part) == CHUNK_ROWS:
                yield self._chunk(columns, part, before)
                part, before, held = [], before + len(part), 0
        if part:
            yield self._chunk(columns, part, before)

    def whole(self, columns: Sequence[str]) -> Chunk:
        rows, huge = [], 0
        for row, size in self._rows(columns):
            rows.append(row)
            if size > HUGE_ROW and (huge := huge + size) > MOST_IN_HUGE_ROWS:
                raise UserError(
                    f"{self.source.path}, row {row[0]}: this command holds the whole table, and its rows of over "
                    f"{HUGE_ROW // 1000} KB are past their limit of {MOST_IN_HUGE_ROWS // 10**6} MB. Shorten them."
                )
        if not rows:
            raise UserError(f"{self.source.path} has a header and no rows.")
        return self._chunk(columns, rows, 0)

    def _rows(self, columns: Sequence[str]) -> Iterator[tuple[Row, int]]:
        """Each with about its bytes. Only text can be large."""
        rows = self._format.rows([self.names.index(name) for name in dict.fromkeys(columns)])
        return ((row, sum(map(length_hint, row[1]))) for row in rows)

    def _chunk(self, columns: Sequence[str], rows: Sequence[Row], before: int) -> Chunk:
        numbers, cells = zip(*rows, strict=True)
        return Chunk(self, before, numbers, dict(zip(dict.fromkeys(columns), zip(*cells, strict=True), strict=True)))

    def notation_of(self, column: str, *, timed: bool) -> Notation:
        """What the column itself shows. It is read through once."""
        if column not in self._notations:
            found = self.notation(column, timed=timed)
            self._notations[column] = replace(self.stated, **{"date_order" if timed else "decimal": found})
        return self._notations[column]

    def notation(self, column: str, *, timed: bool) -> Any:
        """The one notation under which every cell of the column reads, if there is just one."""
        cells = (cell for chunk in self.chunks([column]) for cell in chunk.cells[column])
        if not timed:
            return usual_mark(cells, doubtful=self.semicolons)  # as where 1.234 is written 1,234
        left = date_orders("")
        for cell in cells:
            left &= date_orders(cell) or left
        return self._usual_order if len(left) == 2 else next(iter(left), None)
