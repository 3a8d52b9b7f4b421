"""A model in other processes: pickled, forked, and on local Ray and Spark clusters."""

import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant import backfill
from calibrant.demo.synthetic import synthetic_reports
from tests.support.programs import program

REPORTS, P = synthetic_reports(3000, 31), "rollover_calibrated_prob"
MANUAL = (Path(__file__).parents[2] / "docs" / "backfills.md").read_text()
ENGINES = {
    "ray": """
import ray
ray.init("local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**28,
         num_gpus=2)  # which it hands out, whether or not they exist
import os
from calibrant import backfill
class Noting(backfill._Actor):
    def __init__(self, job, note=os.path.abspath("gpu-")):
        open(note + os.environ.get("CUDA_VISIBLE_DEVICES", "all"), "w").close()
        super().__init__(job)
backfill._Actor = Noting
""",
    "spark": """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[2]").config(map={
    "spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.session.timeZone": "Asia/Tokyo", "spark.sql.files.maxPartitionBytes": "1m",
}).getOrCreate()
""",
    "spark-connect": """
import os
os.environ["SPARK_TESTING"] = "1"  # so that its server takes a free port, and its client that one
from pyspark.sql import SparkSession
spark = SparkSession.builder.remote("local[2]").config(map={
    "spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1",
    "spark.connect.grpc.binding.address": "127.0.0.1",
}).getOrCreate()
assert not hasattr(spark, "sparkContext")
""",
}


def test_a_model_pickles_with_its_policy(bundle, tmp_path):
    (tmp_path / "policy.toml").write_text("[collision]\nmin_probability = 0.8")
    model = calibrant.load(bundle, tmp_path / "policy.toml", threads=1)
    before, after = (
        each.score(REPORTS[:50]).drop_columns("scored_at") for each in (model, pickle.loads(pickle.dumps(model)))
    )
    assert before == after and "collision_action" in after.column_names


@pytest.mark.parametrize("backend", ["openvino", "torch-cpu"])
@pytest.mark.parametrize("which", ["bundle", "fast_bundle"])
def test_a_model_that_has_scored_survives_a_fork(request, which, backend):
    model, context = (
        calibrant.load(request.getfixturevalue(which), backend=backend),
        multiprocessing.get_context("fork"),
    )
    expected, (ours, theirs) = model.score(REPORTS[:300])[P].to_pylist(), context.Pipe()
    (
        child := context.Process(target=lambda: theirs.send(model.score(REPORTS[:300])[P].to_pylist()), daemon=True)
    ).start()
    try:
        assert ours.poll(60) and ours.recv() == pytest.approx(expected, abs=0.02)
    finally:
        child.kill()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_backfill_equals_score_and_aggregates_alike(engine, cli, bundle, tmp_path, monkeypatch):
    if engine != "ray":
        program("java", source="Debian's default-jdk-headless")
    (tmp_path / "policy.toml").write_text("[collision]\nmin_probability = 0.8")
    pq.write_to_dataset(
        REPORTS.set_column(3, "text", [[None, *REPORTS["text"].to_pylist()[1:]]]),
        "archive",
        max_rows_per_file=500,
        row_group_size=500,
    )
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests starve its workers
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    (tmp_path / "bundle").symlink_to(bundle)
    [example] = [
        each for each in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if f"on_{engine.split('-')[0]}" in each
    ]
    script = ENGINES[engine] + example
    if engine == "spark":  # as the manual reads a sink's folder, here one whose columns changed
        for day, part in (("1", REPORTS[:5].drop_columns("rollover")), ("2", REPORTS[:7])):
            pq.write_to_dataset(part, f"parquet/{day}")
        script += 'assert len(spark.read.parquet("parquet/*/*.parquet").collect()) == 12'
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert sorted(each.name for each in tmp_path.glob("gpu-*")) == ["gpu-0", "gpu-1"] * (engine == "ray")
    cli("score", bundle, "archive", "--policy", "policy.toml", "--out", "file.parquet")
    ours, theirs = (pq.read_table(name).sort_by("id") for name in ("file.parquet", "scored"))
    assert (
        ours.select(["id", "time", "site", "status", "policy"]).to_pylist()
        == theirs.select(["id", "time", "site", "status", "policy"]).to_pylist()
    )
    assert theirs[P].to_pylist() == pytest.approx(ours[P].to_pylist(), abs=0.02)
    for name in ("file.parquet", "scored"):
        assert (
            "Note"
            not in cli(
                "aggregate", name, "--by", "month", "--time-zone", "Asia/Tokyo", "--out", f"rates-{name}.parquet"
            ).err
        )
    ours, theirs = (pq.read_table(f"rates-{name}.parquet").to_pylist() for name in ("file.parquet", "scored"))
    assert theirs == [pytest.approx(row, abs=0.05) for row in ours]
    pq.write_table(pq.read_table("scored")[:1], "scored/again.parquet")
    assert "more than once" in cli("aggregate", "scored", "--out", "x.csv", status=2).err


def test_a_worker_loads_its_bundle_once_on_its_share_of_cores(bundle, monkeypatch):
    opened, real = [], backfill.open_model
    monkeypatch.setattr(backfill, "open_model", lambda *arguments: opened.append(real(*arguments)) or opened[-1])
    job = pickle.dumps(backfill._Job.of(bundle, None, "auto", 1))
    assert len(pa.concat_tables(pickle.loads(job).score(REPORTS[at : at + 10]) for at in (0, 10))) == 20
    assert [model.network.backend._pool._max_workers for model in opened] == [1]
    with pytest.raises(calibrant.UserError, match="no column 'id'"):
        pickle.loads(job).needed(["text"], "archive")


def test_every_batch_of_a_backfill_is_read_in_the_same_notation(bundle):
    batch = pa.table({"id": ["a"], "text": ["It rolled over."], "site": ["1.000"], "time": ["03/04/2021"]})
    [row] = backfill._Job.of(bundle, None, "auto", 1, "dmy", "comma").score(batch).to_pylist()
    assert (row["site"], row["time"].month) == (1000, 4)


@pytest.mark.parametrize(("given", "backend", "seen"), [(["2"], "auto", "2"), ([], "auto", ""), ([], "torch", "0,1,2")])
def test_a_spark_task_sees_only_the_gpu_that_it_was_given(monkeypatch, given, backend, seen):
    from pyspark.resource import ResourceInformation

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    backfill.keep_to_gpus({"gpu": ResourceInformation("gpu", given)} if given else {}, backend)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == seen
