"""CSV and TSV files, with whichever separator makes a table of them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

from calibrant.tables.grid import HEADER_WITHIN, Grid, find_header
from calibrant.tables.lines import MOST_CHARACTERS, format_suffix, text_lines, unescape
from calibrant.tables.quotes import LooseQuotes
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.narrative import numbered_series
from calibrant_models.reports.source import Row, TableSource

SELDOM_QUOTED = "\t|"  # programs that write these separators often write a narrative's quotes as they stand
TOP_CHARACTERS = 2_000_000  # among which the header is looked for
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
        self._loose = LooseQuotes(self.delimiter, padded or not cut, padded, {len(self.names), len(self._header)})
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
        again: deque[str] = deque()  # those that a stray quote had drawn into the row before
        source = self._lines()

        def remembered() -> Iterator[str]:
            while line := again.popleft() if again else next(source, ""):
                lines.append(line)
                yield line

        reader = csv.reader(remembered(), strict=True, **self._dialect)
        for number in count(1):
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                again.extendleft(reversed(lines))
                lines.clear()
                if not (mend and "limit" not in str(error) and (found := self._loose.next_row(remembered()))):
                    raise UserError(
                        f"{self._path}, row {number}: {error}. Close each quote, and double any quote inside quotes."
                    ) from None
                cells, taken = found
                again.extendleft(reversed(lines[taken:]))
                del lines[taken:]
                reader = csv.reader(remembered(), strict=True, **self._dialect)
            if len(lines) > 1 and self._look_like_rows(lines, cells):
                raise UserError(
                    f"{self._path}, row {number}: a quote opens there and closes {len(lines) - 1:,} lines on, and "
                    "those lines look like rows. If they are, double the quotes that are text, and put quotes "
                    "around their cells. If not, save the table as xlsx or Parquet."
                )
            lines.clear()
            yield number, cells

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
