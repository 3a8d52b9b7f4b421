"""What release 0.2.0 stored must open whole, and give the values that it gave.

It wrote the files in v2/ from synthetic reports, and its own answers in expected.json. Never rewrite them.
"""

import json
import shutil
from contextlib import closing
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.asking import Journal
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.bundle import load_bundle
from calibrant_models.card import read_card
from calibrant_models.drift.overview import overview
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Store
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Schema
from calibrant_models.teachers.answers import read_answers
from calibrant_models.teachers.teacher import questions_of
from calibrant_stream.codecs.calibrated import runs
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink.ledger import Ledger
from calibrant_stream.sink.stores import DiskStore
from calibrant_stream.sink.upkeep import compact

EXPECTED = json.loads((Path(__file__).parent / "v2" / "expected.json").read_text())
QUESTIONS = Schema(
    variables={
        "rollover": {"kind": "binary", "description": "A vehicle rolled over."},
        "injury": {"kind": "ordinal", "description": "The worst injury.", "classes": ["uninjured", "minor", "serious"]},
    }
)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v2", tmp_path / "v2")


@pytest.fixture
def served(stored):
    return calibrant.load(stored / "bundle", stored / "policy.toml", backend="openvino-fp32")


def assert_same_rows(found, expected):
    assert found.to_pylist() == [pytest.approx(row) for row in expected]


def test_a_convolutional_bundle_keeps_its_ids_and_its_scores(served):
    assert (served.bundle.id, served.bundle.model_id) == (EXPECTED["bundle"], EXPECTED["model"])
    found = served.score(EXPECTED["texts"], list("abcdef"), raw=True).drop_columns(["scored_at", "time"])
    expected = pa.Table.from_pylist(EXPECTED["scores"], found.schema)
    assert found.column_names == list(EXPECTED["scores"][0])
    assert found.flatten().to_pylist() == [pytest.approx(row, abs=1e-5) for row in expected.flatten().to_pylist()]


def test_a_bundle_still_knows_the_texts_that_trained_it(stored):
    texts = [*EXPECTED["trained_on"], *synthetic_reports(1, 5)["text"].to_pylist()]
    evaluation = calibrant.evaluate(stored / "bundle", {"text": texts, "rollover": [0] * 6})
    assert evaluation.rows == 1 and "5 rows have a text that trained" in " ".join(evaluation.notes)


def test_a_card_and_a_records_header_agree_with_their_bundle(stored, served):
    card = read_card((stored / "card.json").read_bytes(), "card")
    assert (card.key, card.spec, card.columns) == (served.card.key, served.bundle.schema, served.card.columns)
    np.testing.assert_allclose(card.reference.quantiles, served.card.reference.quantiles, atol=1e-5)
    np.testing.assert_allclose(card.group_spreads["site"], served.card.group_spreads["site"])
    record = json.loads((stored / "record.json").read_text())
    headers = [(name, bytes.fromhex(value)) for name, value in record["headers"].items()]
    [run] = runs([SimpleNamespace(value=record["value"].encode(), headers=headers)])
    [row] = run.table(served.bundle.card()).to_pylist()
    assert run.card == served.bundle.id
    assert served.bundle.probabilities(run.logits)[0, 0] == pytest.approx(row["rollover_calibrated_prob"], abs=1e-12)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_sink_folder_with_two_sets_of_columns_keeps_its_totals_and_its_place(stored, compacted):
    folder = stored / "sink"
    if compacted:
        assert compact(folder, today=date.max).files_after == 2
        assert len(duckdb.read_parquet(f"{folder}/*/*.parquet")) == 207
    assert len(pq.read_table(folder)) == 207
    for name, offset in EXPECTED["offsets"].items():
        assert Ledger(DiskStore(folder), *name.split("-")).resume().offset == offset
    assert_same_rows(aggregate(FileSource(folder), []).table, EXPECTED["totals"])
    by_site = aggregate(FileSource(folder), ["site"]).table[::10].to_pylist()
    for row, released in zip(by_site, EXPECTED["by_site"], strict=True):
        same = [name for name in released if not name.endswith(("_low", "_high"))]
        assert [row[name] for name in same] == pytest.approx([released[name] for name in same])
        assert released["rate_high"] < row["rate_high"] < released["rate_high"] + 0.02  # groups also change with time


def test_a_scored_csv_file_keeps_its_totals(stored):
    assert_same_rows(aggregate(FileSource(stored / "scored.csv"), []).table, EXPECTED["csv_totals"])


@pytest.mark.parametrize("read_only", [True, False])
def test_the_monitors_state_keeps_its_counts_windows_alerts_and_positions(stored, read_only):
    expected = EXPECTED["monitor"]
    with closing(Store(stored / "monitor.sqlite", read_only=read_only)) as state:
        seen = overview(state, MonitorSettings())
        alerts = [json.loads(alert.json) | {"open": alert.open} for alert in reversed(state.alerts())]
        offsets = {name: Position.read(state.recall(name), name).offset for name in expected["positions"]}
    assert alerts == expected["alerts"] and seen.counts.items() >= expected["counts"].items()
    assert offsets == {name: position["offset"] for name, position in expected["positions"].items()}
    found = {each.variable: each.figures.numbers() for each in seen.measured}
    assert found == {name: pytest.approx(figures) for name, figures in expected["windows"].items()}


def test_a_bundle_can_be_recalibrated_from_its_monitor_and_stays_the_same_model(stored):
    update = calibrant.recalibrate(stored / "bundle", stored / "monitor.sqlite", stored / "new", since="start")
    assert update.comparisons["icy_road"].adopted and load_bundle(stored / "new").model_id == EXPECTED["model"]


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_saved_calibrator_keeps_its_probabilities(stored, kind):
    expected = EXPECTED["calibrators"][kind]
    found = calibrant.Calibrator.load(stored / f"{kind}-calibrator.json").predict_proba(expected["z"])
    np.testing.assert_allclose(found, expected["p"], rtol=1e-12)


@pytest.mark.parametrize("name", EXPECTED["sheets"])
def test_a_review_sheet_keeps_its_reports_labels_and_weights(stored, name):
    bundle = load_bundle(stored / "bundle")
    table = ReportTable(FileSource(stored / name), bundle.schema.columns, bundle.kept)
    data = read_labelled(table, bundle.schema, need_labels=False)
    found = {"ids": data.reports.ids, "texts": list(data.reports.texts), "labels": data.labels.tolist()}
    assert found | {"weights": data.weights.tolist()} == EXPECTED["sheets"][name]


@pytest.mark.parametrize("name", ["answers.parquet", "answers.csv"])
def test_a_teachers_answers_keep_their_probabilities(stored, served, name):
    answers, expected = read_answers(QUESTIONS, FileSource(stored / name), served.network.reader.normalise), EXPECTED
    assert (answers.teacher, answers.texts) == (expected["answers"]["teacher"], expected["answers"]["texts"])
    np.testing.assert_allclose(answers.p, expected["answers"]["p"], rtol=1e-12)


def test_answers_that_were_paid_for_are_still_remembered(stored):
    with (stored / "journal.jsonl").open("a+b") as file:
        journal, (rollover, injury) = Journal(file), questions_of(QUESTIONS).values()
    found = [[*journal.get(text, rollover), *journal.get(text, injury)] for text in EXPECTED["answers"]["texts"]]
    np.testing.assert_allclose(found, EXPECTED["answers"]["p"], rtol=1e-12)
