"""Ids, times and layouts as publishers and other programs write them."""

import bz2
import gzip
import random
import tracemalloc
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
import xlwt

from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.reports.cells import BadCell, parse_id
from calibrant_models.reports.kept import parse_version
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.times import parse_time
from calibrant_models.schema import Columns

STORY = "THE CREW SHOVED TEN CARS INTO THE YARD TRACK AND THE LEAD CAR STRUCK A STANDING CUT, CAUSING BUFFING FORCES"


def rows(path, columns=None, kept=None, **options):
    table = ReportTable(FileSource(path, **options), columns or Columns(), kept or {})
    return [
        (fields["id"], text, *(fields[name] for name in kept or ()))
        for reports in table
        for fields, text in zip(reports.fields.to_pylist(), reports.texts, strict=True)
    ]


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("cell", "id_"),
    [
        *((cell, "12") for cell in (12, 12.0, "12.0", "12,00", Decimal("12.0000000000"), "12.0000000000")),
        *((cell, cell) for cell in ("007", "007.0", "12.10", "12.000", "12E3", "1.0.0")),
    ],
)
def test_a_whole_number_is_one_id_however_it_was_stored(cell, id_):
    assert parse_id(cell) == id_


@pytest.mark.parametrize("id_", ["2.02103E+11", '"2,02103E+11"', "2E+11", "2.02103E11"])
def test_ids_that_a_spreadsheet_rounded_are_refused(id_, tmp_path):
    with pytest.raises(UserError, match=r"row 2, column 'id'.*spreadsheet has rounded"):
        rows(written(tmp_path / "a.csv", "id,text\n" + f"{id_},It rolled.\n" * 3))


@pytest.mark.parametrize(
    ("cell", "time"),
    [
        ("2021-03-01 20.30", "2021-03-01 20:30"),
        ("2021-03-01T20.30.15", "2021-03-01 20:30:15"),
        ("2021-03-01-20.30.15.250000", "2021-03-01 20:30:15.25"),
        ("2021-03-01 20:30:15.25", "2021-03-01 20:30:15.25"),
        ("25/03/2021 10.55 pm", "2021-03-25 22:55"),
        ("25 March 2021 10.55pm", "2021-03-25 22:55"),
        ("25.03.2021 08.30", "2021-03-25 08:30"),
        ("10.55 pm, 25 March 2021", "2021-03-25 22:55"),
        ("20.30 25 March 2021", "2021-03-25 20:30"),
        ("2021-03-01_20.30", "2021-03-01 20:30"),
        ("2021-03-01\t20.30", "2021-03-01 20:30"),
        ("Mar 25,2021", "2021-03-25"),
        ("25.03.21", "2021-03-25"),
        ("Thu 25 Mar 2021 20.30 +0100", "2021-03-25 19:30"),
        ("16/07/68", "1968-07-16"),
        ("16-Jul-68", "1968-07-16"),
        ("July 16, 68", "1968-07-16"),
        ("01MAR2021:08:30:00", "2021-03-01 08:30"),
        ("01MAR21", "2021-03-01"),
        ("01-MAR-21 08.30.00.000000000 PM", "2021-03-01 20:30"),
        ("44256", "2021-03-01"),
        (44256.354166667, "2021-03-01 08:30"),
        ("44256,5", "2021-03-01 12:00"),
        ("202103", "2021-03-01"),
        ("1614587400", "2021-03-01 08:30"),
    ],
)
def test_a_time_is_read_as_its_writer_meant(cell, time):
    assert parse_time(cell) == datetime.fromisoformat(time).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("cell", "layout"),
    [
        ("202103010000", "%Y%m%d%H%M"),
        ("2103010000", "%y%m%d%H%M"),
        ("2021030100", "%Y%m%d%H"),
        (210301, "%y%m%d"),
        ("0103210000", "%d%m%y%H%M"),
        ("210301000000", "%y%m%d%H%M%S"),
        ("22340", "sas"),
    ],
)
def test_a_number_that_could_be_several_times_needs_a_format(cell, layout):
    with pytest.raises(BadCell, match=r"\[columns\] time_format"):
        parse_time(cell)
    march = datetime(2021, 3, 1, tzinfo=UTC)
    assert parse_time(cell, layout=layout) == parse_time("2021-03-01T00:00:00Z", layout=layout) == march


def times_of(cells, path, **options):
    pq.write_table(pa.table({"text": ["It rolled."] * len(cells), "time": cells}), path)
    table = ReportTable(FileSource(path, **options), Columns(time="time"), {})
    return [time for reports in table for time in reports.fields["time"].to_pylist()]


@pytest.mark.parametrize("layout", ["%y%m%d%H%M", "%d%m%y%H%M", "%m%d%y%H%M"])
@pytest.mark.parametrize("stored_as", [str, int, float])
def test_a_column_of_digits_run_together_is_not_taken_for_seconds(layout, stored_as, tmp_path):
    times = [datetime(2016, 11, 13 + day, 8 + day, 30, tzinfo=UTC) for day in range(4)]
    cells = [None, *(stored_as(time.strftime(layout)) for time in times)]
    with pytest.raises(UserError, match=rf"row 2, column 'time'.*--time-format.*{layout}.*epoch_s"):
        times_of(cells, tmp_path / "a.parquet")
    assert times_of(cells, tmp_path / "a.parquet", time_format=layout) == [None, *times]
    assert times_of(cells, tmp_path / "a.parquet", time_format="epoch_s")[1].timestamp() == int(cells[1])


@pytest.mark.parametrize("step_s", [7, 60, 3600, 86_400])
def test_columns_of_seconds_are_read_as_seconds(step_s, tmp_path):
    rng = random.Random(step_s)
    for start in [1_703_011_230, *(rng.randrange(10**9, 17 * 10**8) for _ in range(30))]:
        counts = [start + step_s * row for row in range(20)]
        assert [time.timestamp() for time in times_of(counts, tmp_path / "a.parquet")] == counts


@pytest.mark.parametrize(
    ("cell", "layout"),
    [
        ("2021-03-01 20:30.5", None),
        ("2021-03-01T08:30:00+05.30", None),
        ("200305", None),
        ("11221", "%m%d%y"),
        ("x", "excel"),
    ],
)
def test_a_time_that_would_be_misread_is_refused(cell, layout):
    with pytest.raises(BadCell):
        parse_time(cell, layout=layout)


def test_any_time_in_any_usual_layout_is_right_or_refused():
    rng = random.Random(0)
    dates = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%d %b %Y", "%d-%b-%y", "%d%b%Y", "%b %d, %Y", "%Y%m%d"]
    clocks = [" %H:%M", " %H.%M", "T%H.%M.%S", " %I.%M %p", " %I:%M:%S %p", ", %H.%M", " %H%M"]
    read = 0
    for _ in range(3000):
        time = datetime(1965, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(60 * 525_600))
        try:
            assert parse_time(text := time.strftime(rng.choice(dates) + rng.choice(clocks)), "dmy") == time, text
            read += 1
        except BadCell:
            continue
    assert read > 2500


def test_a_tsv_whose_quotes_are_text_keeps_every_row(tmp_path):
    texts = ['"I never saw it, he said.', "The van rolled over.", 'The rut was 6"', '"I never saw it," he said.']
    for some in (texts[:3], texts[3:], texts):
        path = written(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{n}\t{t}\n" for n, t in enumerate(some)))
        assert [text for _, text in rows(path)] == some


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"I never saw it.\n2,The van rolled over.\n3,The rut was 6"\n',
        'text,id\n"I never saw it.,3fa8\nThe van rolled over.,c9d1\nThe rut was 6",77ef\n',
        'site,id,text\nnorth,9,"I never saw it.\nsouth,10,The rut was 6"\n',
    ],
)
def test_a_quote_that_swallows_rows_of_a_csv_is_refused(content, tmp_path):
    with pytest.raises(UserError, match="row 2: a quote opens there"):
        rows(written(tmp_path / "a.csv", content))


@pytest.mark.parametrize("rest", ["Then, it burned.", "1,200 dollars of damage.", "2, both hurt.", "V1\trolled over"])
@pytest.mark.parametrize(("name", "top"), [("a.csv", "id,text\n1,"), ("a.tsv", "id\ttext\n1\t"), ("a.tsv", "text\n")])
def test_a_quoted_line_break_is_part_of_its_narrative(name, top, rest, tmp_path):
    assert rows(written(tmp_path / name, f'{top}"It rolled.\n{rest}"\n')) == [("1", f"It rolled.\n{rest}")]


@pytest.mark.parametrize("cell", ["1.10", "1,000", "2.1.10", "final"])
def test_a_version_that_has_no_plain_order_is_refused(cell):
    with pytest.raises(BadCell, match="no version"):
        parse_version(cell)
    assert parse_version("25032021", layout="%d%m%Y") < parse_version("01042021", layout="%d%m%Y")
    assert [parse_version(each) for each in ("10", "10.0", "Rev. 20", 1614587400.5)] == [10, 10, 20, 1614587400.5]


def test_stock_phrases_in_numbered_columns_are_not_taken_for_cut_ones(tmp_path):
    path = written(tmp_path / "a.csv", "c1,c2\n" + "Failed to yield right of way,Rolled over\n" * 9)
    assert rows(path, Columns(text=("c1", "c2")))[0][1] == "Failed to yield right of way Rolled over"


def merged(path, cells, *merges):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(cells):
            sheet.write_row(number, 0, row)
        for span, value in merges:
            sheet.merge_range(span, value)
    return path


def test_merged_cells_make_no_report_of_a_note_a_total_or_a_fragment(tmp_path):
    path, header, kept = tmp_path / "a.xlsx", ["id", "text", "site", "n"], {"site": "text"}
    cells = [header, ["a", "It rolled.", None, 1], ["b", "A deer.", None, 1], ["Total", None, None, 2]]
    found = rows(merged(path, cells, ("C2:C4", "north"), ("E1:E3", "Draft")), kept=kept)
    assert found == [("a", "It rolled.", "north"), ("b", "A deer.", "north")]
    assert rows(merged(path, [header, ["a"]], ("B2:C2", "It rolled.")), kept=kept) == [("a", "It rolled.", None)]
    cells = [["text", "vehicle"], [None, 1], [None, 2]]
    assert rows(merged(path, cells, ("A2:A3", "It rolled."))) == [("1", "It rolled."), ("2", "")]
    with pytest.raises(UserError, match=r"row 3.*no id"):
        rows(merged(path, [header, [None, "It rolled and"], [None, "came to rest."]], ("A2:A3", "a")))


@pytest.mark.parametrize("trimmed", [False, True])
@pytest.mark.parametrize("width", [20, 23, 50])
def test_a_narrative_cut_into_cells_of_one_width_is_joined_whole(width, trimmed, tmp_path):
    stories, names = [STORY[start:].strip() for start in range(30)], [f"NARR{n}" for n in range(1, 7)]
    cut = [[story[at : at + width] for at in range(0, 6 * width, width)] for story in stories]
    lines = [";".join(cell.rstrip() if trimmed else cell for cell in cells) for cells in [names, *cut]]
    found = rows(written(tmp_path / "a.csv", "\n".join(lines)), Columns(text=names))
    assert [" ".join(text.split()) for _, text in found] == stories


def test_numbered_paragraphs_are_joined_with_a_space_and_a_null_word_is_no_paragraph(tmp_path):
    path = written(tmp_path / "a.csv", "t1,t2\n" + "It left the road at a bend.,It rolled.\n" * 4 + "A deer.,NULL\n")
    assert {text for _, text in rows(path, Columns(text=("t1", "t2")))} == {
        "It left the road at a bend. It rolled.",
        "A deer.",
    }


@pytest.mark.parametrize("header", ["plain", "two rows", "two tiers", "two columns"])
@pytest.mark.parametrize("margin", [0, 2])
def test_a_merged_cell_gives_its_value_to_all_that_it_covers(header, margin, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()

        def put(value, top, left, bottom=None, right=None):
            if bottom is None:
                sheet.write(top, left + margin, value)
            else:
                sheet.merge_range(top, left + margin, bottom, right + margin, value)

        put("Crashes of 2021", 0, 0, 0, 3)
        tall = header in ("two rows", "two tiers")
        put("id", 1, 0, 2, 0) if tall else put("id", 2, 0)
        put("site", 1, 1, 2, 1) if tall else put("site", 2, 1)
        if header == "two tiers":
            put("What happened", 1, 2, 1, 3), put("text", 2, 2), put("note", 2, 3)
        elif header == "plain":
            put("text", 2, 2)
        else:
            put("text", *((1, 2, 2, 2) if tall else (2, 2, 2, 3)))
        put("a", 3, 0), put("b", 4, 0), put("north", 3, 1, 4, 1), put("It rolled.", 3, 2)
        put("A deer.", 4, 3 if header == "two columns" else 2)
    assert rows(path, kept={"site": "text"}) == [("a", "It rolled.", "north"), ("b", "A deer.", "north")]


def test_text_that_parquet_stores_as_binary_is_read_as_utf8(tmp_path):
    pq.write_table(pa.table({"id": [b"007"], "text": ["Café".encode()]}), path := tmp_path / "a.parquet")
    assert rows(path) == [("007", "Café")]
    pq.write_table(pa.table({"id": [b"007"], "text": [b"Caf\xe9"]}), path)
    with pytest.raises(UserError, match="column 'text': its bytes are not UTF-8"):
        rows(path)


@pytest.mark.parametrize(("name", "compress"), [("a.csv.gz", gzip.compress), ("a.csv.bz2", bz2.compress)])
def test_a_compressed_file_is_read_and_a_cut_one_refused(name, compress, tmp_path):
    content = compress(b"id,text\n007,It rolled.\n")
    assert rows(written(tmp_path / name, content)) == [("007", "It rolled.")]
    with pytest.raises(UserError, match="not a whole"):
        rows(written(tmp_path / name, content[:-6]))


def test_an_xls_workbook_is_read(tmp_path):
    sheet = (book := xlwt.Workbook()).add_sheet("Reports")
    for at, cell in enumerate(["id", "text", "site", 12, "It rolled.", None, "007", "A deer."]):
        if cell:
            sheet.write(*divmod(at, 3), cell)
    sheet.write_merge(1, 2, 2, 2, "north")
    book.save(tmp_path / "a.xls")
    assert rows(tmp_path / "a.xls", kept={"site": "text"}) == [
        ("12", "It rolled.", "north"),
        ("007", "A deer.", "north"),
    ]


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    table = pa.table({"id": ["a", "b"], "text": ["It rolled.", "A deer."], "site": ["007", "26"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["site"])
    (tmp_path / "_SUCCESS").touch()
    assert rows(tmp_path, kept={"site": "text"}) == [("a", "It rolled.", "007"), ("b", "A deer.", "26")]
    pq.write_table(pa.table({"id": ["c"], "story": ["Ice."]}), tmp_path / "more.PARQUET")
    with pytest.raises(UserError, match="different columns"):
        rows(tmp_path)


def test_a_huge_line_is_refused_before_it_is_held(tmp_path):
    path = written(tmp_path / "a.jsonl", b'{"id": 1, "text": "' + b"a " * 49_500_000 + b'"}\n')
    tracemalloc.start()
    with pytest.raises(UserError, match="line 1 is past the limit of 10,000,000"):
        rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000_000
