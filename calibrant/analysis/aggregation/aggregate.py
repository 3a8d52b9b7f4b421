"""Expected counts, rates and amounts by group, in flat memory: DuckDB does the sums and spills to disk."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import joblib
import numpy as np
import pyarrow as pa

from calibrant.analysis.aggregation.doubts import Doubts
from calibrant.analysis.aggregation.estimates import ASSUMED_CALIBRATION_ROWS, Estimate, with_labels
from calibrant.analysis.aggregation.files import read_steadily
from calibrant.analysis.aggregation.labels import JoinedLabels
from calibrant.analysis.aggregation.sources import Scored, open_scored
from calibrant.analysis.aggregation.sums import AMOUNT, COUNT, Group, Key, keep_latest, sum_groups, unevenness
from calibrant.analysis.aggregation.unscored import Unscored, find_unscored
from calibrant_models.card import Card
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.reports.source import TableSource

MEMORY_LIMIT = "400MB"
NUMBER = pa.float64()
COUNTS, RATES = ("expected_count", "count_low", "count_high"), ("rate", "rate_low", "rate_high")
SUMS = ("expected_sum", "sum_low", "sum_high")
FIGURES = {
    "variable": pa.string(),
    "class": pa.string(),
    "reports": pa.int64(),
    "unscored": pa.int64(),
    **dict.fromkeys((*COUNTS, *RATES), NUMBER),
    "labels": pa.int64(),
    "bundles": pa.string(),
}
AMOUNT_FIGURES = {**dict.fromkeys((*SUMS, "scored_sum", "unscored_sum"), NUMBER), "blank_amounts": pa.int64()}


@dataclass(frozen=True)
class Aggregate:
    table: pa.Table  # the group's columns, then FIGURES, then AMOUNT_FIGURES if there is an amount
    notes: list[str]
    amount: str | None
    unscored: Unscored


def aggregate(
    source: TableSource,
    by: Sequence[str],
    labels: TableSource | None = None,
    weight: str | None = None,
    cards: Sequence[Card] = (),
    time_zone: str = "UTC",
    amount: str | None = None,
) -> Aggregate:
    """Months and years begin at midnight in `time_zone`. A `weight` of "" counts every report equally.

    `amount` is a column to total.
    """
    figures = _figures(amount)
    if len(set(map(name_key, [*by, *figures]))) < len(by) + len(figures):
        raise UserError(f"--by {' '.join(by)} names a column twice, or one of the output's own: {', '.join(figures)}.")

    def add_up(source: TableSource, files: list[Path]) -> Aggregate:
        return _add_up(source, files, by, labels, weight, cards, time_zone, amount)

    return read_steadily(source, add_up)


def _add_up(
    source: TableSource,
    files: list[Path],
    by: Sequence[str],
    labels: TableSource | None,
    weight: str | None,
    cards: Sequence[Card],
    time_zone: str,
    amount: str | None,
) -> Aggregate:
    with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch, _connect(scratch, time_zone) as db:
        scored = open_scored(db, source, files, by, weight, amount, cards, Path(scratch))
        notes = keep_latest(db, source, scored, keys := [f"k{at}" for at in range(len(by))])
        key_types = db.sql(f"SELECT {', '.join([*keys, 'ok'])} FROM scored LIMIT 0").to_arrow_table().schema.types
        counts = sum_groups(db, keys, len(scored.quantities), COUNT)
        joined = JoinedLabels(db, scored, list(counts), key_types, labels) if labels else None
        estimator = _Estimator(scored, by, counts, joined)
        rows = list(_count_rows(estimator))
        shares = [0.0] * len(rows)
        if amount:
            sums = sum_groups(db, keys, len(scored.quantities), AMOUNT)
            shares = _add_sums(rows, sums, estimator.estimates(sums, AMOUNT, unevenness(db)))
            if blanks := sum(group.blanks for group in sums.values()):
                notes.append(f"Reports with a blank {amount!r}: {blanks:,}. They are counted, and add nothing to sums.")
    unscored = find_unscored(rows, by, amount, shares)
    notes += [*(joined.notes if joined else ()), *_bundle_notes(scored, counts), *filter(None, [unscored.note])]
    table = pa.Table.from_pylist(rows, pa.schema([*zip(by, key_types, strict=False), *_figures(amount).items()]))
    return Aggregate(table, notes, amount, unscored)


def _figures(amount: str | None) -> dict[str, pa.DataType]:
    return FIGURES | (AMOUNT_FIGURES if amount else {})


def _connect(scratch: str, time_zone: str) -> duckdb.DuckDBPyConnection:
    settings: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "threads": min(joblib.cpu_count(), 4),
        "temp_directory": scratch,
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
    }
    db = duckdb.connect(config=settings)
    if not db.execute("SELECT 1 FROM pg_timezone_names() WHERE name = ?", [time_zone]).fetchall():
        raise UserError(f"--time-zone {time_zone} is not known. Give a name such as Asia/Shanghai or America/New_York.")
    db.execute("SET TimeZone = ?", [time_zone])
    db.execute("SET enable_progress_bar = false; SET enable_external_file_cache = false")
    return db


@dataclass(frozen=True)
class _Estimator:
    scored: Scored
    by: Sequence[str]
    counts: dict[Key, Group]
    joined: JoinedLabels | None

    def estimates(self, groups: dict[Key, Group], size: str, uneven: float = 0.0) -> Iterator[Estimate | None]:
        """For each group and then each quantity. `groups` has the sums of that `size`."""
        doubts = [Doubts(self.scored.cards, quantity, self.by, uneven) for quantity in self.scored.quantities]
        corrected = np.full((len(groups), len(doubts), len(Estimate._fields)), np.nan)
        if joined := self.joined:
            classes: dict[str, list[int]] = defaultdict(list)
            for at, quantity in enumerate(self.scored.quantities):
                classes[quantity.variable] += [at] if quantity.outcome else []
            priors = [
                each.prior(part for group in self.counts.values() for part in group.sums(at))
                for at, each in enumerate(doubts)
            ]
            corrected = with_labels(joined.sample(size), joined.every(size), len(groups), priors, classes.values())
        for group, own in zip(groups.values(), corrected.tolist(), strict=True):
            for at, estimate in enumerate(own):
                if not (parts := group.sums(at)):
                    yield None
                else:
                    yield doubts[at].from_scores(parts) if math.isnan(estimate[0]) else Estimate(*estimate)


def _count_rows(estimator: _Estimator) -> Iterator[dict[str, Any]]:
    estimates, joined = estimator.estimates(estimator.counts, COUNT), estimator.joined
    for number, (key, group) in enumerate(estimator.counts.items()):
        for at, quantity in enumerate(estimator.scored.quantities):
            reports, estimate = group.scored_reports(at), next(estimates)
            row = dict(zip(estimator.by, key, strict=True)) | {
                "variable": quantity.variable,
                "class": quantity.outcome,
                "reports": reports,
                "unscored": group.reports - reports,
                "labels": int(joined.counts[number, at]) if joined else 0,
                "bundles": " ".join(group.bundles(at)),
            }
            if estimate and (weight := group.scored_size(at)):
                row |= zip(COUNTS, estimate, strict=True)
                row |= zip(RATES, (min(each / weight, 1) for each in estimate), strict=True)
            yield row


def _add_sums(rows: list[dict[str, Any]], sums: dict[Key, Group], estimates: Iterator[Estimate | None]) -> list[float]:
    """Gives the share of each row's amount that is unscored. Refunds hide none of that, as signs are left out."""
    places, shares = ((group, at) for group in sums.values() for at in range(len(rows) // len(sums))), []
    for row, (group, at), estimate in zip(rows, places, estimates, strict=True):
        net, gross = group.unscored_size(at)
        row |= zip(SUMS, estimate or (), strict=False)
        row |= {"scored_sum": group.scored_size(at), "unscored_sum": net, "blank_amounts": group.blanks}
        shares.append(gross / (group.gross or 1))
    return shares


def _bundle_notes(scored: Scored, groups: dict[Key, Group]) -> Iterator[str]:
    bundles = {part.bundle for group in groups.values() for part in group.parts}
    if len(bundles) > 1:
        yield (
            f"The scores come from {len(bundles)} bundles. Where the `bundles` column changes, "
            "a difference may be the bundle's and not a trend."
        )
    if unknown := bundles - scored.cards.keys():
        yield (
            f"The file does not say how bundle {', '.join(sorted(unknown))} was calibrated, so its intervals assume "
            f"only {ASSUMED_CALIBRATION_ROWS} calibration rows. Pass it as --bundle, or keep "
            f"{'the file in the folder of its sink' if unknown <= scored.weights.keys() else 'its .card.json file'}."
        )
        if not scored.weight and unknown - scored.weights.keys():
            yield "Every report counts equally. If that bundle has sampling weights, name them with --weight."
