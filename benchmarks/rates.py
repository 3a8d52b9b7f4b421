"""Rates and sums by site on the 2021 reports, with and without labels. Usage: python -m benchmarks.rates BUNDLE…"""

import sys
import tempfile
from pathlib import Path

import calibrant
from benchmarks.ciss import DATA
from benchmarks.output import show
from calibrant.analysis.scoring import score_file
from calibrant.tables.source import FileSource
from tests.support.rates import AMOUNT, Trial, summary, wild_points

if __name__ == "__main__":
    test, rows, singles = DATA / "ciss" / "test.parquet", [], []
    for bundle in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            score_file(calibrant.load(bundle), FileSource(test), scored := Path(scratch) / "all.parquet")
            trial = Trial(scored, test, Path(scratch))
            for share in (0, 0.05, 0.2):
                rates, sums = (summary(trial.points(["site"], share, amount=each)) for each in (None, AMOUNT))
                rows.append([bundle, f"{share:.0%}", *rates, *sums[:2]])
            singles.append([bundle, *wild_points(trial)])
    show(["bundle", "labelled", "rates: error", "coverage", "width", "sums: error", "coverage"], rows)
    show(
        ["bundle", "points by site and month with one label", "50 out, not covered", "covered without labels"], singles
    )
