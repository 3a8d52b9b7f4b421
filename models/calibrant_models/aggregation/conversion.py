"""A scored table of another format, brought through the one reader into Parquet."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from calibrant_models.card import Card
from calibrant_models.schema import fold
from calibrant_models.status import STATUS_NAMES
from calibrant_models.tables.cells import BadCell, label_key
from calibrant_models.tables.kept import ARROW_TYPES, PARSERS, KeptType, infer_type
from calibrant_models.tables.reader import Table
from calibrant_models.tables.writer import write_table

FIXED: dict[str, KeptType] = {"scored_at": "time", "time": "time", "w": "weight", "version": "number"}


def to_parquet(table: Table, columns: dict[str, str], cards: Iterable[Card], scratch: Path) -> Path:
    """`columns` gives the table's column for each of the view's."""
    kept = {fold(name): kind for card in cards for name, kind in card.kept.items()}
    types = {name: FIXED.get(name, "number" if name[0] == "p" else "text") for name in columns}
    for name, column in columns.items():
        if name[0] == "k":
            types[name] = kept.get(fold(column)) or _type_of(table, column)
    parsers: dict[str, Callable[[Any, Any], Any]] = {name: PARSERS[kind] for name, kind in types.items()}
    parsers["status"] = _parse_status
    schema = pa.schema([(name, ARROW_TYPES[kind]) for name, kind in types.items()])
    pieces = (
        pa.table([table.parse_written(chunk, columns[name], parser) for name, parser in parsers.items()], schema)
        for chunk in table.chunks(list(columns.values()))
    )
    write_table(scratch / "scored.parquet", schema, pieces)
    return scratch / "scored.parquet"


def _type_of(table: Table, column: str) -> KeptType:
    distinct = {cell for chunk in table.chunks([column]) for cell in chunk.cells[column]}
    return infer_type(list(distinct), untyped=table.untyped)


def _parse_status(cell: Any, _: Any) -> str:
    if (status := label_key(cell)) not in STATUS_NAMES:
        raise BadCell(f"is not a status. Use one of {', '.join(STATUS_NAMES)}")
    return status
