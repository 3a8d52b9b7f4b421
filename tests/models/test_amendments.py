"""Each report counts once, as its current version, and never where it trained the bundle."""

import json
import os
import shutil
import time
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.review.sheet import Request, review_sheet
from calibrant.analysis.scoring import score_file
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.reports.table import CHUNK_ROWS
from calibrant_models.schema import Columns, Schema
from tests.support import tiny

REPORTS = synthetic_reports(400, 12)
OPENING = "V1 was heading north on the interstate. "
ROLLED, UPRIGHT = OPENING + "It ran into a ditch. It rolled over.", OPENING + "It ran into the back of V2."


def scored(model, folder, name, **columns):
    (folder / "out").mkdir(exist_ok=True)
    score_file(model, FileSource(tiny.save(pa.table(columns), folder / "in.csv")), folder / "out" / name)
    return folder / "out" / name


def rollovers(path, **options):
    return aggregate(FileSource(path), [], **options).table.to_pylist()[0]


def figures(cli, bundle, table, *options):
    return json.loads(cli("evaluate", bundle, table, "--json", "-", *options).out)


@pytest.fixture(scope="module")
def versioned(encoder):
    table = synthetic_reports(1000, 1).append_column("Rev", [[1] * 1000]).append_column("pw", [[2.0] * 1000])
    schema = Schema(columns=Columns(version="Rev", weight="pw"), variables=SCHEMA.variables)
    return calibrant.load(tiny.write_bundle(encoder.parent / "versioned", encoder, schema=schema, table=table))


def test_files_without_ids_do_not_amend_each_other_but_a_table_scored_twice_does(model, tmp_path):
    for name, texts in {
        "a": REPORTS["text"][:200],
        "b": REPORTS["text"][200:],
        "a-again": REPORTS["text"][:200],
    }.items():
        path = scored(model, tmp_path, f"{name}.parquet", text=texts)
    row = rollovers(path.parent)
    assert row["reports"] + row["unscored"] == 400 and pq.read_table(path)["id"][0].as_py() == "1"


@pytest.mark.parametrize(("amendment", "reports"), [("__debezium_unavailable_value", 1), ("[REDACTED]", 1), ("", 0)])
def test_a_placeholder_leaves_the_earlier_score_and_an_emptied_report_does_not(model, tmp_path, amendment, reports):
    row = rollovers(scored(model, tmp_path, "a.parquet", id=["a", "a"], text=[ROLLED, amendment]))
    assert (row["reports"], row["unscored"]) == (reports, 1 - reports)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("versions", [["10", "9"], ["v2", "v1"], ["01/04/2021", "25/03/2021"], ["1", ""]])
def test_the_highest_version_counts_whatever_the_order(versioned, tmp_path, suffix, versions):
    path = scored(versioned, tmp_path, f"a{suffix}", id=["a", "a"], text=[ROLLED, UPRIGHT], Rev=versions, pw=[1, 1])
    newest, older = versioned.score([ROLLED, UPRIGHT])["rollover_calibrated_prob"].to_pylist()
    assert rollovers(path)["rate"] == pytest.approx(newest, abs=1e-5) and newest > older + 0.2


def test_a_csv_has_the_same_totals_wherever_it_goes(versioned, tmp_path):
    columns = {"id": REPORTS["id"], "text": REPORTS["text"], "pw": np.arange(400) % 5}
    expected = rollovers(scored(versioned, tmp_path, "a.parquet", **columns))
    path = scored(versioned, tmp_path, "a.csv", **columns)
    assert rollovers(path) == pytest.approx(expected)
    alone = rollovers(shutil.copy(path, tmp_path / "mailed.csv"))
    assert alone["expected_count"] == pytest.approx(expected["expected_count"])


@pytest.mark.parametrize(("name", "cell"), [("survey_weight", "3"), ("FACTOR", "3.0")])
def test_a_file_that_may_hold_weights_and_does_not_say_is_refused(name, cell, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        f"id,{name},bundle,scored_at,status,v_calibrated_prob\na,{cell},b1,2021-03-01,ok,0.1\n"
    )
    with pytest.raises(UserError, match=f"--weight {name}, or --unweighted"):
        rollovers(path)
    assert [rollovers(path, weight=w)["expected_count"] for w in (name, "")] == pytest.approx([0.3, 0.1])


def test_a_file_scored_by_a_clock_in_the_future_cannot_outrank_its_amendment_in_silence(model, tmp_path):
    first = pq.read_table(path := scored(model, tmp_path, "a.parquet", id=["a"], text=[ROLLED]))
    ahead = pa.array([first["scored_at"][0].as_py() + timedelta(days=400)], first["scored_at"].type)
    pq.write_table(first.set_column(first.column_names.index("scored_at"), "scored_at", ahead), path)
    scored(model, tmp_path, "b.parquet", id=["a"], text=[UPRIGHT])
    with pytest.raises(UserError, match="which came later is not known"):
        rollovers(path.parent)


def test_a_label_finds_its_report_after_a_column_of_floats(model, tmp_path):
    path = scored(model, tmp_path, "a.parquet", id=["12", "007", "7"], text=[ROLLED, UPRIGHT, UPRIGHT])
    (tmp_path / "labels.csv").write_text("id,rollover\n12.0,yes\n007,no\n")
    assert rollovers(path, labels=FileSource(tmp_path / "labels.csv"))["labels"] == 2


def test_review_samples_reports_and_not_rows(model, tmp_path):
    table = pa.concat_tables([*[REPORTS[:20]] * 30, REPORTS]).select(["id", "text"])
    sheet = review_sheet(model.bundle, FileSource(tiny.save(table, tmp_path / "a.csv")), Request(100, 1))
    ids = sheet["id"].to_pylist()
    assert len(set(ids)) == 100 and len(set(ids) & set(REPORTS["id"][:20].to_pylist())) < 12
    assert sum(sheet["review_weight"].to_pylist()) == pytest.approx(400, abs=2)


def test_a_repeated_id_counts_once_in_an_evaluation(cli, bundle, tmp_path):
    once = figures(cli, bundle, tiny.save(REPORTS, tmp_path / "a.csv"))
    again = figures(cli, bundle, tiny.save(pa.concat_tables([*[REPORTS[:50]] * 4, REPORTS]), tmp_path / "b.csv"))
    assert again["rows"] == once["rows"] and again["mean_ece"] == pytest.approx(once["mean_ece"], abs=1e-3)
    assert "200 rows repeat an id" in " ".join(again["notes"])


def test_training_texts_are_recognised_and_left_out(cli, bundle, model, tmp_path):
    training = pq.read_table(bundle.with_suffix(".parquet")).to_pylist()
    exported = [
        row | {"id": f"x{at}", "text": row["text"].upper().replace(" ", "  ")} for at, row in enumerate(training)
    ]
    found = figures(cli, bundle, table := tiny.save(pa.Table.from_pylist(exported), tmp_path / "a.csv"))
    tested = model.bundle.figures["test"]["rows"]
    assert found["rows"] == pytest.approx(tested, abs=3) and "trained or calibrated" in found["notes"][0]
    done = cli("recalibrate", bundle, table, "--out", "new")
    assert "trained or calibrated" in done.err and f" {found['rows']} " in done.out


def test_a_bad_cell_in_a_column_that_evaluate_does_not_use_is_ignored(cli, bundle, tmp_path):
    rows = [row | {"site": "#DIV/0!", "time": "soon"} for row in REPORTS.to_pylist()]
    assert figures(cli, bundle, table := tiny.save(pa.Table.from_pylist(rows), tmp_path / "a.csv"))["rows"] > 390
    assert "#DIV/0!" in cli("evaluate", bundle, table, "--by", "site", status=2).err


def test_an_input_that_was_edited_to_the_same_size_and_time_is_scored_afresh(model, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n" + "".join(f"a{n},{ROLLED}\n" for n in range(CHUNK_ROWS + 5)))

    def stop(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        score_file(model, FileSource(path), tmp_path / "out.parquet", progress=stop)
    stat = path.stat()
    path.write_text(path.read_text().replace("a0,", "b0,"))
    os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))
    assert score_file(model, FileSource(path), tmp_path / "out.parquet").resumed == 0
    assert pq.read_table(tmp_path / "out.parquet")["id"][0].as_py() == "b0"


def test_a_review_sheet_pasted_under_another_table_amends_none_of_its_rows(cli, bundle, tmp_path):
    table = REPORTS.drop_columns("id").append_column("review_row", [[None] * 200 + list(range(1, 201))])
    assert figures(cli, bundle, tiny.save(table, tmp_path / "a.csv"))["rows"] > 390


def test_a_table_that_recalibrated_a_bundle_cannot_then_judge_it(cli, bundle, tmp_path):
    table = tiny.save(synthetic_reports(600, 41, winter=True), tmp_path / "winter.csv")
    cli("recalibrate", bundle, table, "--out", "new")
    assert "trained or calibrated" in cli("evaluate", "new", table, status=2).err
    assert "icy_road" in cli("recalibrate", "new", table, "--out", "newer").out
