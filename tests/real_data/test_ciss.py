"""The default encoder, frozen, on real crash reports."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant_models.encoders.backend import embed
from calibrant_models.monitoring.state import State
from calibrant_models.monitoring.windows import window, window_figures
from calibrant_models.schema import read_schema
from calibrant_models.tables.source import TableSource
from calibrant_models.training.train import Options, train
from tests.half import HalfOnCpu
from tests.tiny import save

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def ciss(data, tmp_path_factory):
    bundle, _ = train(
        read_schema(data / "ciss" / "schema.toml"), TableSource(data / "ciss" / "train.parquet"), Options("frozen")
    )
    bundle.save(path := tmp_path_factory.mktemp("ciss") / "bundle")
    return path


def alerts(cli, bundle, table):
    cli("drift", bundle, table, "--out", "alerts.jsonl")
    return list(map(json.loads, Path("alerts.jsonl").read_text().splitlines()))


def test_the_frozen_bundle_reaches_its_bar(cli, ciss, data):
    figures = json.loads(cli("evaluate", ciss, data / "ciss" / "test.parquet", "--json", "-").out)
    assert (
        figures["macro_auc"] >= 0.89 and figures["mean_ece"] <= 0.025 and figures["variables"]["collision"]["tpcr"] == 0
    )


def test_the_demo_streams_each_report_once_with_the_scores_of_a_file(cli, ciss, data, tmp_path):
    test = data / "ciss" / "test.parquet"
    command = [sys.executable, "-m", "calibrant", "demo", "--bundle", ciss, "--data", test, "--out", tmp_path / "demo"]
    assert "All 3,331 reports are in" in subprocess.check_output(command, text=True)
    cli("score", ciss, test, "--out", "scored.parquet")
    streamed, filed = (
        pq.read_table(tmp_path / name).sort_by("id").flatten() for name in ("demo/parquet", "scored.parquet")
    )
    assert streamed.select(["id", "time", "site"]) == filed.select(["id", "time", "site"])
    errors = abs(
        np.array([streamed[n].to_numpy() - filed[n].to_numpy() for n in filed.column_names if "_calibrated_prob" in n])
    )
    assert errors.mean() <= 0.002 and np.quantile(errors, 0.999) <= 0.02
    state, rows = (
        State(tmp_path / "demo" / "monitor.db", read_only=True),
        {row["id"]: row for row in streamed.to_pylist()},
    )
    for name in ("curve", "alcohol"):
        latest = pq.read_table(test, columns=["id", name]).drop_null()[-1000:]
        ece = calibrant.metrics.ece(
            [rows[id_][f"{name}_calibrated_prob"] for id_ in latest["id"].to_pylist()], latest[name]
        )
        assert window_figures(window(state, state.recall("bundle"), name, 1000)).ece == pytest.approx(ece, abs=1e-12)
    assert state.all("SELECT json FROM alerts WHERE signal != 'calibration'") == []


def test_reduced_precision_stays_within_the_tolerance(ciss, data):
    reference, served = calibrant.load(ciss, backend="torch-cpu"), calibrant.load(ciss)
    ids = reference.network.reader.read(pq.read_table(data / "ciss" / "test.parquet")["text"].to_pylist()[::12]).ids
    for backend, rows in [(served.network.backend, ids), (HalfOnCpu(served.bundle.encoder), ids[:30])]:
        exact, found = (served.bundle.head.logits(embed(each, rows)) for each in (reference.network.backend, backend))
        errors = abs(served.bundle.probabilities(exact) - served.bundle.probabilities(found))[:, :14]
        assert errors.mean() <= 0.002 and np.quantile(errors, 0.999) <= 0.02


def test_the_published_file_scores_once_its_encoding_is_named(cli, ciss, data, tmp_path):
    command = ["score", ciss, data / "ciss" / "CRASH-2019-as-published.csv", "--out", "out.parquet"]
    columns = ["--id-column", "CASENUMBER", "--text-column", "SUMMARY"]
    assert "--encoding" in cli(*command, *columns, status=2).err
    assert cli(*command, *columns, "--encoding", "cp1252").err.count("Note:") == 1
    table = pq.read_table(tmp_path / "out.parquet")
    assert [len(table), *(table[name].null_count for name in ("time", "year", "site"))] == [2781] * 4


def test_another_kind_of_report_raises_a_score_alert_without_labels(cli, ciss, data, tmp_path):
    narratives = pq.read_table(data / "sgo" / "old-form.parquet", columns=["id", "text"])[:500]
    assert {alert["kind"] for alert in alerts(cli, ciss, save(narratives, tmp_path / "sgo.parquet"))} == {"scores"}
