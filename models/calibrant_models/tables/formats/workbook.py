"""xlsx workbooks."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import python_calamine

from calibrant_models.errors import UserError
from calibrant_models.schema import fold
from calibrant_models.tables.formats.grid import HEADER_WITHIN, Grid, find_header
from calibrant_models.tables.formats.rows import Row
from calibrant_models.tables.source import TableSource


class Workbook(Grid):
    def __init__(self, source: TableSource, expected: Sequence[str]) -> None:
        self._path = source.path
        try:
            with python_calamine.CalamineWorkbook.from_path(source.path) as book:
                sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
        except python_calamine.CalamineError as error:
            raise UserError(f"{source.path} is not a readable xlsx workbook: {error}.") from None
        filled = [name for name, sheet in sheets.items() if sheet.height]
        chosen = [name for name in filled if source.sheet is None or fold(name) == fold(source.sheet)]
        if len(chosen) != 1:
            asked = f", and none named {source.sheet!r}" if source.sheet else ""
            raise UserError(f"{source.path} has the sheets {filled}{asked}. Choose one with --sheet.")
        self._sheet = sheets[chosen[0]]
        self._take_header(find_header(list(islice(self._all_rows(), HEADER_WITHIN)), expected)[1], expected)

    def _all_rows(self) -> Iterator[Row]:
        return enumerate(self._sheet.iter_rows(), 1)

    def _cell(self, cell: Any) -> Any:
        # A workbook holds every number as a float, with 15 reliable digits.
        return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell
