"""Aggregates of scored CISS reports beside the rates and sums that really came true."""

from collections import defaultdict
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from calibrant.analysis.aggregation.aggregate import RATES, SUMS, aggregate
from calibrant.tables.source import FileSource
from tests.support.tiny import save

AMOUNT = "survey_weight"  # it has a heavy tail, as costs do


class Point(NamedTuple):
    estimate: float
    low: float
    high: float
    truth: float
    labels: int

    @property
    def covered(self):
        return self.low - 1e-9 <= self.truth <= self.high + 1e-9


class Trial:
    """Of the variables that have under 1% unknown labels, on the reports that have all of those."""

    def __init__(self, scored, labelled, folder):
        table, truth = pq.read_table(scored), pq.read_table(labelled)
        names = [name.removesuffix("_calibrated_prob") for name in table.column_names if "_calibrated_prob" in name]
        self.names = [name for name in names if truth[name].null_count < 0.01 * len(truth)]
        rows = np.all([truth[name].is_valid().to_numpy() for name in self.names], axis=0)
        rows &= table["status"].to_numpy() == "ok"
        self.truth, self.folder = truth.filter(rows), folder
        pq.write_table(table.append_column(AMOUNT, truth[AMOUNT]).filter(rows), folder / "scored.parquet")
        self.reports = [row | {"month": f"{row['time']:%Y-%m}"} for row in self.truth.to_pylist()]

    def points(self, by, share, *, amount=None, draws=10):
        members = defaultdict(list)
        for report in self.reports:
            members[tuple(report[key] for key in by)].append(report)
        for seed in range(draws if share else 1):
            drawn = np.random.default_rng(seed).permutation(len(self.truth))[: round(share * len(self.truth))]
            sample = self.truth.select(["id", *self.names]).take(drawn)
            labels = FileSource(save(sample, self.folder / "labels.parquet")) if share else None
            result = aggregate(FileSource(self.folder / "scored.parquet"), by, labels, amount=amount)
            for row in (row for row in result.table.to_pylist() if row["variable"] in self.names):
                group = members[tuple(row[key] for key in by)]
                hits = np.array([each[row["variable"]] == (row["class"] or 1) for each in group])
                w = np.array([each[amount] if amount else 1 for each in group])
                found = (row[name] / w.sum() for name in SUMS) if amount else (row[name] for name in RATES)
                yield Point(*found, w @ hits / w.sum(), row["labels"])


def summary(points):
    """The root mean squared error, the coverage, and the mean width. Sums are taken as shares of their group's."""
    errors, covered, widths = np.array([(p.estimate - p.truth, p.covered, p.high - p.low) for p in points]).T
    return np.sqrt(np.mean(errors**2)), covered.mean(), widths.mean()


def wild_points(trial):
    """By site and month, with 5% labelled: the points that have one label; those of them that are 50 points out and
    exclude the truth; and those of these whose interval held the truth before there were labels.
    """
    pairs = zip(trial.points(["site", "month"], 0.05), cycle(trial.points(["site", "month"], 0)))
    single = [(point, before) for point, before in pairs if point.labels == 1]
    wild = [before for point, before in single if abs(point.estimate - point.truth) >= 0.5 and not point.covered]
    return len(single), len(wild), sum(before.covered for before in wild)
