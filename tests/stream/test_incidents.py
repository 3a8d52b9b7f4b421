"""What a receiver of alerts sees when a webhook is added, or the monitor's file is lost or put back."""

import shutil

import pytest

from tests.support.rig import labels, reports
from tests.support.stand_in import PagerDuty


@pytest.fixture
def pager(monkeypatch):
    monkeypatch.setenv("CALIBRANT_MONITOR__ROUTING_KEY", "key")
    with PagerDuty() as stand_in:
        yield stand_in


def restart_monitor(rig, meanwhile=lambda: None):
    rig.stop(rig.running("monitor")[0])
    meanwhile()
    return rig.ready(rig.start("monitor"))


@pytest.mark.parametrize("file", ["lost", "an old copy"])
def test_only_open_alerts_are_posted_and_each_incident_is_resolved(rig, pager, file):
    state, copy = rig.config.monitor.state, rig.folder / "copy.db"
    rig.configure(monitor={"score_window": 50})
    rig.start_all()
    restart_monitor(rig, lambda: shutil.copy(state, copy))
    rig.send("narratives", [b"junk"] * 20, partition=0)
    rig.wait(lambda: rig.values("alerts"))
    rig.play(reports(300, 1), labelled=False)
    wrong = [report | {"speeding": not report["speeding"]} for report in reports(200, 2)]
    rig.play(wrong)
    rig.wait(lambda: [each["state"] for each in rig.values("alerts")] == ["raised", "cleared", "raised"])
    episode = rig.values("alerts")[-1]["episode"]

    restart_monitor(rig, lambda: rig.configure(monitor={"webhook": pager.url, "webhook_format": "pagerduty"}))
    rig.wait(lambda: pager.open)
    monitor = restart_monitor(rig, state.unlink if file == "lost" else lambda: copy.replace(state))
    rig.wait(lambda: len(pager.requests) == 2)
    assert (pager.open, pager.opened) == ({episode: "error"}, [episode])
    rig.wait(lambda: episode in rig.get(monitor, "/")[1])

    rig.send("labels", (labels(report) | {"speeding": None} for report in wrong))
    rig.wait(lambda: not pager.open and len(rig.values("alerts")) >= 4)
    assert [(each["state"], each["episode"]) for each in rig.values("alerts")[2:]] == [
        ("raised", episode),
        ("cleared", episode),
    ]
    assert pager.opened == [episode]


def test_an_alert_that_ended_while_the_file_was_lost_is_resolved(rig, pager):
    rig.configure(monitor={"webhook": pager.url, "webhook_format": "pagerduty"})
    rig.start_all()
    rig.play(reports(50, 1))
    rig.play(wrong := [report | {"speeding": not report["speeding"]} for report in reports(200, 2)])
    rig.wait(lambda: pager.open and rig.values("alerts"))

    def meanwhile():
        rig.config.monitor.state.unlink()
        rig.send("labels", (labels(report) | {"speeding": None} for report in wrong))

    restart_monitor(rig, meanwhile)
    rig.wait(lambda: not pager.open, 30)
    assert [request.body["event_action"] for request in pager.requests] == ["trigger", "resolve"]


def test_a_monitor_that_is_killed_while_it_builds_its_file_again_tells_nothing_twice(rig, pager):
    def raise_and_clear(times):
        rig.send("labels", [{"id": id_, "rollover": cell} for cell in ("maybe", "no") for id_ in range(10)])
        rig.wait(lambda: len(pager.opened) >= times and not pager.open and len(rig.values("alerts")) >= 2 * times)

    def meanwhile():
        rig.config.monitor.state.unlink()
        dying = "import os, calibrant_stream.monitor.role as role; role.agree = lambda *_: os._exit(9)"
        assert rig.start("monitor", dying).wait(60) == 9

    rig.configure(monitor={"score_window": 50, "webhook": pager.url, "webhook_format": "pagerduty"})
    rig.start_all()
    raise_and_clear(1)
    monitor = restart_monitor(rig, meanwhile)
    rig.wait(lambda: "Agreed with the alerts topic" in rig.log(monitor))
    raise_and_clear(2)
    assert len(set(pager.opened)) == len(pager.opened) == 2 and len(rig.values("alerts")) == 4


def test_another_service_at_the_same_address_is_a_new_webhook(rig, pager):
    rig.configure(monitor={"score_window": 50, "webhook": pager.url, "webhook_format": "pagerduty"})
    rig.start_all()
    rig.send("labels", [{"id": id_, "rollover": "maybe"} for id_ in range(10)])
    rig.wait(lambda: pager.open)
    rig.stop(rig.running("monitor")[0])
    rig.start("monitor", "import os; os.environ['CALIBRANT_MONITOR__ROUTING_KEY'] = 'another'")
    rig.wait(
        lambda: ("trigger", "another") in [(r.body["event_action"], r.body["routing_key"]) for r in pager.requests]
    )
