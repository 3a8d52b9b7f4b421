"""The scorer's one commit routine: a batch's outputs and its checkpoints become visible together, or not at all."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import IllegalOperation, KafkaError, OffsetMetadataTooLargeError
from aiokafka.structs import RecordMetadata

from calibrant_kernels.hashes import murmur2
from calibrant_models.errors import UserError
from calibrant_stream.codecs.records import MOST_RECORD_BYTES, Outgoing, cut_to
from calibrant_stream.config import Kafka, TopicKind
from calibrant_stream.kafka.clients import PRODUCE_BATCH_BYTES, REFUSALS, TOO_LARGE, refusal_error
from calibrant_stream.kafka.cluster import Offsets
from calibrant_stream.kafka.patches import new_batch
from calibrant_stream.kafka.topics import Topics
from calibrant_stream.scorer.batches import Result
from calibrant_stream.scorer.checkpoints import Checkpoints, progress_records

COMMIT_WITHIN_S = 45  # below the broker's own limit on a transaction, 60 s
SMALLEST_LETTER_BYTES = 400
WRITTEN_KEPT = 64  # partitions, as a checkpoint's size is limited


class Oversized(KafkaError):
    """A topic refused a batch for its size. The next try sends less at a time."""


@dataclass
class Limits:
    """Learnt from refusals, since reading a topic's max.message.bytes would need another permission."""

    batch_bytes: int = PRODUCE_BATCH_BYTES
    letter_bytes: int = 2 * MOST_RECORD_BYTES


@dataclass(frozen=True)
class _Sent:
    kind: TopicKind
    records: int
    size: int
    delivery: asyncio.Future[RecordMetadata]


class Committer:
    """After a failure it must be dropped with its producer. Starting the next one aborts what this one left open."""

    def __init__(
        self, kafka: Kafka, producer: AIOKafkaProducer, writer: str, topics: Topics, limits: dict[TopicKind, Limits]
    ) -> None:
        self._kafka, self._producer, self._writer, self._topics, self._limits = kafka, producer, writer, topics, limits
        self._written: dict[str, int] = {}

    async def commit(self, result: Result, checkpoints: Checkpoints) -> Offsets:
        """Returns how far it has written in each partition that it wrote to."""
        try:
            async with asyncio.timeout(COMMIT_WITHIN_S):
                await self._producer.begin_transaction()
                letters = [cut_to(letter, self._limits["dead_letters"].letter_bytes) for letter in result.dead_letters]
                ends = await self._confirm(
                    await self._send("calibrated", result.calibrated) + await self._send("dead_letters", letters)
                )
                if "progress" in self._topics:
                    ends |= await self._confirm(
                        await self._send("progress", progress_records(self._kafka, checkpoints))
                    )
                facts = {"writer": self._writer, "written": self._written}
                offsets = {at: each.model_copy(update=facts).for_group() for at, each in checkpoints.items()}
                await self._producer.send_offsets_to_transaction(offsets, self._kafka.group("scorer"))
                await self._producer.commit_transaction()
        except (IllegalOperation, AssertionError) as error:  # how aiokafka tells of a refusal between two steps
            raise KafkaError("the broker has refused this transaction") from error
        except OffsetMetadataTooLargeError:
            raise UserError(
                "Kafka refuses the scorer's checkpoint. Set offset.metadata.max.bytes to 4096, its default."
            ) from None
        except TimeoutError:
            names = ", ".join(topic.name for topic in self._topics.values() if topic.written_by_scorers)
            raise TimeoutError(
                f"a commit took over {COMMIT_WITHIN_S} s. Check the leaders and in-sync replicas of {names}"
            ) from None
        return ends

    async def _send(self, kind: TopicKind, records: list[Outgoing]) -> list[_Sent]:
        """Whole batches at a time, partitioned by key as the Java client does."""
        by_partition, sent = defaultdict(list), []
        spread = self._topics[kind].partitions if records and kind != "progress" else 1
        keys = [record.key for record in records]
        hashes = murmur2(np.frombuffer(b"".join(keys), np.uint8), np.cumsum(list(map(len, keys)), dtype=np.int64))
        for record, partition in zip(records, (hashes % spread).tolist(), strict=True):
            by_partition[partition].append(record)
        for partition, own in by_partition.items():
            batches = [new_batch(self._producer, self._limits[kind].batch_bytes)]
            for key, value, headers in own:
                while batches[-1].append(key=key, value=value, timestamp=None, headers=headers) is None:
                    batches.append(new_batch(self._producer, self._limits[kind].batch_bytes))
            for batch in batches:
                count, size = batch.record_count(), batch.size()
                sent.append(
                    _Sent(
                        kind,
                        count,
                        size,
                        await self._producer.send_batch(batch, self._topics[kind].name, partition=partition),
                    )
                )
        return sent

    async def _confirm(self, sent: list[_Sent]) -> Offsets:
        """aiokafka would commit even though a batch was refused."""
        ends = {}
        for batch in sent:
            topic = self._topics[batch.kind]
            try:
                stored = await batch.delivery
            except REFUSALS as error:
                if isinstance(error, TOO_LARGE) and self._send_less(batch):
                    raise Oversized(f"{topic.name} refused {batch.size:,} bytes at once") from None
                raise refusal_error(topic.name, error, batch.size) from None
            if stored.offset >= 0:  # unknown for a batch that was sent twice
                ends[TopicPartition(topic.name, stored.partition)] = end = stored.offset + batch.records
                self._written.pop(key := topic.partition_key(stored.partition), None)
                self._written[key] = end
        self._written = dict(list(self._written.items())[-WRITTEN_KEPT:])
        return ends

    def _send_less(self, refused: _Sent) -> bool:
        """Whether there is a way to. A calibrated record cannot be cut."""
        limits = self._limits[refused.kind]
        if refused.records > 1:
            limits.batch_bytes = refused.size // 2
        elif refused.kind == "dead_letters" and min(refused.size, limits.letter_bytes) // 2 >= SMALLEST_LETTER_BYTES:
            limits.letter_bytes = min(refused.size, limits.letter_bytes) // 2
        else:
            return False
        return True
