"""What a release stored must open whole, and give the values that the release gave.

Release 0.1.0 wrote the files in v1/ from synthetic reports, and its own answers in expected.json. Never rewrite them.
"""

import json
import shutil
from contextlib import closing
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.tables.source import FileSource
from calibrant_models.bundle import load_bundle
from calibrant_models.card import read_card
from calibrant_models.drift.overview import overview
from calibrant_models.drift.recovery import recalibrate_from_state
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Store
from calibrant_stream.codecs.calibrated import runs
from calibrant_stream.kafka.positions import Position
from calibrant_stream.sink.folder import file_content
from calibrant_stream.sink.ledger import Ledger
from calibrant_stream.sink.stores import DiskStore
from calibrant_stream.sink.upkeep import compact

EXPECTED = json.loads((Path(__file__).parent / "v1" / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1")


def test_a_bundle_keeps_its_ids_and_its_scores(stored):
    model = calibrant.load(stored / "bundle", backend="openvino-fp32")
    assert (model.bundle.id, model.bundle.model_id) == (EXPECTED["bundle"], EXPECTED["model"])
    found = model.score(EXPECTED["texts"], list("abcde"), raw=True).drop_columns(["scored_at", "time"])
    expected = pa.Table.from_pylist(EXPECTED["scores"], found.schema)
    assert found.column_names == list(EXPECTED["scores"][0])
    for row, wanted in zip(found.flatten().to_pylist(), expected.flatten().to_pylist(), strict=True):
        assert row == pytest.approx(wanted, abs=1e-5)


def test_a_card_and_a_records_header_agree_with_their_bundle(stored):
    bundle, card = load_bundle(stored / "bundle"), read_card((stored / "card.json").read_bytes(), "card")
    assert (card.key, card.spec, card.columns) == (bundle.id, bundle.schema, bundle.card().columns)
    np.testing.assert_allclose(card.reference.quantiles, bundle.card().reference.quantiles, atol=1e-5)
    record = json.loads((stored / "record.json").read_text())
    headers = [(name, bytes.fromhex(value)) for name, value in record["headers"].items()]
    [run] = runs([SimpleNamespace(value=record["value"].encode(), headers=headers)])
    [row] = run.table(card).to_pylist()
    assert run.card == bundle.id
    assert bundle.probabilities(run.logits)[0, 0] == pytest.approx(row["rollover_calibrated_prob"], abs=1e-12)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_sink_folder_keeps_its_totals_and_its_place(stored, compacted):
    folder = stored / "sink"
    assert not compacted or compact(folder, today=date.max).files_after == 1
    assert len(pq.read_table(folder)) == 150
    for name, offset in EXPECTED["offsets"].items():
        topic, partition = name.split("-")
        assert Ledger(DiskStore(folder), topic, int(partition)).resume().offset == offset
    for row, wanted in zip(aggregate(FileSource(folder), []).table.to_pylist(), EXPECTED["totals"], strict=True):
        assert row == pytest.approx(wanted)


def test_a_sink_goes_on_in_a_released_ledger_and_fences_a_second_one(stored):
    name, offset = next(iter(EXPECTED["offsets"].items()))
    first, second = (Ledger(DiskStore(stored / "sink"), *name.split("-")) for _ in range(2))
    row = pq.read_table(stored / "sink")[:1]
    assert first.resume() == second.resume()
    first.commit(row := file_content(row, {}), Position(offset=offset + 1))
    with pytest.raises(ConnectionError, match="another sink"):
        second.commit(row, Position(offset=offset + 1))
    assert second.resume().offset == offset + 1 and len(pq.read_table(stored / "sink")) == 151


@pytest.mark.parametrize("read_only", [True, False])
def test_the_monitors_state_keeps_its_counts_windows_and_alerts(stored, read_only):
    expected = EXPECTED["monitor"]
    with closing(Store(stored / "monitor.sqlite", read_only=read_only)) as state:
        seen = overview(state, MonitorSettings())
        alerts = [json.loads(alert.json) | {"open": alert.open} for alert in reversed(state.alerts())]
        assert (alerts, state.offsets()) == (expected["alerts"], expected["offsets"])
    assert seen.counts.items() >= expected["counts"].items()
    found = {each.variable: each.figures.numbers() for each in seen.measured}
    for name in ("collision", "injury"):  # 0.1.0 gave these two of the top class alone
        found[name] |= {key: expected["windows"][name][key] for key in ("auc", "brier")}
    assert found == {name: pytest.approx(figures) for name, figures in expected["windows"].items()}


def test_a_bundle_can_be_recalibrated_from_its_monitor_and_stays_the_same_model(stored):
    update = recalibrate_from_state(load_bundle(stored / "bundle"), stored / "monitor.sqlite", None)
    update.bundle.save(stored / "bundle")
    assert update.comparisons["icy_road"].adopted and load_bundle(stored / "bundle").model_id == EXPECTED["model"]


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_saved_calibrator_keeps_its_probabilities(stored, kind):
    expected = EXPECTED["calibrators"][kind]
    found = calibrant.Calibrator.load(stored / f"{kind}-calibrator.json").predict_proba(expected["z"])
    np.testing.assert_allclose(found, expected["p"], rtol=1e-12)
