import asyncio
import json
import sqlite3
import time

import numpy as np
import pytest
from scipy.special import expit, logit

from calibrant import metrics
from calibrant_models.drift.alerts import folded
from calibrant_models.drift.detectors import CalibrationDetector, Forecasts
from calibrant_models.drift.labels import Label
from calibrant_models.drift.monitor import DAY_S, Monitor
from calibrant_models.drift.overview import overview
from calibrant_models.drift.recovery import recalibrate_from_state
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.shifts import shifts
from calibrant_models.drift.store import Store
from calibrant_models.drift.windows import window_figures
from calibrant_models.errors import UserError
from calibrant_models.evaluation.figures import measure
from calibrant_models.policy import Policy, Rule
from calibrant_stream.monitor.state_file import StateFile
from tests.support.scores import SETTINGS, Stream


@pytest.fixture
def stream(model):
    return Stream(model.bundle)


def test_labels_may_come_first_twice_or_corrected_and_count_once(stream):
    stream.label([Label("a", "rollover", "yes"), Label("a", "rollover", "yes"), Label("lost", "speeding", "no")])
    p = stream.score("ab")[:, 0]
    stream.label([Label("b", "rollover", "yes"), Label("b", "rollover", "no"), Label("a", "rollover", "yes")])
    seen = overview(stream.state, SETTINGS)
    [track] = seen.measured
    assert (track.labels, track.coverage, seen.counts["unmatched"]) == (2, 1, 1)
    assert track.figures.ece == pytest.approx(metrics.ece(p, [1, 0]))
    assert track.figures.brier == pytest.approx(metrics.brier(p, [1, 0]))


def test_an_amended_report_counts_as_its_later_self(stream):
    stream.score("a")
    stream.label([Label("a", "rollover", "no")])
    later = stream.score("aa")[1, 0]
    stream.clock = -1
    stream.score("a")  # an older one, overtaken on its way
    assert stream.window().forecast.tolist() == [later] and window_figures(stream.window()).auc is None
    assert (stream.state.count("records"), stream.state.count("reports"), stream.state.count("matched")) == (4, 1, 1)
    stream.clock = 99
    stream.score("a", lambda p: p * np.nan)
    assert not stream.window().pairs


def test_feedback_is_a_binary_label_for_the_answer_that_was_shown(stream):
    p = stream.score("abc")
    stream.label(
        [
            Label("a", "collision", "head_on", False),
            Label("b", "collision", "angle", True),
            Label("c", "collision", "angle"),
        ]
    )
    stream.label(
        [
            Label("a", "rollover", "no", False),
            Label("b", "rollover", "yes", False),
            Label("c", "rollover", "yes", None, 0),
        ]
    )
    judged = stream.window("collision")
    assert judged.forecast.tolist() == [p[0, 6], p[1, 5], p[2, 3:7].max()]
    assert judged.hit.tolist() == [0, 1, p[2, 3:7].argmax() == 2] and stream.window().hit.tolist() == [1, 0]


@pytest.mark.parametrize("batch", [7, 100_000])
def test_an_alert_is_raised_once_and_clears_whatever_the_batches(model, batch):
    def run(size):
        stream = Stream(model.bundle)
        labels = [*stream.labelled(2000), *stream.labelled(1500, shift=1.5), *stream.labelled(2000)]
        for start in range(0, len(labels), size):
            stream.label(labels[start : start + size])
        return stream.alerts("state", "labels", "id", "message")

    raised, cleared = alerts = run(batch)
    assert (raised[0], cleared[0]) == ("raised", "cleared") and 2000 < raised[1] < 2300 and 3800 < cleared[1] <= 4600
    assert "rollover is no longer calibrated" in raised[3] and alerts == run(500)


def test_corrections_change_the_window_and_not_the_test(stream):
    labels = stream.labelled(1000)
    stream.label([*labels, *(label._replace(value="yes") for label in labels)])
    assert window_figures(stream.window()).observed_rate == 1 and stream.alerts("state") == []


def test_a_weighted_sample_that_favours_an_outcome_raises_no_alert(model):
    card = model.card.model_copy(update={"reference": model.card.reference.model_copy(update={"large_weight": 8.0})})
    stream, rng = Stream(model.bundle, card=card), np.random.default_rng(1)
    y = rng.uniform(size=30_000) < 0.1
    y = y[y | (rng.uniform(size=len(y)) < 1 / 8)]
    stream.score(
        list(map(str, range(len(y)))), lambda p: np.column_stack([np.full(len(p), 0.1), p[:, 1:]]), np.where(y, 1.0, 8)
    )
    stream.label(Label(str(row), "rollover", "yes" if hit else "no") for row, hit in enumerate(y))
    assert ("calibration",) not in stream.alerts("kind") and window_figures(stream.window()).ece < 0.02


def test_a_significant_but_tiny_move_of_the_scores_is_no_alert(model):
    crowded = np.tile(np.linspace(0.001, 0.003, 100)[:, None], model.bundle.schema.width)
    card = model.card.model_copy(update={"reference": model.card.reference.model_copy(update={"quantiles": crowded})})
    assert not any(shift.alarming for shift in shifts(card, np.repeat(crowded, 2000, axis=0) + 0.006, SETTINGS))


def test_moved_scores_actions_and_empty_texts_each_raise_and_clear_their_own_alert(model):
    def moved(p):
        p[:, 0], p[::3] = 0.97, np.nan
        return p

    policy = Policy({"rollover": Rule(false_positive_cost=1, false_negative_cost=1)})
    stream = Stream(model.bundle, card=model.bundle.card(policy))
    for step, change in enumerate([None, None, moved, moved, None]):
        stream.score([f"{step}-{row}" for row in range(500)], change)
    expected = [("unscored", None), ("distribution", "rollover"), ("actions", "rollover")]
    assert stream.alerts("signal", "variable", "state", "records") == [
        (*each, *when) for when in [("raised", 1500), ("cleared", 2500)] for each in expected
    ]
    assert 1 < json.loads(stream.state.one("SELECT json FROM alerts WHERE signal = 'distribution'"))["psi"] < 30


def test_dead_letters_alert_by_their_share_of_the_input_not_their_number(stream):
    stream.monitor.observe_dead_letters("0", range(0, 100_000, 100))
    assert stream.alerts("state") == []
    stream.monitor.observe_dead_letters("0", range(100_000, 101_000, 4))
    stream.score([str(row) for row in range(1000)])
    assert stream.alerts("signal", "state") == [("dead_letters", "raised"), ("dead_letters", "cleared")]


def test_retention_is_bounded_by_count_and_age_and_lost_labels_are_counted(stream):
    stream.label([*stream.labelled(300), Label("lost", "rollover", "yes")])
    stream.monitor.record_history()

    def left():
        return [stream.state.one(f"SELECT count(*) FROM {table}") for table in ("reports", "labels", "history")]

    Monitor(stream.state, SETTINGS).forget(time.time() + 60 * DAY_S)
    assert left() == [300, 301, 1]
    Monitor(stream.state, MonitorSettings(max_reports=100)).forget(time.time())
    assert left() == [100, 101, 1]
    Monitor(stream.state, SETTINGS).forget(time.time() + 91 * DAY_S)
    assert left() == [0, 0, 0] and stream.state.count("labels_expired") == 1


def test_recovery_uses_only_the_labels_since_the_alert(model, tmp_path):
    stream = Stream(model.bundle, path := tmp_path / "monitor.db")
    stream.label(stream.labelled(3000))
    with pytest.raises(UserError, match="no open calibration alert"):
        recalibrate_from_state(model.bundle, path, None)
    stream.label(stream.labelled(1000, shift=2))
    [(at,)] = stream.alerts("labels")
    comparison = recalibrate_from_state(model.bundle, path, None).comparisons["rollover"]
    assert (comparison.n, comparison.adopted) == (4000 - at, True)
    assert recalibrate_from_state(model.bundle, path, "start").comparisons["rollover"].n == 4000


def test_a_file_that_is_not_this_format_is_refused(tmp_path):
    Store(path := tmp_path / "monitor.db").db.execute("PRAGMA user_version = 4")
    with pytest.raises(UserError, match="format version 4"):
        Store(path)
    (tmp_path / "notes.db").write_text("not a database at all, but long enough to have a header")
    with pytest.raises(UserError, match=r"notes\.db"):
        Store(tmp_path / "notes.db")


def classed(stream, rows, rates):
    """Labels of `injury` drawn at these rates, for reports that were all forecast at 55%, 28.5% and 16.5%."""
    ids = [f"r{stream.clock + row}" for row in range(rows)]
    stream.score(ids, lambda p: np.column_stack([p[:, :7], np.tile([0.55, 0.285, 0.165], (len(p), 1))]))
    drawn = stream.rng.choice(["uninjured", "minor", "serious"], rows, p=rates)
    return [Label(id_, "injury", str(name)) for id_, name in zip(ids, drawn, strict=True)]


def calibration_alerts(stream):
    return [alert.content for alert, _ in folded(stream.state.alerts()) if alert.signal == "calibration"]


def test_a_class_below_the_top_is_watched_and_named(stream):
    stream.label(classed(stream, 20_000, [0.55, 0.285, 0.165]))
    assert calibration_alerts(stream) == []
    stream.label(classed(stream, 600, [0.55, 0.085, 0.365]))
    stream.label(classed(stream, 2000, [0.55, 0.285, 0.165]))
    raised, cleared = calibration_alerts(stream)
    assert raised["labels"] < 20_600 and raised["class"] in ("minor", "serious") and cleared["state"] == "cleared"
    assert f"{raised['class']} was forecast at" in raised["message"]


def test_a_rare_outcome_that_doubles_where_the_model_rules_it_out_is_found_within_600_labels():
    delays = []
    for rng in map(np.random.default_rng, range(21)):
        p = np.where(rng.random((3000, 1)) < 0.03, 0.97, 0.001)
        hit, ones = (rng.random(p.shape) < p + 0.03).astype(float), np.ones(len(p))
        delays.append(CalibrationDetector(threshold=1.6e6).update(Forecasts(p, hit, ones, ones)) or np.inf)
    assert np.median(delays) <= 600


def test_honest_feedback_on_one_answer_raises_no_alert_on_the_other_classes(stream):
    truths = classed(stream, 5000, [0.55, 0.285, 0.165])
    stream.label(label._replace(value="serious", correct=label.value == "serious") for label in truths)
    assert calibration_alerts(stream) == []


@pytest.mark.parametrize(
    ("later", "stored"),
    [
        ([("head_on", False)], ("angle", None)),
        ([("angle", True), ("head_on", False)], ("angle", None)),
        ([("angle", False)], ("angle", 0)),
        ([("rear_end", True), ("head_on", False)], ("rear_end", 1)),
    ],
)
def test_feedback_replaces_a_known_class_only_if_it_contradicts_it(stream, later, stored):
    stream.score("a")
    stream.label([Label("a", "collision", "angle"), *(Label("a", "collision", *each) for each in later)])
    assert stream.state.all("SELECT value, correct FROM labels") == [stored]


def test_amending_one_report_evicts_no_other(stream):
    stream.score([str(row) for row in range(100)])
    for _ in range(300):
        stream.score(["99"])
    Monitor(stream.state, MonitorSettings(max_reports=100)).forget(time.time())
    assert stream.state.one("SELECT count(*) FROM reports") == 100


def test_amendments_rank_by_version_then_time_and_a_placeholder_is_below_all(stream):
    stream.score("a", lambda p: p * np.nan, version=9, placeholder=True)
    [kept] = stream.score("a", version=2)[:, 0]
    stream.label([Label("a", "rollover", "no")])
    stream.score("a", version=1)
    stream.score("a")
    stream.score("a", lambda p: p * np.nan, version=3, placeholder=True)
    assert stream.window().forecast.tolist() == [kept]


def test_a_score_stamped_in_the_future_gives_way_to_the_next(stream):
    stream.clock = int((time.time() + 365 * DAY_S) * 1e6)
    stream.score("a")
    stream.clock = int(time.time() * 1e6)
    [later] = stream.score("a")[:, 0]
    stream.label([Label("a", "rollover", "no")])
    assert stream.window().forecast.tolist() == [later]


def test_each_variable_is_recalibrated_from_its_own_alert(model, tmp_path):
    stream = Stream(model.bundle, path := tmp_path / "monitor.db")
    for rows, shifts_ in ((2500, (2, 0)), (800, (2, 2))):
        p = stream.score(ids := [f"r{stream.clock + row}" for row in range(rows)])
        truths = stream.rng.uniform(size=(rows, 2)) < expit(logit(p[:, :2]) + shifts_)
        stream.label(
            Label(id_, name, "yes" if true else "no")
            for id_, pair in zip(ids, truths, strict=True)
            for name, true in zip(("rollover", "speeding"), pair, strict=True)
        )
    update = recalibrate_from_state(model.bundle, path, None)
    assert {name: 3300 - c.n for name, c in update.comparisons.items()} == dict(stream.alerts("variable", "labels"))
    z = model.bundle.held_out.logits
    truth = expit(logit(model.bundle.probabilities(z)[:, :2]) + 2)
    assert update.bundle.probabilities(z)[:, :2].mean(axis=0) == pytest.approx(truth.mean(axis=0), abs=0.04)


def health(stream):
    found = next(each for each in overview(stream.state, SETTINGS).variables if each.name == "rollover")
    return found.health, found.labels_awaited


def test_a_variable_goes_from_too_few_labels_through_drift_and_its_fix_to_healthy(stream):
    stream.monitor.observe_bundle(stream.card, 1)
    stream.label(stream.labelled(30))
    assert health(stream) == ("too few labels", 0)
    stream.label(stream.labelled(1000))
    assert health(stream) == ("healthy", 0)
    stream.label(stream.labelled(1000, shift=3))
    assert health(stream) == ("drifting", 0)
    stream.card = stream.card.model_copy(update={"bundle": "fixed", "model": "another"})
    stream.monitor.observe_bundle(stream.card, time.time())
    stream.label(stream.labelled(360))
    assert health(stream) == ("fix in place", 640)
    stream.label(stream.labelled(640))
    [episode] = overview(stream.state, SETTINGS).episodes
    assert health(stream) == ("healthy", 0) and episode.cleared and [swap.bundle for swap in episode.swaps] == ["fixed"]


def test_scoring_the_same_reports_again_moves_their_labels_and_keeps_the_alert(stream):
    stream.label(labels := stream.labelled(1500, shift=3))
    stream.card = stream.card.model_copy(update={"bundle": "other"})
    stream.monitor.observe_bundle(stream.card, time.time())
    stream.score([label.id for label in labels])
    seen = overview(stream.state, SETTINGS)
    [measured], [episode] = seen.measured, seen.open
    assert (measured.bundle, measured.labels, measured.figures.window, health(stream)[0]) == (
        "other",
        1500,
        1000,
        "drifting",
    )
    assert f"{measured.figures.ece:.3f}" in episode.size_now


def test_auc_and_brier_of_a_choice_variable_are_those_of_the_report(stream):
    classes = stream.card.spec.variables["collision"].classes
    p, y = stream.score(ids := list(map(str, range(301))))[:300, 3:7], stream.rng.integers(0, 4, 300)
    stream.label(
        [*map(Label, ids, ["collision"] * 300, np.take(classes, y).tolist()), Label("300", "collision", "angle", True)]
    )
    found, reported = window_figures(stream.window("collision")), measure(p, y, np.ones(300))
    assert (found.auc, found.brier) == pytest.approx((reported.auc, reported.brier))


def test_unscored_reports_are_counted_apart_and_follow_their_amendments(stream):
    stream.score("abc", lambda p: p * np.nan)
    stream.score("ad")
    assert (stream.state.count("reports"), stream.state.count("unscored")) == (4, 2)


def test_a_gap_is_alerted_once_and_clears_after_a_day(stream):
    for _ in range(2):
        stream.monitor.inputs.observe_gap("id", "Lost.", {})
        stream.monitor.forget(time.time())
    assert stream.alerts("kind", "state") == [("gap", "raised")]
    stream.monitor.forget(time.time() + DAY_S)
    assert stream.alerts("kind", "state") == [("gap", "raised"), ("gap", "cleared")]


def test_a_file_that_was_made_and_never_written_is_a_new_one(tmp_path):
    sqlite3.connect(path := tmp_path / "monitor.db").execute("PRAGMA journal_mode = WAL")

    async def opened():
        async with StateFile(path).open() as store:
            return store.count("records")

    assert path.stat().st_size and asyncio.run(opened()) == 0
