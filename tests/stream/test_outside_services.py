"""Services that cannot run here, as stand-ins that do what their own documents or source say."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme
from aiokafka import errors
from confluent_kafka.admin import AdminClient, ConfigResource

from calibrant.demo.stage import write_config
from calibrant_models.errors import UserError
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.config import Kafka, read_config
from calibrant_stream.kafka import cluster
from calibrant_stream.s3 import Bucket, StoreUnavailable
from calibrant_stream.sink.folder import LEDGER
from calibrant_stream.sink.stores import S3Store
from tests.support.programs import S3_LOGIN
from tests.support.rig import narrative, reports
from tests.support.stand_in import StandIn


@pytest.mark.parametrize(("kind", "body"), [("JSON", b'{"id": "a"}'), ("AVRO", b"\2a")])
def test_a_registry_that_fails_on_format_serialized_is_not_asked_for_it(kind, body):
    """As Confluent's `ParsedSchema.formattedString` does by default, for any format."""
    schema = json.dumps({"type": "record", "name": "R", "fields": [{"name": "id", "type": "string"}]})

    def registry(request):
        return (
            (500, {}) if "format" in parse_qs(urlsplit(request.path).query) else {"schemaType": kind, "schema": schema}
        )

    with StandIn(registry) as server:
        decoder = Decoder(Kafka(schema_registry=server.url, formats={"narratives": "registry"}), "narratives")
        decoder.prepare([value := b"\0\0\0\0\1" + body])
        assert decoder.decode(value) == {"id": "a"}


def refusing(monkeypatch, *refusals):
    """The broker refuses that many connections, as aiokafka tells of it."""
    left, connect = list(refusals), cluster.create_conn

    async def create_conn(*address, **settings):
        if left:
            raise left.pop(0)
        return await connect(*address, **settings)

    monkeypatch.setattr(cluster, "create_conn", create_conn)


async def ask(bootstrap):
    with closing(cluster.Cluster(Kafka(bootstrap=bootstrap))) as asked:
        await asked.topic_id("any")
        return await asked.has_members("nobody")


def test_msks_passing_refusals_are_waited_out_and_a_lasting_one_keeps_its_reason(broker, monkeypatch):
    refusing(
        monkeypatch,
        *(errors.SaslAuthenticationFailed(f"[446c]: {w}") for w in ("Too many connects", "Session too short")),
    )
    assert asyncio.run(ask(broker.bootstrap)) is False
    refusing(monkeypatch, errors.SaslAuthenticationFailed("[446c]: Access denied"))
    with pytest.raises(UserError, match="Access denied"):
        asyncio.run(ask(broker.bootstrap))


def test_a_broker_that_stops_at_metadata_5_is_refused_with_the_name_of_event_hubs(broker, monkeypatch):
    connect = cluster.create_conn

    async def create_conn(*address, **settings):
        (link := await connect(*address, **settings))._versions[3] = (0, 5)
        return link

    monkeypatch.setattr(cluster, "create_conn", create_conn)
    with pytest.raises(UserError, match="Event Hubs"):
        asyncio.run(ask(broker.bootstrap))


def test_the_progress_topic_has_segments_that_confluent_cloud_allows(rig):
    rig.ready(rig.start("scorer"))
    admin = AdminClient(rig.client)
    [settings] = admin.describe_configs([ConfigResource("topic", rig.config.kafka.topic("progress"))]).values()
    assert 52_428_800 <= int(settings.result()["segment.bytes"].value) < 2**30


def test_a_card_of_over_a_megabyte_runs_once_its_topic_allows_it(rig):
    large = """
from calibrant_models.bundle import Bundle
import numpy as np
card = Bundle.card
spreads = {"padding": np.random.default_rng(0).random(100_000)}
Bundle.card = lambda *given: card(*given).model_copy(update={"group_spreads": spreads})
"""
    rig.create_topics(bundles={"max.message.bytes": "8000000"})
    rig.start_all(scorer=large)
    rig.send("narratives", map(narrative, reports(5)))
    rig.wait(lambda: rig.rows() == rig.count("records") == 5)
    assert len(rig.read("bundles")[0].value()) > 2**20 and max(file.stat().st_size for file in rig.files()) < 10_000


@pytest.mark.parametrize(
    "login",
    [
        {
            "TOKEN_URL": "http://127.0.0.1:1/t",
            "USERNAME": "u",
            "PASSWORD": "p",
            "OAUTH_SCOPE": "s",
            "OAUTH_EXTENSIONS__A": "b",
        },
        {"AWS_REGION": "eu-west-1"},
    ],
)
def test_the_demo_keeps_a_login_and_nothing_else_of_a_real_service(login, monkeypatch, tmp_path):
    login = login | {"SECURITY_PROTOCOL": "SASL_SSL", "SASL_MECHANISM": "OAUTHBEARER"}
    given = {f"CALIBRANT_KAFKA__{name}": value for name, value in login.items()}
    monkeypatch.setattr(os, "environ", given | {"CALIBRANT_KAFKA__PREFIX": "live", "CALIBRANT_SINK__PATH": "live"})
    config = read_config(write_config(tmp_path, tmp_path, "127.0.0.1:1", "demo", own_cluster=True))
    assert os.environ == given and (config.kafka.prefix, config.kafka.sasl_mechanism) == ("demo", "OAUTHBEARER")


def s3_error(status, code):
    return status, {"Content-Type": "application/xml"}, f"<Error><Code>{code}</Code></Error>".encode()


@pytest.fixture
def store(monkeypatch):
    with StandIn(None) as server:
        for name, value in (S3_LOGIN | {"AWS_ENDPOINT_URL": server.url, "AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        yield server


def test_writes_have_the_checksum_that_object_lock_needs_unless_the_user_says_otherwise(store, monkeypatch, tmp_path):
    def locked(request):
        checked = any(name.lower().startswith(("content-md5", "x-amz-checksum-")) for name in request.headers)
        return (200, {}) if checked else s3_error(400, "InvalidRequest")

    store.reply, bucket = locked, Bucket("s3://bucket/x")
    (tmp_path / "file").write_text("rows")
    bucket.put("a", b"rows"), bucket.put_if_absent("b", b"rows"), bucket.upload(tmp_path / "file", "c")
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    with pytest.raises(UserError, match="InvalidRequest"):
        Bucket("s3://bucket/x").put("a", b"rows")


def test_a_store_that_takes_one_write_a_second_to_a_key_passes_the_race_and_keeps_no_probe(store):
    objects, written_at, lock = set(), {}, threading.Lock()

    def r2(request):
        with lock:
            if time.monotonic() - written_at.get(request.path, -1) < 1:
                return s3_error(429, "TooManyRequests")
            written_at[request.path] = time.monotonic()
            if request.method == "PUT" and request.path in objects:
                return s3_error(412, "PreconditionFailed")
            (objects.add if request.method == "PUT" else objects.remove)(request.path)
            return 200, {}

    store.reply = r2
    S3Store("s3://bucket/x").check(LEDGER)
    assert written_at and not objects


def test_an_expired_login_and_an_untrusted_certificate_are_lasting_errors(store, monkeypatch, tmp_path):
    store.reply = lambda _: s3_error(400, "ExpiredToken")
    with pytest.raises(UserError, match="login has expired"):
        Bucket("s3://bucket/x").get("a")

    trustme.CA().issue_cert("127.0.0.1").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with StandIn(store.reply, context) as untrusted, pytest.raises(UserError, match=r"not trusted.*AWS_CA_BUNDLE"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", untrusted.url)
        Bucket("s3://bucket/x").get("a")

    session = f"[sso-session s]\nsso_start_url = {store.url}\nsso_region = us-east-1\n"
    (tmp_path / "config").write_text(f"[default]\nsso_session = s\nsso_account_id = 1\nsso_role_name = r\n{session}")
    for name, value in {"AWS_CONFIG_FILE": tmp_path / "config", "AWS_ENDPOINT_URL": store.url}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match="SSO"):
        Bucket("s3://bucket/x").get("a")


def test_a_missing_authority_and_exported_credentials_that_expired_last_but_an_agents_outage_passes(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="AWS_CA_BUNDLE"):
        patch.setenv("AWS_CA_BUNDLE", "no such.pem")
        patch.setenv("AWS_ENDPOINT_URL", store.url.replace("http", "https"))
        Bucket("s3://bucket/x").get("a")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(UserError, match="login has expired"):
        Bucket("s3://bucket/x").get("a")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", store.url)
    store.reply = lambda _: (503, {})
    with pytest.raises(StoreUnavailable):
        Bucket("s3://bucket/x").get("a")


@pytest.mark.parametrize("code", ["from calibrant.cli import main; main()", "import calibrant; calibrant.load"])
def test_without_fork_the_message_names_wsl(code):
    windows = "import random, logging, threading, concurrent.futures.thread, os; del os.register_at_fork"
    done = subprocess.run([sys.executable, "-c", f"{windows}\n{code}"], capture_output=True, text=True)
    assert done.returncode and "inside WSL" in done.stderr.splitlines()[-1]
