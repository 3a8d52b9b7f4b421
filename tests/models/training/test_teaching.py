import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from calibrant_models.reports.frames import FrameSource
from calibrant_models.reports.labelled import read_together
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Schema
from calibrant_models.teachers.answers import read_answers
from tests.support import tiny

NAMES = ("rollover", "speeding", "collision")
SPEC = {"variables": {name: SCHEMA.variables[name].model_dump() for name in NAMES}}
LATER = synthetic_reports(1500, 13)


def answers(table, noise=()):
    """A teacher who knows the truth but is far too shy of saying yes, and who guesses the variables in `noise`."""
    rng, columns = np.random.default_rng(0), {"text": table["text"], "model_labelled_by": ["oracle"] * len(table)}
    for name in NAMES:
        truth = table[name].to_numpy(zero_copy_only=False)
        truth = rng.permutation(truth) if name in noise else truth
        if classes := SCHEMA.variables[name].classes:
            columns |= {
                f"{name}_prob.{each}": np.where(truth == each, 0.9, 0.1 / (len(classes) - 1)) for each in classes
            }
        else:
            columns[f"{name}_prob"] = np.where(truth == 1, 0.1, 0.001)
    return pa.table(columns)


@pytest.fixture
def train(encoder, tmp_path, brief_training):
    def run(labels, **options):
        own = calibrant.train(SPEC, labels, tmp_path / "bundle", encoder=str(encoder), **options)
        return own, calibrant.evaluate(tmp_path / "bundle", LATER)

    return run


@pytest.mark.parametrize("recipe", [{"frozen": True}, {"fast": True}, {}], ids=["frozen", "fast", "default"])
def test_a_teacher_helps_every_recipe_and_labels_alone_calibrate(train, recipe):
    pool = synthetic_reports(2000, 11)
    (own, later), (_, alone) = train(pool[:150], answers=answers(pool), **recipe), train(pool[:150], **recipe)
    taught, beside = later.variables["rollover"], own.teacher.variables["rollover"]
    assert taught.log_loss < alone.variables["rollover"].log_loss
    assert taught.mean_forecast == pytest.approx(taught.observed_rate, rel=0.35)
    assert (own.teacher.name, beside.use, beside.n, own.variables["rollover"].n) == ("oracle", "taught", 150, 150)
    assert beside.teacher.mean_forecast < 0.2 * beside.teacher.observed_rate


@pytest.mark.parametrize("recipe", [{"frozen": True}, {"fast": True}], ids=["frozen", "fast"])
def test_a_teacher_who_guesses_is_named_and_does_no_harm(train, recipe):
    labels, guessing = synthetic_reports(600, 12), answers(synthetic_reports(1500, 11), noise=["rollover"])
    (own, later), (_, alone) = train(labels, answers=guessing, **recipe), train(labels, **recipe)
    assert own.teacher.variables["rollover"].use == "no better than chance"
    assert later.variables["rollover"].log_loss < 1.02 * alone.variables["rollover"].log_loss


def test_cross_fitted_figures_do_not_flatter_labels_that_are_noise(train):
    pool = synthetic_reports(1500, 11)
    labels = pool[:300].drop_columns("speeding").append_column("speeding", [np.random.default_rng(1).random(300) < 0.5])
    speeding = train(labels, answers=answers(pool), fast=True)[0].variables["speeding"]
    assert speeding.auc < 0.6 and speeding.log_loss > 0.67


def test_without_labels_it_says_what_to_do_next(train):
    pool = synthetic_reports(200, 11)
    blank = pool.select(["text"]).append_column("rollover", pa.nulls(200))
    blank = blank.append_column("speeding", pa.nulls(200)).append_column("collision", pa.nulls(200))
    for labels in ([], answers(pool), blank):
        with pytest.raises(calibrant.UserError, match="review SCHEMA REPORTS --answers"):
            train(labels, answers=answers(pool), frozen=True)


def test_it_says_how_many_more_labels_a_rare_variable_needs(train):
    pool = synthetic_reports(1000, 11)
    labels = pool[:200].drop_columns("rollover").append_column("rollover", [np.arange(200) < 4])
    assert any("rollover about 270" in note for note in train(labels, answers=answers(pool), frozen=True)[0].notes)


@pytest.mark.parametrize(
    ("column", "values", "named"),
    [("rollover_prob", 85.0, "is not a probability"), ("collision_prob.angle", 0.5, "that sum to")],
)
def test_answers_that_are_no_probabilities_are_refused(train, column, values, named):
    pool = synthetic_reports(200, 11)
    with pytest.raises(calibrant.UserError, match=f"row 1, column .*{named}"):
        train(pool, answers=answers(pool).drop_columns(column).append_column(column, [[values] * 200]), frozen=True)


def test_several_tables_keep_their_own_columns_and_audit_weights(cli, bundle, encoder, tmp_path):
    reports = synthetic_reports(1600, 21).select(["id", "text", *NAMES])
    town = reports[:400].drop_columns("rollover").append_column("rollover", [[1] * 400])
    tiny.save(town.append_column("review_weight", [[10, 0] * 200]), tmp_path / "town.xlsx")
    country = reports[400:800].drop_columns(["rollover", "speeding"]).append_column("rollover", [[0] * 400])
    tiny.save(country.append_column("review_weight", [[90, 0] * 200]), tmp_path / "country.csv")
    tiny.save(reports[800:].drop_columns("rollover"), tmp_path / "earlier.parquet")
    tables = ["town.xlsx", "country.csv", "earlier.parquet"]
    calibrant.train(SPEC, tables, "joined", frozen=True, encoder=str(encoder))
    rate = calibrant.load("joined").score(LATER)["rollover_calibrated_prob"].to_numpy().mean()
    assert rate == pytest.approx(0.1, abs=0.03) and load_bundle(tmp_path / "joined").calibrations["speeding"].rows > 800
    assert "400 rows were chosen" in cli("recalibrate", bundle, *tables, "--out", "new").err
    tiny.save(reports, tmp_path / "all.csv")
    cli("review", bundle, "all.csv", "--labelled", *tables[:2], "--budget", 2000, "--out", "sheet.csv")
    assert 700 < len((tmp_path / "sheet.csv").read_text().splitlines()) <= 801


def test_chosen_rows_do_not_inflate_a_rare_variables_total(encoder, tmp_path):
    """They were chosen by something that the narratives do not show."""
    table, rare = synthetic_reports(600, 5).select(["id", "text"]), np.r_[np.arange(450) < 2, np.ones(150, bool)]
    table = table.append_column("rare", [rare]).append_column("review_weight", [[9] * 450 + [0] * 150])
    calibrant.train(
        {"variables": {"rare": {"kind": "binary"}}}, table, tmp_path / "b", frozen=True, encoder=str(encoder)
    )
    assert calibrant.load(tmp_path / "b").score(LATER)["rare_calibrated_prob"].to_numpy().mean() < 0.02


def test_sheets_of_one_table_make_one_audit_that_passes_over_no_chosen_report(cli, bundle, tmp_path):
    table = tiny.save(synthetic_reports(1000, 22).select(["id", "time", "site", "text"]), tmp_path / "all.csv")
    cli("review", bundle, table, "--budget", 310, "--audit", 0.03, "--out", "a.parquet")
    cli("review", bundle, table, "--budget", 200, "--audit", 1, "--labelled", "a.parquet", "--out", "b.parquet")
    cli("review", bundle, table, "--budget", 330, "--audit", 1, "--out", "whole.parquet")
    sheets = [pq.read_table(f"{name}.parquet").drop_columns("rollover") for name in "ab"]
    tables = [
        ReportTable(FrameSource(frame=each.append_column("rollover", [[0] * len(each)])), SCHEMA.columns, {})
        for each in sheets
    ]
    data = read_together(tables, SCHEMA)
    audit = {id_ for id_, weight in zip(data.reports.ids, data.weights, strict=True) if weight}
    assert set(data.weights.round(9)) == {0, 1} and len(audit) > 270
    assert audit <= set(pq.read_table("whole.parquet")["id"].to_pylist())


def test_answers_may_be_stacked_and_are_matched_by_the_schemas_own_text_columns():
    schema = Schema(columns={"text": ["title", "text"]}, variables={name: {"kind": "binary"} for name in "ab"})
    table = pa.table(
        {"title": ["Crash."] * 2, "text": ["It rolled."] * 2, "a_prob": [0.9, None], "b_prob": [None, 0.2]}
    )
    found = read_answers(schema, FrameSource(frame=table), str)
    assert found.texts == ["Crash. It rolled."] and found.p.tolist() == [[0.9, 0.2]]


def test_tables_with_and_without_sampling_weights_are_not_mixed(encoder, tmp_path):
    spec, table = SPEC | {"columns": {"weight": "site"}}, synthetic_reports(100, 1)
    with pytest.raises(calibrant.UserError, match="only some have the sampling weights"):
        calibrant.train(spec, [table, table.drop_columns("site")], tmp_path / "b", frozen=True, encoder=str(encoder))
