"""Reports that a Python caller holds: a list of texts, or a table."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.schema import Columns, fold
from calibrant_models.tables.cells import BadCell, is_missing, parse_id
from calibrant_models.tables.reports import Kept, Reports, ReportTable, input_names
from calibrant_models.tables.source import TableSource

TEXTS_A_PIECE = 4096


def read_in_memory(given: Any, ids: Iterable[object] | None, columns: Columns, kept: Kept) -> Iterator[Reports]:
    """In pieces, of which there is at least one."""
    if isinstance(given, str | bytes):
        raise UserError(f"score takes a list of texts, not the single text {given[:40]!r}. Put it in a list.")
    if not isinstance(given, Mapping) and not hasattr(given, "columns"):
        given = _as_list(given)
    if isinstance(given, list) and not (given and all(isinstance(row, Mapping) for row in given)):
        reports = Reports.of(_texts(given), {"id": list(map(str, range(1, len(given) + 1)))}, kept, numbered=True)
    else:
        table = ReportTable(TableSource(Path("the table"), frame=_frame(given, columns, kept)), columns, kept)
        chunks = list(table.table.chunks(table.columns, None))
        reports = table.reports(chunks[0]) if chunks else Reports.of([], {}, kept)
    names = reports.unique_ids if ids is None else _ids(ids, len(reports.texts))
    fields = reports.fields.set_column(0, "id", pa.array(names, pa.string()))
    spans = range(0, max(len(names), 1), TEXTS_A_PIECE)
    return (Reports(reports.texts[at : at + TEXTS_A_PIECE], fields.slice(at, TEXTS_A_PIECE)) for at in spans)


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return list(values.to_pylist())
    if hasattr(values, "isna"):  # pandas has a missing value of its own
        return [None if missing else value for value, missing in zip(values, values.isna(), strict=True)]
    return list(values)


def _texts(given: list[Any]) -> list[str | None]:
    for row, text in enumerate(given):
        if not isinstance(text, str) and not is_missing(text):
            raise UserError(f"texts[{row}] = {text!r:.40} is neither a string nor None.")
    return [text if isinstance(text, str) else None for text in given]


def _ids(given: Iterable[object], reports: int) -> list[str]:
    ids: list[str] = []
    try:
        for id_ in _as_list(given):
            ids.append(parse_id(id_))
    except BadCell as problem:
        raise UserError(f"ids[{len(ids)}] {problem}.") from None
    if len(ids) != reports:
        raise UserError(f"There are {len(ids)} ids for {reports} texts. Give one id a text.")
    return ids


def _frame(given: Any, columns: Columns, kept: Kept) -> pa.Table:
    """Only the schema's columns are converted, so that an odd one beside them does no harm."""
    if isinstance(given, pa.Table | pa.RecordBatch):
        return pa.table(given)
    if isinstance(given, Mapping) and any(isinstance(value, str) for value in given.values()):  # a single report
        given = [given]
    if isinstance(given, list):
        given = {name: [row.get(name) for row in given] for name in dict.fromkeys(key for row in given for key in row)}
    elif not isinstance(given, Mapping):
        own = {name: given[name] for name in given.columns}
        levels = [name for name in getattr(getattr(given, "index", None), "names", ()) if name]  # pandas' index
        given = {name: given.index.get_level_values(name) for name in levels} | own
    wanted = set(map(fold, [*columns.id, *columns.text, *input_names(columns, kept).values()]))
    arrays = {
        str(name): _column(values) if fold(str(name)) in wanted else pa.nulls(len(values))
        for name, values in given.items()
    }
    if len(set(map(len, arrays.values()))) > 1:
        raise UserError(f"The table's columns differ in length: { ({n: len(a) for n, a in arrays.items()}) }.")
    return pa.table(arrays)


def _column(values: Any) -> pa.Array:
    cells = _as_list(values)
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # of mixed types, which read as a CSV file's would
        return pa.array([None if is_missing(cell) else str(cell) for cell in cells], pa.string())
