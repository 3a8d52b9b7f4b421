"""CSV and TSV files, with whichever separator makes a table of them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

from calibrant.tables.grid import HEADER_WITHIN, Grid, find_header
from calibrant.tables.lines import MOST_CHARACTERS, format_suffix, text_lines, unescape
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.narrative import numbered_series
from calibrant_models.reports.source import Row, TableSource

SELDOM_QUOTED = "\t|"  # programs that write these separators often write a narrative's quotes as they stand
TOP_CHARACTERS = 2_000_000  # among which the header is looked for
MOST_MENDED_LINES = 200  # of a row whose quotes are not doubled
IN_PROSE = re.compile(r" |\d{3} [a-z]")  # what follows a comma in a sentence, or in "1,200 dollars"


class Delimited(Grid):
    delimiter: str
    _ragged_remedy = "Put quotes around text that holds the separator or a line break, and remove any footer."

    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        csv.field_size_limit(MOST_CHARACTERS)
        self._source, self._path = source, source.path
        top, found = _within(islice(self._lines(), 20 * HEADER_WITHIN), TOP_CHARACTERS), {}
        for delimiter in "\t,;|" if format_suffix(source.path) == ".tsv" else ",;\t|":
            try:
                rows = list(
                    islice(enumerate(csv.reader(top, delimiter=delimiter, skipinitialspace=True), 1), HEADER_WITHIN)
                )
            except csv.Error as error:
                raise UserError(f"{self._path}: {error}. Is it a text file?") from None
            found[delimiter] = (*find_header(rows, expected), rows)
        self.delimiter = max(found, key=lambda delimiter: found[delimiter][0])
        self._take_header(*found[self.delimiter][1:], expected)
        # In a narrative that was cut into NARR1, NARR2, …, a cell's first space is all that parts two words.
        wanted = set(map(name_key, expected or self.names))
        cut = any(wanted.issuperset(map(name_key, series[:2])) for series in numbered_series(self.names))
        padded = any(f'{self.delimiter} "' in line for line in top) or f"{self.delimiter} " in top[self._header_row - 1]
        self._dialect: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": padded or not cut}
        if self.delimiter in SELDOM_QUOTED and self._has_stray_quotes():
            try:
                deque(self._all_rows(mend=False), maxlen=0)
            except UserError:
                self._dialect["quoting"] = csv.QUOTE_NONE

    def _lines(self) -> Iterator[str]:
        return text_lines(self._source, 2 * MOST_CHARACTERS)

    def _has_stray_quotes(self) -> bool:
        """Whether each line is a whole row as it stands, and has a quote that no writer put around a cell."""
        rows = quoted = stray = 0
        for line in islice(self._lines(), self._header_row - 1, None):
            if not line.strip():
                continue
            cells = line.rstrip("\r\n").split(self.delimiter)
            if len(cells) < len(self.names) or any(map(str.strip, cells[len(self.names) :])):
                return False
            opened = [cell for cell in map(str.strip, cells) if cell.startswith('"')] if '"' in line else []
            whole = [len(cell) > 1 and cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "") for cell in opened]
            if opened and not rows:  # a writer that quotes its header quotes the rest
                return False
            rows, quoted, stray = rows + 1, quoted + any(whole), stray + (not all(whole))
        return stray > 0 and 2 * quoted < rows

    def _all_rows(self, *, mend: bool = True) -> Iterator[Row]:
        lines: list[str] = []  # of the row in hand

        def remembered() -> Iterator[str]:
            for line in self._lines():
                lines.append(line)
                yield line

        rest = remembered()
        reader = csv.reader(rest, strict=True, **self._dialect)
        for number in count(1):
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                if not (mend and "expected after" in str(error) and (cells := self._with_inner_quotes(lines, rest))):
                    raise UserError(
                        f"{self._path}, row {number}: {error}. Close each quote, and double any quote inside quotes."
                    ) from None
            if len(lines) > 1 and self._look_like_rows(lines, cells):
                raise UserError(
                    f"{self._path}, row {number}: a quote opens there and closes {len(lines) - 1:,} lines on, and "
                    "those lines look like rows. If they are, double the quotes that are text, and put quotes "
                    "around their cells. If not, save the table as xlsx or Parquet."
                )
            lines.clear()
            yield number, cells

    def _with_inner_quotes(self, lines: list[str], rest: Iterator[str]) -> list[str] | None:
        """The row in hand, if it has the right number of cells once a quote that ends no cell is taken as text.

        Taking a line from `rest` adds it to `lines`. None that could be a row of its own is ever made part of a cell.
        """
        while len(lines) <= MOST_MENDED_LINES and all(
            line.count(self.delimiter) + 1 < len(self.names) for line in lines[1:]
        ):
            for cells in _split_loosely("".join(lines), self.delimiter, self._dialect["skipinitialspace"]):
                if len(cells) in (len(self.names), len(self._header)):
                    return cells
            if next(rest, None) is None:
                break
        return None

    def _look_like_rows(self, lines: Sequence[str], cells: Sequence[str]) -> bool:
        """A quote that opens one narrative and closes in a later one makes one cell of all the rows between."""
        rows = [line.rstrip("\r\n").split(self.delimiter) for line in lines if line.strip()]
        broken = [at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell]
        if len(broken) != 1 or len(cells) < 2 or len(rows) < 2 or any(len(row) != len(cells) for row in rows):
            return False
        if self.delimiter not in SELDOM_QUOTED and any(IN_PROSE.match(cell) for row in rows[1:] for cell in row[1:]):
            return False
        others = [list(filter(None, column)) for at, column in enumerate(zip(*rows, strict=True)) if at not in broken]
        shapes = [set(map(_shape, column)) for column in others]
        coded = self.delimiter in SELDOM_QUOTED or any(shape & {"number", "code"} for shape in shapes)
        return coded and all(len(shape) <= 1 for shape in shapes) and any(len(c) == len(rows) for c in others)

    def _cell(self, cell: Any) -> Any:
        return unescape(cell)


def _split_loosely(row: str, delimiter: str, skip_spaces: bool) -> Iterator[list[str]]:
    """Its cells, for each way of reading it that closes every quoted one: as if "" is a quote, and as if it is two."""
    mark = re.escape(delimiter)
    end = rf" *(?:({mark})|[\r\n]*\Z)"
    for inside in (rf'(?:""|[^"]|"(?! *(?:{mark}|[\r\n]*\Z)))*+', r"(?s:.*?)"):
        cell = re.compile(rf'{" *+" * skip_spaces}(?:"({inside})"|(?!")([^{mark}\r\n]*+)){end}')
        cells, at = [], 0
        while found := cell.match(row, at):
            cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
            at = found.end()
            if not found[3]:
                yield cells
                break


def _within(lines: Iterable[str], characters: int) -> list[str]:
    """Up to the line that passes that many."""
    taken = []
    for line in lines:
        taken.append(line)
        if (characters := characters - len(line)) < 0:
            break
    return taken


def _shape(cell: str) -> str:
    if re.fullmatch(r"[-+\d.:/ TZ]*\d[-+\d.:/ TZ]*", cell):
        return "number"
    return "code" if " " not in cell and any(map(str.isdigit, cell)) else "words"
