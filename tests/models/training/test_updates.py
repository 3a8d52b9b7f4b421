"""recalibrate and learn."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from tests.support import tiny

FRESH = synthetic_reports(2000, 99)
CLASSES = SCHEMA.variables["collision"].classes


def brier(bundle):
    p = np.column_stack(calibrant.load(bundle).score(FRESH["text"])["collision_calibrated_prob"].flatten())
    return calibrant.metrics.brier(p, [CLASSES.index(name) for name in FRESH["collision"].to_pylist()])


def feedback_on(bundle, folder, rows):
    (policy := folder / "explore.toml").write_text("[collision]\nexplore = 0.5")
    reports = synthetic_reports(rows, 31)
    scored = calibrant.load(bundle, policy).score(reports["text"], reports["id"].to_pylist())
    shown = scored["collision_shown"]
    answers = {
        "variable": ["collision"] * rows,
        "answer": shown,
        "correct": shown.to_numpy() == reports["collision"].to_numpy(),
    }
    return pa.table({"id": reports["id"], "text": reports["text"], **answers, "chance": scored["collision_chance"]})


@pytest.fixture(scope="module")
def novice(encoder):
    return tiny.write_bundle(encoder.parent / "novice", encoder, rows=100)


def test_recalibrating_replaces_only_the_maps_that_got_better(cli, bundle, tmp_path):
    table = synthetic_reports(2000, 41, winter=True).drop_columns("injury")
    done = cli("recalibrate", bundle, tiny.save(table, tmp_path / "winter.csv"), "--out", "new")
    old, new = load_bundle(bundle), load_bundle(tmp_path / "new")
    changed = {
        name for name in SCHEMA.variables if old.calibrations[name].model_dump() != new.calibrations[name].model_dump()
    }
    assert "icy_road" in changed and not changed & {"injury", "speeding"} and "injury (0)" in done.err
    comparison = new.figures["recalibrated"]["variables"]["icy_road"]
    assert comparison["ece_after"] < comparison["ece_before"] / 3 and new.model_id == old.model_id
    assert "would change" in cli("recalibrate", bundle, "winter.csv", "--out", bundle, status=2).err


@pytest.mark.parametrize("method", ["likelihood", "rlcd"])
def test_feedback_improves_a_weak_head_and_leaves_the_other_variables(cli, novice, method, tmp_path):
    feedback = feedback_on(novice, tmp_path, 3000)
    tiny.save(feedback.drop_columns("text"), tmp_path / "feedback.csv")
    tiny.save(feedback.select(["id", "text"]), tmp_path / "texts.parquet")
    cli("learn", novice, "feedback.csv", "--texts", "texts.parquet", "--method", method, "--out", "new")
    assert brier(tmp_path / "new") < 0.8 * brier(novice)
    old, new = load_bundle(novice), load_bundle(tmp_path / "new")
    assert (old.head.weight[:, :3] == new.head.weight[:, :3]).all() and old.model_id != new.model_id


def test_feedback_that_teaches_nothing_writes_no_bundle(cli, bundle, tmp_path):
    tiny.save(feedback_on(bundle, tmp_path, 200), tmp_path / "feedback.csv")
    assert "nothing was written" in cli("learn", bundle, "feedback.csv", "--out", "new").err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("nobody,collision,angle,1,", "column 'id': 'nobody'"),
        ("a,colour,angle,1,", "column 'variable': 'colour'"),
        ("a,collision,sideways,1,", "column 'answer': 'sideways'"),
        ("a,collision,angle,,", "column 'correct'"),
        ("a,collision,angle,1,0", "column 'chance': '0'"),
        ("a,collision,angle,1,1.5", "column 'chance': '1.5'"),
    ],
)
def test_bad_feedback_is_reported_with_its_row_and_harms_no_bundle(cli, bundle, novice, row, named, tmp_path):
    (tmp_path / "texts.csv").write_text("id,text\na,A deer.\n")
    (tmp_path / "feedback.csv").write_text(f"id,variable,answer,correct,chance\na,rollover,yes,no,\n{row}\n")
    before = load_bundle(bundle).id, load_bundle(novice).id
    assert (
        f"row 3, {named}" in cli("learn", bundle, "feedback.csv", "--texts", "texts.csv", "--out", novice, status=2).err
    )
    assert (load_bundle(bundle).id, load_bundle(novice).id) == before


def test_feedback_on_the_reports_that_trained_the_bundle_is_left_out(cli, novice, tmp_path):
    trained, fresh = pq.read_table(novice.with_suffix(".parquet")), feedback_on(novice, tmp_path, 3000)
    about = {"variable": ["collision"] * 100, "answer": trained["collision"], "correct": [True] * 100}
    old = pa.table({"id": trained["id"], "text": pc.utf8_upper(trained["text"]), **about, "chance": [1.0] * 100})
    tiny.save(old, tmp_path / "old.csv"), tiny.save(pa.concat_tables([old, fresh]), tmp_path / "both.csv")
    known = len(load_bundle(novice).training.fingerprints)
    assert f"{known} rows have a text that trained" in cli("learn", novice, "old.csv", "--out", "new", status=2).err
    assert "have a text that trained" in cli("learn", novice, "both.csv", "--out", "new").err
    assert "have a text that trained" in cli("learn", "new", "both.csv", "--out", "newer", status=2).err


def test_a_recalibrated_bundle_has_a_report_on_labels_that_its_maps_had_not_seen(cli, bundle, page, tmp_path):
    table = synthetic_reports(2000, 41, winter=True).drop_columns("injury")
    update = calibrant.recalibrate(bundle, table, tmp_path / "new")
    figures = update.evaluation().variables
    assert figures["icy_road"].log_loss == pytest.approx(update.comparisons["icy_road"].log_loss_after)
    assert figures["speeding"].log_loss == pytest.approx(update.comparisons["speeding"].log_loss_before)
    page.goto((tmp_path / "new" / "report.html").as_uri())
    assert load_bundle(tmp_path / "new").id in page.inner_text("p") and "icy_road" in page.inner_text("#verdicts")
    rows = dict(row.split("\t")[:2] for row in page.locator("#changes tr").all_inner_texts())
    assert rows["icy_road"] == "replaced" and "not tested here" in rows["injury"]


def test_a_bundle_that_learned_has_a_report_which_takes_no_right_answers_for_a_sample(cli, novice, page, tmp_path):
    cli("learn", novice, tiny.save(feedback_on(novice, tmp_path, 3000), tmp_path / "feedback.csv"), "--out", "new")
    page.goto((tmp_path / "new" / "report.html").as_uri())
    assert "collision\treplaced" in page.inner_text("#changes") and page.locator("svg").count() == 1
    assert not page.locator("#verdicts").count() and "no full verdict" in page.inner_text("body")
