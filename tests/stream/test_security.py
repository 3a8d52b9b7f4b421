"""A cluster with TLS, SASL and an authorizer, where each role has only the ACLs that the manual lists."""

import asyncio
import base64
import json
import re
import time
import uuid
from itertools import product
from pathlib import Path

import pytest
import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from calibrant_models.errors import UserError
from calibrant_stream.config import ROLES, TOPIC_KINDS, Kafka
from calibrant_stream.kafka.access import check_access
from calibrant_stream.kafka.oauth import token_provider
from calibrant_stream.local.broker import Broker, free_port
from tests.support.rig import Rig, labels, narrative, reports
from tests.support.stand_in import StandIn

PASSWORD = "hunter2-secret"
MECHANISMS = {"scorer": "PLAIN", "sink": "SCRAM-SHA-256", "monitor": "SCRAM-SHA-512"}
MANUAL = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
ACLS = re.findall(
    r"^\| (scorer|sink|monitor) \| (Read|Write|Read and Write|Describe) \| (topic|group|transactional id) \| (.+) \|$",
    MANUAL,
    re.M,
)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secure"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    broker, modules = Broker(folder), "org.apache.kafka.common.security"
    broker.secure = f"127.0.0.1:{free_port()}"
    plain = f'{modules}.plain.PlainLoginModule required user_scorer="{PASSWORD}";'
    oauth = f"{modules}.oauthbearer.OAuthBearerLoginModule required;"
    scram = f"{modules}.scram.ScramLoginModule required;"
    broker.settings = {
        "listeners": f"PLAINTEXT://{broker.bootstrap},SASL_SSL://{broker.secure},CONTROLLER://127.0.0.1:{broker.controller_port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
        "sasl.enabled.mechanisms": ",".join([*MECHANISMS.values(), "OAUTHBEARER"]),
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": oauth,
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": "3600000",  # or when the token expires
        "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "broker.pem",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",  # the test's own client, on the plain listener
    }
    broker.start()
    broker.admin = admin.AdminClient({"bootstrap.servers": broker.bootstrap})
    for user in ("sink", "monitor"):
        info = admin.ScramCredentialInfo(admin.ScramMechanism[MECHANISMS[user].replace("-", "_")], 4096)
        broker.admin.alter_user_scram_credentials([admin.UserScramCredentialUpsertion(user, info, PASSWORD.encode())])[
            user
        ].result()
    yield broker
    broker.stop()


@pytest.fixture
def rig(secure, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("CALIBRANT_KAFKA__PASSWORD", PASSWORD)
    company = f"acme-{uuid.uuid4().hex[:6]}"
    kafka = {
        "bootstrap": secure.secure,
        "security_protocol": "SASL_SSL",
        "username": "scorer",
        "ca_file": str(secure.data / "ca.pem"),
        "topics": {kind: f"{company}.topic.{kind}" for kind in TOPIC_KINDS},
        "groups": {role: f"{company}.group.{role}" for role in ROLES},
        "transactional_id_prefix": f"{company}.txn",
    }
    with Rig(secure, tmp_path, bundle, kafka=kafka) as made:
        made.create_topics()
        yield made


def grant(rig, withheld=(), acls=ACLS):
    kafka, bindings = rig.config.kafka, []
    for role, operations, kind, names in acls:
        for name, operation in product(re.findall(r"`calibrant\.([a-z-]+?)-?`", names), operations.split(" and ")):
            own = {"topic": lambda n: kafka.topic(n.replace("-", "_")), "group": kafka.group}.get(
                kind, lambda _: kafka.transactional_id_prefix
            )
            pattern = "PREFIXED" if kind == "transactional id" else "LITERAL"
            if (role, kind, name) != withheld:
                bindings.append(
                    admin.AclBinding(
                        kind.replace(" ", "_").upper(),
                        own(name),
                        pattern,
                        f"User:{role}",
                        "*",
                        operation.upper(),
                        "ALLOW",
                    )
                )
    for future in rig.broker.admin.create_acls(bindings).values():
        future.result()
    everything = admin.AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
    # The controller answers first, and the broker applies the ACLs a moment later.
    rig.wait(lambda: set(bindings) <= set(rig.broker.admin.describe_acls(everything).result()))


def start_as(rig, role, monkeypatch):
    monkeypatch.setenv("CALIBRANT_KAFKA__USERNAME", role)
    monkeypatch.setenv("CALIBRANT_KAFKA__SASL_MECHANISM", MECHANISMS[role])
    return rig.start(role)


def test_the_documented_acls_are_enough(rig, monkeypatch):
    grant(rig)
    for role in ROLES:
        start_as(rig, role, monkeypatch)
    sent = reports(600, winter=True)
    rig.send("narratives", map(narrative, sent))
    rig.send("labels", map(labels, sent))
    rig.wait(lambda: rig.read("alerts") and rig.read("progress"))
    rig.wait(lambda: rig.get(rig.running("monitor")[0], "/")[1].count(">running<") == 3)
    rig.assert_exactly_once(sent)
    assert asyncio.run(check_access(rig.config.kafka, "scorer")).endswith("its topics and group")
    assert PASSWORD not in rig.log() and PASSWORD not in repr(rig.config)


def test_the_service_runs_without_the_further_acls_and_says_what_it_lacks(rig, monkeypatch):
    grant(rig, acls=ACLS[:-4])
    for role in ROLES:
        start_as(rig, role, monkeypatch)
    rig.play(sent := reports(100))
    rig.wait(lambda: "lacks the permission Describe on group" in rig.get(rig.running("monitor")[0], "/")[1])
    rig.assert_exactly_once(sent)
    assert "Progress is kept only in the group's offsets" in rig.log()
    rig.broker.admin.delete_consumer_groups([group := rig.config.kafka.group("scorer")])[group].result()
    assert start_as(rig, "scorer", monkeypatch).wait(60) == 2 and "has no offsets" in rig.log()


@pytest.mark.parametrize(
    ("withheld", "named"),
    [
        (("scorer", "topic", "dead-letters"), r"Write on topic \S+dead_letters"),
        (("scorer", "transactional id", "scorer"), r"Write on transactional id \S+txn-"),
        (("sink", "group", "sink"), r"Read on group \S+sink"),
        (("monitor", "group", "monitor"), r"Read on group \S+monitor"),
    ],
)
def test_a_missing_permission_is_named_at_start_up(rig, monkeypatch, withheld, named):
    grant(rig, withheld)
    if withheld[0] == "monitor":
        start_as(rig, "scorer", monkeypatch)
    process = start_as(rig, withheld[0], monkeypatch)
    rig.wait(lambda: process.poll() is not None, 60)
    assert process.returncode == 2 and re.search(named, rig.log(process)) and "Traceback" not in rig.log(process)


@pytest.mark.parametrize(
    ("change", "named"), [({"username": "nobody"}, "refused the login"), ({"ca_file": None}, "not trusted")]
)
def test_a_bad_login_or_certificate_is_named(rig, change, named):
    with pytest.raises(UserError, match=named):
        asyncio.run(check_access(rig.config.kafka.model_copy(update=change), "scorer"))


def issue_token(request, life_s=8):
    """Unsigned, as Kafka's own validator for trials takes them."""
    client, secret = base64.b64decode(request.headers["Authorization"].split()[1]).decode().split(":")
    if secret != PASSWORD or request.body != b"grant_type=client_credentials&scope=kafka":
        return 401, {}
    parts = ({"alg": "none"}, {"sub": client, "iat": int(time.time()), "exp": int(time.time()) + life_s})
    token = b".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
    return {"access_token": f"{token.decode()}.", "expires_in": life_s}


def test_roles_log_in_with_oauth_tokens_and_outlive_them(rig, monkeypatch):
    grant(rig)
    with StandIn(issue_token) as issuer:
        oauth = {
            "sasl_mechanism": "OAUTHBEARER",
            "token_url": issuer.url,
            "oauth_scope": "kafka",
            "compression": "gzip",
        }
        rig.configure(kafka=oauth)
        for role in ROLES:
            monkeypatch.setenv("CALIBRANT_KAFKA__USERNAME", role)
            rig.start(role)
        rig.play(first := reports(50))
        time.sleep(9)
        rig.play(second := reports(50, 8))
        rig.assert_exactly_once(first + second)
        assert len(issuer.requests) > 3 and PASSWORD not in rig.log() and "eyJ" not in rig.log()
        with pytest.raises(UserError, match="refused the client scorer with status 401"):
            asyncio.run(check_access(rig.config.kafka.model_copy(update={"oauth_scope": "other"}), "scorer"))


def test_an_msk_token_is_a_request_signed_with_the_aws_credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    kafka = Kafka(security_protocol="SASL_SSL", sasl_mechanism="OAUTHBEARER", aws_region="eu-west-1")
    url = base64.urlsafe_b64decode(asyncio.run(token_provider(kafka).token()) + "==").decode()
    assert (
        url.startswith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect") and "AKIDEXAMPLE" in url
    )
