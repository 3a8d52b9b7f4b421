"""Text that the model cannot judge gets no score, and text that an export has marked gets its clean score."""

import shutil
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibrant
from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.encoders.text.cleaning import clean
from calibrant_models.reports.status import Status
from calibrant_models.schema import DEFAULT_ENCODER
from tests.support.tiny import save
from tests.support.wordings import NON_NARRATIVES

REPORTS = synthetic_reports(50, 8)
REDACTED = "[REDACTED, MAY CONTAIN CONFIDENTIAL BUSINESS INFORMATION]"
WITHOUT_STATISTICS = {
    **dict.fromkeys(["NULL", "N/A", "\\N", " none ", "#VALUE!", "<p></p>", "&nbsp;"], "empty"),
    **dict.fromkeys(
        ["see attached", "Pending police report.", REDACTED, "No narrative provided", "TBD"], "placeholder"
    ),
    "__debezium_unavailable_value": "placeholder",
    "It rolled over. __debezium_unavailable_value": "placeholder",
    "123456": "unfamiliar",
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    source = Path(__file__).parents[1] / "released" / "v1" / "bundle"
    return calibrant.load(shutil.copytree(source, tmp_path_factory.mktemp("released") / "bundle"))


@pytest.mark.parametrize("which", ["model", "released"])
def test_null_words_and_stock_phrases_get_no_score_from_any_bundle(which, request):
    table = request.getfixturevalue(which).score(list(WITHOUT_STATISTICS))
    assert table["status"].to_pylist() == list(WITHOUT_STATISTICS.values())
    assert table["rollover_calibrated_prob"].null_count == len(table)


@pytest.mark.parametrize("text", ["No injuries.", "Police attended.", "Nobody was hurt.", "The van was not towed."])
def test_a_short_report_is_no_placeholder(model, text):
    assert not model.network.reader.is_placeholder(text)


def test_another_language_or_subject_is_unfamiliar_and_the_reports_are_not(model):
    table = model.score([*NON_NARRATIVES[9:12], *NON_NARRATIVES[-2:]])
    assert set(table["status"].to_pylist()) == {"unfamiliar"} and table["injury_answer"].null_count == 5
    assert model.score(synthetic_reports(3000, 77)["text"])["rollover_calibrated_prob"].null_count <= 6


def test_an_older_english_bundle_turns_away_another_script(released):
    schema = released.bundle.schema
    english = replace(
        released.bundle, schema=schema.model_copy(update={"text": schema.text.for_encoder(DEFAULT_ENCODER, 99)})
    )
    texts = ["поцарапалимашину, it rolled", "It rolled over."]
    assert english.reader().read(texts).status.tolist() == [Status.UNFAMILIAR, Status.OK]
    assert released.bundle.reader().read(texts).status.tolist() == [Status.OK, Status.OK]


@pytest.mark.parametrize(
    ("marked", "plain"),
    [
        ("The surface was icy._x000D_\nIt rolled over._x000D_", "The surface was icy. It rolled over."),
        ("It \x1b[1;31mrolled\x1b[0m over.", "It rolled over."),
        ("It hit the guardrail.<br />It rolled over.", "It hit the guardrail. It rolled over."),
        ('<p class="a">It <b>roll</b>ed over.</p>', "It rolled over."),
        ("It&nbsp;rolled &amp; hit a tree &amp;amp; a bus&#46;", "It rolled & hit a tree & a bus."),
        ("It hit the guardrail.\\r\\nIt rolled over.", "It hit the guardrail. It rolled over."),
    ],
)
def test_an_exports_marks_leave_the_score_as_it_was(cli, bundle, tmp_path, marked, plain):
    opening = "V1 was heading north on the interstate. "
    table = save(pa.table({"text": [opening + marked, opening + plain]}), tmp_path / "a.csv")
    cli("score", bundle, table, "--out", "out.parquet")
    first, second = pq.read_table(tmp_path / "out.parquet")["rollover_calibrated_prob"].to_pylist()
    assert first is not None and first == pytest.approx(second, abs=1e-6) and clean(marked) == plain


@pytest.mark.parametrize(
    "text",
    ["speed <b and c> 30", "<REDACTED> hit <V2>", "R&notes; A&E", "<a limit=30 and V2 > 40", "left\\right", "a_x0041"],
)
def test_text_that_only_looks_marked_is_left_alone(text):
    assert clean(text) == text


def test_redacted_rows_count_for_nothing_in_totals(cli, bundle, tmp_path):
    table = pa.table({"text": [REDACTED] * 87 + REPORTS["text"].to_pylist()[:13]})
    cli("score", bundle, save(table, tmp_path / "a.csv"), "--out", "scored.parquet")
    cli("aggregate", "scored.parquet", "--out", "rates.parquet")
    row = pq.read_table(tmp_path / "rates.parquet").to_pylist()[0]
    assert (row["reports"], row["unscored"]) == (13, 87)


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table,
        pa.Table.to_pandas,
        lambda table: table.to_pandas().to_dict(),
        pa.Table.to_pydict,
        pa.Table.to_pylist,
        lambda table: table.to_pandas().set_index("id").assign(odd=[object()] * len(table)),
    ],
    ids=["arrow", "pandas", "nested", "dict", "records", "indexed"],
)
def test_a_table_is_scored_by_its_rows(model, form):
    found = model.score(form(REPORTS))
    assert found.select(["id", "time", "site"]).to_pylist() == REPORTS.select(["id", "time", "site"]).to_pylist()
    assert found["rollover_calibrated_prob"] == model.score(REPORTS["text"])["rollover_calibrated_prob"]


def test_one_record_and_a_series_with_gaps_are_scored_too(model):
    [record] = REPORTS[:1].to_pylist()
    assert model.score(record).select(["id", "status"]).to_pylist() == [{"id": record["id"], "status": "ok"}]
    assert model.score(pd.Series([record["text"], pd.NA], dtype="string"))["status"].to_pylist() == ["ok", "empty"]
    times = [date(2021, 3, 1), datetime(2021, 3, 1, 8)]
    mixed = model.score({"text": [record["text"], None], "time": times, "site": 26}).to_pydict()
    assert ([time.hour for time in mixed["time"]], mixed["site"]) == ([0, 8], [26, 26])
    with pytest.raises(calibrant.UserError, match="no column 'text'; it has story"):
        model.score({"story": ["It rolled over."]})


def test_texts_that_are_scored_one_at_a_time_are_explored_at_their_stated_chance(bundle, tmp_path):
    (tmp_path / "policy.toml").write_text("[injury]\nexplore = 0.5")
    model = calibrant.load(bundle, tmp_path / "policy.toml")
    rows = [row for text in synthetic_reports(300, 9)["text"].to_pylist() for row in model.score([text]).to_pylist()]
    rows = [row for row in rows if row["status"] == "ok"]
    expected = sum(0.5 * (1 - max(row["injury_calibrated_prob"].values())) for row in rows)
    assert sum(row["injury_shown"] != row["injury_answer"] for row in rows) == pytest.approx(expected, rel=0.35)
    assert len({row["id"] for row in rows}) > 290
