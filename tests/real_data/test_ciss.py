"""Real crash reports. Tests that any bundle would do for take a briefly trained `--fast` one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import calibrant
from calibrant.analysis.scoring import score_file
from calibrant.tables.source import FileSource
from calibrant_models.bundle import load_bundle
from calibrant_models.drift.store import Store
from calibrant_models.drift.windows import window, window_figures
from calibrant_models.encoders.encoder import embed
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import read_schema
from calibrant_models.training.train import Options, train
from tests.support.certainty import most_errors, near_certain
from tests.support.half import HalfOnCpu
from tests.support.rates import AMOUNT, Trial, summary, wild_points
from tests.support.tiny import brief_training, save
from tests.support.wordings import NON_NARRATIVES

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def ciss(data, tmp_path_factory):
    bundle, _ = train(
        read_schema(data / "ciss" / "schema.toml"), FileSource(data / "ciss" / "train.parquet"), Options("frozen")
    )
    bundle.save(path := tmp_path_factory.mktemp("ciss") / "bundle")
    return path


@pytest.fixture(scope="module")
def scored(ciss, data):
    score_file(calibrant.load(ciss), FileSource(data / "ciss" / "test.parquet"), path := ciss.with_name("2021.parquet"))
    return path


@pytest.fixture(scope="module")
def quick(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("quick") / "bundle"
    with brief_training():
        calibrant.train(data / "ciss" / "schema.toml", data / "ciss" / "train.parquet", path, fast=True)
    return path


@pytest.fixture(scope="module")
def trial(scored, data, tmp_path_factory):
    return Trial(scored, data / "ciss" / "test.parquet", tmp_path_factory.mktemp("trial"))


def labelled_test(data):
    schema = read_schema(data / "ciss" / "schema.toml")
    return read_labelled(ReportTable(FileSource(data / "ciss" / "test.parquet"), schema.columns), schema), schema


def alerts(cli, bundle, table):
    cli("drift", bundle, table, "--out", "alerts.jsonl")
    return list(map(json.loads, Path("alerts.jsonl").read_text().splitlines()))


def test_a_years_seasons_raise_warnings_and_no_error(ciss, data, cli):
    raised = [each for each in alerts(cli, ciss, data / "ciss" / "test.parquet") if each["state"] == "raised"]
    assert {each["severity"] for each in raised if each["variable"] == "snow_or_ice"} == {"warning"}


def test_the_frozen_bundle_reaches_its_bar(ciss, data, scored):
    table, test, schema, figures = pq.read_table(scored), *labelled_test(data), []
    for (name, variable), y in zip(schema.variables.items(), test.labels.T, strict=True):
        if variable.binary:
            p = table[f"{name}_calibrated_prob"].to_numpy()
            rows = (y >= 0) & ~np.isnan(p)
            figures.append((roc_auc_score(y[rows], p[rows]), calibrant.metrics.ece(p[rows], y[rows])))
    auc, ece = np.mean(figures, axis=0)
    assert auc >= 0.89 and ece <= 0.025 and load_bundle(ciss).figures["test"]["variables"]["collision"]["tpcr"] == 0


def test_few_later_reports_lose_their_score_and_the_rest_keep_their_promises(data, scored):
    table, test, schema = pq.read_table(scored).flatten(), *labelled_test(data)
    assert table["rollover_calibrated_prob"].null_count <= 0.002 * len(table)
    p = np.column_stack([table[name].to_numpy() for name in table.column_names if "_calibrated_prob" in name])
    ok = ~np.isnan(p[:, 0])
    _, promised, wrong = sum(
        near_certain(p[ok, s], y) for s, y in zip(schema.spans.values(), test.labels[ok].T, strict=True)
    )
    assert promised > 10 and wrong <= most_errors(promised)


def test_labels_make_rates_by_site_better_and_their_intervals_cover(trial):
    (alone, few, many), coverages, _ = zip(*(summary(trial.points(["site"], s)) for s in (0, 0.05, 0.2)), strict=True)
    assert few <= alone and many <= 0.85 * alone and all(0.86 <= each <= 0.95 for each in coverages)


def test_a_single_label_throws_no_point_far_from_the_truth(trial):
    single, wild, thrown = wild_points(trial)
    assert single > 10_000 and wild < single / 1000 and thrown == 0  # the scores themselves miss a snowstorm


@pytest.mark.parametrize("share", [0, 0.2])
def test_sums_of_a_heavy_tailed_amount_cover_by_site(trial, share):
    assert summary(trial.points(["site"], share, amount=AMOUNT, draws=3))[1] >= 0.85


def test_texts_that_are_no_narratives_get_no_confident_score_and_a_short_one_keeps_its_own(ciss):
    model = calibrant.load(ciss)
    encoded = model.network.encode([*NON_NARRATIVES, "see attached", "Pending police report.", "V1 struck a deer."])
    p, prevalence = model.bundle.probabilities(encoded.logits), model.bundle.probabilities(model.bundle.held_out.logits)
    assert ((p - prevalence.mean(axis=0))[:-1][encoded.ok[:-1]] <= 0.25).all()
    assert encoded.ok[-1] and p[-1, model.bundle.schema.spans["hit_animal"]] > 0.9


def test_an_emoji_a_broken_word_and_rich_text_change_no_score_or_evidence(quick):
    plain = ["V1 left the road and hit a deer", "V1 left the road and overturned.", "V1 stopped. It then hit a tree."]
    written = [
        plain[0] + "😱",
        plain[1].replace("over", "over-\n"),
        r"{\rtf1\ansi{\fonttbl\f0\fswiss Arial;}\f0 V1 stopped.\par It then hit a \b tree\b0 .}",
    ]
    found, expected = (calibrant.load(quick).explain(texts).flatten() for texts in (written, plain))
    for name, row in (("hit_animal", 0), ("rollover", 1), ("hit_tree", 2)):
        p = [table[f"{name}_calibrated_prob"][row].as_py() for table in (found, expected)]
        assert p[0] == pytest.approx(p[1], abs=1e-3) and p[0] > 0.5
    reader = calibrant.load(quick).network.reader
    for broken, whole in (("guard-rail", "guardrail"), ("two-way", "two-way"), ("culvert-overturned",) * 2):
        assert reader.normalise(broken.replace("-", "-\n")) == whole
    assert found["hit_tree_evidence"][2].as_py() == "It then hit a tree."


def test_the_demo_streams_each_report_once_with_the_scores_of_a_file(quick, data, tmp_path):
    test = data / "ciss" / "test.parquet"
    score_file(calibrant.load(quick), FileSource(test), scored := tmp_path / "scored.parquet")
    command = [sys.executable, "-m", "calibrant", "demo", "--bundle", quick, "--data", test, "--out", tmp_path / "demo"]
    assert "All 3,331 reports are in" in subprocess.check_output(command, text=True)
    streamed, filed = (pq.read_table(path).sort_by("id").flatten() for path in (tmp_path / "demo" / "parquet", scored))
    assert streamed.select(["id", "time", "site"]) == filed.select(["id", "time", "site"])
    errors = abs(
        np.array([streamed[n].to_numpy() - filed[n].to_numpy() for n in filed.column_names if "_calibrated_prob" in n])
    )
    assert errors.mean() <= 0.002 and np.quantile(errors, 0.999) <= 0.02
    state, rows = (
        Store(tmp_path / "demo" / "monitor.db", read_only=True),
        {row["id"]: row for row in streamed.to_pylist()},
    )
    for name in ("curve", "alcohol"):
        latest = pq.read_table(test, columns=["id", name]).drop_null()[-1000:]
        ece = calibrant.metrics.ece(
            [rows[id_][f"{name}_calibrated_prob"] for id_ in latest["id"].to_pylist()], latest[name]
        )
        assert window_figures(window(state, state.recall("bundle"), name, 1000)).ece == pytest.approx(ece, abs=1e-12)
    assert state.all("SELECT json FROM alerts WHERE signal != 'calibration'") == []


@pytest.mark.parametrize("recipe", ["ciss", "quick"])
def test_reduced_precision_stays_within_the_tolerance(recipe, request, data):
    ciss = request.getfixturevalue(recipe)
    reference, served = calibrant.load(ciss, backend="torch-cpu"), calibrant.load(ciss)
    ids = reference.network.reader.read(pq.read_table(data / "ciss" / "test.parquet")["text"].to_pylist()[::12]).ids
    for backend, rows in [(served.network.backend, ids), (HalfOnCpu(served.bundle.encoder), ids[:30])]:
        exact, found = (served.bundle.head.logits(embed(each, rows)) for each in (reference.network.backend, backend))
        errors = abs(served.bundle.probabilities(exact) - served.bundle.probabilities(found))[:, :14]
        assert errors.mean() <= 0.002 and np.quantile(errors, 0.999) <= 0.02


def test_the_published_file_scores_once_its_encoding_is_named(cli, quick, data, tmp_path):
    command = ["score", quick, data / "ciss" / "CRASH-2019-as-published.csv", "--out", "out.parquet"]
    columns = ["--id-column", "CASENUMBER", "--text-column", "SUMMARY"]
    assert "--encoding" in cli(*command, *columns, status=2).err
    assert cli(*command, *columns, "--encoding", "cp1252").err.count("Note:") == 1
    table = pq.read_table(tmp_path / "out.parquet")
    assert [len(table), *(table[name].null_count for name in ("time", "year", "site"))] == [2781] * 4


def test_another_kind_of_report_raises_a_score_alert_without_labels(cli, ciss, data, tmp_path):
    narratives = pq.read_table(data / "sgo" / "old-form.parquet", columns=["id", "text"])[:500]
    assert {alert["kind"] for alert in alerts(cli, ciss, save(narratives, tmp_path / "sgo.parquet"))} == {"scores"}
