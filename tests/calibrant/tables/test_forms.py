"""A table as people really save it reads the same as a clean one, or says why it cannot."""

import csv
import io
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import Columns, Schema, Variable

SCHEMA = Schema(
    columns=Columns(time="time", keep=("site",), weight="weight"),
    variables={
        "rollover": Variable(kind="binary"),
        "collision": Variable(kind="choice", classes=("rear_end", "angle")),
    },
)
KEPT = {"site": "integer", "weight": "weight"}
HEADER = ["id", "text", "time", "site", "weight", "rollover", "collision"]
ROWS = [
    ["007", 'It rolled, twice; "badly".\nCafé.', "2021-03-04", "26", "1.5", "1", "rear_end"],
    ["008", "A deer.", "2021-03-25", "7", "1200.25", "0", "angle"],
    ["009", "", "", "", "2", "", ""],
]
TIMES = [datetime(2021, 3, 4), datetime(2021, 3, 25), None]


def text(rows=ROWS, header=HEADER, above="", **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *rows])
    return above + out.getvalue()


def changed(**columns):
    return [
        [columns[name][at] if name in columns else cell for name, cell in zip(HEADER, row, strict=True)]
        for at, row in enumerate(ROWS)
    ]


def typed():
    return changed(time=TIMES, site=[26, 7, None], weight=[1.5, 1200.25, 2], rollover=[True, False, None])


def workbook(path, sheets=("Reports",), above=()):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for sheet in map(book.add_worksheet, sheets):
            for number, row in enumerate([*above, HEADER, *typed()]):
                sheet.write_row(number, 0, row)
        book.add_worksheet("Empty")


FORMS = {
    "clean.csv": text(),
    "tabs.tsv": text(delimiter="\t"),
    "semicolons.csv": text(changed(weight=["1,5", "1.200,25", "2"]), delimiter=";"),
    "thousands.csv": text(changed(weight=["1.5", "1,200.25", "2"])),
    "sep-line.csv": text(above="sep=;\n", delimiter=";"),
    "bom.csv": "\ufeff" + text(quoting=csv.QUOTE_ALL),
    "lf.csv": text(lineterminator="\n"),
    "cr.csv": text(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "empty-rows.csv": text([[], ROWS[0], [""] * 7, [], *ROWS[1:], [" "] * 7]),
    "empty-columns.csv": text([[*row, "", ""] for row in ROWS], [*HEADER, "", ""]),
    "title.csv": text(above="Crashes, 2021\nExported on Monday,,,,,,\n\n"),
    "totals.csv": text([*ROWS, ["Total", "", "", "33", "1,203.75", "1", ""], []]),
    "header-again.csv": text([ROWS[0], HEADER, *ROWS[1:]]),
    "names.csv": text(changed(collision=[" Rear End", "ANGLE ", "NA"]), [f" {name.upper()} " for name in HEADER]),
    **{
        f"dates-{at}.csv": text(changed(time=[*dates, ""]))
        for at, dates in enumerate(
            [
                ("04/03/2021", "25/03/2021"),
                ("3/4/21", "3/25/21"),
                ("4.3.2021 00:00", "25.3.2021 00:00"),
                ("2021/3/4", "2021年3月25日"),
                ("4 March 2021", "Mar 25, 2021 12:00 AM"),
                ("04-Mar-21", "20210325"),
                ("2021-03-04T09:00:00+09:00", "1616630400000"),
            ]
        )
    },
    **{
        f"labels-{at}.csv": text(changed(rollover=[*pair, ""]))
        for at, pair in enumerate([("yes", "no"), ("Y", "N"), ("TRUE", "False"), ("是", "否"), ("1.0", "0.0")])
    },
    "lines.jsonl": "\ufeff"
    + "\r\n\n".join(
        json.dumps({k: v for k, v in zip(HEADER, r, strict=True) if v is not None}, default=str) for r in typed()
    ),
    "typed.parquet": lambda path: pq.write_table(
        pa.Table.from_pylist([dict(zip(HEADER, r, strict=True)) for r in typed()]), path
    ),
    "book.xlsx": workbook,
    "title.xlsx": lambda path: workbook(path, above=[[], ["Crashes"], []]),
}


def write(folder, name, content):
    if callable(content):
        content(folder / name)
    else:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def labelled(path, schema=SCHEMA, **options):
    return read_labelled(ReportTable(FileSource(path, **options), schema.columns, KEPT), schema)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_reports_and_labels(name, tmp_path):
    path = write(tmp_path, name, FORMS[name])
    [to_score], data = ReportTable(FileSource(path), SCHEMA.columns, KEPT), labelled(path)
    for reports in (to_score, data.reports):
        assert list(reports.texts) == [row[1] for row in ROWS]
        assert reports.fields.to_pydict() == {
            "id": ["007", "008", "009"],
            "time": [time and time.replace(tzinfo=UTC) for time in TIMES],
            "site": [26, 7, None],
            "weight": [1.5, 1200.25, 2],
        }
    assert data.labels.tolist() == [[1, 0], [0, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("name", "content", "words", "remedy"),
    [
        ("a.csv", text().encode("cp1252"), ["0xe9", "--encoding"], {"encoding": "cp1252"}),
        ("a.csv", text().encode("utf-16"), ["--encoding"], {"encoding": "utf-16"}),
        ("a.csv", text().encode("utf-16-le"), ["--encoding"], {"encoding": "utf-16-le"}),
        (
            "a.csv",
            text(changed(time=["04/03/2021", "", ""])),
            ["row 2", "'time'", "--date-order"],
            {"date_order": "dmy"},
        ),
        ("a.csv", text(changed(weight=["1,500", "2", "2"])), ["row 2", "'weight'", "--decimal"], {"decimal": "comma"}),
        ("a.xlsx", lambda path: workbook(path, ("One", "Two")), ["One", "Two", "--sheet"], {"sheet": "two"}),
        ("a.csv", text(header=["id", "story", *HEADER[2:]]), ["story", "--text-column"], {"text_columns": ("Story",)}),
    ],
)
def test_what_is_ambiguous_names_an_option_that_settles_it(name, content, words, remedy, tmp_path):
    path = write(tmp_path, name, content)
    with pytest.raises(UserError) as error:
        labelled(path)
    assert all(word in str(error.value) for word in [name, *words]), error.value
    reports = labelled(path, **remedy).reports
    first = reports.fields.to_pylist()[0]
    assert (reports.texts[0], first["time"].month, first["weight"]) == (ROWS[0][1], 3, 1.5)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", text(changed(rollover=["1", "maybe", ""])), ["row 3", "'rollover'", "'maybe'", "codes"]),
        ("a.csv", text(changed(time=["04/03/2021", "25/03/2021", "03/25/2021"])), ["row 2", "--date-order"]),
        ("a.csv", text(changed(time=["soon", "", ""])), ["row 2", "'soon' is not a time"]),
        ("a.csv", text(changed(time=["22340", "", ""])), ["row 2", "time_format"]),
        ("a.csv", text(changed(time=["2021-03-04 08:00 CST", "", ""])), ["row 2", "CST"]),
        ("a.csv", text(changed(time=["2021-03-04 08:00 CST-8", "", ""])), ["row 2", "CST"]),
        ("a.csv", text(changed(site=["26", "north", ""])), ["row 3", "'site'", "'north'"]),
        ("a.csv", text(changed(weight=["-1", "1", "1"])), ["row 2", "negative"]),
        ("a.csv", text(changed(weight=["1", "", "1"])), ["row 3", "no weight"]),
        ("a.csv", text(changed(id=["1", "", "3"])), ["row 3", "no id"]),
        ("a.csv", text([[*ROWS[0], "spill"]]), ["row 2", "8 cells under 7"]),
        ("a.csv", text([ROWS[0][:2]]), ["row 2", "2 cells under 7"]),
        ("a.csv", text() + '010,"never closed,,,,,\n011,b,,,,,\n', ["row 5", "quote"]),
        ("a.csv", text(header=["id", "text", "text", *HEADER[3:]]), ["2 columns named 'text'"]),
        ("a.csv", "", ["empty"]),
        ("a.csv", text([]), ["no rows"]),
        ("a.jsonl", '{"id": 1, "text": "a"}\n[1]\n', ["row 2", "not a JSON object"]),
        ("a.jsonl", '{"id": 1, "text": NaN}\n', ["row 1", "character 19"]),
        ("a.parquet", "id,text", ["not a whole Parquet file"]),
        ("a.xlsx", "id,text", ["not a readable xlsx"]),
        ("a.pdf", "", [".xlsx"]),
    ],
)
def test_what_is_wrong_is_named_with_its_place(name, content, words, tmp_path):
    with pytest.raises(UserError) as error:
        labelled(write(tmp_path, name, content))
    assert all(word in str(error.value) for word in [name, *words]), error.value


def test_a_publishers_codes_and_blanks_can_be_mapped(tmp_path):
    variables = {
        "alcohol": Variable(kind="binary", column="rollover", codes={"1": "yes", "2": "no", "9": "unknown"}),
        "collision": Variable(kind="choice", classes=("rear_end", "angle"), codes={"": "angle"}),
    }
    path = write(tmp_path, "a.csv", text(changed(rollover=["1", "2", "9"])))
    assert labelled(path, Schema(variables=variables)).labels.tolist() == [[1, 0], [0, 1], [-1, 1]]


def test_texts_and_ids_may_span_columns_and_ids_may_be_absent(tmp_path):
    source = FileSource(write(tmp_path, "a.csv", "a,b,first,second\nx|,y,It rolled.,Twice.\nx,|y,,A deer.\n"))
    [reports] = ReportTable(source, Columns(id=("a", "b"), text=("first", "second")), {})
    assert list(reports.texts) == ["It rolled. Twice.", "A deer."]
    assert len(set(reports.ids)) == 2
    [reports] = table = ReportTable(source, Columns(text="second"), {})
    assert reports.ids == ["1", "2"] and "row numbers" in table.notes[0]


def test_kept_types_leave_codes_as_text(tmp_path):
    source = FileSource(write(tmp_path, "a.csv", "text;n;x;zip;word\na;1;1,5;007;north\nb;;2;120;NA\n"))
    kept = ReportTable(source, Columns(keep=("n", "x", "zip", "word"))).kept
    assert kept == {"n": "integer", "x": "number", "zip": "text", "word": "text"}


@pytest.mark.parametrize("rows", ["Total,It burned.,3", "Total,,3\nb,It rolled.,1", "Total,,"])
def test_a_report_is_not_taken_for_a_footer_of_totals(rows, tmp_path):
    [reports] = ReportTable(FileSource(write(tmp_path, "a.csv", f"id,text,n\n{rows}\n")), Columns(), {})
    assert reports.ids[0] == "Total"


@pytest.mark.parametrize("last", ["total,1042,,1", "Total,1042,-,1"])
def test_a_total_loss_in_the_last_row_is_a_report(last, tmp_path):
    source = FileSource(write(tmp_path, "a.csv", f"damage,id,text,n\nslight,1041,A deer.,0\n{last}\n"))
    [reports] = ReportTable(source, Columns(), {})
    assert reports.ids == ["1041", "1042"]


@pytest.mark.parametrize(
    "written",
    [
        "2021-03-31 20:00 UTC+8",
        "2021-03-31 20:00 utc +8",
        "2021-03-31 17:30 (UTC+05:30)",
        "2021-03-31 07:00:00 GMT−5",
        "31/03/2021 8:00 PM GMT+08:00",
        "31/03/2021 8:00 PM+08:00",
        "Wed Mar 31 2021 20:00:00 GMT+0800",
        "Wed, 31 Mar 2021 20:00:00 +0800",
        "31-MAR-2021 12:00 UTC",
    ],
)
def test_an_offset_is_read_as_people_mean_it(written):
    assert parse_time(written) == datetime(2021, 3, 31, 12, tzinfo=UTC)


@pytest.mark.parametrize("line", ['{"text": "Driver "Secret" drank."}', '[{"text": "Secret"}]', '"Secret"'])
def test_a_broken_json_line_is_not_quoted(line, tmp_path):
    with pytest.raises(UserError, match="row 1") as error:
        labelled(write(tmp_path, "a.jsonl", line))
    assert "Secret" not in str(error.value)
