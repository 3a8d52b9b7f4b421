import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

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


@contextmanager
def serving(folder, *arguments):
    (log := folder / "log").touch()
    process = Forked(
        f"{GATED}\nfrom calibrant.cli import main; main()", ["serve", *map(str, arguments), "--port", "0"], log, folder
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
