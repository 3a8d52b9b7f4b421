"""Expected counts and rates by group, in flat memory: DuckDB does the sums and spills to disk."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import joblib
import numpy as np
import pyarrow as pa

from calibrant.analysis.aggregation.columns import Quantity
from calibrant.analysis.aggregation.estimates import ASSUMED_CALIBRATION_ROWS, from_scores, with_labels
from calibrant.analysis.aggregation.residuals import label_residuals
from calibrant.analysis.aggregation.sources import Scored, open_scored
from calibrant.analysis.aggregation.sums import Part, keep_latest, sum_groups
from calibrant_kernels.arrays import Floats
from calibrant_models.calibration.intervals import ASSUMED_SPREAD
from calibrant_models.card import Card
from calibrant_models.errors import UserError
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import name_key

MEMORY_LIMIT = "400MB"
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


@dataclass(frozen=True)
class Aggregate:
    table: pa.Table  # the group's columns, then FIGURES
    notes: list[str]


def aggregate(
    source: TableSource,
    by: Sequence[str],
    labels: TableSource | None = None,
    weight: str | None = None,
    cards: Sequence[Card] = (),
    time_zone: str = "UTC",
) -> Aggregate:
    """Months and years begin at midnight in `time_zone`. A `weight` of "" counts every report equally."""
    if len(set(map(name_key, [*by, *FIGURES]))) < len(by) + len(FIGURES):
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
            _set_time_zone(db, time_zone)
            db.execute("SET enable_progress_bar = false; SET enable_external_file_cache = false")
            scored = open_scored(db, source, by, weight, cards, Path(scratch))
            keys, notes = [f"k{at}" for at in range(len(by))], keep_latest(db, source, scored)
            key_types = db.sql(f"SELECT {', '.join([*keys, 'ok'])} FROM scored LIMIT 0").to_arrow_table().schema.types
            groups = sum_groups(db, keys, len(scored.quantities))
            residuals = label_residuals(db, keys, scored, labels, notes) if labels else {}
    rows = [
        dict(zip(by, key, strict=True)) | _figures(scored, by, at, parts, residuals.get((key, at)))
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
            f"only {ASSUMED_CALIBRATION_ROWS} calibration rows. Pass it as --bundle, or keep its .card.json file."
        )
        if not scored.weight:
            notes.append("Every report counts equally. If that bundle has sampling weights, name them with --weight.")
    return Aggregate(
        pa.Table.from_pylist(rows, pa.schema([*zip(by, key_types, strict=False), *FIGURES.items()])), notes
    )


def _set_time_zone(db: duckdb.DuckDBPyConnection, name: str) -> None:
    if not db.execute("SELECT 1 FROM pg_timezone_names() WHERE name = ?", [name]).fetchall():
        raise UserError(f"--time-zone {name} is not known. Give a name such as Asia/Shanghai or America/New_York.")
    db.execute("SET TimeZone = ?", [name])


def _figures(scored: Scored, by: Sequence[str], at: int, parts: list[Part], residuals: Floats | None) -> dict[str, Any]:
    """Reports whose bundle lacks the quantity count as unscored."""
    total, parts = (
        sum(part.reports + part.unscored for part in parts),
        [part for part in parts if part.sums[at].wp is not None or not part.reports],
    )
    quantity, reports = scored.quantities[at], sum(part.reports for part in parts)
    figures = {
        "variable": quantity.variable,
        "class": quantity.outcome,
        "reports": reports,
        "unscored": total - reports,
        "labels": 0 if residuals is None else len(residuals),
        "bundles": " ".join(part.bundle for part in parts),
    }
    if not (parts := [part for part in parts if part.sums[at].w]):
        return figures
    if residuals is None:
        errors, spreads = zip(*(_errors(scored.cards.get(part.bundle), quantity, by) for part in parts), strict=True)
        estimate = from_scores(
            [(part.sums[at], error) for part, error in zip(parts, errors, strict=True)], max(spreads)
        )
    else:
        estimate = with_labels([part.sums[at] for part in parts], reports, residuals[:, 0], residuals[:, 1])
    rates = {"rate": estimate.rate, "rate_low": estimate.low, "rate_high": estimate.high}
    weight = sum(part.sums[at].w for part in parts)
    counts = zip(("expected_count", "count_low", "count_high"), rates.values(), strict=True)
    return figures | rates | {name: rate * weight for name, rate in counts}


def _errors(card: Card | None, quantity: Quantity, by: Sequence[str]) -> tuple[Floats | None, float]:
    """The error that all of a bundle's reports share, and the spread of groups like these."""
    if card is None or quantity.variable not in card.spec.variables:
        return None, ASSUMED_SPREAD * bool(by)
    place = card.spec.variables[quantity.variable].classes.index(quantity.outcome) if quantity.outcome else 0
    column = card.spec.spans[quantity.variable].start + place
    measured = {name_key(name): float(spreads[column]) for name, spreads in card.group_spreads.items()}
    keys = set(map(name_key, by))
    if keys and "month" not in keys:  # a site's reports also come from other years than those that calibrated
        keys |= measured.keys() & {"year"}
    spread = sum(measured[key] for key in keys & measured.keys()) + ASSUMED_SPREAD * bool(keys - measured.keys())
    return np.asarray(card.shared_error[column]), spread
