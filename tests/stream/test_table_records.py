import json

import pyarrow as pa
import pytest

from calibrant.analysis.review.sheet import Request, review_sheet
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.drift.labels import LabelReader
from calibrant_models.errors import UserError
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Schema, Variable
from calibrant_stream.publish import label_records, narrative_records
from tests.support.tiny import save

CODED = Schema(
    variables={
        "level": Variable(kind="ordinal", classes=("0", "1", "2"), codes={"1": "0", "2": "1", "3": "2"}),
        "sober": Variable(kind="binary", codes={"true": "no", "false": "yes"}),
    }
)


def table(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return FileSource(path)


def as_the_monitor_reads(source):
    reader = LabelReader(CODED)
    return [label.value for _, value in label_records(source, CODED) for label in reader.read(json.loads(value)).labels]


def test_a_publishers_codes_apply_once_between_a_table_and_the_monitor(tmp_path):
    source = table(tmp_path / "a.csv", "id,level,sober\na,1,true\nb,2,false\nc,3,\n")
    assert as_the_monitor_reads(source) == ["0", "no", "1", "yes", "2"]


def test_an_answer_is_a_class_and_never_a_publishers_code(tmp_path):
    source = table(tmp_path / "a.csv", "id,variable,answer,correct\na,level,2,yes\nb,sober,true,yes\n")
    assert as_the_monitor_reads(source) == ["2", "yes"]


def test_tables_without_ids_amend_only_their_own_reports(tmp_path):
    first, second, longer = (
        [key for key, _ in narrative_records(table(tmp_path / name, f"text\n{rows}"), CODED, {})]
        for name, rows in {"2020/r.csv": "Ice.\nIce.", "2021/r.csv": "Fog.", "more.csv": "Ice.\nIce.\nA deer."}.items()
    )
    assert len({*first, *second}) == 3 and longer[:2] == first


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_review_sheet_finds_its_reports_though_their_table_had_no_ids(model, tmp_path, suffix):
    schema, texts = model.bundle.schema, synthetic_reports(60, 3)["text"].to_pylist()
    source = FileSource(save(pa.table({"text": texts}), tmp_path / "pool.csv"))
    sheet = review_sheet(model.bundle, source, Request(10, 0.5)).drop_columns("rollover")
    filled = FileSource(save(sheet.append_column("rollover", [["yes"] * 10]), tmp_path / f"sheet{suffix}"))
    sent = {key: json.loads(value)["text"] for key, value in narrative_records(source, schema, {})}
    assert [sent[key] for key, _ in label_records(filled, schema)] == sheet["text"].to_pylist()
    [reports] = ReportTable(filled, schema.columns, {})
    assert [texts[int(id_) - 1] for id_ in reports.ids] == sheet["text"].to_pylist()  # as `score` numbers them


def test_labels_with_neither_ids_nor_narratives_are_refused(tmp_path):
    with pytest.raises(UserError, match="--id-column"):
        list(label_records(table(tmp_path / "a.csv", "level,sober\n1,true\n"), CODED))
