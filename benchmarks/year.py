"""A year of light traffic in the sink's folder, beside one `score` output of the same rows.

Usage: python -m benchmarks.year BUNDLE [--days N]

Each day 1,000 CISS reports come at random times, under new ids. They are committed through the sink's own ledger as a
default sink would roll them, on a simulated clock, and the folder is compacted each night. No two texts are the same,
as repeats would flatter the compression of the single file.
"""

import argparse
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import calibrant
from benchmarks.ciss import DATA
from benchmarks.measuring import run_command, seconds
from benchmarks.output import show
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.scoring import score_file
from calibrant.tables.source import FileSource
from calibrant_stream.config import Kafka, Sink
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink.folder import file_content, keep_card
from calibrant_stream.sink.ledger import Ledger
from calibrant_stream.sink.stores import DiskStore
from calibrant_stream.sink.upkeep import compact

REPORTS_A_DAY, FIRST_DAY = 1000, datetime(2026, 1, 1, tzinfo=UTC)


def write_reports(path, columns, days, rng):
    ciss = pq.read_table([DATA / "ciss" / f"{part}.parquet" for part in ("train", "test")])
    table = ciss.take(rng.integers(len(ciss), size=days * REPORTS_A_DAY))
    [id_], [text], texts = columns.id, columns.text, ciss[columns.text[0]].to_pylist()
    endings = (texts[row].split(". ")[-1] for row in rng.integers(len(texts), size=len(table)))
    fresh = [f"{own} {ending}" for own, ending in zip(table[text].to_pylist(), endings, strict=True)]
    table = table.drop_columns([id_, text]).append_column(text, [fresh])
    pq.write_table(table.append_column(id_, [[f"r{row}" for row in range(len(table))]]), path)


def rolls(rng):
    """The partition and rows of each of a day's files."""
    times, partitions = np.sort(rng.uniform(0, 86_400, REPORTS_A_DAY)), Kafka().partitions
    homes = rng.integers(partitions, size=REPORTS_A_DAY)
    for partition in range(partitions):
        rows = np.flatnonzero(homes == partition)
        while len(rows):
            held = np.searchsorted(times[rows], times[rows[0]] + Sink().roll_s)
            yield partition, rows[:held]
            rows = rows[held:]


def size_mb(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def main(bundle, days):
    model, rng = calibrant.load(bundle), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        table, single, folder = (Path(scratch) / name for name in ("reports.parquet", "scored.parquet", "parquet"))
        write_reports(table, model.card.spec.columns, days, rng)
        score_file(model, FileSource(table), single)
        keep_card(store := DiskStore(folder), model.card)
        ledgers = [Ledger(store, "0" * 32, partition) for partition in range(Kafka().partitions)]
        weights, merges = {model.card.bundle: model.card.spec.columns.weight}, []
        for day, reports in enumerate(pq.ParquetFile(table).iter_batches(REPORTS_A_DAY)):
            scored, now = model.score(pa.table(reports), raw=True), FIRST_DAY + timedelta(day)
            with mock.patch("calibrant_stream.sink.ledger.datetime", now=lambda _, now=now: now):
                for partition, rows in rolls(rng):
                    ledgers[partition].commit(file_content(scored.take(rows), weights), Position())
            if not day:
                read_s = seconds(aggregate, FileSource(folder), ["site"])
                first_day = [len(list(folder.glob("*/*.parquet"))), size_mb(folder), read_s]
            merges.append(seconds(lambda now=now: compact(folder, today=(now + timedelta(1)).date())))
        show(["a day's files", "MB", "seconds to aggregate", "to compact"], [[*first_day, float(np.median(merges))]])
        figures, results = {single: [], folder: []}, []
        for path in [*figures] * 3:
            command = run_command(
                "aggregate", path, "--by", "site", "month", "--out", out := Path(scratch) / "r.parquet"
            )
            figures[path].append([command[0], seconds(aggregate, FileSource(path), ["site", "month"])])
            results.append(pq.read_table(out))
        assert results[0]["reports"] == results[1]["reports"]
        np.testing.assert_allclose(results[0]["expected_count"], results[1]["expected_count"], rtol=0.02, atol=1)
        one, many = (np.r_[size_mb(path), np.min(each, axis=0)] for path, each in figures.items())
    rows = [["one `score` output", *one], [f"the folder of {days} days", *many], ["ratio", *many / one]]
    show(["", "MB", "seconds for `aggregate`", "without start-up"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--days", type=int, default=365)
    main(*vars(parser.parse_args()).values())
