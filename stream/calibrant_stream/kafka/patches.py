"""Every use of aiokafka's private attributes. tests/stream/test_contracts.py checks that a release still has them."""

from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.transaction import TxnOffsetCommitRequest

from calibrant_stream.kafka.protocol import CommitAsMember


class InvalidRecord(errors.BrokerResponseError):
    errno, message = 87, "INVALID_RECORD"


class UnstableOffsetCommit(errors.BrokerResponseError):
    errno, message, retriable = 88, "UNSTABLE_OFFSET_COMMIT", True


errors.kafka_errors |= {error.errno: error for error in (InvalidRecord, UnstableOffsetCommit)}  # it knows none past 79


def connections_of(client: AIOKafkaConsumer | AIOKafkaProducer) -> AIOKafkaClient:
    return client.client if isinstance(client, AIOKafkaProducer) else client._client


def forbid_reconnecting(connections: AIOKafkaClient) -> None:
    """After an error or a time-out aiokafka leaves tasks that would reconnect, and go on sending."""

    async def refuse(*_: Any, **__: Any) -> None:
        raise ConnectionAbortedError("the client is closed")

    connections._get_conn = refuse  # type: ignore[method-assign]


async def connect_to_leader(consumer: AIOKafkaConsumer, partition: TopicPartition) -> None:
    if (leader := consumer._client.cluster.leader_for_partition(partition)) not in (None, -1):
        await consumer._client.ready(leader)


def fetch_connection(consumer: AIOKafkaConsumer, partition: TopicPartition) -> object | None:
    """The open connection over which the partition's records come, if there is one."""
    leader = consumer._client.cluster.leader_for_partition(partition)
    connection = consumer._client._conns.get((leader, ConnectionGroup.DEFAULT))
    return connection if connection and connection.connected() else None


def raise_group_errors(consumer: AIOKafkaConsumer) -> None:
    coordinator: Any = consumer._coordinator
    coordinator.check_errors()


def commit_as_member(producer: AIOKafkaProducer, consumer: AIOKafkaConsumer) -> None:
    """Make the broker refuse the producer's offsets, and so its transactions, after the consumer's next rebalance."""
    coordinator: Any = consumer._coordinator
    connections: Any = producer.client
    generation, member_id, send = coordinator.generation, coordinator.member_id, connections.send
    if generation < 0 or not member_id:  # the broker checks nothing of a commit that names no member
        raise errors.UnknownMemberIdError(coordinator.group_id)

    async def send_as_member(node_id: int, request: Any, **options: Any) -> Any:
        if isinstance(request, TxnOffsetCommitRequest):
            request = CommitAsMember(request, generation, member_id)
        return await send(node_id, request, **options)

    connections.send = send_as_member


def new_batch(producer: AIOKafkaProducer, most_bytes: int) -> BatchBuilder:
    """For a transaction. It always takes its first record."""
    return BatchBuilder(most_bytes, producer._message_accumulator._compression_type, is_transactional=True)


def add_to_transaction(producer: AIOKafkaProducer, partition: TopicPartition) -> None:
    """Without a record, so that the partition gets only the transaction's marker."""
    manager: Any = producer._txn_manager
    manager.maybe_add_partition_to_txn(partition)
