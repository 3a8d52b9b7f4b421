"""Amendments, dates and new variables on their way through Kafka."""

import json

import pyarrow as pa
import pytest

import calibrant
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.drift.windows import window
from calibrant_models.schema import Columns, Schema, Variable
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.config import Kafka, Scorer
from calibrant_stream.publish import narrative_records
from tests.support import tiny

OPENING = "V1 was heading north on the interstate. "
JSON = Decoder(Kafka(), "narratives")
ROLLED, UPRIGHT = OPENING + "It ran into a ditch. It rolled over.", OPENING + "It ran into the back of V2."
A_YEAR_AHEAD = "import time; now = time.time_ns; time.time_ns = lambda: now() + 365 * 86_400 * 10**9"


@pytest.fixture(scope="module")
def published(encoder):
    """Trained on a table with day-first dates, versions, and narratives in cells of 60 characters."""
    rows = [
        row | {"time": f"{row['time']:%d/%m/%Y}", "rev": 1} | {f"n{n}": row["text"][60 * n :][:60] for n in range(6)}
        for row in synthetic_reports(1000, 1).to_pylist()
    ]
    schema = Schema(
        columns=Columns(text=[f"n{n}" for n in range(6)], time="time", version="rev"), variables=SCHEMA.variables
    )
    return tiny.write_bundle(encoder.parent / "published", encoder, schema=schema, table=pa.Table.from_pylist(rows))


def counted(rig, records):
    """The report's probability of a rollover, as the Parquet folder and the monitor each count it."""
    rig.send("labels", [{"id": "a", "rollover": True}])
    rig.wait(lambda: rig.rows() == rig.count("records") == records and rig.count("matched") == 1)
    with rig.state() as state:
        [forecast] = window(state, state.recall("bundle"), "rollover", 10).forecast
    return aggregate(FileSource(rig.config.sink.path), []).table["rate"][0].as_py(), forecast


def test_an_amendment_wins_after_a_clock_has_jumped_and_a_placeholder_never_does(rig, model):
    rig.start_all(scorer=A_YEAR_AHEAD)
    rig.send("narratives", [{"id": "a", "text": ROLLED}])
    rig.wait(lambda: rig.count("records") == 1)
    rig.stop(rig.running("scorer")[0])
    rig.start("scorer")
    rig.send("narratives", [{"id": "a", "text": text} for text in (UPRIGHT, "__debezium_unavailable_value")])
    expected = model.score([UPRIGHT])["rollover_calibrated_prob"][0].as_py()
    assert counted(rig, 3) == pytest.approx((expected, expected), abs=0.02) and "s ahead" in rig.log()


def test_the_highest_version_counts_and_dates_are_read_as_in_training(rig, published):
    rig.configure(bundle=str(published))
    rig.start_all()
    newest = {"id": "a", "n0": ROLLED[:60], "n1": ROLLED[60:], "time": "03/04/2021", "rev": 2}
    rig.send("narratives", [newest, {"id": "a", "n0": UPRIGHT, "rev": "1"}])
    expected = calibrant.load(published).score([ROLLED])["rollover_calibrated_prob"][0].as_py()
    assert counted(rig, 2) == pytest.approx((expected, expected), abs=0.02)
    assert rig.values("calibrated")[0]["time"] == "2021-04-03T00:00:00Z"


def test_the_config_says_how_dates_are_read_and_a_dead_letter_names_its_key(model, published):
    def month(card, time, **settings):
        reader = NarrativeReader(card, Scorer(**settings))
        record = json.dumps({"id": "a", card.spec.columns.text[0]: ROLLED, "time": time}).encode()
        reports, _, problems = reader.read([record], JSON)
        return problems[0] if problems else reports.fields["time"][0].as_py().month

    assert month(calibrant.load(published).card, "03/04/2021", date_order="mdy") == 3
    assert month(model.card, 202107010830, time_format="%Y%m%d%H%M") == 7
    assert "Set [scorer] date_order to dmy or mdy" in month(model.card, "03/04/2021")


def test_a_published_narrative_is_joined_as_in_a_file(model, tmp_path):
    texts = synthetic_reports(20, 5)["text"].to_pylist()
    parts = {f"n{n}": [text[50 * n :][:50] for text in texts] for n in range(7)}
    source = FileSource(tiny.save(pa.table(parts), tmp_path / "a.csv"), text_columns=tuple(parts))
    reader = NarrativeReader(model.card, Scorer())
    assert (
        reader.read([value for _, value in narrative_records(source, model.card.spec, model.card.kept)], JSON)[0].texts
        == texts
    )


def test_labels_of_a_new_variable_are_kept_from_the_moment_that_its_bundle_is_announced(rig, encoder):
    variables = SCHEMA.variables | {"fast": Variable(kind="binary", column="speeding")}
    schema = Schema(columns=SCHEMA.columns, variables=variables)
    wider = tiny.write_bundle(rig.folder / "wider", encoder, rows=500, schema=schema)
    scorer, monitor = rig.start("scorer"), rig.start("monitor")
    rig.ready(monitor), rig.stop(rig.ready(scorer))
    rig.configure(bundle=str(wider))
    rig.ready(rig.start("scorer"))
    rig.send("labels", [{"id": "a", "rollover": True, "fast": False}])
    rig.wait(lambda: rig.count("label_records") == 1)
    rig.send("narratives", [{"id": "a", "text": ROLLED}])
    rig.wait(lambda: rig.count("records") == 1)
    assert rig.count("matched") == 2
