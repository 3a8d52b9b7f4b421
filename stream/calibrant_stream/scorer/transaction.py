"""The scorer's one commit routine: a batch's outputs and its offsets become visible together, or not at all."""

import asyncio
from collections import defaultdict
from typing import Any

from aiokafka.errors import IllegalOperation, KafkaError
from aiokafka.partitioner import murmur2

from calibrant_stream.codecs.records import Outgoing
from calibrant_stream.kafka.topics import Topic, Topics
from calibrant_stream.scorer.batches import Result

COMMIT_WITHIN_S = 45  # below the broker's own limit on a transaction, 60 s


async def commit(producer: Any, topics: Topics, group: str, result: Result) -> None:
    """After a failure the producer must be dropped. Starting the next one aborts what this one left open."""
    try:
        async with asyncio.timeout(COMMIT_WITHIN_S):
            await producer.begin_transaction()
            deliveries = await _send(producer, topics["calibrated"], result.calibrated)
            deliveries += await _send(producer, topics["dead_letters"], result.dead_letters)
            # With the offset goes the clock, so that whoever resumes here stamps amendments later still.
            offsets = {each: (offset, str(result.scored_until_us)) for each, offset in result.next_offsets.items()}
            await producer.send_offsets_to_transaction(offsets, group)
            await asyncio.gather(*deliveries)  # aiokafka would commit even though a batch was refused
            await producer.commit_transaction()
    except (IllegalOperation, AssertionError) as error:  # how aiokafka tells of a refusal that came between two steps
        raise KafkaError("the broker has refused this transaction") from error


async def _send(producer: Any, topic: Topic, records: list[Outgoing]) -> list[asyncio.Future[Any]]:
    """Whole batches at a time, partitioned by key as the Java client does."""
    by_partition = defaultdict(list)
    for record in records:
        by_partition[(murmur2(record.key or b"") & 0x7FFFFFFF) % topic.partitions].append(record)
    deliveries = []
    for partition, own in by_partition.items():
        batch = producer.create_batch()
        for key, value, headers in own:
            while batch.append(key=key, value=value, timestamp=None, headers=headers) is None:
                deliveries.append(await producer.send_batch(batch, topic.name, partition=partition))
                batch = producer.create_batch()
        deliveries.append(await producer.send_batch(batch, topic.name, partition=partition))
    return deliveries
