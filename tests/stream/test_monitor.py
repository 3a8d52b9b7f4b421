import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import confluent_kafka
import psutil
import pytest

from calibrant import metrics
from calibrant_models.drift.windows import window, window_figures
from tests.support.rig import labels, narrative, reports


@pytest.fixture
def webhook():
    """Its address, its calls, and the statuses with which it answers the first of them."""
    calls, statuses = [], []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-token", calls, statuses
        server.shutdown()


def figures(rig, variable):
    with rig.state() as state:
        return window_figures(window(state, state.recall("bundle"), variable, 1000))


def test_from_healthy_through_drift_alert_recalibration_and_swap_to_cleared(rig, cli, webhook):
    url, calls, statuses = webhook
    statuses += [503, 503]
    rig.configure(monitor={"webhook": url})
    rig.start_all()
    healthy, drifted, later = reports(1500, 11), reports(2000, 12, winter=True), reports(1500, 13, winter=True)
    rig.play(healthy)
    stored = {
        row["id"]: row["icy_road_calibrated_prob"]
        for row in rig.wait(lambda: rig.rows() == 1500 and rig.parquet()).to_pylist()
    }
    p, y = zip(*((stored[report["id"]], report["icy_road"]) for report in healthy[-1000:]), strict=True)
    assert figures(rig, "icy_road").ece == pytest.approx(metrics.ece(p, y), abs=1e-12)
    assert rig.read("alerts") == []

    rig.play(drifted)
    [raised] = rig.wait(lambda: rig.values("alerts"))
    assert (raised["variable"], raised["kind"], raised["state"]) == ("icy_road", "calibration", "raised")
    assert 1500 < raised["labels"] < 1700 and figures(rig, "icy_road").ece > 0.15

    assert "since alert" in cli("recalibrate", rig.config.bundle, rig.config.monitor.state, "--out", "repaired").err
    rig.configure(bundle="repaired")
    rig.wait(lambda: "Now serving" in rig.log())
    rig.play(later)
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
    rig.wait(lambda: 'calibrant_monitor_tally{what="unmatched"} 1.0' in rig.get(monitor, "/metrics")[1])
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


def test_the_monitor_starts_over_if_faust_crashes(rig):
    crashing = """
import pathlib
from calibrant_stream.monitor.faust_patches import _Consumer
fetch = _Consumer._getmany
async def crashing(self, *arguments, **options):
    if (trigger := pathlib.Path("crash")).exists():
        trigger.unlink()
        raise ZeroDivisionError
    return await fetch(self, *arguments, **options)
_Consumer._getmany = crashing
"""
    rig.start_all(monitor=crashing)
    (rig.folder / "crash").touch()
    rig.wait(lambda: "Faust has stopped with ZeroDivisionError" in rig.log(), 30)
    rig.play(sent := reports(50))
    rig.assert_exactly_once(sent)


def test_an_alert_that_the_webhook_refuses_holds_up_no_other(rig, webhook):
    url, calls, statuses = webhook
    statuses.append(400)
    rig.configure(monitor={"webhook": url, "score_window": 50})
    rig.start_all()
    rig.send("narratives", [b"junk"] * 20, partition=0)
    rig.wait(lambda: calls)
    rig.play(reports(200), labelled=False)
    rig.wait(lambda: len(calls) == 2)
    assert calls == rig.values("alerts") and [call["state"] for call in calls] == ["raised", "cleared"]
    assert rig.metric(rig.running("monitor")[0], 'monitor_alert_failures_total{target="webhook"}') == 1


def test_the_monitor_waits_for_a_full_disk_while_scoring_goes_on(rig):
    rig.start_all()
    sent, monitor = reports(2000), rig.running("monitor")[0]
    rig.play(sent[:100])
    psutil.Process(monitor.pid).rlimit(psutil.RLIMIT_FSIZE, (100_000, psutil.RLIM_INFINITY))
    rig.send("narratives", map(narrative, sent[100:]))
    rig.send("labels", map(labels, sent[100:]))
    rig.wait(lambda: f"cannot write {rig.config.monitor.state}" in rig.get(monitor, "/readyz")[1])
    rig.wait(lambda: rig.rows() == 2000)
    psutil.Process(monitor.pid).rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    rig.ready(monitor)
    rig.assert_exactly_once(sent)
    assert "Traceback" not in rig.log()


def test_a_deleted_or_damaged_file_is_named_with_its_remedy(rig):
    rig.start_all()
    sent, path = reports(600), rig.config.monitor.state
    rig.play(sent[:300])
    path.unlink()
    rig.wait(lambda: f"{path} was deleted while in use" in rig.log())
    assert rig.count("label_records") == 300
    rig.play(sent[300:])
    rig.wait(lambda: rig.committed("monitor", "calibrated"))
    rig.stop(rig.running("monitor")[0])

    with path.open("r+b") as file:  # past its header, so that it still opens
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 20_000)
    monitor = rig.start("monitor")
    rig.wait(lambda: f"{path} is damaged" in rig.get(monitor, "/readyz")[1])
    path.rename(path.with_name("damaged"))
    rig.wait(lambda: f"{path} is new, though a monitor has run before" in rig.log(monitor))
    rig.assert_exactly_once(sent)
    assert "Traceback" not in rig.log()
