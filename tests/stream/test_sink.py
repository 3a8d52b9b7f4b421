import shutil
from datetime import date
from pathlib import Path

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka.admin import AdminClient

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.demo.synthetic import SCHEMA
from calibrant.tables.source import FileSource
from calibrant_models.schema import Schema, Variable
from calibrant_stream.sink.upkeep import compact
from tests.support import tiny
from tests.support.rig import narrative, reports

DIES_WHILE_WRITING = """
import os, signal
from calibrant_stream.sink.stores import DiskStore
put = DiskStore.put
def half_written(store, name, content):
    put(store, name, content[:4] if name.endswith(".staged") else content)
    if name.endswith(".staged"):
        os.kill(os.getpid(), signal.SIGKILL)
DiskStore.put = half_written
"""


def test_parquet_holds_the_topics_values_through_a_kill_in_mid_write(rig, model):
    sent = [{"id": "first", "text": "", "site": None}, *map(narrative, reports(200))]
    rig.ready(rig.start("scorer"))
    sink = rig.start("sink")
    rig.send("narratives", sent[:1])
    rig.wait(rig.rows)
    rig.stop(sink)
    rig.send("narratives", sent[1:])
    assert rig.start("sink", DIES_WHILE_WRITING).wait(60) == -9
    assert len(rig.parquet()) == 1
    rig.start("sink")
    rig.wait(lambda: rig.rows() == len(sent))

    table = rig.parquet()
    assert table.schema.equals(model.card.raw_columns) and table["site"].type == pa.int64()
    rows = {row["id"]: row for row in table.to_pylist()}
    for value in rig.values("calibrated"):
        untimed = {name: cell for name, cell in value.items() if name not in ("time", "scored_at")}
        assert untimed.items() <= rows[value["id"]].items() and "rollover_prob" not in value
    raw = model.score([record["text"] for record in sent], raw=True)["rollover_prob"].to_pylist()
    assert [rows[record["id"]]["rollover_prob"] for record in sent] == pytest.approx(raw, abs=0.02)


def test_alternating_bundles_and_days_make_few_files_and_size_rolls_them(rig, bundle, other_bundle):
    rig.configure(sink={"roll_s": 600})
    rig.create_topics()
    for turn, path in enumerate((bundle, other_bundle)):
        rig.configure(bundle=str(path))
        scorer = rig.start("scorer")
        rig.send("narratives", map(narrative, reports(100, turn)))
        rig.wait(lambda turn=turn: rig.committed("scorer", "narratives") == 100 * (turn + 1))
        rig.stop(scorer)
    messages = sorted(rig.read("calibrated"), key=lambda message: message.key()[::-1])
    for message in messages:
        rig.send("calibrated", [message.value()], headers=message.headers(), partition=0, flush=False)
    rig.send("calibrated", [b"not ours"], partition=1)
    rig.stop(rig.ready(rig.start("sink")))
    assert len(rig.files()) == 4 and len(rig.parquet()) == 400
    assert set(rig.parquet()["bundle"].to_pylist()) == {
        calibrant.load(path).bundle.id for path in (bundle, other_bundle)
    }

    rig.configure(sink={"roll_mb": 0.01, "path": "again"}, kafka={"groups": {"sink": rig.config.kafka.prefix}})
    rig.start("sink")
    assert rig.wait(lambda: rig.rows() >= 300)


def test_after_a_swap_that_adds_columns_every_reader_gets_every_row_or_an_error(rig, encoder):
    variables = SCHEMA.variables | {"fast": Variable(kind="binary", column="speeding")}
    wider = tiny.write_bundle(
        rig.folder / "wider", encoder, rows=500, schema=Schema(columns=SCHEMA.columns, variables=variables)
    )
    (rig.folder / "policy.toml").write_text("[collision]\nmin_probability = 0.8")
    rig.configure(sink={"roll_s": 600})
    rig.start_all()
    rig.play(first := reports(50))
    rig.configure(policy="policy.toml", bundle=str(wider))
    rig.wait(lambda: "Now serving" in rig.log())
    rig.play(second := reports(30, 8))
    rig.stop_all()
    folder = rig.config.sink.path
    for compacted in (False, True):
        assert not compacted or compact(folder, today=date.max).files_after == 2
        pattern = f"{folder}/*/*.parquet"
        assert len(pq.read_table(folder)) == len(duckdb.read_parquet(pattern).fetchall()) == 80
        with pytest.raises(polars.exceptions.PolarsError):
            polars.read_parquet(pattern)
        with pytest.raises(duckdb.IOException):
            duckdb.read_parquet(f"{folder}/v2/*/*.parquet")
        whole = duckdb.read_parquet(pattern, union_by_name=True)
        assert whole.aggregate("count(*), count(collision_action), count(fast_calibrated_prob)").fetchall() == [
            (80, 30, 30)
        ]
    labelled = FileSource(tiny.save(pa.Table.from_pylist(first + second), rig.folder / "labels.csv"))
    for labels in (None, labelled):
        rows = {row["variable"]: row for row in aggregate(FileSource(folder), [], labels).table.to_pylist()}
        assert [(rows[name]["reports"], rows[name]["unscored"]) for name in ("rollover", "fast")] == [(80, 0), (30, 50)]
    assert rows["fast"]["expected_count"] == pytest.approx(sum(report["speeding"] for report in second))


def test_a_topic_that_is_made_anew_is_read_from_its_start(rig):
    rig.start_all()
    rig.send("narratives", map(narrative, reports(100)))
    rig.wait(lambda: rig.rows() == rig.count("records") == 100)
    admin = AdminClient(rig.client)
    admin.delete_topics([rig.config.kafka.topic("calibrated")])[rig.config.kafka.topic("calibrated")].result()
    rig.wait(lambda: rig.log().count("made anew") >= 3)
    rig.send("narratives", map(narrative, reports(40, 8)))
    rig.wait(lambda: rig.rows() == rig.count("records") == 140)
    assert len(set(rig.parquet()["id"].to_pylist())) == 140


def test_a_sink_moves_the_files_that_release_0_2_put_under_v2(rig):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "v2" / "sink", rig.config.sink.path)
    rig.start_all()
    rig.wait(lambda: "Moved 2 files" in rig.log())
    assert len(duckdb.read_parquet(f"{folder}/*/*.parquet")) == 207 and not list(folder.glob("v2/*/*.parquet"))
