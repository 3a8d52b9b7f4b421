import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.scoring import score_file
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.bundle import FILES, load_bundle
from calibrant_models.calibration.maps import AffineMap
from calibrant_models.errors import UserError
from calibrant_models.reports.table import CHUNK_ROWS
from calibrant_models.scoring.model import Model
from tests.support.tiny import save

CLASSES = SCHEMA.variables["collision"].classes


def with_map(model, name, **fields):
    calibration = model.bundle.calibrations[name].model_copy(
        update={"map": AffineMap(method="vector", **fields), "eta": 0.0}
    )
    return replace(model.bundle, calibrations=model.bundle.calibrations | {name: calibration}, stored_manifest=None)


def test_the_columns_are_those_of_the_contract(model):
    table = model.score(["It rolled over and the driver was flown to hospital."])
    binary = [
        f"{name}_{field}"
        for name in ("rollover", "speeding", "icy_road")
        for field in ("calibrated_prob", "low", "high")
    ]
    classed = [
        f"{name}_{field}" for name in ("collision", "injury") for field in ("calibrated_prob", "answer", "confidence")
    ]
    assert table.column_names == [
        "id",
        "time",
        "site",
        "bundle",
        "scored_at",
        "status",
        "truncated",
        *binary,
        *classed,
        "injury_expected",
    ]
    [row] = table.to_pylist()
    injury = row["injury_calibrated_prob"]
    assert row["rollover_low"] <= row["rollover_calibrated_prob"] <= row["rollover_high"]
    assert row["injury_answer"] == max(injury, key=injury.get)
    assert row["injury_confidence"] == pytest.approx((max(injury.values()) - 1 / 3) / (2 / 3))
    assert row["injury_expected"] == pytest.approx(injury["minor"] + 2 * injury["serious"])


def test_texts_that_say_nothing_get_a_status_and_null_scores(model):
    rows = model.score(["", " ", None, float("nan"), "车辆侧翻"], raw=True).to_pylist()
    assert [row["status"] for row in rows] == [*["empty"] * 4, "unreadable"]
    assert {cell for row in rows for name, cell in row.items() if name.startswith(tuple(SCHEMA.variables))} == {None}
    assert model.score([]).schema == model.card.columns


@pytest.mark.parametrize(
    ("texts", "ids", "named"), [("one text", None, "in a list"), ([3], None, r"texts\[0\] = 3"), (["a"], [], "0 ids")]
)
def test_bad_arguments_are_named(model, texts, ids, named):
    with pytest.raises(UserError, match=named):
        model.score(texts, ids)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_the_top_class_survives_each_format(model, suffix, tmp_path):
    biased = Model(with_map(model, "collision", slope=np.ones(4), shift=np.array([0, 0, 0, 30.0])), model.network)
    reports, out = synthetic_reports(300, 4), tmp_path / f"out{suffix}"
    score_file(biased, FileSource(save(reports, tmp_path / "in.csv")), out)
    if suffix == ".csv":
        with out.open(newline="") as file:
            p = [[row[f"collision_calibrated_prob.{name}"] for name in CLASSES] for row in csv.DictReader(file)]
    else:
        rows = pq.read_table(out).to_pylist() if suffix == ".parquet" else map(json.loads, out.read_text().splitlines())
        p = [list(row["collision_calibrated_prob"].values()) for row in rows]
    logits = model.network.encode(reports["text"].to_pylist()).logits[:, SCHEMA.spans["collision"]]
    assert np.mean(logits.argmax(axis=1) != 3) > 0.5
    assert calibrant.metrics.tpcr(logits, np.array(p, np.float32)) == 0


def test_an_interrupted_run_resumes_in_order_unless_the_input_has_changed(model, tmp_path, monkeypatch):
    reports, out = synthetic_reports(3 * CHUNK_ROWS + 5, 4), tmp_path / "out.parquet"
    source = FileSource(save(reports, tmp_path / "in.parquet"))

    def interrupted():
        def stop(stage, done, total):
            if done > CHUNK_ROWS:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            score_file(model, source, out, progress=stop)

    interrupted()
    assert not out.exists()
    summary, table = score_file(model, source, out), pq.read_table(out)
    assert (summary.resumed, summary.statuses["ok"]) == (2 * CHUNK_ROWS, len(reports))
    assert table["id"].equals(reports["id"]) and (np.diff(table["scored_at"].cast(pa.int64())) > 0).all()
    direct = model.score(reports["text"])["speeding_calibrated_prob"]
    np.testing.assert_allclose(table["speeding_calibrated_prob"], direct, atol=0.02)
    interrupted()
    save(reports.slice(1), source.path)
    assert score_file(model, source, out).resumed == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.parquet", "out.parquet"]


def test_a_bundle_round_trips_and_holds_no_training_text(bundle, tmp_path):
    loaded = load_bundle(bundle)
    loaded.save(tmp_path / "copy")
    assert load_bundle(tmp_path / "copy").id == loaded.id
    stored, first = b"".join(file.read_bytes() for file in bundle.iterdir()), synthetic_reports(1, 1).to_pylist()[0]
    assert first["text"][:25].encode() not in stored and first["id"].encode() not in stored


def test_new_calibrators_change_the_bundles_id_and_a_new_head_the_models_too(model):
    old, recalibrated = model.bundle, with_map(model, "injury", slope=np.ones(3), shift=np.ones(3))
    relearned = replace(old, head=replace(old.head, bias=old.head.bias + 1), stored_manifest=None)
    assert len({old.id, recalibrated.id, relearned.id}) == 3
    assert old.model_id == recalibrated.model_id != relearned.model_id


@pytest.mark.parametrize("name", FILES)
def test_a_bundle_with_a_changed_or_missing_file_is_refused(bundle, name, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    with pytest.raises(UserError, match=f"{name} does not match"):
        load_bundle(copy)
    (copy / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        load_bundle(copy)


def test_a_later_format_is_refused_by_version(bundle, tmp_path):
    manifest = shutil.copytree(bundle, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="format version 3"):
        load_bundle(manifest.parent)
