"""Reaching the cluster: connections, topics and permissions."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.conn import collect_hosts, create_conn

from calibrant_models.errors import UserError
from calibrant_stream.config import Kafka, Role, TopicKind
from calibrant_stream.requests import DescribeTopics, FetchStableOffset

Access = Literal["Read", "Write"]
Needs = Mapping[TopicKind, Access]
NEEDS: dict[Role, Needs] = {
    "scorer": {"narratives": "Read", "calibrated": "Write", "dead_letters": "Write", "bundles": "Write"},
    "sink": {"calibrated": "Read", "bundles": "Read"},
    "monitor": {"calibrated": "Read", "labels": "Read", "dead_letters": "Read", "bundles": "Read", "alerts": "Write"},
}
OPERATION_BITS = {"Read": 1 << 3, "Write": 1 << 4}
PASSING = (errors.KafkaError, OSError)  # OSError includes time-outs
PRODUCE_BATCH_BYTES = 512 * 1024
CLOSE_WITHIN_S = 3
SETTLE_WITHIN_S = 90  # past the 60 s after which the broker ends an abandoned transaction
UNSTABLE_OFFSET = 88  # the error code
# With heartbeats on the event loop, a slow batch is no reason to leave the group and have it redelivered.
NO_POLL_LIMIT_MS = 2**31 - 1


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


def connection(kafka: Kafka) -> dict[str, Any]:
    """The arguments that every aiokafka client takes."""
    settings: dict[str, Any] = {"client_id": "calibrant", "security_protocol": kafka.security_protocol}
    if kafka.security_protocol.endswith("SSL"):
        try:
            settings["ssl_context"] = context = ssl.create_default_context(cafile=kafka.ca_file)
            if kafka.cert_file:
                context.load_cert_chain(kafka.cert_file, kafka.key_file)
        except OSError as error:
            files = ", ".join(str(file) for file in (kafka.ca_file, kafka.cert_file, kafka.key_file) if file)
            raise UserError(f"Cannot load the TLS files {files}: {error}.") from None
    if kafka.username and kafka.password:
        settings["sasl_mechanism"] = kafka.sasl_mechanism
        settings["sasl_plain_username"] = kafka.username
        settings["sasl_plain_password"] = kafka.password.get_secret_value()
    return settings


def new_consumer(kafka: Kafka, role: Role | None = None, **settings: Any) -> Any:
    """It reads only committed records, commits nothing by itself, and never skips ahead."""
    return AIOKafkaConsumer(
        bootstrap_servers=_servers(kafka),
        group_id=role and kafka.group(role),
        isolation_level="read_committed",
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        session_timeout_ms=int(kafka.session_timeout_s * 1000),
        heartbeat_interval_ms=int(min(kafka.session_timeout_s / 4, 3) * 1000),
        request_timeout_ms=int((kafka.session_timeout_s + 10) * 1000),
        max_poll_interval_ms=NO_POLL_LIMIT_MS,
        metadata_max_age_ms=30_000,
        **connection(kafka),
        **settings,
    )


def new_producer(kafka: Kafka, transactional_id: str | None = None, linger_ms: int = 0) -> Any:
    return AIOKafkaProducer(
        bootstrap_servers=_servers(kafka),
        transactional_id=transactional_id,
        enable_idempotence=True,
        compression_type="lz4",
        max_batch_size=PRODUCE_BATCH_BYTES,
        linger_ms=linger_ms,
        **connection(kafka),
    )


@asynccontextmanager
async def running(client: Any) -> AsyncIterator[Any]:
    """Start a consumer or producer, and stop it for good even if the broker has gone."""
    try:
        await client.start()
        yield client
    finally:
        connections = client.client if isinstance(client, AIOKafkaProducer) else client._client
        try:
            await attempt_to_close(client.stop())
        finally:
            # After an error or a time-out aiokafka leaves tasks that would reconnect, and go on sending.
            connections._get_conn = _refuse_to_connect
            await attempt_to_close(connections.close())


async def attempt_to_close(closing: Awaitable[None]) -> None:
    """In a task of its own: in an outage aiokafka may hang, or raise the CancelledError of one of its tasks."""
    task = asyncio.ensure_future(closing)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=CLOSE_WITHIN_S)
    task.cancel()


async def _refuse_to_connect(*_: Any, **__: Any) -> None:
    raise ConnectionAbortedError("the client is closed")


async def committed_offset(consumer: Any, partition: TopicPartition) -> int | None:
    """The group's offset, once no transaction is still deciding it. None if it has none.

    aiokafka's own `committed` does not wait for that, and reads a coordinator's error as "none".
    """
    coordinator = consumer._coordinator  # its connection, unlike the client's, does not queue behind fetches
    async with asyncio.timeout(SETTLE_WITHIN_S):
        while True:
            await coordinator.ensure_coordinator_known()
            response = (await coordinator._send_req(FetchStableOffset(coordinator.group_id, *partition))).to_object()
            if not (code := response["error_code"]):
                found = response["topics"][0]["partitions"][0]
                if not (code := found["error_code"]):
                    return int(found["offset"]) if found["offset"] >= 0 else None
            if code not in (UNSTABLE_OFFSET, errors.CoordinatorLoadInProgressError.errno):
                raise errors.for_code(code)(coordinator.group_id)
            await asyncio.sleep(0.05)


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
    for host, port, _ in collect_hosts(_servers(kafka)):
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
        except PASSING as error:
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
    admin = AIOKafkaAdminClient(bootstrap_servers=_servers(kafka), **connection(kafka))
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


def _servers(kafka: Kafka) -> list[str]:
    return [server.strip() for server in kafka.bootstrap.split(",")]
