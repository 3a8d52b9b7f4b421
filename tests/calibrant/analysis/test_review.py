import csv
import tomllib

import numpy as np
import pyarrow as pa
import pytest

from calibrant.analysis.drafting import draft
from calibrant.analysis.review.choice import Criterion, choose
from calibrant.analysis.review.sheet import AUDIT, Request, review_sheet
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.schema import Schema, Text
from calibrant_models.training.train import Options, train
from tests.support.tiny import save

POOL = synthetic_reports(3000, 21)
TRUTH = {row["id"]: row for row in POOL.to_pylist()}


@pytest.fixture
def pool(tmp_path):
    return save(POOL.select(["id", "text", "time", "site"]), tmp_path / "pool.csv")


def test_a_sheet_holds_a_weighted_audit_and_reports_that_the_model_is_unsure_of(model, pool, tmp_path):
    sheet = review_sheet(model.bundle, FileSource(pool), Request(200, 0.25))
    rows = sheet.to_pylist()
    assert len({row["id"] for row in rows}) == 200 and {row[name] for row in rows for name in SCHEMA.variables} == {
        None
    }
    assert [row["review_weight"] for row in rows if row["review_reason"] == AUDIT] == [60] * 50
    assert sum(row["review_weight"] for row in rows) == 3000
    unsure = model.score([row["text"] for row in rows if row["review_reason"] == "uncertain speeding"])
    assert len(unsure) > 15 and abs(unsure["speeding_calibrated_prob"].to_numpy() - 0.5).max() < 0.15
    second = review_sheet(
        model.bundle, FileSource(pool), Request(200, 0.25, [FileSource(save(sheet, tmp_path / "1.csv"))])
    )
    assert not set(second["id"].to_pylist()) & {row["id"] for row in rows}


def test_near_copies_are_passed_over_while_there_are_others():
    embeddings = np.eye(4, dtype=np.float32)[[0, 0, 0, 0, 1, 1, 2, *[3] * 45]]
    criteria = [Criterion("a", -np.arange(52.0))]
    first, second = choose(criteria, embeddings, np.arange(52), 2)
    assert first == 0 and embeddings[first] @ embeddings[second] == 0
    assert len(choose(criteria * 30, embeddings, np.arange(52), 99)) == 52


def test_a_filled_sheet_trains_and_recalibrates_without_its_chosen_rows_biasing_either(
    cli, bundle, encoder, pool, tmp_path
):
    cli("review", bundle, pool, "--budget", 1500, "--audit", 0.5, "--out", "sheet.csv")
    assert "may hold someone's labels" in cli("review", bundle, pool, "--budget", 5, "--out", "sheet.csv", status=2).err
    with (tmp_path / "sheet.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [row | {name: str(TRUTH[row["id"]][name]) for name in SCHEMA.variables} for row in csv.DictReader(file)]
    # The worst bias there could be: every chosen row is said to be icy.
    rows = [row | ({} if row["review_reason"] == AUDIT else {"icy_road": "yes"}) for row in rows]
    filled = save(pa.Table.from_pylist(rows), tmp_path / "filled.xlsx")
    trained, evaluation = train(SCHEMA, FileSource(filled), Options("frozen", str(encoder)))
    assert evaluation.variables["icy_road"].observed_rate < 0.2
    assert trained.calibrations["icy_road"].rows == 750 - evaluation.rows
    assert trained.probabilities(trained.held_out.logits)[:, 2].mean() == pytest.approx(0.12, abs=0.04)
    [line] = [
        line for line in cli("recalibrate", bundle, filled, "--out", "new").out.splitlines() if "icy_road" in line
    ]
    assert line.split()[1] == "old" and 740 < int(line.split()[2]) <= 750  # a few texts are in its training table too


def test_without_a_bundle_it_starts_from_descriptions_and_keywords(encoder, pool):
    variables = Schema.model_validate(tomllib.loads(draft.template("road-crash"))).variables
    assert len(variables) == 10
    assert all(
        {word.isascii() for word in each.keywords} == {True, False} and not each.description.isascii()
        for each in variables.values()
    )
    schema = Schema(text=Text(encoder=str(encoder)), variables=variables)
    texts = [
        r["text"]
        for r in review_sheet(schema, FileSource(pool), Request(100, 0)).to_pylist()
        if r["review_reason"] == "may be road_conditions"
    ]
    assert len(texts) == 10 and all("icy" in text for text in texts)
