"""A consumer group's offsets, where transactions commit them."""

import asyncio
from typing import Any

from aiokafka import OffsetAndMetadata, TopicPartition, errors
from aiokafka.protocol.transaction import TxnOffsetCommitRequest

from calibrant_stream.kafka.protocol import CommitAsMember, FetchOffset

SETTLE_WITHIN_S = 90  # past the 60 s after which the broker ends an abandoned transaction
UNSTABLE_OFFSET = 88  # the error code


async def committed_offset(consumer: Any, partition: TopicPartition, *, stable: bool = True) -> int | None:
    found = await committed(consumer, partition, stable=stable)
    return None if found is None else int(found.offset)


async def committed(consumer: Any, partition: TopicPartition, *, stable: bool = True) -> OffsetAndMetadata | None:
    """The group's offset, or None if it has none; if `stable`, once no transaction is still deciding it.

    aiokafka's own `committed` does not wait for that, and reads a coordinator's error as "none".
    """
    coordinator = consumer._coordinator  # its connection, unlike the client's, does not queue behind fetches
    code = 0
    try:
        async with asyncio.timeout(SETTLE_WITHIN_S):
            while True:
                await coordinator.ensure_coordinator_known()
                request = FetchOffset(coordinator.group_id, *partition, stable=stable)
                response = (await coordinator._send_req(request)).to_object()
                if not (code := response["error_code"]):
                    found = response["topics"][0]["partitions"][0]
                    if not (code := found["error_code"]):
                        return OffsetAndMetadata(found["offset"], found["note"] or "") if found["offset"] >= 0 else None
                if code not in (UNSTABLE_OFFSET, errors.CoordinatorLoadInProgressError.errno):
                    raise errors.for_code(code)(coordinator.group_id)
                await asyncio.sleep(0.05)
    except TimeoutError:
        if code != UNSTABLE_OFFSET:
            raise
        raise TimeoutError(
            f"Kafka has left a transaction open for over {SETTLE_WITHIN_S} s on group {coordinator.group_id}'s offset "
            f"in {partition.topic}, partition {partition.partition}. Going on could repeat records. "
            "See 'A hanging transaction' in docs/operating.md"
        ) from None


def commit_as_member(producer: Any, consumer: Any) -> None:
    """Make the broker refuse the producer's offsets, and so its transactions, after the consumer's next rebalance."""
    generation, member_id = consumer._coordinator.generation, consumer._coordinator.member_id
    if generation < 0 or not member_id:  # the broker checks nothing of a commit that names no member
        raise errors.UnknownMemberIdError(consumer._coordinator.group_id)
    send = producer.client.send

    async def send_as_member(node: int, request: Any, **options: Any) -> Any:
        if isinstance(request, TxnOffsetCommitRequest):
            request = CommitAsMember(request, generation, member_id)
        return await send(node, request, **options)

    producer.client.send = send_as_member
