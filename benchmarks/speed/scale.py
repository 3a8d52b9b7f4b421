"""`calibrant score` on a file, and on one ten times its size.

CISS is too small, so its texts are used again, each with a word of its own: a flood for the word cache.
"""

import tempfile
from pathlib import Path

import pyarrow as pa

from benchmarks.measuring import run_command
from benchmarks.output import show
from benchmarks.speed.inputs import TEXTS
from benchmarks.speed.targets import at_most
from benchmarks.streaming import records_of
from calibrant.tables.writer import write_table

SMALL, LARGE, PIECE = 500_000, 5_000_000, 10_000


def scale(bundles):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for size in (SMALL, LARGE):
            write_table(table := Path(scratch) / "in.parquet", _piece(0).schema, map(_piece, range(0, size, PIECE)))
            took, cpu, peak = run_command("score", bundles.fast, table, "--out", Path(scratch) / "out.parquet")
            rows.append([size, took, cpu, size / took, peak])
    show(["score with --fast, rows", "seconds", "CPU seconds", "rows/s", "peak MB"], rows)
    (*_, small_rate, small_peak), (*_, large_rate, large_peak) = rows
    yield at_most(f"score, time a row at {LARGE:,} rows, × that at {SMALL:,}", small_rate / large_rate, 1.1)
    yield at_most(f"score, peak memory at {LARGE:,} rows, × that at {SMALL:,}", large_peak / small_peak, 1.2)


def _piece(first):
    texts = (f"Case x{n:x}. {TEXTS[n % len(TEXTS)]}" for n in range(first, first + PIECE))
    return pa.Table.from_pylist(records_of(texts, first))
