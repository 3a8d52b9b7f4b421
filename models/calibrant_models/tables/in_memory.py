"""Reports that a Python caller holds: a list of texts, or a table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.schema import Columns, fold
from calibrant_models.tables.cells import BadCell, is_missing, parse_id, parse_text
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
    if isinstance(values, Mapping):  # a column of pandas' to_dict()
        return list(values.values())
    if isinstance(values, np.ndarray):
        return list((values.astype("datetime64[us]") if values.dtype.kind == "M" else values).tolist())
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
    if isinstance(given, list):
        given = {name: [row.get(name) for row in given] for name in dict.fromkeys(key for row in given for key in row)}
    elif not isinstance(given, Mapping):
        if repeated := [name for name, times in Counter(given.columns).items() if times > 1]:
            raise UserError(f"The table has several columns named {repeated[0]!r}. Rename or remove one.")
        levels = filter(None, getattr(getattr(given, "index", None), "names", ()))  # pandas' index
        given = {name: given.index.get_level_values(name) for name in levels} | {n: given[n] for n in given.columns}
    wanted = set(map(fold, [*columns.id, *columns.text, *input_names(columns, kept).values()]))
    used = {name: values for name, values in given.items() if fold(str(name)) in wanted}
    lists = {name: _as_list(values) for name, values in used.items() if _is_column(values)}
    if len(lengths := set(map(len, lists.values())) or {1}) > 1:
        raise UserError(f"The table's columns differ in length: {sorted(lengths)}. Give one value a report in each.")
    rows = lengths.pop()  # a single value stands for every row, of which one record has one
    return pa.table({str(name): _column(name, lists.get(name, [used.get(name)] * rows)) for name in given})


def _is_column(values: Any) -> bool:
    return isinstance(values, Iterable | pa.Array | pa.ChunkedArray) and not isinstance(values, str | bytes)


def _column(name: object, cells: list[Any]) -> pa.Array:
    try:
        if len({type(cell) for cell in cells if not is_missing(cell)}) <= 1:
            with suppress(pa.ArrowException, OverflowError):
                return pa.array(cells, from_pandas=True)
        return pa.array(map(parse_text, cells), pa.string())  # mixed types read as a CSV file's would
    except (UnicodeError, BadCell):
        raise UserError(f"The column {name!r} holds something that is neither text, a number nor a time.") from None
