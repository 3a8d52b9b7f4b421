"""Consumers and producers, with the settings and the care that exactly-once delivery needs."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors

from calibrant_models.errors import UserError
from calibrant_stream.codecs.records import Record
from calibrant_stream.config import Kafka, Role
from calibrant_stream.kafka.oauth import token_provider
from calibrant_stream.kafka.patches import InvalidRecord, connections_of, forbid_reconnecting

TRANSIENT_ERRORS = (errors.KafkaError, OSError)  # OSError includes time-outs
TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
# A topic that answers a record with one of these will do so again.
REFUSALS = (
    *TOO_LARGE,
    InvalidRecord,
    errors.InvalidTimestampError,
    errors.InvalidTopicError,
    errors.PolicyViolationError,
    errors.TopicAuthorizationFailedError,
    errors.UnsupportedForMessageFormatError,
)
Client = TypeVar("Client", AIOKafkaConsumer, AIOKafkaProducer)
PRODUCE_BATCH_BYTES = 512 * 1024
CLOSE_WITHIN_S = 3
# With heartbeats on the event loop, a slow batch is no reason to leave the group and have it redelivered.
NO_POLL_LIMIT_MS = 2**31 - 1


class StartOver(ConnectionError):
    """What the role knew of the cluster, or of its place in it, no longer holds."""


def refusal_error(topic: str, error: Exception, size: int) -> UserError:
    remedy = "Raise its max.message.bytes" if isinstance(error, TOO_LARGE) else "Check its settings and permissions"
    return UserError(f"Topic {topic} refuses {size:,} bytes with {type(error).__name__}. {remedy}, and start again.")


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
    if kafka.token_url or kafka.aws_region:
        settings |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": token_provider(kafka)}
    elif kafka.username and kafka.password:
        settings["sasl_mechanism"] = kafka.sasl_mechanism
        settings["sasl_plain_username"] = kafka.username
        settings["sasl_plain_password"] = kafka.password.get_secret_value()
    return settings


def new_consumer(kafka: Kafka, role: Role | None = None, **settings: Any) -> AIOKafkaConsumer:
    """It reads only committed records, commits nothing by itself, and as a role never skips ahead."""
    return AIOKafkaConsumer(
        bootstrap_servers=servers(kafka),
        group_id=role and kafka.group(role),
        isolation_level="read_committed",
        enable_auto_commit=False,
        auto_offset_reset="none" if role else "earliest",
        session_timeout_ms=int(kafka.session_timeout_s * 1000),
        heartbeat_interval_ms=int(min(kafka.session_timeout_s / 4, 3) * 1000),
        request_timeout_ms=int((kafka.session_timeout_s + 10) * 1000),
        max_poll_interval_ms=NO_POLL_LIMIT_MS,
        metadata_max_age_ms=30_000,
        **connection(kafka),
        **settings,
    )


def new_producer(kafka: Kafka, transactional_id: str | None = None, linger_ms: int = 0) -> AIOKafkaProducer:
    return AIOKafkaProducer(
        bootstrap_servers=servers(kafka),
        transactional_id=transactional_id,
        enable_idempotence=True,
        compression_type=None if kafka.compression == "none" else kafka.compression,
        max_batch_size=PRODUCE_BATCH_BYTES,
        max_request_size=2**30,  # so that a topic's own limit is the only one
        linger_ms=linger_ms,
        retry_backoff_ms=10,  # each transaction first waits for the last one's markers
        **connection(kafka),
    )


@asynccontextmanager
async def running(client: Client) -> AsyncIterator[Client]:
    """Start a consumer or producer, and stop it for good even if the broker has gone."""
    try:
        await client.start()
        yield client
    finally:
        try:
            await attempt_to_close(client.stop())
        finally:
            forbid_reconnecting(connections := connections_of(client))
            await attempt_to_close(connections.close())


async def fence(kafka: Kafka, transactional_id: str) -> None:
    """Shut out whoever uses the id, and settle their transaction."""
    async with running(new_producer(kafka, transactional_id)):
        pass


async def attempt_to_close(closing: Awaitable[None]) -> None:
    """In a task of its own: in an outage aiokafka may hang, or raise the CancelledError of one of its tasks."""
    task = asyncio.ensure_future(closing)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=CLOSE_WITHIN_S)
    task.cancel()


async def read_to_end(kafka: Kafka, partition: TopicPartition, offset: int = 0) -> tuple[list[Record], int]:
    """Of a compacted topic: each key's latest record, in order, and the offset from which to read next."""
    latest: dict[bytes | None, Record] = {}
    async with running(new_consumer(kafka, fetch_max_wait_ms=50)) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, offset)
        end = (await consumer.end_offsets([partition]))[partition]
        while await consumer.position(partition) < end:
            for record in (await consumer.getmany(timeout_ms=100)).get(partition, []):
                latest.pop(record.key, None)
                latest[record.key] = record
    return list(latest.values()), end


def servers(kafka: Kafka) -> list[str]:
    return [server.strip() for server in kafka.bootstrap.split(",")]
