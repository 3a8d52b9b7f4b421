"""Reports that are deleted, labels that are withdrawn or unusable, and alerts that follow them."""

import time
from itertools import islice

import numpy as np
import pytest
from scipy.special import expit, logit

from calibrant.demo.synthetic import SCHEMA
from calibrant_models.drift.alerts import folded
from calibrant_models.drift.labels import Label, LabelReader
from calibrant_models.drift.overview import overview
from calibrant_models.drift.recovery import recalibrate_from_state
from calibrant_models.drift.windows import window
from calibrant_models.errors import UserError
from calibrant_models.schema import Schema, Variable
from tests.support.scores import SETTINGS, Stream

READER = LabelReader(SCHEMA)


@pytest.fixture
def stream(model, tmp_path):
    return Stream(model.bundle, tmp_path / "monitor.db")


def delete(stream, ids):
    stream.score(ids, lambda p: p * np.nan, deleted=True)


def send(stream, records):
    readings = list(map(READER.read, records))
    stream.label(label for each in readings for label in each.labels)
    stream.monitor.observe_label_records(readings)


def test_a_deleted_report_and_its_labels_count_nowhere_until_a_later_version(stream, model, tmp_path):
    stream.score(ids := list(map(str, range(1500))), version=2)
    stream.label(Label(id_, "rollover", "yes" if int(id_) % 2 else "no") for id_ in ids[:900])
    delete(stream, ids[400:])
    seen = overview(stream.state, SETTINGS)
    assert [seen.counts[name] for name in ("reports", "deleted", "unscored", "unmatched")] == [400, 1100, 0, 0]
    assert (seen.measured[0].labels, seen.measured[0].coverage, len(stream.window().pairs)) == (400, 1, 400)
    assert recalibrate_from_state(model.bundle, tmp_path / "monitor.db", "start").comparisons["rollover"].n == 400
    assert ("unscored",) not in stream.alerts("signal")
    stream.score(["400"], version=1)
    stream.score(["401"], version=2)
    stream.score(["402"], lambda p: p * np.nan, version=3, placeholder=True)
    assert [stream.state.count(name) for name in ("reports", "deleted", "unscored")] == [402, 1098, 1]
    assert [pair.id for pair in stream.window().pairs[400:]] == ["401"]
    stream.monitor.forget(time.time() + 91 * 86_400)
    assert stream.state.count("labels_expired") == 0 == stream.state.one("SELECT count(*) FROM labels")


@pytest.mark.parametrize(
    ("later", "stays"),
    [
        ({"rollover": None}, False),
        ({"rollover": "unknown"}, False),
        ({"rollover": True, "weight": 0}, False),
        ({"variable": "rollover", "answer": None, "correct": None}, False),
        ({"variable": "rollover", "answer": "yes", "correct": "unknown"}, False),
        ({"variable": "rollover", "answer": "yes", "correct": ""}, False),
        ({"variable": "rollover", "answer": "yes", "correct": 1, "chance": 7}, True),
        ({"speeding": None}, True),
        ({"rollover": "maybe"}, True),
        ({"rollover": "__debezium_unavailable_value"}, True),
        ({"rollover": "", "review_weight": 3}, True),
        ({"rollover": False, "review_weight": 0, "weight": 0}, True),
    ],
)
def test_what_withdraws_a_label(stream, later, stays):
    stream.score("ab")
    send(stream, [{"id": "a", "rollover": True}])
    send(stream, [{"id": "a", **later}, {"id": "b", "rollover": True}, {"id": "b", **later}])
    assert [pair.value for pair in stream.window().pairs] == ["yes"] * 2 * stays
    assert [each.labels for each in overview(stream.state, SETTINGS).measured] == [2] * stays


@pytest.mark.parametrize("how", ["withdrawn", "corrected", "deleted"])
def test_an_alert_ends_with_the_wrong_labels_that_raised_it_and_not_with_one_of_them(stream, how):
    stream.label(stream.labelled(1500))
    true = stream.labelled(300)
    stream.label(label._replace(value="yes") for label in true)
    for part, states in ((true[:1], ["raised"]), (true[1:], ["raised", "cleared"])):
        if how == "deleted":
            delete(stream, [label.id for label in part])
        else:
            stream.label(label._replace(value=None) if how == "withdrawn" else label for label in part)
        assert [state for (state,) in stream.alerts("state")] == states
    stream.label(stream.labelled(2000))
    assert len(stream.alerts("state")) == 2


def test_an_alert_whose_labels_were_only_forgotten_stays_open(stream):
    stream.label(label._replace(value="yes") for label in stream.labelled(300))
    stream.monitor.forget(time.time() + 91 * 86_400)
    stream.label(later := stream.labelled(3))
    stream.label([later[0], later[1]._replace(value=None)])
    assert stream.alerts("state") == [("raised",)]


def test_withdrawn_labels_leave_no_evidence_for_a_later_alarm(stream):
    for id_ in map(str, range(60)):
        stream.score([id_], lambda p: np.full_like(p, 0.01))
        stream.label([Label(id_, "rollover", "yes")])
        stream.label([Label(id_, "rollover", None)])
    assert stream.alerts("state") == []


def test_a_class_that_the_bundle_lacks_is_a_wrong_answer_that_is_named_and_spoils_no_other_field(
    stream, model, tmp_path
):
    p = stream.score(ids := list(map(str, range(1900))))
    rolled = stream.rng.uniform(size=1900) < p[:, 0]
    send(stream, [{"id": i, "rollover": bool(y), "collision": "a_new_code"} for i, y in zip(ids, rolled, strict=True)])
    seen = overview(stream.state, SETTINGS)
    assert {v.name: v.health for v in seen.variables if v.measured} == {"rollover": "healthy", "collision": "drifting"}
    assert not stream.window("collision").hit.any() and stream.state.count("bad_labels") == 1900
    assert [(e.raised["kind"], e.severity, "'a_new_code'" in e.raised["message"]) for e in seen.open] == [
        ("calibration", "error", True),
        ("labels", "error", True),
    ]
    assert seen.open[0].raised["unknown_class"] == "a_new_code"
    update = recalibrate_from_state(model.bundle, tmp_path / "monitor.db", "start")
    assert "1,900 labels of collision name a class that the bundle lacks" in " ".join(update.notes)


def test_unusable_labels_alert_by_their_share_and_never_quote_a_narrative(stream):
    good, bad = {"id": "a", "rollover": True}, {"id": "a", "collision": "John Roe left the road. " * 4}
    send(stream, [bad, *[good] * 99] * 60)
    assert stream.alerts("state") == []
    send(stream, [bad, *[good] * 3] * 100 + [good] * 1000)
    assert stream.alerts("signal", "state", "severity") == [
        ("labels", "raised", "warning"),
        ("labels", "cleared", "info"),
    ]
    assert "Roe" not in str(stream.alerts("message")) and "'collision'" in stream.alerts("message")[0][0]


@pytest.mark.parametrize("mend", [{"collision": "angle"}, {"collision": None}])
def test_an_alert_for_unusable_labels_clears_once_they_are_put_right(stream, mend):
    for id_ in range(300):  # a sound label of another variable mends nothing
        send(stream, [{"id": id_, "collision": "a_new_code"}, {"id": id_, "rollover": True}])
    send(stream, [{"id": id_, **mend} for id_ in range(280)])
    assert stream.alerts("state") == [("raised",)]
    send(stream, [*({"id": id_, **mend} for id_ in range(280, 300)), {"id": 0, "rollover": "maybe"}])
    assert stream.alerts("state") == [("raised",), ("cleared",)]


def test_deleted_reports_leave_the_window_of_scores(stream):
    stream.score(ids := list(map(str, range(400))), lambda p: p * np.nan)
    delete(stream, ids[5:])
    stream.labelled(600)
    assert stream.alerts("signal") == []
    stream.score([f"empty{row}" for row in range(400)], lambda p: p * np.nan)
    assert stream.alerts("signal") == [("unscored",)]


@pytest.mark.parametrize("variable", ["rollover", "collision"])
def test_corrections_that_leave_a_window_far_off_show_though_they_raise_no_alert(stream, variable):
    p = stream.score(ids := list(map(str, range(600))))
    span, outcomes = SCHEMA.spans[variable], SCHEMA.variables[variable].outcomes
    chances = np.column_stack([1 - p[:, 0], p[:, 0]]) if variable == "rollover" else p[:, span]
    stream.label(
        Label(i, variable, outcomes[stream.rng.choice(len(q), p=q / q.sum())])
        for i, q in zip(ids, chances, strict=True)
    )
    for health in ("healthy", "far off"):
        assert [each.health for each in overview(stream.state, SETTINGS).variables if each.measured] == [health]
        stream.label(Label(id_, variable, "yes") for id_ in ids)
    assert stream.alerts("state") == []


def test_a_bundle_without_versions_amends_what_one_with_versions_scored(stream):
    stream.score("abc", version=3)
    stream.score("b", lambda p: p * np.nan, deleted=True, versioned=False)
    later = stream.score("ab", versioned=False)
    stream.score("c", lambda p: p * np.nan, weights=np.array([5.0]), placeholder=True, versioned=False)
    a, b, c = sorted(stream.state.reports(list("abc")))
    assert [a.p, b.p] == [row.tobytes() for row in later] and c.p and c.weight == 5


def test_a_label_is_read_by_the_newest_bundle_that_understands_it():
    newer = Schema(variables={"collision": Variable(kind="choice", classes=("angle", "new"), codes={"14": "new"})})
    records = [{"id": 1, "collision": cell, "rollover": 1} for cell in (14, "head_on")]
    found = [LabelReader(newer, SCHEMA).read(record) for record in records]
    assert [([label.value for label in each.labels], each.problems) for each in found] == [
        (["new", "yes"], []),
        (["head_on", "yes"], []),
    ]


def with_rate(stream, rows, forecast, rate):
    ids = [f"r{stream.clock + row}" for row in range(rows)]
    stream.score(ids, lambda p: np.column_stack([np.full(len(p), forecast), p[:, 1:]]))
    stream.label(Label(id_, "rollover", "yes" if stream.rng.random() < rate else "no") for id_ in ids)
    return [alert.content["severity"] for alert in stream.state.alerts() if alert.signal == "calibration"]


def test_severity_follows_the_size_of_the_error_and_rises_with_it(model):
    wobble, broken = Stream(model.bundle), Stream(model.bundle)
    assert with_rate(wobble, 1000, 0.002, 0.002) == with_rate(broken, 1000, 0.002, 0.002) == []
    assert with_rate(wobble, 3000, 0.002, 0.03) == ["warning"]
    assert with_rate(wobble, 40, 0.002, 0.27) == with_rate(wobble, 500, 0.002, 0.03) == ["warning"]  # a snowstorm
    assert with_rate(broken, 300, 0.002, 0.27) == with_rate(wobble, 1000, 0.002, 0.27) == ["warning", "error"]
    [(sent, parts)] = folded([alert for alert in broken.state.alerts() if alert.signal == "calibration"])
    assert (
        len(folded(parts, tried=lambda _: True)) == 2 and parts[1].content["message"][-80:] in sent.content["message"]
    )
    assert (sent.id, sent.content["severity"], len(parts)) == (parts[0].id, "error", 2)
    [episode] = [each for each in overview(wobble.state, SETTINGS).open if each.raised["kind"] == "calibration"]
    assert episode.severity == "error" and overview(wobble.state, SETTINGS).open[0] == episode


def test_a_burst_of_dead_letters_is_a_warning_and_a_flood_an_error(stream):
    stream.score("a")
    stream.monitor.observe_dead_letters("0", range(60), [0] * 30 + [time.time()] * 30)
    assert stream.alerts("severity") == [("warning",)] and overview(stream.state, SETTINGS).unscored_in_a_row == 30
    stream.monitor.observe_dead_letters("0", range(60, 300))
    assert stream.alerts("severity") == [("error",)]


def test_recalibrating_is_advised_from_the_label_at_which_it_runs(stream, model, tmp_path):
    labels = (label._replace(value="yes") for label in stream.labelled(300))
    while not stream.alerts("state"):
        stream.label([next(labels)])
    stream.label(islice(labels, overview(stream.state, SETTINGS).variables[0].labels_awaited - 1))
    with pytest.raises(UserError, match="needs 50 labels"):
        recalibrate_from_state(model.bundle, tmp_path / "monitor.db", None)
    stream.label([next(labels)])
    assert recalibrate_from_state(model.bundle, tmp_path / "monitor.db", None).better
    assert overview(stream.state, SETTINGS).variables[0].labels_awaited == 0


def test_after_a_swap_only_what_changed_is_a_fix_and_late_labels_judge_it(stream, model, tmp_path):
    def truths(p, ids, **sent):
        drawn = stream.rng.uniform(size=(len(ids), 2)) < expit(logit(p[:, :2]) + 2)
        pairs = ((i, n, y) for i, own in zip(ids, drawn, strict=True) for n, y in zip(names, own, strict=True))
        stream.label(Label(id_, name, "yes" if y else "no", **sent) for id_, name, y in pairs)

    def states():
        return [(v.health, v.labels_awaited) for v in overview(stream.state, SETTINGS).variables[:2]]

    names = ("rollover", "speeding")
    stream.monitor.observe_bundle(old := stream.card, 0)
    p = stream.score(ids := list(map(str, range(4100))))
    truths(p[:3000], ids[:3000])
    fitted = recalibrate_from_state(model.bundle, tmp_path / "monitor.db", None).bundle.card()
    new = old.model_copy(update={"bundle": "new", "maps": old.maps | {"rollover": fitted.maps["rollover"]}})
    stream.monitor.observe_bundle(new, swapped := time.time())
    assert states() == [("fix in place", 1000), ("drifting", 0)]
    truths(p[3000:3100], ids[3000:3100], sent=swapped - 1)  # as when the file is built again
    truths(p[3100:3500], ids[3100:3500])
    assert states() == [("fix in place", 600), ("drifting", 0)]
    late = window(stream.state, "new", "rollover", 1000)
    assert late.forecast.mean() == pytest.approx(expit(logit(p[3100:3500, 0]) + 2).mean(), abs=0.03)
    truths(p[3500:], ids[3500:])
    assert sorted(stream.alerts("variable", "state")) == [
        ("rollover", "cleared"),
        ("rollover", "raised"),
        ("speeding", "raised"),
    ]
