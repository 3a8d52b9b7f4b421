import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import confluent_kafka
import numpy as np
import pytest

from calibrant import metrics
from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant_models.drift.windows import window, window_figures
from calibrant_models.schema import Variable
from tests import tiny
from tests.rig import labels, narrative, reports

HOSTILE = "<img src=x onerror=alert(1)>転倒"


@pytest.fixture
def webhook():
    """It refuses its first two calls."""
    calls = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(calls) > 2 else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-token", calls
        server.shutdown()


def play(rig, sent):
    before = rig.count("records")
    rig.send("narratives", map(narrative, sent))
    rig.wait(lambda: rig.count("records") == before + len(sent))
    rig.send("labels", map(labels, sent))
    rig.wait(lambda: rig.count("label_records") == before + len(sent))


def figures(rig, variable):
    with rig.state() as state:
        return window_figures(window(state, state.recall("bundle"), variable, 1000))


def test_from_healthy_through_drift_alert_recalibration_and_swap_to_cleared(rig, cli, webhook):
    url, calls = webhook
    rig.configure(monitor={"webhook": url})
    rig.start_all()
    healthy, drifted, later = reports(1500, 11), reports(2000, 12, winter=True), reports(1500, 13, winter=True)
    play(rig, healthy)
    stored = {
        row["id"]: row["icy_road_calibrated_prob"]
        for row in rig.wait(lambda: rig.rows() == 1500 and rig.parquet()).to_pylist()
    }
    p, y = zip(*((stored[report["id"]], report["icy_road"]) for report in healthy[-1000:]), strict=True)
    assert figures(rig, "icy_road").ece == pytest.approx(metrics.ece(p, y), abs=1e-12)
    assert rig.read("alerts") == []

    play(rig, drifted)
    [raised] = rig.wait(lambda: rig.values("alerts"))
    assert (raised["variable"], raised["kind"], raised["state"]) == ("icy_road", "calibration", "raised")
    assert 1500 < raised["labels"] < 1700 and figures(rig, "icy_road").ece > 0.15

    assert "since alert" in cli("recalibrate", rig.config.bundle, rig.config.monitor.state, "--out", "repaired").err
    rig.configure(bundle="repaired")
    rig.wait(lambda: "Now serving" in rig.log())
    play(rig, later)
    _, cleared = rig.wait(lambda: (alerts := rig.values("alerts"))[1:] and alerts)
    assert (cleared["state"], cleared["episode"], cleared["bundle"]) == ("cleared", raised["id"], raised["bundle"])
    assert figures(rig, "icy_road").ece < 2 * figures(rig, "icy_road").ece_noise_floor
    rig.wait(lambda: len(calls) == 4)
    assert calls == [raised, raised, raised, cleared] and "secret-token" not in rig.log()
    rig.assert_exactly_once(healthy + drifted + later)


def test_aborted_bad_and_early_records_are_kept_apart(rig):
    rig.start_all()
    sent = reports(20)
    aborting = confluent_kafka.Producer(rig.client | {"transactional.id": rig.config.kafka.prefix})
    aborting.init_transactions(30)
    aborting.begin_transaction()
    rig.send("labels", map(labels, sent), producer=aborting)
    aborting.abort_transaction(30)
    feedback = {"id": sent[0]["id"], "variable": "collision", "answer": "angle", "correct": False, "chance": 0.5}
    rig.send(
        "labels",
        [
            b"\xff",
            None,
            {"id": "a", "rollover": "maybe"},
            feedback | {"chance": 0},
            feedback,
            {"id": "never", "rollover": 1},
        ],
    )
    rig.wait(lambda: rig.count("label_records") == 6)
    rig.send("narratives", [*map(narrative, sent), *[b"junk"] * 60], partition=0)
    rig.wait(lambda: rig.count("records") == 20 and rig.count("dead_letters") == 60)
    assert (rig.count("matched"), rig.count("bad_labels")) == (1, 3)
    assert [(alert["kind"], alert["signal"]) for alert in rig.wait(lambda: rig.values("alerts"))] == [
        ("scores", "dead_letters")
    ]
    monitor = rig.running("monitor")[0]
    rig.wait(lambda: 'calibrant_monitor_count{what="unmatched"} 1.0' in rig.get(monitor, "/metrics")[1])
    second = rig.start("monitor")
    assert second.wait(60) == 2 and "Another monitor" in rig.log(second)


def test_a_batch_that_faust_drops_is_read_again(rig):
    lossy = """
from calibrant_stream.monitor.faust_patches import _Thread
fetch, dropped = _Thread._fetch_records, []
async def lossy(self, *arguments, **options):
    batches = await fetch(self, *arguments, **options)
    if batches and not dropped:
        dropped.append(open("dropped", "w"))
        return {}
    return batches
_Thread._fetch_records = lossy
"""
    rig.start_all(monitor=lossy)
    sent = reports(200)
    rig.send("labels", map(labels, sent[:100]))
    rig.wait((rig.folder / "dropped").exists)
    rig.send("labels", map(labels, sent[100:]))
    rig.send("narratives", map(narrative, sent))
    rig.assert_exactly_once(sent)


def test_the_dashboard_shows_names_as_text_and_fetches_nothing(rig, encoder, page):
    schema = SCHEMA.model_copy(update={"variables": {HOSTILE: Variable(kind="binary", column="icy_road")}})
    schema = type(schema).model_validate(schema.model_dump())
    rig.configure(
        bundle=str(tiny.write_bundle(rig.folder / "bundle", encoder, schema=schema, table=synthetic_reports(800, 1)))
    )
    rig.start_all()
    sent = reports(400, winter=True)
    rig.send("narratives", map(narrative, sent))
    rig.send("labels", ({"id": report["id"], HOSTILE: report["icy_road"]} for report in sent))
    monitor = rig.running("monitor")[0]
    rig.wait(lambda: 'figure="window",variable="' + HOSTILE + '"} 400.0' in rig.get(monitor, "/metrics")[1])
    page.goto(rig.url(monitor))
    assert HOSTILE in page.inner_text("#alerts") and HOSTILE in page.inner_text("#windows")
    assert page.inner_text("#reports") == "400" and f"{figures(rig, HOSTILE).ece:.3f}" in page.inner_text("#windows")
    assert (
        np.all([svg.bounding_box()["width"] > 200 for svg in page.locator("svg").all()])
        and page.locator("svg").count() == 4
    )
    assert (page.locator("img").count(), page.dialogs, page.fetched) == (0, [], [rig.url(monitor) + "/"])
    assert rig.get(monitor, "/", Host="elsewhere.example")[0] == 403 and rig.get(monitor, "/healthz")[0] == 200
