"""Scored reports, from a file of any format or the sink's folder, as one DuckDB view.

The view `scored` has `id`, `bundle`, `scored_at`, `version`, `versioned`, `status`, `ok`, `w`, the keys k0, k1, … and
the probabilities p0, p1, …. One that a file lacks is null, and `sound` says whether the others are probabilities.
The amount is in `number`, or in `written` if its file has it as text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Self

import duckdb
import pyarrow as pa

from calibrant.analysis.aggregation.amounts import Amount
from calibrant.analysis.aggregation.columns import Quantity, find_quantities, kept_types, to_parquet
from calibrant.analysis.aggregation.files import NOT_SCORED, backfill_cards, cards_in, sinks_above
from calibrant.tables.parquet import parquet_schema
from calibrant.tables.source import FileSource
from calibrant_models.card import (
    CALIBRATED,
    WEIGHT_COLUMN,
    Card,
    card_beside,
    may_be_weight,
    read_card,
    read_footer,
)
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.cells import WHOLE_ID, is_missing, parse_text
from calibrant_models.reports.parser import VERSION
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Table

PERIODS = {"year": "year(time)", "month": "strftime(time, '%Y-%m')"}


@dataclass(frozen=True)
class Scored:
    quantities: list[Quantity]
    cards: dict[str, Card]
    weights: dict[str, str | None]  # each bundle's column of them, which a file may give without its card
    weight: str | None
    amount: Amount | None
    numbered_tables: int  # how many tables have ids of their own, as row numbers are
    unordered: bool  # rows of one run have the same `scored_at`
    streamed: bool  # they are in a sink's folder


class Column(NamedTuple):
    name: str
    sql: str
    type: pa.DataType


@dataclass(frozen=True)
class Origin:
    """What a Parquet file's ids mean, and which columns it has."""

    rows_of: bytes | None
    format: int
    columns: tuple[Column, ...]  # with one for each field of a struct

    @classmethod
    def of(cls, schema: pa.Schema, rows_of: bytes | None, format_: int) -> Self:
        columns: list[Column] = []
        for each in schema:
            paths = (
                [((each.name, part.name), part.type) for part in each.type]
                if pa.types.is_struct(each.type)
                else [((each.name,), each.type)]
            )
            columns += [Column(".".join(path), ".".join(map(_quoted, path)), kind) for path, kind in paths]
        return cls(rows_of, format_, tuple(columns))

    def find(self, own: dict[str, str]) -> dict[str, Column]:
        """Those of the view's columns that it has. Another bundle may spell a name otherwise."""
        exact, alike = {each.name: each for each in self.columns}, {name_key(each.name): each for each in self.columns}
        found = {name: exact.get(column) or alike.get(name_key(column)) for name, column in own.items()}
        return {name: each for name, each in found.items() if each}


def open_scored(
    db: duckdb.DuckDBPyConnection,
    source: TableSource,
    files: list[Path],
    by: Sequence[str],
    weight: str | None,
    amount: str | None,
    cards: Sequence[Card],
    scratch: Path,
) -> Scored:
    embedded, weights, origins = _read_footers(files)
    sinks = sinks_above(file.parent for file in files)
    backfills = backfill_cards(source.path)
    beside = [*backfills, *(path for sink in sinks for path in cards_in(sink, weights))]
    known = {card.bundle: card for card in (*embedded, *(read_card(p.read_bytes(), p) for p in beside), *cards)}
    table = Table(FileSource(files[0]) if files else replace(source, time_format=None), ["id", "status"])
    if len({frozenset(each.name for each in origin.columns) for origin in origins}) > 1:
        if not known and not weights:
            raise UserError(f"The files in {source.path} have different columns. Aggregate them apart.")
        table.names = list({name_key(each.name): each.name for origin in origins for each in origin.columns}.values())
    own = {name: table.require(name, NOT_SCORED) for name in ("id", "bundle", "scored_at", "status")}
    if not known and (path := card_beside(source.path)).is_file():
        card = read_card(path.read_bytes(), path)
        named = (cell for chunk in table.chunks([own["bundle"]]) for cell in chunk.cells[own["bundle"]])
        known = {card.bundle: card} if card.bundle in named else {}
    if not (quantities := find_quantities(table.names, known.values())):
        raise UserError(f"{source.path} has no column that ends in {CALIBRATED}. {NOT_SCORED}")
    if version := table.find(VERSION):
        own["version"] = version
    every = weights | {bundle: card.spec.columns.weight for bundle, card in known.items()}
    if weight := _weight_column(table, every, amount) if weight is None else weight:
        own["w"] = table.require(weight, "It holds the sampling weights.")
    if amount:
        own["amount"] = table.require(
            amount, "Total a column that was in the schema's `keep` when the bundle was trained."
        )
        if own["amount"] == own.get("w"):
            raise UserError(f"{amount!r} holds the sampling weights, so its total would be squared. Add --unweighted.")
    periods = [key for key in by if name_key(key) in PERIODS and not table.find(key)]
    if periods:
        own["time"] = table.require("time", f"Grouping by {periods[0]} needs it.")
    remedy = "Group by month, year, or a column that was in the schema's `keep` when the bundle was trained."
    own |= {f"k{at}": table.require(key, remedy) for at, key in enumerate(by) if key not in periods}
    own |= {f"p{at}": quantity.column for at, quantity in enumerate(quantities)}
    columns = own
    if not files:
        columns = {name: name for name in own}
        copy = to_parquet(table, own, known.values(), scratch)
        origins = {Origin.of(parquet_schema(copy), None, 1): [copy]}
    _read_files(db, origins, columns).create_view("stored")
    derived = [f"{PERIODS[name_key(key)]} AS k{at}" for at, key in enumerate(by) if key in periods]
    derived += [f"{value}::DOUBLE AS {name}" for name, value in (("w", 1), ("version", "NULL")) if name not in own]
    selected = ", ".join(["*", "status = 'ok' AS ok", *derived])
    db.execute(f"CREATE VIEW scored AS SELECT {selected} FROM stored")
    if periods and db.sql("SELECT count(*) > 0 AND count(time) = 0 FROM stored").fetchall()[0][0]:
        raise UserError(
            f"No report in {source.path} has a time, so none has a {periods[0]}. "
            "Name its column as `time` in the schema."
        )
    tables = len({origin.rows_of for origin in origins})
    numbers = {name for name, kind in kept_types(known.values()).items() if kind == "number"}
    totalled = Amount(amount, not (files or table.semicolons) and name_key(amount) in numbers) if amount else None
    return Scored(quantities, known, every, weight, totalled, tables, bool(backfills), bool(sinks))


def _weight_column(table: Table, weights: dict[str, str | None], amount: str | None) -> str | None:
    """What the bundles say, or else the file, which agrees with them: everyone gets the same totals."""
    if weights:
        if len(names := set(weights.values())) > 1:
            raise UserError(
                "These scores come from bundles with different sampling weights. Give --weight or --unweighted."
            )
        return names.pop()
    if marker := table.find(WEIGHT_COLUMN):
        names = {parse_text(cell) for chunk in table.chunks([marker]) for cell in set(chunk.cells[marker])}
        if len(names) > 1:
            raise UserError(f"{table.source.path} mixes reports with different {marker}s. Aggregate them apart.")
        return names.pop() if names else None
    kept = table.names[: table.names.index(table.require("bundle", NOT_SCORED))]
    for name in (name for name in kept if not amount or name != table.find(amount)):
        if may_be_weight(name) or (name == kept[-1] and name_key(name) != "id" and _holds_fractions(table, name)):
            raise UserError(
                f"{table.source.path} does not say whether {name!r} holds sampling weights. "
                f"Give --bundle, --weight {name}, or --unweighted."
            )
    return None


def _holds_fractions(table: Table, column: str) -> bool:
    """As sampling weights do, which are the last of the kept columns."""
    first = next(table.chunks([column]), None)
    written = [str(cell) for cell in first.cells[column] if not is_missing(cell)] if first else []
    return bool(written) and all(re.fullmatch(r"\d+[.,]\d+", cell) for cell in written) and column != VERSION


def _read_footers(files: list[Path]) -> tuple[list[Card], dict[str, str | None], dict[Origin, list[Path]]]:
    """The cards in the files, each bundle's sampling weights, and the files of each origin."""
    cards, weights, origins = set(), dict[str, str | None](), dict[Origin, list[Path]]()
    last = None
    for file in files:
        footer = read_footer((schema := parquet_schema(file)).metadata, file)
        cards.update(footer.cards)
        weights |= footer.weights
        if (facts := (schema, footer.rows_of, footer.format)) != last:
            last, alike = facts, origins.setdefault(Origin.of(*facts), [])
        alike.append(file)
    return list(map(Card.model_validate_json, sorted(cards))), weights, origins


def _read_files(
    db: duckdb.DuckDBPyConnection, origins: dict[Origin, list[Path]], own: dict[str, str]
) -> duckdb.DuckDBPyRelation:
    """With ids that are equal only where they name the same report."""
    tables, relations = list(dict.fromkeys(origin.rows_of for origin in origins)), []
    found = {origin: origin.find(own) for origin in origins}
    mixed = {
        name for name in own if name[0] == "k" and _differ([each[name] for each in found.values() if name in each])
    }
    for origin, files in origins.items():
        id_ = "id::VARCHAR"
        if origin.format == 1:  # it kept 12.0 apart from 12
            id_ = f"regexp_replace({id_}, '^{WHOLE_ID.pattern}$', '\\1')"
        if origin.rows_of and len(tables) > 1:
            id_ = f"{id_} || ' of table {tables.index(origin.rows_of) + 1}'"
        # Brackets make a literal of each character that DuckDB would read as a pattern.
        literal = [re.sub(r"([*?\[])", r"[\1]", str(file)) for file in files]
        selected = dict.fromkeys(own, "NULL") | {"number": "NULL::DOUBLE", "written": "NULL::VARCHAR"}
        for name, column in (present := found[origin]).items():
            selected[name] = cell = column.sql
            if name == "amount":
                selected |= (
                    {"number": f"nullif({cell}::DOUBLE, 'NaN')"}
                    if _is_number(column.type)
                    else {"written": f"{cell}::VARCHAR"}
                )
            elif name in mixed:  # as text, in which the number 7.0 is 7
                text = f"{cell}::VARCHAR"
                selected[name] = f"regexp_replace({text}, '[.]0$', '')" if _is_number(column.type) else text
        stored = db.read_parquet(literal, hive_partitioning=False)
        stored = stored.select(", ".join(f"{cell} AS {name}" for name, cell in selected.items() if name != "amount"))
        sound = " AND ".join(["true", *(f"{name} > 0 AND {name} < 1" for name in present if name[0] == "p")])
        relations.append(
            stored.select(f"* REPLACE ({id_} AS id), {sound} AS sound, {'version' in present} AS versioned")
        )
    return reduce(duckdb.DuckDBPyRelation.union, relations)


def _differ(columns: list[Column]) -> bool:
    """In more than the kind of number."""
    return len({None if _is_number(each.type) else each.type.id for each in columns if each.type != pa.null()}) > 1


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
