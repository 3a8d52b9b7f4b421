"""A million records through a tiny encoder: each role's memory, the monitor's rate, and a large aggregate."""

import itertools
import tempfile
import time
from pathlib import Path

import duckdb
import psutil

from benchmarks.measuring import run_command
from benchmarks.output import show
from benchmarks.streaming import default_rig, faust_agent
from calibrant_stream.config import ROLES
from calibrant_stream.local.broker import local_broker
from tests.support import tiny
from tests.support.rig import labels, narrative, reports

RECORDS, LABEL_EVERY, MARKS = 1_000_000, 10, 5


def memory(rig):
    """The whole million is waiting before any role starts. Gives each role's peak MB in each fifth of it."""
    many = (
        report | {"id": f"{n * 7919 % RECORDS:07d}"}
        for n, report in zip(range(RECORDS), itertools.cycle(reports(20_000)))
    )
    while step := list(itertools.islice(many, 50_000)):
        rig.send("narratives", map(narrative, step))
        rig.send("labels", map(labels, step[::LABEL_EVERY]))
    processes = {role: psutil.Process(rig.start(role).pid) for role in ROLES}
    peaks = {role: [0.0] * MARKS for role in ROLES}
    while (done := rig.count("records")) < RECORDS:
        for role, process in processes.items():
            at = done * MARKS // RECORDS
            peaks[role][at] = max(peaks[role][at], process.memory_info().rss / 2**20)
        time.sleep(0.5)
    for role in ROLES:
        rig.stop(rig.running(role)[0])
    assert rig.rows() == rig.count("reports") == RECORDS
    show(
        ["peak MB, up to record", *(RECORDS * (n + 1) // MARKS for n in range(MARKS))],
        [[role, *found] for role, found in peaks.items()],
    )


def monitor_rate(rig):
    """Each alone on the machine, over the same calibrated records and labels."""
    rig.configure(monitor={"state": "again.db"})
    monitor, total = rig.start("monitor"), RECORDS + RECORDS // LABEL_EVERY

    def done():
        return rig.count("records") + rig.count("label_records")

    first, began = rig.wait(done), time.perf_counter()
    rig.wait(lambda: done() == total, 900)
    ours = (total - first) / (time.perf_counter() - began)
    rig.stop(monitor)
    bare = 1 / faust_agent("parse", rig, total)[0]
    show(["records/s: the monitor", "a Faust agent that only parses", "share"], [[ours, bare, f"{ours / bare:.0%}"]])


def large_aggregate(rig):
    rows = []
    for copies in (1, 10):
        source = f"'{rig.config.sink.path}/*/*.parquet', range({copies}) AS r(copy)"
        duckdb.sql(f"COPY (SELECT * REPLACE (id || copy AS id) FROM {source}) TO '{rig.folder}/all.parquet'")
        rows.append(
            [
                copies * RECORDS,
                *run_command(
                    "aggregate", rig.folder / "all.parquet", "--by", "site", "month", "--out", rig.folder / "rates.csv"
                ),
            ]
        )
    show(["aggregate, rows", "seconds", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, local_broker() as broker:
        bundle = tiny.write_bundle(Path(scratch) / "bundle", tiny.write_encoder(Path(scratch) / "encoder"))
        with default_rig(broker, bundle) as rig:
            memory(rig)
            monitor_rate(rig)
            large_aggregate(rig)
