"""The one way in which tables are read: in chunks, by tolerant column names, with errors that say where."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import Ambiguous, BadCell, decimal_marks, is_missing
from calibrant_models.reports.parser import Notation, reads_times
from calibrant_models.reports.source import DateOrder, TableSource
from calibrant_models.reports.times import date_orders, parse_time, run_together
from calibrant_models.schema import name_key

T = TypeVar("T")
CHUNK_ROWS = 2048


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
        self.names = self._format.names
        self.untyped = self._format.delimiter is not None
        self.stated = Notation(source.date_order, source.time_format, source.decimal)
        self._notations: dict[str, Notation] = {}

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name."""
        found = [own for own in self.names if own == name] or [
            own for own in self.names if name_key(own) == name_key(name)
        ]
        if len(found) > 1:
            raise UserError(f"{self.source.path} has {len(found)} columns named {name!r}. Rename or remove one.")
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

    def chunks(self, columns: Sequence[str], size: int | None = CHUNK_ROWS) -> Iterator[Chunk]:
        columns = list(dict.fromkeys(columns))
        rows, before = self._format.rows([self.names.index(name) for name in columns]), 0
        while part := list(islice(rows, size)):
            numbers, cells = zip(*part, strict=True)
            yield Chunk(self, before, numbers, dict(zip(columns, zip(*cells, strict=True), strict=True)))
            before += len(part)

    def whole(self, columns: Sequence[str]) -> Chunk:
        for chunk in self.chunks(columns, None):
            return chunk
        raise UserError(f"{self.source.path} has a header and no rows.")

    def notation_of(self, column: str, *, timed: bool) -> Notation:
        """What the column itself shows. It is read through once."""
        if column not in self._notations:
            found = self.notation(column, timed=timed)
            self._notations[column] = replace(self.stated, **{"date_order" if timed else "decimal": found})
        return self._notations[column]

    def notation(self, column: str, *, timed: bool) -> Any:
        """The one notation under which every cell of the column reads, if there is just one."""
        readings: Callable[[Any], set[Any]] = date_orders if timed else decimal_marks
        left = readings("")
        commas = False
        for chunk in self.chunks([column]):
            for cell in chunk.cells[column]:
                left &= readings(cell) or left
                commas = commas or "," in str(cell)
        # 1.234 is a fraction, except in the semicolon files of countries that write 1,234 for it.
        if len(left) == 2 and not timed and not commas and self._format.delimiter != ";":
            return "point"
        if len(left) == 2 and timed:
            return self._usual_order
        return left.pop() if len(left) == 1 else None
