"""Scored reports, from a file of any format or the sink's folder, as one DuckDB view.

The view `scored` has `id`, `bundle`, `scored_at`, `ok`, `w`, the keys k0, k1, … and the probabilities p0, p1, ….
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from calibrant_models.aggregation.conversion import to_parquet
from calibrant_models.aggregation.quantities import Quantity, find_quantities
from calibrant_models.card import CARDS_KEY, FORMAT, FORMAT_KEY, Card, recall
from calibrant_models.columns import CALIBRATED
from calibrant_models.errors import UserError
from calibrant_models.schema import fold
from calibrant_models.stored import check_format
from calibrant_models.tables.formats.parquet import parquet_schema
from calibrant_models.tables.reader import Table
from calibrant_models.tables.source import TableSource

PERIODS = {"year": "year(time)", "month": "strftime(time, '%Y-%m')"}
NOT_SCORED = "Give a file that `calibrant score` wrote, or the sink's folder."


@dataclass(frozen=True)
class Scored:
    quantities: list[Quantity]
    cards: dict[str, Card]
    weight: str | None


def open_scored(
    db: duckdb.DuckDBPyConnection,
    source: TableSource,
    by: Sequence[str],
    weight: str | None,
    cards: Sequence[Card],
    scratch: Path,
) -> Scored:
    files = _parquet_files(source.path)
    known = {card.bundle: card for card in (*_embedded_cards(files), *cards)}
    table = Table(TableSource(files[0]) if files else source, ["id", "status"])
    own = {name: table.require(name, NOT_SCORED) for name in ("id", "bundle", "scored_at", "status")}
    if not known:
        named = {
            str(cell) for chunk in table.chunks([own["bundle"]], 65_536) for cell in set(chunk.cells[own["bundle"]])
        }
        known = {card.bundle: card for card in map(recall, named) if card}
    if not (quantities := find_quantities(table.names, known.values())):
        raise UserError(f"{source.path} has no column that ends in {CALIBRATED}. {NOT_SCORED}")
    weight = weight or next((card.spec.columns.weight for card in known.values()), None)
    if weight:
        own["w"] = table.require(weight, "It holds the sampling weights.")
    periods = [key for key in by if fold(key) in PERIODS and not table.find(key)]
    if periods:
        own["time"] = table.require("time", f"Grouping by {periods[0]} needs it.")
    remedy = "Group by month, year, or a column that was in the schema's `keep` when the bundle was trained."
    own |= {f"k{at}": table.require(key, remedy) for at, key in enumerate(by) if key not in periods}
    own |= {f"p{at}": quantity.column for at, quantity in enumerate(quantities)}
    if files:
        paths = {q.column: f"{_quoted(q.variable + CALIBRATED)}.{_quoted(q.outcome)}" for q in quantities if q.outcome}
        structs = {name for name in paths if name not in pq.read_schema(files[0]).names}
        selected = [
            f"{paths[column] if column in structs else _quoted(column)} AS {name}" for name, column in own.items()
        ]
    else:
        files, selected = [to_parquet(table, own, known.values(), scratch)], ["*"]
    # Brackets make a literal of each character that DuckDB would read as a pattern.
    literal = [re.sub(r"([*?\[])", r"[\1]", str(file)) for file in files]
    db.read_parquet(literal, hive_partitioning=False).select(", ".join(selected)).create_view("stored")
    derived = [f"{PERIODS[fold(key)]} AS k{at}" for at, key in enumerate(by) if key in periods]
    columns = ", ".join(["*", "status = 'ok' AS ok", *derived, *([] if weight else ["1.0::DOUBLE AS w"])])
    db.execute(f"CREATE VIEW scored AS SELECT {columns} FROM stored")
    return Scored(quantities, known, weight)


def _parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" and path.is_file() else []
    files = sorted(f for f in path.rglob("*.parquet") if not any(p[0] in "._" for p in f.relative_to(path).parts))
    if not files:
        raise UserError(f"{path} holds no Parquet files. {NOT_SCORED}")
    return files


def _embedded_cards(files: list[Path]) -> Iterator[Card]:
    lines, first = set(), None
    for file in files:
        schema = parquet_schema(file)
        first = first or schema
        if set(schema.names) != set(first.names):
            raise UserError(f"{file} and {files[0]} have different columns. Aggregate them apart.")
        if schema.metadata and CARDS_KEY in schema.metadata:
            check_format(file, int(schema.metadata[FORMAT_KEY]), FORMAT)
            lines.update(schema.metadata[CARDS_KEY].split(b"\n"))
    return map(Card.model_validate_json, lines)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
