"""The small encoder, alone and as a student."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.identity import fingerprints
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("brief_training")
TABLE = synthetic_reports(1200, 1)


def test_an_embedding_does_not_depend_on_its_neighbours_in_the_pack(fast_model):
    rng, backend = np.random.default_rng(0), open_backend("openvino-fp32", fast_model.bundle.encoder)
    texts = [rng.integers(0, 99, n).astype(np.int32) for n in [512, 512, 512, 500, 1, 1, 2, *rng.integers(1, 200, 60)]]
    alone = np.vstack([embed(backend, [text]) for text in texts])
    assert np.ptp(alone, axis=0).max() > 0.1
    for order in (np.arange(len(texts)), rng.permutation(len(texts))):
        np.testing.assert_allclose(embed(backend, [texts[at] for at in order]), alone[order], atol=1e-5)


def test_it_takes_from_its_encoder_only_the_words(fast_model, encoder):
    tensors = fast_model.bundle.encoder.tensors
    assert tensors["words"].dtype == np.float16 and not any("attention" in name for name in tensors)


@pytest.mark.parametrize("seed", [0, 5])
def test_no_row_that_the_teacher_trained_on_calibrates_or_tests_the_student(encoder, tmp_path, seed):
    shared = {"schema": SCHEMA.model_dump(), "table": TABLE, "encoder": str(encoder)}
    calibrant.train(out=tmp_path / "teacher", **shared)
    evaluation = calibrant.train(
        out=tmp_path / "student", fast=True, distil_from=tmp_path / "teacher", seed=seed, **shared
    )
    teacher, student = load_bundle(tmp_path / "teacher"), load_bundle(tmp_path / "student")
    prints = fingerprints(TABLE["text"].to_pylist())
    tested = prints[~np.isin(prints, student.training.fingerprints)]
    assert len(tested) == evaluation.rows > 50 and len(student.training.calibrated_on) > 100
    assert (
        len(teacher.trained_on) > 700
        and not np.isin([*tested, *student.training.calibrated_on], teacher.trained_on).any()
    )
    assert student.lineage.teacher == teacher.id


def test_a_teacher_and_unlabelled_text_make_up_for_few_labels(bundle, encoder, tmp_path):
    few, later, aucs = synthetic_reports(60, 3), synthetic_reports(1500, 4), []
    for options in ({}, {"distil_from": bundle, "unlabelled": synthetic_reports(1500, 5).select(["text"])}):
        calibrant.train(SCHEMA.model_dump(), few, tmp_path / "fast", fast=True, encoder=str(encoder), **options)
        aucs.append(calibrant.evaluate(tmp_path / "fast", later).variables["collision"].uncalibrated.auc)
    assert aucs[1] > aucs[0] + 0.03


def test_a_teacher_that_cannot_be_used_is_refused(bundle, encoder, tmp_path):
    def distil(teacher, table=TABLE, schema=SCHEMA):
        calibrant.train(
            schema.model_dump(), table, tmp_path / "out", fast=True, encoder=str(encoder), distil_from=teacher
        )

    with pytest.raises(calibrant.UserError, match="too old"):
        distil(Path(__file__).parents[2] / "released" / "v1" / "bundle")
    with pytest.raises(calibrant.UserError, match="none of the schema's variables"):
        distil(bundle, schema=type(SCHEMA)(variables={"other": {"kind": "binary", "column": "rollover"}}))
    seen = synthetic_reports(3000, 1)
    with pytest.raises(calibrant.UserError, match="The teacher trained on all but 0"):
        distil(bundle, seen.filter(np.isin(fingerprints(seen["text"].to_pylist()), load_bundle(bundle).trained_on)))


def test_review_learn_and_recalibrate_work_with_it(fast_bundle, cli):
    later = synthetic_reports(800, 2, winter=True)
    tiny.save(later, Path("later.csv"))
    cli("review", fast_bundle, "later.csv", "--budget", 20, "--out", "sheet.csv")
    cli("recalibrate", fast_bundle, "later.csv", "--out", "recalibrated")
    rows = (f"{row['id']},icy_road,yes,{row['icy_road']}\n" for row in later.to_pylist())
    Path("feedback.csv").write_text("id,variable,answer,correct\n" + "".join(rows))
    cli("learn", fast_bundle, "feedback.csv", "--texts", "later.csv", "--out", "learned")
    rates = [
        np.nanmean(calibrant.load(each).score(later)["icy_road_calibrated_prob"])
        for each in ("recalibrated", "learned")
    ]
    assert rates == pytest.approx([np.mean(later["icy_road"])] * 2, abs=0.05)


def test_training_and_scoring_with_torch_need_neither_openvino_nor_kafkas_libraries(encoder, tmp_path):
    tiny.save(TABLE[:100], tmp_path / "table.csv")
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["openvino", "onnx", "aiokafka", "faust", "transformers"]))
import calibrant
from calibrant.cli import main
schema = {{"variables": {{"rollover": {{"kind": "binary"}}}}}}
calibrant.train(schema, "table.csv", "bundle", fast=True, encoder={str(encoder)!r})
for command in (["score", "bundle", "table.csv", "--out", "scored.csv"], ["doctor", "bundle"]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as end:
        assert not end.code
"""
    shown = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True, env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
    )
    assert re.search(r"torch-cpu\W+ok", shown) and re.search(r"openvino\W+unavailable", shown)
    assert len((tmp_path / "scored.csv").read_text().splitlines()) == 101
