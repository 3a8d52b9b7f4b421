"""Excel and OpenDocument workbooks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import python_calamine

from calibrant.tables.grid import HEADER_WITHIN, Grid, find_header, may_be_name
from calibrant.tables.workbook_size import check_size
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.cells import parse_text
from calibrant_models.reports.source import Row, TableSource


class Workbook(Grid):
    """A merged cell is read as people see it: its value stands in every row and column that it covers."""

    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        self._path = source.path
        check_size(source.path)
        try:
            with python_calamine.CalamineWorkbook.from_path(source.path) as book:
                merged = source.path.suffix.lower() != ".ods"  # calamine cannot read those of OpenDocument
                sheets = {name: book.get_sheet_by_name(name, load_merged_cells=merged) for name in book.sheet_names}
        except python_calamine.CalamineError as error:
            raise UserError(f"{source.path} is not a readable {source.path.suffix[1:]} workbook: {error}.") from None
        filled = [name for name, sheet in sheets.items() if sheet.height]
        chosen = [name for name in filled if source.sheet is None or name_key(name) == name_key(source.sheet)]
        if len(chosen) != 1:
            asked = f", and none named {source.sheet!r}" if source.sheet else ""
            raise UserError(f"{source.path} has the sheets {filled}{asked}. Choose one with --sheet.")
        self._sheet = sheets[chosen[0]]
        margin = (self._sheet.start or (0, 0))[1]  # rows are given from their first column that is used
        self._merged: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # by first row: last row, and columns
        for (top, left), (bottom, right) in self._sheet.merged_cell_ranges if merged else ():
            if left >= margin:
                self._merged[top + 1].append((bottom + 1, left - margin, right - margin))
        self._wide_columns: list[tuple[int, int]] = []
        top_rows = list(islice(enumerate(self._sheet.iter_rows(), 1), HEADER_WITHIN))
        header = find_header(top_rows, expected)[1]
        self._take_header(header and self._whole_header(header[0], dict(top_rows)), top_rows, expected)
        self._narrative = next(
            (at for at in self._essential if name_key(self.names[at]) == name_key(expected[-1])), None
        )

    def _whole_header(self, first: int, rows: dict[int, Any]) -> Row:
        """A header may have tiers, where some names are merged down beside a heading over others. The lowest counts."""
        tiers = [(top, *block) for top, blocks in self._merged.items() for block in blocks if top <= first <= block[0]]
        top = min((tier[0] for tier in tiers), default=first)
        bottom = min(max((tier[1] for tier in tiers), default=first), len(rows))
        headings = {left for _, _, left, right in tiers if right > left}
        named = [at for at, cell in enumerate(rows[first]) if cell != "" and at not in headings]
        below = [[str(cell) for cell in rows[number] if cell != ""] for number in range(first + 1, bottom + 1)]
        names_below = headings and all(may_be_name(cell) for row in below for cell in row)
        if not names_below and any(rows[number][at] != "" for number in range(first + 1, bottom + 1) for at in named):
            bottom = first  # those are reports, beside a tall note
        columns = zip(*(rows[number] for number in range(top, bottom + 1)), strict=True)
        names = [next((cell for cell in reversed(column) if cell != ""), "") for column in columns]
        self._wide_columns = [(left, right) for _, _, left, right in tiers if not any(names[left + 1 : right + 1])]
        return bottom, names

    def _all_rows(self) -> Iterator[Row]:
        blocks: list[tuple[int, list[int], Any]] = []
        for number, cells in islice(enumerate(self._sheet.iter_rows(), 1), self._header_row, None):
            blocks = [block for block in blocks if block[0] >= number]
            for bottom, left, right in self._merged.get(number, ()):
                if left < len(cells):
                    # One that runs on from the first column is a heading, and a narrative that does is only long.
                    end = left if not left or left in self._essential else min(right, len(self.names) - 1)
                    blocks.append(
                        (bottom, [left, *(at for at in range(left + 1, end + 1) if self.names[at])], cells[left])
                    )
            # A row that merged cells only make taller is no report.
            if blocks and any(cell != "" for cell in cells) and not self._holds_totals(cells):
                self._fill(cells, {at: value for _, columns, value in blocks for at in columns})
            for left, right in self._wide_columns:
                if any(cell != "" for cell in cells[left + 1 : right + 1]):
                    parts = [cell for cell in cells[left : right + 1] if cell != ""]
                    joined = parts[0] if len(parts) == 1 else " ".join(filter(None, map(parse_text, parts)))
                    cells[left : right + 1] = [joined, *[""] * (len(cells[left : right + 1]) - 1)]
            yield number, cells

    def _fill(self, cells: list[Any], values: dict[int, Any]) -> None:
        """An id is repeated only with its narrative, or a fragment would amend the whole; and a narrative only where
        there are ids, or it would count twice.
        """
        together = len(self._essential) > 1 and self._narrative in values
        for at, value in values.items():
            if together or at not in self._essential:
                cells[at] = value

    def _cell(self, cell: Any) -> Any:
        # A workbook holds every number as a float, with 15 reliable digits.
        return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell
