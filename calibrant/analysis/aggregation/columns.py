"""The columns of a scored table: what there is to count, and bringing another format into Parquet."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from calibrant.tables.writer import write_table
from calibrant_models.card import CALIBRATED, Card
from calibrant_models.identity import name_key
from calibrant_models.reports.cells import BadCell, parse_text
from calibrant_models.reports.kept import ARROW_TYPES, PARSERS, KeptType, infer_type
from calibrant_models.reports.status import STATUS_NAMES
from calibrant_models.reports.table import Table

FIXED: dict[str, KeptType] = {"scored_at": "time", "time": "time", "w": "weight", "version": "number"}
PROBABILITY = re.compile(rf"(.+?){CALIBRATED.replace('_', '[_ ]')}(?:\.(.+))?", re.DOTALL | re.IGNORECASE)


def kept_types(cards: Iterable[Card]) -> dict[str, KeptType]:
    """By the key of each name."""
    return {name_key(name): kind for card in cards for name, kind in card.kept.items()}


def to_parquet(table: Table, columns: dict[str, str], cards: Iterable[Card], scratch: Path) -> Path:
    """`columns` gives the table's column for each of the view's."""
    kept = kept_types(cards)
    types = {name: FIXED.get(name, "number" if name[0] == "p" else "text") for name in columns}
    if "amount" in columns and not table.untyped and _type_of(table, columns["amount"]) in ("integer", "number"):
        types["amount"] = "number"  # text is read later, as that of a Parquet file is
    for name, column in columns.items():
        if name[0] == "k":
            types[name] = kept.get(name_key(column)) or _type_of(table, column)
    parsers: dict[str, Callable[[Any, Any], Any]] = {name: PARSERS[kind] for name, kind in types.items()}
    parsers["status"] = _parse_status
    schema = pa.schema([(name, ARROW_TYPES[kind]) for name, kind in types.items()])
    pieces = (
        pa.table([chunk.parse_written(columns[name], parser) for name, parser in parsers.items()], schema)
        for chunk in table.chunks(list(columns.values()))
    )
    write_table(scratch / "scored.parquet", schema, pieces)
    return scratch / "scored.parquet"


def _type_of(table: Table, column: str) -> KeptType:
    distinct = {cell for chunk in table.chunks([column]) for cell in chunk.cells[column]}
    return infer_type(list(distinct), untyped=table.untyped)


def _parse_status(cell: Any, _: Any) -> str:
    if (status := name_key(parse_text(cell) or "")) not in STATUS_NAMES:
        raise BadCell(f"is not a status. Use one of {', '.join(STATUS_NAMES)}")
    return status


@dataclass(frozen=True)
class Quantity:
    """A binary variable, or one class of another."""

    variable: str
    outcome: str | None
    column: str


def find_quantities(columns: Sequence[str], cards: Iterable[Card]) -> list[Quantity]:
    """Spelled and ordered as the bundle has them, where it is known, whatever has become of the header."""
    spellings = {
        (name_key(name), name_key(outcome or "")): (name, outcome)
        for card in cards
        for name, variable in card.spec.variables.items()
        for outcome in (None, *variable.classes)
    }
    found = [
        Quantity(*spellings.get((name_key(match[1]), name_key(match[2] or "")), (match[1], match[2])), column)
        for column in columns
        if (match := PROBABILITY.fullmatch(column))
    ]
    places = {spelling: at for at, spelling in enumerate(spellings.values())}
    found.sort(key=lambda quantity: places.get((quantity.variable, quantity.outcome), len(places)))
    with_classes = {quantity.variable for quantity in found if quantity.outcome}  # JSON has their object too
    return [quantity for quantity in found if quantity.outcome or quantity.variable not in with_classes]
