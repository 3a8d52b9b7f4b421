import json
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import jsonschema
import pytest

from calibrant_stream.server.app import TOKEN_VARIABLE
from tests.support.forking import Forked
from tests.support.rig import narrative, reports, wait_for

SENT = list(map(narrative, reports(200)))
P = "rollover_calibrated_prob"
# The encoder waits while a file exists, counts its batches, and fails on one word.
GATED = """
import os, sys, time
from calibrant_models.scoring.network import Network
encode = Network.encode
def gated(self, texts):
    while os.path.exists("shut"):
        time.sleep(0.02)
    print("batch of", len(texts), file=sys.stderr, flush=True)
    assert "poison" not in texts
    return encode(self, texts)
Network.encode = gated
"""
# As a real transformer is.
SLOW = "Network.encode = lambda self, texts: (time.sleep(0.003 * len(texts)), gated(self, texts))[1]\n"


@contextmanager
def serving(folder, *arguments, prelude=""):
    (log := folder / "log").touch()
    process = Forked(
        f"{GATED}\n{prelude}\nfrom calibrant.cli import main; main()",
        ["serve", *map(str, arguments), "--port", "0"],
        log,
        folder,
    )
    try:
        url = wait_for(lambda: re.search(r"Listening on (http://[\d.:]+)", log.read_text()), describe=log.read_text)[1]
        with httpx.Client(base_url=url, timeout=60, limits=httpx.Limits(max_connections=None)) as client:
            client.folder, client.log, client.process = folder, log.read_text, process
            yield client
    finally:
        process.kill()


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve"), bundle) as client:
        yield client


def test_a_report_or_a_list_gets_the_records_that_the_description_promises(server, model):
    one, many = (server.post("/score", json=body).json() for body in (SENT[0], SENT))
    assert [row[P] for row in many] == pytest.approx(model.score(SENT)[P].to_pylist(), abs=0.02)
    assert list(one) == model.card.columns.names and (one["id"], one["site"]) == (SENT[0]["id"], SENT[0]["site"])
    explained = server.post(
        "/score?explain=true", json=[{"text": "It was daylight. It rolled over."}, {"text": None}]
    ).json()
    assert [(row["status"], row["rollover_evidence"]) for row in explained] == [
        ("ok", "It rolled over."),
        ("empty", None),
    ]
    schemas = server.get("/openapi.json").json()["components"]["schemas"]
    for name, value in (("Report", SENT[0]), ("Record", one), *(("Record", row) for row in explained)):
        jsonschema.validate(value, schemas[name])
    assert server.post("/score", json=[]).json() == [] and server.get("/readyz").status_code == 200
    assert 'calibrant_serve_requests_total{status="200"} 4.0' in server.get("/metrics").text


@pytest.mark.parametrize(
    ("body", "status", "details"),
    [
        (b"{", 400, {}),
        (b" " * 1_000_001, 413, {}),
        (iter([b" " * 600_000] * 2), 413, {}),
        ([{"text": ""}] * 1001, 413, {}),
        ({"story": "It rolled."}, 422, {"field": "text"}),
        ([SENT[0], SENT[1] | {"time": "03/04/2021"}], 422, {"field": "time", "index": 1}),
        ([SENT[0] | {"site": "north"}], 422, {"field": "site", "index": 0}),
        (["It rolled."], 422, {"index": 0}),
    ],
    ids=range(8),
)
def test_a_bad_call_is_told_what_is_wrong(server, body, status, details):
    response = server.post("/score", content=json.dumps(body) if isinstance(body, dict | list) else body)
    found = response.json()
    assert "[scorer]" not in found.pop("error") and (response.status_code, found) == (status, details)


def test_calls_are_batched_overload_is_refused_at_once_and_none_is_lost_on_stopping(bundle, tmp_path):
    bodies = [*SENT[:2], *(SENT[at : at + 2] for at in range(2, 20, 2)), {"text": "poison"}]
    with serving(tmp_path, bundle) as server, ThreadPoolExecutor(200) as callers:
        (tmp_path / "shut").touch()
        calls = [callers.submit(server.post, "/score", json=body) for body in bodies]
        wait_for(lambda: not any(call.done() for call in calls) and server.get("/healthz").status_code == 200)
        flood = [callers.submit(server.post, "/score", json=SENT[:30]) for _ in range(40)]
        wait_for(lambda: sum(call.done() for call in flood) > 30)
        assert {(call.result().status_code, call.result().headers["Retry-After"]) for call in flood if call.done()} == {
            (503, "1")
        }
        server.process.terminate()
        (tmp_path / "shut").unlink()
        answered = [
            (body, call.result()) for body, call in zip(bodies, calls, strict=True) if call.result().status_code != 503
        ]
        assert server.process.wait(60) == 0
    for body, response in answered:
        assert response.status_code == (500 if body is bodies[-1] else 200)
        assert not isinstance(body, list) or [row["id"] for row in response.json()] == [row["id"] for row in body]
    assert max(map(int, re.findall(r"batch of (\d+)", server.log()))) > 30


def connect(server, sent=b""):
    link = socket.create_connection((server.base_url.host, server.base_url.port), 60)
    link.sendall(sent)
    return link


def call(body, length=None, query=""):
    return (
        f"POST /score{query} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length or len(body)}\r\n\r\n".encode()
        + body
    )


@pytest.mark.parametrize("most_files", [None, 512])
def test_small_calls_go_on_beside_the_largest_one_stalled_uploads_and_idle_connections(bundle, tmp_path, most_files):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({most_files},) * 2)" if most_files else ""
    with serving(tmp_path, bundle, prelude=SLOW + limit) as server, ThreadPoolExecutor(1) as hog, ExitStack() as links:
        for sent in [b""] * 1050 + [call(b"[", 900_000)] * 130:
            links.enter_context(connect(server, sent))
        statuses = []
        for _ in range(2):
            large = hog.submit(server.post, "/score?explain=true", json=SENT * 5)
            while not large.done():
                statuses.append(server.post("/score", json=SENT[0], headers={"Connection": "close"}).status_code)
            assert [row["id"] for row in large.result().json()] == [row["id"] for row in SENT * 5]
        assert set(statuses) == {200} and len(statuses) > 10
        assert server.log().count("No more files") == bool(most_files) and "Traceback" not in server.log()


def test_a_connection_that_sends_nothing_or_half_a_header_or_no_further_call_is_closed(bundle, tmp_path):
    with serving(tmp_path, bundle, prelude="import calibrant_stream.runtime.listener as l; l.IDLE_S = 1") as server:
        links = [connect(server, sent) for sent in (b"", b"POST /sco", call(json.dumps(SENT[0]).encode()))]
        assert [link.makefile("rb").read()[:12] for link in links] == [b"", b"", b"HTTP/1.1 200"]


def test_work_stops_when_its_caller_has_gone(bundle, tmp_path):
    with serving(tmp_path, bundle, prelude=SLOW) as server:
        before = len(server.log())
        with connect(server, call(json.dumps(SENT * 5).encode(), query="?explain=true")):
            wait_for(lambda: "batch of" in server.log()[before:])
            (tmp_path / "shut").touch()
        wait_for(lambda: 'status="499"} 1.0' in server.get("/metrics").text)
        (tmp_path / "shut").unlink()
        assert server.post("/score", json=SENT * 5).status_code == 200
        assert sum(map(int, re.findall(r"batch of (\d+)", server.log()[before:]))) < 1500


def test_a_call_that_is_dropped_on_stopping_is_logged(bundle, tmp_path):
    with serving(tmp_path, bundle, prelude="import calibrant_stream.server.app as a; a.DRAIN_WITHIN_S = 1") as server:
        (tmp_path / "shut").touch()
        with connect(server, call(json.dumps(SENT[0]).encode())):
            assert server.get("/healthz").status_code == 200
            server.process.terminate()
            wait_for(lambda: "Dropped a call" in server.log())
        (tmp_path / "shut").unlink()
        assert server.process.wait(60) == 0


def test_a_changed_bundle_is_taken_up_and_a_token_guards_all_but_health(
    bundle, fast_bundle, fast_model, tmp_path, monkeypatch
):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    (link := tmp_path / "current").symlink_to(bundle)
    with serving(tmp_path, link) as server:
        for headers in ({}, {"Authorization": "Bearer other"}):
            assert [
                server.post("/score", json={}, headers=headers).status_code,
                server.get("/metrics").status_code,
            ] == [401] * 2
        assert server.get("/healthz").status_code == 200
        (tmp_path / "next").symlink_to(fast_bundle)
        (tmp_path / "next").replace(link)
        wait_for(lambda: "Now serving" in server.log())
        assert (
            server.post("/score", json=SENT[0], headers={"Authorization": "Bearer sesame"}).json()["bundle"]
            == fast_model.bundle.id
        )


def test_another_address_needs_a_token(cli, bundle):
    assert TOKEN_VARIABLE in cli("serve", bundle, "--host", "192.0.2.1", status=2).err


def test_a_malformed_request_is_not_logged(server):
    with socket.create_connection((server.base_url.host, server.base_url.port)) as link:
        link.sendall(
            b'POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nTransfer-Encoding: chunked\r\n\r\n{"text": "John Roe"}\r\n'
        )
        assert b"400" in link.recv(100)
    assert "Roe" not in server.log()
