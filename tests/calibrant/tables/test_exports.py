"""Codes, indexes, headers and quotes as publishers and pandas export them; and small files that hold a great deal."""

import csv
import gzip
import random
import tomllib
import tracemalloc
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.analysis.drafting.draft import draft_schema
from calibrant.analysis.scoring import score_file
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.reports.frames import FrameSource
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.table import CHUNK_BYTES, Table
from calibrant_models.schema import Columns, Schema, Variable
from tests.support import tiny

TEXTS = synthetic_reports(300, 3)["text"].to_pylist()


def read(source, columns=None, **options):
    source = source if isinstance(source, FrameSource) else FileSource(source, **options)
    table = ReportTable(source, columns or Columns())
    return [row for reports in table for row in zip(reports.ids, reports.texts, strict=True)]


def written(path, content):
    path.write_text(content, newline="")
    return path


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1.1", "1.10", "1.2"], "text"),
        (["1.10", "1.2"], "text"),
        (["250", "250.00"], "text"),
        (["1,1", "1,10"], "text"),
        (["1.10", "1.25", "3"], "number"),
        (["1.1", "1.25", "26", "26.0"], "number"),
        (["1,200", "1.5"], "number"),
        (["40.7120", "-73.98"], "number"),
    ],
)
def test_codes_that_differ_in_a_last_zero_are_kept_as_text(cells, kind, tmp_path):
    path = written(tmp_path / "a.tsv", "text\tcode\n" + "".join(f"It rolled.\t{cell}\n" for cell in cells))
    assert ReportTable(FileSource(path), Columns(keep="code")).kept == {"code": kind}


@pytest.mark.parametrize(
    ("in_training", "types", "groups"),
    [(["1.1", "1.10", "1.2"], {}, 3), (["1.1", "1.2", "1.3"], {"code": "text"}, 3), (["1.1", "1.2", "1.3"], {}, 2)],
)
def test_such_codes_stay_groups_of_their_own_or_score_says_how_to_keep_them_so(
    encoder, in_training, types, groups, tmp_path
):
    def table(codes):
        return tiny.save(synthetic_reports(300, 1).append_column("code", [codes * 100]), tmp_path / "a.csv")

    schema = {"columns": {"keep": ["code"], "keep_types": types}, "variables": {"rollover": {"kind": "binary"}}}
    calibrant.train(schema, table(in_training), tmp_path / "bundle", frozen=True, encoder=str(encoder))
    scored = tmp_path / "scored.csv"
    summary = score_file(calibrant.load(tmp_path / "bundle"), FileSource(table(["1.1", "1.10", "1.2"])), scored)
    assert len(aggregate(FileSource(scored), ["code"]).table) == groups
    assert ("keep_types" in " ".join(summary.notes)) == (groups == 2)


@pytest.mark.parametrize("index", [range(5000), range(10, 10_010, 2)])
def test_an_index_that_pandas_stored_as_a_range_gives_the_ids(index, tmp_path):
    frame = pd.DataFrame({"text": [f"Report {n}" for n in index]}, pd.RangeIndex(index, name="id"))
    expected = [(str(n), f"Report {n}") for n in index]
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=3000)
    assert pq.read_schema(path).names == ["text"]
    assert read(path) == read(FrameSource(frame=pq.read_table(path))) == expected
    assert ReportTable(FileSource(path), Columns(), need_text=False).table.whole(["id"]).cells["id"] == tuple(index)
    (folder := tmp_path / "parts").mkdir()
    frame[:70].to_parquet(folder / "1.parquet"), frame[70:].to_parquet(folder / "2.parquet")
    assert read(folder) == expected
    with pytest.raises(UserError, match=r"does not fit these 70 rows.*reset_index"):
        read(FrameSource(frame=pq.read_table(path)[30:100]))


def test_files_whose_structs_differ_are_one_table(tmp_path):
    for name, report in {"a": {"text": "It rolled."}, "b": None, "c": {"text": "A deer.", "n": 1}}.items():
        pq.write_table(pa.table({"id": [name], "r": [report]}), tmp_path / f"{name}.parquet")
    assert read(tmp_path, text_columns=("r.text",)) == [("a", "It rolled."), ("b", ""), ("c", "A deer.")]


TIERS = [
    [" ", "Time", "Events", "Report 1", "Report 1", "Report 2", "Report 2", "Report 1", ""],
    ["ACN", "Date", "Injury", "Narrative", "Callback", "Narrative", "Callback", "Synopsis", ""],
]
TIERED = [
    [str(1000 + n), "201401", "YN"[n % 2], text, "", TEXTS[n + 100] * (n % 5 == 0), "", f"Event {n}.", ""]
    for n, text in enumerate(TEXTS[:40])
]


def tiered(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return path
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "headings", [TIERS[0], [" ", "Time", "Events", "Report 1", "", "Report 2", "", "Report 1", ""]]
)
def test_columns_under_two_rows_of_names_go_by_both(headings, suffix, tmp_path):
    header = [headings, TIERS[1], []]
    path = tiered(tmp_path / f"a{suffix}", [*header, *TIERED[:20], *header, *TIERED[20:]])
    schema = Schema.model_validate(tomllib.loads(draft_schema(FileSource(path))[0]))
    assert (schema.columns.id, schema.columns.text) == (("ACN",), ("Report 1 Narrative", "Report 2 Narrative"))
    assert schema.variables["Injury"] == Variable(kind="binary")
    assert read(path, schema.columns) == [(row[0], f"{row[3]} {row[5]}".strip()) for row in TIERED]
    assert read(path, text_columns=("report_1 synopsis",))[0] == ("1", "Event 0.")
    with pytest.raises(UserError, match="Name one: 'Report 1 Narrative', 'Report 2 Narrative'"):
        read(path, text_columns=("Narrative",))


def test_a_name_may_be_merged_down_beside_headings_that_are_merged_across(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([*TIERS, *TIERED]):
            sheet.write_row(number, 0, row)
        for span, name in {"A1:A2": "ACN", "D1:E1": "Report 1", "F1:G1": "Report 2"}.items():
            sheet.merge_range(span, name)
    assert read(path, Columns(id="ACN", text="Report 1 Narrative")) == [(row[0], row[3]) for row in TIERED]


@pytest.mark.parametrize(
    "rows",
    [
        [["", "Exported", "2024-01-01"], ["id", "story", "cost"], ["A1", "It rolled", "5"]],
        [["", "story", "cost"], ["0", "It rolled", ""], ["1", "A deer", "5"], ["2", "Ice", "6"], ["3", "Fog", "7"]],
        [["", "Claims", "export"], ["id", "story", "cost"], ["A1", "It rolled", "5"]],
        [["", "story", "cost"], ["A1", "Slipped on ice", "pending"], ["A2", "", "5"], ["A3", "", "6"], ["A4", "", "7"]],
    ],
)
def test_a_title_is_no_header_and_a_word_among_numbers_makes_none(rows, tmp_path):
    assert Table(FileSource(tiered(tmp_path / "a.csv", rows))).names[1:] == ["story", "cost"]


@pytest.mark.parametrize("header", [["", "story", "note", "note"], ["key", "story", "note", "note"]])
@pytest.mark.parametrize(
    "first", [["a", "It rolled", "yes", "yes"], ["7", "It rolled", "x", "x"], ["a", "It rolled.", "x", "y"]]
)
def test_a_first_report_is_not_taken_for_a_second_row_of_names(header, first, tmp_path):
    rest = [[first[0] + str(n), "A deer", "no", "no"] for n in range(3)]
    assert Table(FileSource(tiered(tmp_path / "a.csv", [header, first, *rest]))).names[1] == "story"


@pytest.mark.parametrize(
    "text",
    [
        "The CSR asked \"What now?' She left.",
        'It "burbled" a little, and rolled.',
        'They said "no."',
        'The pipe was 6"',
        'He said "stop" and\nthen, slowly, at last, he left.',
        '"Stop" he said, and left.',
        'The rut was 6" deep.\nIt "rolled" twice.\nThe end.',
    ],
)
def test_a_quote_that_is_not_doubled_inside_a_quoted_cell_is_text(text, tmp_path):
    content = f'id,a,text,n,\r\n1,,"A deer.",5,\r\n2,,"{text}",6,\r\n3,,"It ""rolled"".",7,\r\n'
    assert read(written(tmp_path / "a.csv", content)) == [("1", "A deer."), ("2", text), ("3", 'It "rolled".')]


@pytest.mark.parametrize(
    "rows",
    [
        '1,"He said "stop", and left.",5\n',
        '1,"It never closes,5\n2,"A deer.",6\n',
        '1,"It is open, and,5\n2,A "rut" of 6",6\n',
    ],
)
def test_a_quote_that_would_shift_cells_or_swallow_a_row_is_refused(rows, tmp_path):
    with pytest.raises(UserError, match="row 2"):
        read(written(tmp_path / "a.csv", f"id,text,n\n{rows}"))


def test_a_cell_may_just_begin_with_a_quotation_and_the_last_may_end_in_inches(tmp_path):
    content = 'id,text,n\n1,"Stop" he said,"a"\n2,"A rut of 6"",b\n3,A deer.,c\n'
    assert [text for _, text in read(written(tmp_path / "a.csv", content))] == [
        "Stop he said",
        'A rut of 6"',
        "A deer.",
    ]


def test_any_undoubled_quotes_are_read_right_or_refused(tmp_path):
    rng, right = random.Random(0), 0
    for _ in range(400):
        texts = ["It " + "".join(rng.choices(['"', "a", " ", ", ", "\n"], [3, 9, 3, 1, 0.3], k=8)) for _ in range(3)]
        path = written(tmp_path / "a.csv", "id,text,n\n" + "".join(f'{n},"{t}",{n}\n' for n, t in enumerate(texts)))
        try:
            found = [(id_, text.replace('"', "")) for id_, text in read(path)]
        except UserError:
            continue
        assert found == [(str(n), text.replace('"', "")) for n, text in enumerate(texts)]
        right += 1
    assert right > 200


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.parquet"])
def test_huge_cells_come_in_pieces_of_bounded_size_and_are_not_held_whole(name, tmp_path):
    text, path = "It rolled " * 300_000, tmp_path / name
    if name == "a.parquet":
        pq.write_table(pa.table({"text": pa.DictionaryArray.from_arrays([0] * 80, [text])}), path, store_schema=False)
    else:
        with gzip.open(path, "wt", compresslevel=1) as file:
            file.writelines(["text\n", *[f"{text}\n"] * 80] if "csv" in name else [f'{{"text": "{text}"}}\n'] * 80)
    sizes = []
    peak = peak_bytes(lambda: sizes.extend(len(each.texts) for each in ReportTable(FileSource(path), Columns())))
    assert sum(sizes) == 80 and max(sizes) * len(text) < CHUNK_BYTES + len(text) and peak < 100_000_000
    with pytest.raises(UserError, match="past their limit of 200 MB"):
        Table(FileSource(path)).whole(["text"])


@pytest.fixture
def never_loaded(monkeypatch):
    monkeypatch.setattr("calibrant.tables.workbook.python_calamine.CalamineWorkbook", None)


def test_a_workbook_with_a_far_stray_cell_or_one_long_text_many_times_is_refused_unopened(never_loaded, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        (sheet := book.add_worksheet()).write_column(0, 0, ["text", "It rolled."])
        sheet.write(1_048_575, 99, "x")
    with pytest.raises(UserError, match=r"limit is 250 MB.*row 1,048,576 and column 100\."):
        read(path)
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write_column(0, 0, ["text", *["It rolled " * 3000] * 10_000])
    with pytest.raises(UserError, match=r"would take 30\d MB.*that much text"):
        read(path)


def test_formatting_far_from_the_reports_is_no_cell(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        (sheet := book.add_worksheet()).write_column(0, 0, ["text", "It rolled."])
        sheet.write_blank(1_048_575, 99, None, book.add_format({"bold": True}))
    assert read(path) == [("1", "It rolled.")]


def ods(path, *rows):
    """Each row is how often it repeats, and its one text or None."""
    cells = (
        f'<table:table-row table:number-rows-repeated="{times}"><table:table-cell table:number-columns-repeated="1"'
        + (f' office:value-type="string"><text:p>{text}</text:p></table:table-cell>' if text else "/>")
        + '<table:table-cell table:number-columns-repeated="16000"/></table:table-row>'
        for times, text in rows
    )
    content = (
        f'<office:document-content><table:table table:name="A">{"".join(cells)}</table:table></office:document-content>'
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", content)
    return path


def test_an_opendocument_workbook_has_the_same_limit(tmp_path):
    top = (1, "text"), (1, "It rolled.")
    assert read(ods(tmp_path / "a.ods", *top, (1_000_000, None))) == [("1", "It rolled.")]
    with pytest.raises(UserError, match="that much text"):
        read(ods(tmp_path / "a.ods", *top, (100_000, "It rolled " * 300)))
