"""The page in a real browser, against a running service."""

import random
import re
import shlex
import subprocess
import sys
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
from playwright.sync_api import expect

from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from calibrant_models.drift.monitor import Monitor
from calibrant_models.drift.store import Store
from calibrant_models.schema import Schema, Variable
from tests.support import tiny
from tests.support.faults import paused
from tests.support.rig import labels, narrative, reports

HOSTILE = "<img src=x onerror=alert(1)>転倒"
IMPATIENT = "import calibrant.reports.dashboard as d; d.BEHIND_AFTER_S = d.IDLE_AFTER_S = 4"
expect.set_options(timeout=60_000)


def open_dashboard(rig, page):
    page.goto(rig.url(rig.running("monitor")[0]))
    return page.locator("#state")


def row(page, variable):
    return page.locator("#windows tr", has_text=variable)


def test_the_first_line_tells_idle_from_behind_stopped_and_unreachable(rig, page):
    rig.configure(kafka={"session_timeout_s": 20})
    rig.start_all(monitor=IMPATIENT)
    state, scorer = open_dashboard(rig, page), rig.running("scorer")[0]
    expect(state).to_have_text("Idle: no report is waiting")
    with paused(scorer):
        rig.send("narratives", map(narrative, reports(200, 1)))
        expect(state).to_contain_text("The scorer is behind by 200 offsets")
    expect(state).to_have_text("Scoring")

    rig.stop(scorer)
    rig.send("narratives", map(narrative, reports(1500)))
    expect(state).to_have_text(re.compile(r"The scorer is stopped since [\d: -]+ UTC$"))
    expect(page.locator("#scorer b")).to_have_text("1,500")
    expect(page.locator("#sink b")).to_have_text("0")
    assert "stopped" in page.title()

    rig.broker.stop()
    try:
        expect(state).to_contain_text("Kafka unreachable since")
        assert page.locator("#roles b").all_inner_texts() == ["–"] * 3
    finally:
        rig.broker.start()
    expect(page.locator("#sink span")).to_have_text("running")
    assert all("offsets" in tile for tile in page.locator("#roles div").all_inner_texts())
    rig.running("monitor")[0].kill()
    expect(state).to_have_text("The monitor is not answering")
    assert page.locator("#roles span").all_inner_texts() == ["unknown"] * 3 and not page.locator("#roles .good").count()


def test_scoring_shows_only_while_something_is_scored_and_reports_without_scores_are_not_green(rig, page):
    rig.configure(kafka={"session_timeout_s": 60})
    rig.start_all()
    state = open_dashboard(rig, page)
    rig.send("narratives", [{"id": id_, "text": "See attached."} for id_ in "abc"])
    expect(state).to_have_text("Idle: no report is waiting. No report has got a score")
    expect(state).to_have_class("banner warn")
    rig.running("scorer")[0].kill()
    rig.send("narratives", map(narrative, reports(50)))
    expect(state).to_contain_text("Reports are waiting, and none is being scored")
    expect(page.locator("#scorer span")).to_have_text("running")  # as far as its group knows


def test_corrections_that_leave_a_variable_far_off_are_not_green(rig, page):
    rig.start_all()
    rig.play(sent := reports(300))
    rig.send("labels", ({"id": each["id"], "rollover": not each["rollover"]} for each in sent))
    expect(state := open_dashboard(rig, page)).to_contain_text("The scores of rollover are far from their labels")
    expect(state).to_have_class("banner warn")
    expect(row(page, "rollover")).to_contain_text("far off")


def test_every_command_that_the_page_suggests_runs_as_shown(rig, page, tmp_path):
    def run_shown(subject, command):
        """Gives the command's last word."""
        shown = page.locator("#alerts .open", has_text=subject).locator("code")
        expect(shown.first).to_contain_text(f"calibrant {command} ")
        words = shlex.split(shown.first.inner_text())
        done = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return words[-1]

    def swap(to):
        rig.configure(bundle=to)
        expect(page.locator("#bundle")).to_contain_text(load_bundle(Path(to)).id)

    (tmp_path / "policy.toml").write_text("[rollover]\nfalse_positive_cost = 1\nfalse_negative_cost = 1")
    rig.configure(monitor={"score_window": 200}, policy="policy.toml")
    rig.start_all()
    open_dashboard(rig, page)
    rig.play(winter := reports(1500, 1, winter=True))
    swap(first := run_shown("icy_road", "recalibrate"))
    tiny.save(pa.Table.from_pylist(late := reports(300, 2, winter=True)), tmp_path / "labels.csv")
    rig.play(late, labelled=False)
    run_shown("send 1,000 more labels", "publish")
    expect(row(page, "icy_road")).to_contain_text("waiting for 700 labels")
    rig.play([report | {"speeding": not report["speeding"]} for report in reports(600, 3, winter=True)])
    assert run_shown("speeding", "recalibrate") != first

    rolled = [narrative(report) | {"id": f"again {at}"} for at, report in enumerate(winter * 2) if report["rollover"]]
    rig.send("narratives", rolled)
    tiny.save(pa.Table.from_pylist(reports(400, 4)), tmp_path / "recent.csv")
    assert (tmp_path / run_shown("got the action", "review")).is_file()
    rig.send("narratives", [b"junk"] * 30, partition=0)
    run_shown("dead letters", "redrive")
    rig.send("narratives", [{"id": f"blank {at}", "text": "See attached."} for at in range(400)])
    expect(unscored := page.locator("#alerts .open", has_text="got no score")).to_contain_text("Labels cannot mend")
    assert not unscored.locator("code").count()
    with rig.state() as state:
        bundle = state.serving()
    rig.stop(rig.running("monitor")[0])
    with closing(Store(rig.config.monitor.state)) as state, state.transaction():
        for role, kind in (("sink", "calibrated"), ("monitor", "labels")):
            facts = {"role": role, "topic": rig.config.kafka.topic(kind)}
            Monitor(state, rig.config.monitor).inputs.observe_gap(role, f"Lost {kind}.", facts)
    rig.ready(rig.start("monitor"))
    open_dashboard(rig, page)
    expect(page.locator("#bundle")).to_contain_text(bundle)
    tiny.save(pa.Table.from_pylist(late), tmp_path / "missing.csv")
    assert (run_shown("Lost calibrated", "publish"), run_shown("Lost labels", "publish")) == ("missing.csv", "--labels")
    template = files("calibrant.reports").joinpath("templates/dashboard.html").read_text()
    assert re.findall(r"<code>calibrant (\w+)", template) == ["publish", "recalibrate", "redrive", "review"]


def test_a_swap_shows_what_it_changed_whether_late_labels_count_and_a_refusal(rig, page, cli, bundle, other_bundle):
    def states():
        return [row(page, name).locator(".words").inner_text() for name in ("rollover", "speeding", "icy_road")]

    rig.start_all()
    state, sent = open_dashboard(rig, page), reports(2000, 1, winter=True)
    rng = random.Random(0)
    sent = [r | {"speeding": not r["speeding"], "rollover": r["rollover"] or rng.random() < 0.045} for r in sent]
    rig.play(sent[:1500])
    rig.play(sent[1500:], labelled=False)
    expect(state).to_have_text("Idle: no report is waiting. 3 alerts are open")
    expect(state).to_have_class("banner bad")
    assert page.locator("#alerts b").all_inner_texts() == ["speeding", "icy_road", "rollover"]
    assert page.locator("#alerts .severity").all_inner_texts() == ["error", "error", "warning"]

    icy = pa.Table.from_pylist(reports(1000, 2, winter=True)).select(["id", "text", "icy_road"])
    cli("recalibrate", bundle, tiny.save(icy, rig.folder / "icy.csv"), "--out", "icy")
    rig.configure(bundle="icy")
    expect(row(page, "icy_road")).to_contain_text("fix in place, waiting for 1,000 labels")
    assert states()[:2] == ["drifting", "drifting"]
    rig.send("labels", map(labels, sent[1500:1800]))
    expect(row(page, "icy_road")).to_contain_text("waiting for 700 labels")

    rig.configure(bundle="missing")
    expect(state).to_contain_text("A change of bundle or policy was refused")
    assert "missing" in page.inner_text("#detail")
    rig.stop(rig.running("sink")[0])
    expect(state).to_have_text(re.compile("The sink is stopped.*alerts are open.*was refused"))
    cli(*shlex.split(page.locator("#alerts code").first.inner_text())[1:])
    rig.configure(bundle=str(other_bundle))
    expect(page.locator("#alerts")).to_contain_text("Only labels for reports that the serving bundle has scored count")
    expect(state).not_to_contain_text("refused")


def test_two_alerts_stay_in_sight_through_a_swap_with_no_traffic(rig, page, cli, tmp_path):
    rig.start_all()
    sent = [report | {"speeding": not report["speeding"]} for report in reports(1500, winter=True)]
    rig.play(sent)
    rig.send("narratives", [{"id": "blank", "text": ""}])
    page.set_viewport_size({"width": 390, "height": 844})
    open_dashboard(rig, page)
    expect(page.locator("#unscored")).to_have_text("1")
    alerts = page.locator("#alerts .open")
    assert page.title().startswith("(2) open alerts") and all(each.bounding_box()["y"] < 844 for each in alerts.all())
    assert (page.inner_text("#reports"), page.inner_text("#label_records")) == ("1,500", "1,500")
    ece = row(page, "icy_road").locator('[data-label="ECE"]').inner_text()
    assert f"Now: the window's ECE is {ece}" in alerts.filter(has_text="icy_road").inner_text()
    assert [row(page, name).locator(".words").inner_text() for name in ("icy_road", "rollover")] == [
        "drifting",
        "healthy",
    ]
    assert page.evaluate(
        "[...document.querySelectorAll('main *:not(svg *)')].every(e => e.getBoundingClientRect().right <= 390)"
    )

    cli(*(command := shlex.split(alerts.first.locator("code").inner_text()))[1:])
    alerts.first.locator("b").select_text()
    selected = page.evaluate("scrollTo(0, 300), getSelection().toString()")
    rig.configure(bundle=command[-1])
    expect(page.locator("#bundle")).to_contain_text(load_bundle(tmp_path / command[-1]).id)
    expect(row(page, "icy_road")).to_contain_text("fix in place, waiting for 1,000 labels")
    assert selected and page.evaluate("getSelection().toString()") == selected and page.evaluate("scrollY") > 250
    assert alerts.filter(has_text="took over").count() == 2 and page.locator("#reliability").count() == 0
    assert "retired bundle" in page.inner_text("#retired")


def test_the_dashboard_shows_names_as_text_and_fetches_nothing_from_elsewhere(rig, encoder, page):
    schema = Schema(columns=SCHEMA.columns, variables={HOSTILE: Variable(kind="binary", column="icy_road")})
    rig.configure(
        bundle=str(tiny.write_bundle(rig.folder / "bundle", encoder, schema=schema, table=synthetic_reports(800, 1)))
    )
    rig.start_all()
    sent = reports(400, winter=True)
    rig.send("narratives", map(narrative, sent))
    rig.send("labels", ({"id": report["id"], HOSTILE: report["icy_road"]} for report in sent))
    monitor = rig.running("monitor")[0]
    rig.wait(lambda: 'figure="window",variable="' + HOSTILE + '"} 400.0' in rig.get(monitor, "/metrics")[1])
    open_dashboard(rig, page)
    assert HOSTILE in page.inner_text("#alerts") and HOSTILE in page.inner_text("#windows")
    assert [svg.bounding_box()["width"] > 200 for svg in page.locator("svg").all()] == [True] * 4
    assert (page.locator("img").count(), page.dialogs, set(page.fetched)) == (0, [], {rig.url(monitor) + "/"})
    assert rig.get(monitor, "/", Host="elsewhere.example")[0] == 403 and rig.get(monitor, "/healthz")[0] == 200
