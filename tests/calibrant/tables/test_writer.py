import csv
import zipfile

import pyarrow as pa
import pytest

from calibrant.tables.source import FileSource
from calibrant.tables.writer import SUFFIXES, write_table
from calibrant_models.errors import UserError
from calibrant_models.reports.table import Table
from tests.support.tiny import save

TEXTS = ["=1+1", "+SUM(A1)", "-2+3", "@x", "\t=1", "'=1", "{=1}", "007", "-5", "a\nb", "転倒", "http://a.example"]
TABLE = pa.table({"=name": TEXTS})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_text_comes_back_as_it_was(suffix, tmp_path):
    table = Table(FileSource(save(TABLE, tmp_path / f"a{suffix}")))
    assert list(table.whole(["=name"]).cells["=name"]) == TEXTS


def test_no_text_becomes_a_formula(tmp_path):
    with save(TABLE, tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert [cell for (cell,) in csv.reader(file) if cell[0] in "=+-@\t"] == ["-5"]
    sheet = zipfile.ZipFile(save(TABLE, tmp_path / "a.xlsx")).read("xl/worksheets/sheet1.xml")
    assert b"=1+1" in sheet and b"<f" not in sheet and b"hyperlink" not in sheet


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_old_file(suffix, tmp_path):
    def pieces():
        yield TABLE
        raise KeyboardInterrupt

    (path := tmp_path / f"a{suffix}").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, TABLE.schema, pieces())
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_text_too_long_for_a_cell_is_refused_not_cut(tmp_path):
    with pytest.raises(UserError, match="40,000"):
        save(pa.table({"text": ["x" * 40_000]}), tmp_path / "a.xlsx")
