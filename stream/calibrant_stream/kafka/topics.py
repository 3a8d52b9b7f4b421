"""The topics that a role needs, and its permissions on them."""

import asyncio
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.conn import collect_hosts, create_conn

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka, Role, TopicKind
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, attempt_to_close, connection, servers
from calibrant_stream.kafka.protocol import DescribeTopics

Access = Literal["Read", "Write"]
Needs = Mapping[TopicKind, Access]
NEEDS: dict[Role, Needs] = {
    "scorer": {"narratives": "Read", "calibrated": "Write", "dead_letters": "Write", "bundles": "Write"},
    "sink": {"calibrated": "Read", "bundles": "Read"},
    "monitor": {"calibrated": "Read", "labels": "Read", "dead_letters": "Read", "bundles": "Read", "alerts": "Write"},
}
OPERATION_BITS = {"Read": 1 << 3, "Write": 1 << 4}


@dataclass(frozen=True)
class Topic:
    name: str
    id: str  # changes when a topic is deleted and made again, and its offsets start over
    partitions: int


Topics = dict[TopicKind, Topic]


class MissingTopics(UserError):
    def __init__(self, names: str) -> None:
        super().__init__(f"These topics do not exist: {names}. Create them, or run with create_topics = true.")
        self.names = names


async def prepare_topics(kafka: Kafka, needs: Needs, *, create: bool = True) -> Topics:
    """Create the topics that are absent, leave the others alone, and name every missing permission."""
    brokers, found = await _describe(kafka, needs)
    if absent := [kind for kind in needs if found[kind]["error_code"] == errors.UnknownTopicOrPartitionError.errno]:
        if not (create and kafka.create_topics):
            raise MissingTopics(", ".join(map(kafka.topic, absent)))
        await _create(kafka, absent, min(brokers, 3))
        for _ in range(100):  # a new topic takes a moment to reach each broker
            if all(found[kind]["partitions"] for kind in absent):
                break
            await asyncio.sleep(0.1)
            _, found = await _describe(kafka, needs)
    denied = [
        f"{access} on topic {kafka.topic(kind)}"
        for kind, access in needs.items()
        if found[kind]["error_code"] == errors.TopicAuthorizationFailedError.errno
        or (found[kind]["partitions"] and not found[kind]["authorized_operations"] & OPERATION_BITS[access])
    ]
    if denied:
        raise permission_error(kafka, denied)
    for topic in found.values():
        if topic["error_code"]:
            raise errors.for_code(topic["error_code"])(topic["name"])
    return {kind: Topic(topic["name"], topic["id"], len(topic["partitions"])) for kind, topic in found.items()}


def permission_error(kafka: Kafka, denied: list[str]) -> UserError:
    user = f"The Kafka user {kafka.username}" if kafka.username else "This Kafka client"
    return UserError(f"{user} lacks these permissions: {'; '.join(denied)}. Ask the cluster's owner to grant them.")


def explain_refusal(error: BaseException, kafka: Kafka, role: Role) -> UserError | None:
    """The message for an error that means a missing permission; None for any other."""
    denied = {
        errors.GroupAuthorizationFailedError: f"Read on group {kafka.group(role)}",
        errors.TransactionalIdAuthorizationFailed: f"Write on transactional id {kafka.transactional_id(0)[:-1]}*",
        errors.ClusterAuthorizationFailedError: "IdempotentWrite on the cluster",
    }
    return permission_error(kafka, [denied[type(error)]]) if type(error) in denied else None


async def _describe(kafka: Kafka, needs: Needs) -> tuple[int, dict[TopicKind, dict[str, Any]]]:
    """Over a bare connection, as aiokafka's clients hide why they could not connect."""
    reason: object = None
    for host, port, _ in collect_hosts(servers(kafka)):
        try:
            link = await create_conn(host, port, request_timeout_ms=10_000, **connection(kafka))
            try:
                response = (await link.send(DescribeTopics(list(map(kafka.topic, needs))))).to_object()
            finally:
                link.close()
        except (
            errors.SaslAuthenticationFailed,
            errors.UnsupportedSaslMechanismError,
            errors.IllegalSaslStateError,
        ) as error:
            raise UserError(
                f"Kafka at {host}:{port} refused the login of {kafka.username} by {kafka.sasl_mechanism} "
                f"({type(error).__name__}). Check username, sasl_mechanism and CALIBRANT_KAFKA__PASSWORD."
            ) from None
        except ssl.SSLCertVerificationError as error:
            raise UserError(
                f"The certificate of {host}:{port} is not trusted: {error.verify_message}. Set ca_file."
            ) from None
        except NotImplementedError:
            raise UserError(f"Kafka at {host}:{port} is older than 2.8, which Calibrant needs.") from None
        except TRANSIENT_ERRORS as error:
            reason = error
        else:
            by_name = {topic["name"]: topic for topic in response["topics"]}
            return len(response["brokers"]), {kind: by_name[kafka.topic(kind)] for kind in needs}
    raise ConnectionError(f"cannot reach Kafka at {kafka.bootstrap} by {kafka.security_protocol} ({reason!r})")


async def _create(kafka: Kafka, kinds: list[TopicKind], replicas: int) -> None:
    # One partition keeps labels and alerts in order.
    wanted = [
        NewTopic(
            kafka.topic(kind),
            kafka.partitions if kind in ("narratives", "calibrated") else 1,
            replicas,
            topic_configs={"cleanup.policy": "compact"} if kind == "bundles" else {},
        )
        for kind in kinds
    ]
    admin = AIOKafkaAdminClient(bootstrap_servers=servers(kafka), **connection(kafka))
    try:
        await admin.start()
        results = (await admin.create_topics(wanted)).topic_errors
    finally:
        await attempt_to_close(admin.close())
    if denied := [name for name, code, *_ in results if code == errors.TopicAuthorizationFailedError.errno]:
        raise permission_error(kafka, [f"Create on topic {name}" for name in denied])
    for name, code, *detail in results:
        if code not in (0, errors.TopicAlreadyExistsError.errno):
            error = errors.for_code(code)
            raise (
                error(name)
                if error.retriable
                else UserError(f"Kafka will not create {name}: {detail}. Create it by hand.")
            )
