"""Expected counts and rates by group, in flat memory: DuckDB does the sums and spills to disk."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import joblib
import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Floats
from calibrant_models.aggregation.estimates import ASSUMED_CALIBRATION_ROWS, Sums, from_scores, with_labels
from calibrant_models.aggregation.sources import Quantity, Scored, open_scored
from calibrant_models.card import Card
from calibrant_models.errors import UserError
from calibrant_models.schema import Columns, Schema, Variable, fold
from calibrant_models.tables.labelled import read_labelled
from calibrant_models.tables.reports import ReportTable
from calibrant_models.tables.source import TableSource

MEMORY_LIMIT = "400MB"
MOST_GROUPS = 20_000
NUMBER = pa.float64()
FIGURES = {
    "variable": pa.string(),
    "class": pa.string(),
    "reports": pa.int64(),
    "unscored": pa.int64(),
    "expected_count": NUMBER,
    "count_low": NUMBER,
    "count_high": NUMBER,
    "rate": NUMBER,
    "rate_low": NUMBER,
    "rate_high": NUMBER,
    "labels": pa.int64(),
    "bundles": pa.string(),
}
Key = tuple[Any, ...]


@dataclass(frozen=True)
class Aggregate:
    table: pa.Table  # the group's columns, then FIGURES
    notes: list[str]


@dataclass(frozen=True)
class _Part:
    """One group's reports from one bundle."""

    bundle: str
    reports: int
    unscored: int
    sums: list[Sums]  # one for each quantity


def aggregate(
    source: TableSource,
    by: Sequence[str],
    labels: TableSource | None = None,
    weight: str | None = None,
    cards: Sequence[Card] = (),
) -> Aggregate:
    if len(set(map(fold, [*by, *FIGURES]))) < len(by) + len(FIGURES):
        raise UserError(f"--by {' '.join(by)} names a column twice, or one of the output's own: {', '.join(FIGURES)}.")
    with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch:
        settings: dict[str, Any] = {
            "memory_limit": MEMORY_LIMIT,
            "threads": min(joblib.cpu_count(), 4),
            "temp_directory": scratch,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET enable_external_file_cache = false")
            scored = open_scored(db, source, by, weight, cards, Path(scratch))
            keys, notes = [f"k{at}" for at in range(len(by))], _keep_latest(db, source, scored)
            key_types = db.sql(f"SELECT {', '.join([*keys, 'ok'])} FROM scored LIMIT 0").to_arrow_table().schema.types
            groups = _sum(db, keys, len(scored.quantities))
            residuals = _residuals(db, keys, scored, labels, notes) if labels else {}
    rows = [
        dict(zip(by, key, strict=True)) | _figures(scored, at, parts, residuals.get((key, at)))
        for key, parts in groups.items()
        for at in range(len(scored.quantities))
    ]
    bundles = {part.bundle for parts in groups.values() for part in parts}
    if len(bundles) > 1:
        notes.append(
            f"The scores come from {len(bundles)} bundles. Where the `bundles` column changes, "
            "a difference may be the bundle's and not a trend."
        )
    if unknown := bundles - scored.cards.keys():
        notes.append(
            f"The file does not say how bundle {', '.join(sorted(unknown))} was calibrated, so its intervals assume "
            f"only {ASSUMED_CALIBRATION_ROWS} calibration rows, and no weights without --weight. Pass it as --bundle."
        )
    return Aggregate(
        pa.Table.from_pylist(rows, pa.schema([*zip(by, key_types, strict=False), *FIGURES.items()])), notes
    )


def _keep_latest(db: duckdb.DuckDBPyConnection, source: TableSource, scored: Scored) -> list[str]:
    """Define `latest`: each id's last scoring. Only the ids that repeat are ever sorted."""
    last = len(scored.quantities)
    valid = " AND ".join(f"p{at} > 0 AND p{at} < 1" for at in range(last))
    for id_, w in _rows(db, f"SELECT id, w FROM scored WHERE ok AND NOT coalesce({valid} AND w >= 0, false) LIMIT 1"):
        problem = f"no weight in {scored.weight!r}" if w is None else "a probability that is missing or not in (0, 1)"
        raise UserError(f"{source.path}: the report {id_!r} has {problem}. Score it again from a complete table.")
    db.execute("CREATE TABLE repeated AS SELECT id, count(*) - 1 AS extra FROM scored GROUP BY id HAVING count(*) > 1")
    db.execute(
        """CREATE VIEW latest AS
        SELECT * FROM scored ANTI JOIN repeated USING (id)
        UNION ALL
        SELECT * FROM scored SEMI JOIN repeated USING (id)
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY scored_at DESC) = 1"""
    )
    [(extra,)] = db.sql("SELECT sum(extra) FROM repeated").fetchall()
    return [f"{extra:,} earlier scorings of reports that were scored again are left out."] if extra else []


def _sum(db: duckdb.DuckDBPyConnection, keys: list[str], quantities: int) -> dict[Key, list[_Part]]:
    terms = ("w * {p}", "w * w * {p} * (1 - {p})", "w * {p} * (1 - {p})", "w * {p} * (1 - {p}) * ln({p} / (1 - {p}))")
    sums = [f"sum({term.format(p=f'p{at}')})" for at in range(quantities) for term in terms]
    grouping = ", ".join([*keys, "bundle"])
    query = (
        f"SELECT {grouping}, count(*) FILTER (ok), count(*) FILTER (NOT ok), sum(w) FILTER (ok), {', '.join(sums)} "
        f"FROM latest GROUP BY {grouping} ORDER BY {', '.join([*keys, 'min(scored_at)'])}"
    )
    if db.sql(f"SELECT approx_count_distinct(hash({grouping})) > {MOST_GROUPS} FROM scored").fetchall()[0][0]:
        raise UserError(f"--by makes more than {MOST_GROUPS:,} groups. Group by fewer or coarser columns.")
    groups = defaultdict(list)
    for row in _rows(db, query):
        bundle, reports, unscored, w, *rest = row[len(keys) :]
        each = [Sums(w, *rest[at : at + len(terms)]) for at in range(0, len(rest), len(terms))]
        groups[row[: len(keys)]].append(_Part(bundle, reports, unscored, each))
    return groups


def _residuals(
    db: duckdb.DuckDBPyConnection, keys: list[str], scored: Scored, source: TableSource, notes: list[str]
) -> dict[tuple[Key, int], Floats]:
    """For each group and quantity, rows of (y − p, weight)."""
    schema = _label_schema(scored)
    table = ReportTable(source, Columns(id=schema.columns.id), {}, need_text=False)
    if not table.id_columns:
        raise UserError(f"{source.path} has no ids to join on. Name their column with --id-column.")
    data = read_labelled(table, schema)
    row_of = {id_: row for row, id_ in enumerate(data.reports.ids) if data.weights[row] > 0}
    db.register("labelled", pa.table({"id": pa.array(row_of, pa.string())}))
    columns = ", ".join([*keys, "id", "w", *(f"p{at}" for at in range(len(scored.quantities)))])
    matched = _rows(db, f"SELECT {columns} FROM latest SEMI JOIN labelled USING (id) WHERE ok AND w > 0")
    if not matched:
        raise UserError(f"No id in {source.path} is that of a scored report. Check --id-column.")
    notes += [
        *data.notes,
        f"{len(matched):,} of {len(row_of):,} labelled reports match a scored one, and correct the rates.",
    ]
    places = [list(schema.variables).index(quantity.variable) for quantity in scored.quantities]
    found = defaultdict(list)
    for row in matched:
        id_, w, *p = row[len(keys) :]
        for at, quantity in enumerate(scored.quantities):
            if (code := data.labels[row_of[id_], places[at]]) >= 0:
                outcome = schema.variables[quantity.variable].outcomes[code]
                found[row[: len(keys)], at].append(((outcome == (quantity.outcome or "yes")) - p[at], w))
    return {key: np.array(values) for key, values in found.items()}


def _label_schema(scored: Scored) -> Schema:
    """The bundle's own, with its label columns and codes; failing that, what the columns' names tell."""
    for card in scored.cards.values():
        return card.spec
    classes: dict[str, list[str]] = defaultdict(list)
    for quantity in scored.quantities:
        classes[quantity.variable] += filter(None, [quantity.outcome])
    return Schema(
        variables={n: Variable(kind="choice" if c else "binary", classes=tuple(c)) for n, c in classes.items()}
    )


def _figures(scored: Scored, at: int, parts: list[_Part], residuals: Floats | None) -> dict[str, Any]:
    quantity, reports = scored.quantities[at], sum(part.reports for part in parts)
    figures = {
        "variable": quantity.variable,
        "class": quantity.outcome,
        "reports": reports,
        "unscored": sum(part.unscored for part in parts),
        "labels": 0 if residuals is None else len(residuals),
        "bundles": " ".join(part.bundle for part in parts),
    }
    if not (parts := [part for part in parts if part.sums[at].w]):
        return figures
    if residuals is None:
        estimate = from_scores([(part.sums[at], _error(scored.cards.get(part.bundle), quantity)) for part in parts])
    else:
        estimate = with_labels([part.sums[at] for part in parts], reports, residuals[:, 0], residuals[:, 1])
    rates = {"rate": estimate.rate, "rate_low": estimate.low, "rate_high": estimate.high}
    weight = sum(part.sums[at].w for part in parts)
    counts = zip(("expected_count", "count_low", "count_high"), rates.values(), strict=True)
    return figures | rates | {name: rate * weight for name, rate in counts}


def _error(card: Card | None, quantity: Quantity) -> Floats | None:
    if card is None or quantity.variable not in card.spec.variables:
        return None
    place = card.spec.variables[quantity.variable].classes.index(quantity.outcome) if quantity.outcome else 0
    return np.asarray(card.shared_error[card.spec.spans[quantity.variable].start + place])


def _rows(db: duckdb.DuckDBPyConnection, query: str) -> list[Key]:
    """Through Arrow, which gives times their zone without a further library."""
    return list(zip(*(column.to_pylist() for column in db.sql(query).to_arrow_table().columns), strict=True))
