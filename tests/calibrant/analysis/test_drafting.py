import tomllib

import pyarrow as pa
import pytest

from calibrant.analysis.drafting.draft import draft_schema
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.errors import UserError
from calibrant_models.reports.cells import LabelParser
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, Variable
from tests.support.tiny import save
from tests.support.wordings import NON_NARRATIVES

TEXTS = synthetic_reports(100, 3)["text"].to_pylist()


@pytest.fixture
def drafted(tmp_path):
    def run(rollover=("yes", "no") * 50, **columns):
        table = pa.table(columns | ({"rollover": rollover} if rollover else {}))
        schema, notes = draft_schema(FileSource(save(table, tmp_path / "a.csv")))
        return tomllib.loads(schema), " ".join(notes)

    return run


@pytest.mark.parametrize("text", NON_NARRATIVES[-4:], ids=["Russian", "Arabic", "German", "Spanish"])
def test_another_language_gets_the_multilingual_encoder(drafted, text):
    assert drafted(text=[f"{text} {n}" for n in range(100)])[0]["text"]["encoder"] == MULTILINGUAL_ENCODER


def test_english_in_shorthand_keeps_the_english_encoder(drafted):
    texts = [f"V{n} NB ON I-95 STRK V2 RR" if n % 2 else f"Veh {n} SB fail to yld, strk veh 2" for n in range(100)]
    assert drafted(text=texts)[0]["text"] == {"encoder": DEFAULT_ENCODER}


@pytest.mark.parametrize("text", ["[REDACTED, MAY CONTAIN CONFIDENTIAL BUSINESS INFORMATION]", "Ask counsel."])
def test_a_much_repeated_text_is_proposed_as_a_placeholder(drafted, text):
    schema, notes = drafted(text=[text] * 87 + TEXTS[:13])
    assert schema["text"]["placeholders"] == [text] and "87 rows" in notes


def test_a_numbered_series_is_the_narrative(drafted):
    parts = {f"NARR{n + 1}": [text[40 * n : 40 * n + 40] for text in TEXTS] for n in range(11)}
    assert drafted(**parts)[0]["columns"] == {"text": list(parts), "text_width": 40}


def test_a_column_that_tells_repeated_ids_apart_is_the_version(drafted):
    columns = {"Report ID": [f"r{n // 2}" for n in range(100)], "Report Version": [2, 1] * 50, "text": TEXTS}
    assert drafted(**columns)[0]["columns"] == {"id": "Report ID", "text": "text", "version": "Report Version"}
    assert "version" not in drafted(**columns | {"Report ID": list(range(100))})[0]["columns"]


@pytest.mark.parametrize("mark", [";", "; ", "|", ", "])
def test_several_labels_in_a_cell_are_reported_and_make_no_class(drafted, mark):
    factors = ["speeding", "rollover", f"speeding{mark}rollover", "ice"] * 25
    schema, notes = drafted(text=TEXTS, factors=factors)
    assert list(schema["variables"]) == ["rollover"] and repr(factors[2]) in notes
    with pytest.raises(UserError, match="several labels in one cell"):
        drafted(rollover=None, text=TEXTS, factors=factors)


def test_a_class_may_have_a_comma_in_its_name(drafted):
    kinds = ["Fall, same level", "Fall, lower level", "Struck by/against", "Fall"]
    assert drafted(text=TEXTS, kind=kinds * 25)[0]["variables"]["kind"]["classes"] == kinds


def test_numbered_ids_and_labels_are_no_part_of_the_narrative(drafted):
    columns = {"Q1": list(range(100)), "Q2": TEXTS, "Q3": ["rear end", "head on"] * 50, "Q4": ["yes", "no"] * 50}
    schema, _ = drafted(rollover=None, **columns)
    assert (schema["columns"], list(schema["variables"])) == ({"id": "Q1", "text": "Q2"}, ["Q3", "Q4"])


@pytest.mark.parametrize("other", ["2025-09-01T00:{:02d}:00Z", "1-0000{:02d}"])
def test_a_table_without_narratives_gets_no_draft(drafted, other):
    with pytest.raises(UserError, match="no column that looks like narratives"):
        drafted(text=[""] * 100, other=[other.format(n % 60) for n in range(100)])


@pytest.mark.parametrize("mark", [".", ".a", "#NULL!", "-", "?", "#VALUE!"])
def test_a_programs_mark_for_a_missing_value_is_no_third_class(drafted, mark):
    schema, _ = drafted(rollover=["Y", "N", mark, "N"] * 25, text=TEXTS)
    variable = Variable(**schema["variables"]["rollover"])
    assert variable.binary and list(map(LabelParser("rollover", variable), ["Y", "N", mark])) == [1, 0, -1]


def test_codes_that_are_equal_as_numbers_are_drafted_apart(tmp_path):
    source = FileSource(
        save(pa.table({"text": TEXTS, "code": ["1", "1,000", "250", "250.00"] * 25}), tmp_path / "a.csv")
    )
    schema, _ = draft_schema(source, labels=["code"])
    assert tomllib.loads(schema)["variables"]["code"]["classes"] == ["1", "1,000", "250", "250.00"]
    assert "Remove any that is no code: ['250.00']" in schema


@pytest.mark.parametrize("repeats", [2, 50])
def test_a_unique_key_is_the_id_beside_an_id_that_different_reports_share(drafted, repeats):
    shared, key = [*range(100 - repeats), *range(repeats)], [f"{9950 + 7 * n % 100}" for n in range(100)]
    schema, notes = drafted(ID=shared, UPA=key, text=TEXTS)
    assert schema["columns"]["id"] == "UPA" and f"'ID' repeats in {repeats} rows" in notes


def test_an_id_that_repeats_with_its_report_or_beside_a_row_number_stays(drafted):
    ids = [*range(50), *range(50)]
    assert drafted(ID=ids, annotation_id=list(range(100)), text=TEXTS[:50] * 2)[0]["columns"]["id"] == "ID"
    schema, notes = drafted(**{"Unnamed: 0": list(range(100))}, ID=ids, text=TEXTS)
    assert schema["columns"]["id"] == "ID" and "'ID' repeats in 50 rows" in notes


@pytest.mark.parametrize("incident", ["Incident Date", "date", "Date of loss"])
def test_the_incidents_date_is_the_time_and_the_draft_names_the_others(incident, tmp_path):
    dates = {
        name: ["2021-03-01"] * 100 for name in ("Date Received", "Policy Start Date", "Incident report date", incident)
    }
    table = pa.table({**dates, "text": TEXTS, "rollover": [0, 1] * 50})
    schema, _ = draft_schema(FileSource(save(table, tmp_path / "a.csv")))
    assert tomllib.loads(schema)["columns"]["time"] == incident
    assert "Passed over: 'Date Received', 'Policy Start Date', 'Incident report date'" in schema


@pytest.mark.parametrize(
    ("name", "parts", "used"),
    [("split", ["train", "test"], True), ("set", ["Train", "dev"], True), ("split", ["train", "holdout"], False)],
)
def test_a_split_is_no_variable(drafted, name, parts, used):
    schema, _ = drafted(text=TEXTS, part=["hand", "foot"] * 50, **{name: parts * 50})
    assert list(schema["variables"]) == ["part", "rollover"]
    assert schema["columns"].get("split") == (name if used else None)
