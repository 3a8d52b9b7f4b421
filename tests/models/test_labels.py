"""What a label means: on a sheet, among classes that look alike, and when a report or its text comes twice."""

import json
import random
from contextlib import closing

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import calibrant
from calibrant.analysis.aggregation.sums import as_they_stand
from calibrant.analysis.review.sheet import Request, review_sheet
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.drift.labels import LabelReader
from calibrant_models.drift.monitor import Monitor, Scores
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Store
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import UserError
from calibrant_models.identity import current_rows
from calibrant_models.reports.cells import BadCell, LabelParser
from calibrant_models.reports.frames import FrameSource
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Columns, Schema, Variable
from calibrant_models.training.dataset import read_dataset
from calibrant_models.training.parts import Part
from calibrant_stream.publish import label_records
from tests.support import tiny

TICKED = Schema(variables={"rollover": Variable(kind="binary", codes={"": "no"})})
PLAIN = Schema(variables={"rollover": Variable(kind="binary")})
REPORTS = synthetic_reports(600, 12).select(["id", "text", "rollover"])


def labels(table, schema=TICKED):
    return read_labelled(ReportTable(FrameSource(frame=table), schema.columns), schema).labels[:, 0].tolist()


def dataset(encoder, *tables, schema=PLAIN):
    reader = TextReader((encoder / "tokenizer.json").read_text(), schema.text)
    return read_dataset(schema, [FrameSource(frame=each) for each in tables], reader, 0, False)


@pytest.mark.parametrize("column", ["review_weight", "Review Reason", "review_draw"])
def test_a_blank_on_a_sheet_is_unknown_in_a_table_and_in_a_record(column):
    rows = [
        {"id": at, "text": "It rolled.", "rollover": cell, column: mark}
        for at, (cell, mark) in enumerate([("yes", "1"), ("no", "1"), (" ", "1"), (None, "1"), (None, None)])
    ]
    assert labels(rows) == [1, 0, -1, -1, 0]
    assert [[label.value for label in LabelReader(TICKED).read(row).labels] for row in rows] == [
        ["yes"],
        ["no"],
        [],
        [],
        ["no"],
    ]
    assert [json.loads(value)["id"] for _, value in label_records(FrameSource(frame=rows), TICKED)] == ["0", "1", "4"]


def test_a_row_that_review_chose_has_no_weight_as_a_record():
    [label] = LabelReader(PLAIN).read({"id": 1, "rollover": "yes", "review_weight": 0}).labels
    assert (label.value, label.weight) == ("yes", 0)


def test_an_unfilled_sheet_recalibrates_nothing_and_one_of_ticks_alone_is_refused(cli, encoder, tmp_path):
    bundle = tiny.write_bundle(tmp_path / "bundle", encoder, rows=1000, schema=TICKED)
    sheet = review_sheet(calibrant.load(bundle).bundle, FrameSource(frame=REPORTS), Request(400, 1))
    truths = [REPORTS["rollover"][int(id_[-6:])].as_py() for id_ in sheet["id"].to_pylist()]

    def filled(cells):
        return tiny.save(sheet.drop_columns("rollover").append_column("rollover", [cells]), tmp_path / "sheet.xlsx")

    assert "no labelled row" in cli("recalibrate", bundle, filled([""] * 400), "--out", "new", status=2).err
    ticks = filled(["yes" * truth for truth in truths])
    assert "no row here says 'no'" in cli("recalibrate", bundle, ticks, "--out", "new", status=2).err
    update = calibrant.recalibrate(bundle, filled([*truths[:150], *[None] * 250]), tmp_path / "new")
    assert 145 <= update.comparisons["rollover"].n <= 150  # a few texts are in its training table too


@pytest.mark.parametrize(
    ("classes", "meanings"),
    [
        (["1", "1,000", "2"], {"1": 0, 1: 0, "1.0": 0, "1,000": 1, 1000: 1, "2,00": 2, "1.000": None}),
        (["250", "250.00"], {"250": 0, "250.00": 1, " 250.00": 1, "250.0": None, 250: None}),
        (["1.1", "1.10", "1.2"], {"1.1": 0, "1.10": 1, 1.2: 2, 1.1: None}),
        (["1,000", "2"], {"1": None, "2.000": 1}),
        (["1.0", "Rear End"], {"1": 0, "rear_end": 1, ".": -1}),
    ],
)
def test_classes_that_look_alike_stay_apart_or_the_label_is_refused(classes, meanings):
    variable = Variable(kind="choice", classes=classes)
    parser, reader = LabelParser("v", variable), LabelReader(Schema(variables={"v": variable}))
    for cell, code in meanings.items():
        if code is None:
            with pytest.raises(BadCell, match="label of v"):
                parser(cell)
        else:
            assert parser(cell) == code
            assert [label.value for label in reader.read({"id": 1, "v": cell}).labels if label.value] == classes[
                code : code + 1
            ]
    assert [parser(parser.spelling(code)) for code in range(len(classes))] == list(range(len(classes)))


def test_codes_that_look_alike_stay_apart_and_come_before_the_usual_words():
    parser = LabelParser("v", Variable(kind="binary", codes={"1.0": "no", "1,000": "yes", "a": "no", "A": "yes"}))
    assert list(map(parser, [1, "1", "1,000", "a", "A", "true"])) == [0, 0, 1, 0, 1, 1]


def test_a_text_in_capitals_or_without_its_full_stop_stays_with_its_twin(encoder, tmp_path):
    rng, words = random.Random(0), " ".join(REPORTS["text"].to_pylist()).replace(".", "").split()
    texts = [" ".join(rng.sample(words, 6)) + "." for _ in range(300)]
    twins = [*texts, *map(str.upper, texts), *(text[:-1] for text in texts)]
    table = {"id": list(range(900)), "text": twins, "rollover": [rng.random() < 0.5 for _ in texts] * 3}
    parts = dataset(encoder, table).parts.of_row.reshape(3, -1)
    assert (parts == parts[0]).all() and len(set(parts[0])) >= 4
    trained = calibrant.train(PLAIN.model_dump(), table, tmp_path / "bundle", frozen=True, encoder=str(encoder))
    assert trained.variables["rollover"].accuracy < 0.7


def test_review_does_not_offer_a_labelled_text_again_in_capitals(model):
    shouted = FrameSource(frame={"text": [text.upper() for text in REPORTS["text"][:500].to_pylist()]})
    sheet = review_sheet(model.bundle, FrameSource(frame=REPORTS), Request(300, 1, [shouted]))
    assert 90 < len(sheet) <= 100


def test_labellers_who_disagree_are_named_and_only_the_last_one_trains(cli, bundle, encoder, tmp_path):
    rows = [
        row | {"rollover": row["rollover"] != (labeller == 0 and at % 10 == 3)}
        for at, row in enumerate(REPORTS.to_pylist())
        for labeller in range(3)
    ]
    found = dataset(encoder, rows)
    used = found.parts.of_row != Part.UNUSED
    assert found.data.labels[used, 0].tolist() == REPORTS["rollover"].to_pylist()
    table = tiny.save(pa.Table.from_pylist(rows), tmp_path / "a.csv")
    notes = []
    sent = [json.loads(value)["rollover"] for _, value in label_records(FileSource(table), SCHEMA, notes)]
    assert sent == REPORTS["rollover"].to_pylist()
    for said in (" ".join(found.notes), " ".join(notes), cli("evaluate", bundle, table).err):
        assert "Labels disagree on one text for 60 of the 600 reports" in said and "'12-000003'" in said
    assert "a.csv, rows 11 and 12" in " ".join(notes)


@pytest.mark.parametrize("version", [None, "revision"])
def test_a_later_table_corrects_a_label_and_the_old_one_trains_nothing(encoder, version):
    first, schema = (
        REPORTS.append_column("revision", [[2] * 600]),
        PLAIN.model_copy(update={"columns": Columns(version=version)}),
    )
    later = [row | {"rollover": not row["rollover"]} for row in REPORTS[7:9].to_pylist()]
    found = dataset(encoder, first, later, schema=schema)
    used = np.flatnonzero(found.parts.of_row != Part.UNUSED)
    given = {found.data.reports.ids[row]: found.data.labels[row, 0] for row in used}
    assert len(used) == 600 and all(given[row["id"]] == row["rollover"] for row in later)
    notes = " ".join(found.notes)
    assert "a later table corrects: 2, such as rollover of '12-000007'" in notes
    assert "disagree" not in notes and "12-000007 and 12-000007" not in notes


def test_a_later_table_without_narratives_corrects_labels_and_loses_no_report(encoder):
    later = [row | {"text": "", "rollover": not row["rollover"]} for row in REPORTS[:20].to_pylist()]
    found = dataset(encoder, REPORTS, later)
    assert (found.parts.of_row[:600] != Part.UNUSED).all()
    assert found.data.labels[:20, 0].tolist() == [row["rollover"] for row in later]


def test_an_older_version_in_a_later_table_corrects_nothing(encoder):
    first, schema = (
        REPORTS.append_column("revision", [[2] * 600]),
        PLAIN.model_copy(update={"columns": Columns(version="revision")}),
    )
    older = [row | {"rollover": not row["rollover"], "revision": 1} for row in REPORTS[:5].to_pylist()]
    found = dataset(encoder, first, older, schema=schema)
    assert found.data.labels[:, 0].tolist() == [*REPORTS["rollover"].to_pylist(), *[-1] * 5]
    assert "corrects" not in " ".join(found.notes)


def test_a_mistake_in_a_sheets_labels_is_still_named():
    with pytest.raises(UserError, match="'maybe' is not a label"):
        labels([{"text": "It rolled.", "rollover": "maybe", "review_weight": 1}])


@pytest.mark.parametrize("seed", range(5))
def test_tables_aggregates_and_the_monitor_agree_on_the_latest_version(model, seed):
    rng, rows = np.random.default_rng(seed), np.arange(300)
    ids, placeholders = rng.integers(60, size=300).astype(str).tolist(), rng.uniform(size=300) < 0.3
    versions = rng.choice([np.nan, -1, 0, 1, 2], 300)
    scoring, latest = (
        {ids[row]: row for row in current_rows(ids, versions, each)} for each in (placeholders, rows < 0)
    )
    expected = {id_: (None if placeholders[row] else row, latest[id_]) for id_, row in scoring.items()}
    statuses = np.where(placeholders, "placeholder", "ok")
    scored = pa.table(
        {"id": ids, "status": statuses, "version": pa.array(versions, from_pandas=True), "scored_at": rows, "w": rows}
    ).append_column("versioned", [rows >= 0])
    query = f"SELECT id, (if(status = 'ok', scored_at, NULL), w) FROM ({as_they_stand('scored', [])})"
    assert dict(duckdb.from_arrow(scored).query("scored", query).fetchall()) == expected
    p = np.where(placeholders[:, None], np.nan, np.tile(rows[:, None] / 1024, SCHEMA.width))
    spec = model.card.spec.model_copy(update={"columns": Columns(version="rev")})
    card = model.card.model_copy(update={"spec": spec})
    with closing(Store(None)) as store, store.transaction():
        for batch in np.array_split(rng.permutation(rows), 20):
            columns = (rows + 1, p, p, rows.astype(float), versions, placeholders, rows < 0)
            scores = Scores(card, [ids[row] for row in batch], *(each[batch] for each in columns))
            Monitor(store, MonitorSettings()).observe_scores(scores)
        assert {r.id: (r.p and np.frombuffer(r.p)[0] * 1024, r.weight) for r in store.reports(ids)} == expected
