"""`calibrant score` on a file, and on one ten times its size. CISS is too small, so texts are numbered and reused."""

import itertools
import tempfile
from pathlib import Path

import pyarrow as pa

from benchmarks.measuring import run_command
from benchmarks.output import show
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_most
from benchmarks.streaming import records_of
from tests.support.tiny import save


def scale(bundles):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for size in (50_000, 500_000):
            texts = (f"Case {n}. {text}" for n, text in zip(range(size), itertools.cycle(TEXTS)))
            table = save(pa.Table.from_pylist(records_of(texts, "row")), Path(scratch) / "in.csv")
            took, cpu, peak = run_command("score", bundles.fast, table, "--out", Path(scratch) / "out.parquet")
            rows.append([size, took, cpu, size / took, peak])
    show(["score with --fast, rows", "seconds", "CPU seconds", "rows/s", "peak MB"], rows)
    (*_, small_rate, small_peak), (*_, large_rate, large_peak) = rows
    yield at_most("score, time a row at 500,000 rows, × that at 50,000", small_rate / large_rate, 1.1)
    yield at_most("score, peak memory at 500,000 rows, × that at 50,000", large_peak / small_peak, 1.2)
    yield at_most("score, peak MB at 500,000 rows", large_peak, 1500)
