"""The page in a real browser, against a running service."""

import re

from playwright.sync_api import expect

from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.bundle import load_bundle
from calibrant_models.schema import Schema, Variable
from tests.support import tiny
from tests.support.faults import paused
from tests.support.rig import narrative, reports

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
        expect(state).to_contain_text("The scorer is behind by 200")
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
    rig.running("monitor")[0].kill()
    expect(state).to_have_text("The monitor is not answering")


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

    cli(*alerts.first.locator("code").first.inner_text().split()[1:])
    alerts.first.locator("b").select_text()
    selected = page.evaluate("scrollTo(0, 300), getSelection().toString()")
    rig.configure(bundle="recalibrated")
    expect(page.locator("#bundle")).to_contain_text(load_bundle(tmp_path / "recalibrated").id)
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
