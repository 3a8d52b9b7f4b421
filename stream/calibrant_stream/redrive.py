"""Sending dead letters back to the input, each once, after their cause has been fixed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass

from aiokafka import TopicPartition

from calibrant_models.bundle import load_bundle
from calibrant_models.errors import UserError
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import FIRST_OFFSET, Origin, Record, first_offset, origin_of
from calibrant_stream.config import Config, Kafka
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, new_consumer, new_producer, running
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.topics import Topic, partitions_of, prepare_topics

BATCH_RECORDS = 1000


@dataclass
class Redriven:
    sent: int = 0
    superseded: int = 0  # a later version of the report has come since
    incomplete: int = 0  # cut to fit its topic, or not from this input


def redrive(config: Config) -> Redriven:
    try:
        return asyncio.run(_redrive(config))
    except TRANSIENT_ERRORS as error:
        raise UserError(
            f"Redriving stopped: {str(error) or repr(error)}. Check Kafka and this user's permissions, and run it "
            "again. It goes on where it stopped."
        ) from None


async def _redrive(config: Config) -> Redriven:
    """Its group's offsets commit with what it sends. Letters that come back meanwhile wait for the next run."""
    kafka, done = config.kafka, Redriven()
    group, writer = f"{kafka.group('scorer')}-redrive", kafka.transactional_id("redrive")
    with closing(Cluster(kafka)) as cluster:
        topics = await prepare_topics(cluster, {"dead_letters": "Read", "narratives": "Read and Write"}, create=False)
        narratives, partitions = topics["narratives"], partitions_of(topics["dead_letters"])
        async with running(new_producer(kafka, writer)) as producer:
            while await cluster.undecided(group, partitions):
                await asyncio.sleep(0.1)
            ends, committed = await cluster.ends(partitions, stable=True), await cluster.committed(group, partitions)
            starts = {at: committed[at].offset if at in committed else 0 for at in partitions}
            superseded = await _superseded(config, cluster, narratives, starts, ends)
            async for at, letters in _read(kafka, starts, ends):
                async with producer.transaction():
                    deliveries = []
                    for letter in letters:
                        if not (origin := _whole(letter, narratives)):
                            done.incomplete += 1
                        elif (origin.partition, origin.offset) in superseded:
                            done.superseded += 1
                        else:
                            headers = [(FIRST_OFFSET, b"%d" % origin.offset)]
                            deliveries.append(
                                await producer.send(
                                    narratives.name, letter.value, origin.key, origin.partition, headers=headers
                                )
                            )
                    done.sent += len(await asyncio.gather(*deliveries))
                    await producer.send_offsets_to_transaction({at: letters[-1].offset + 1}, group)
    return done


def _whole(letter: Record, narratives: Topic) -> Origin | None:
    origin = origin_of(letter)
    ours = origin and origin.topic == narratives.name and origin.partition < narratives.partitions
    return origin if origin and ours and not origin.cut else None


async def _superseded(
    config: Config, cluster: Cluster, narratives: Topic, starts: Offsets, ends: Offsets
) -> set[tuple[int, int]]:
    """The letters' places in the input, for those that would now replace a later amendment."""
    bundle, decoder = load_bundle(config.bundle), Decoder(config.kafka, "narratives")
    if bundle.schema.columns.version:  # then the order of arrival does not decide
        return set()
    reader, is_placeholder = NarrativeReader(bundle.card(), config.scorer), bundle.reader().is_placeholder

    async def ids(records: list[Record]) -> list[tuple[Record, str]]:
        await asyncio.to_thread(decoder.prepare, values := [record.value for record in records])
        reports, rows, _ = reader.read(values, decoder)
        each = zip(rows, reports.ids, reports.texts, strict=True)
        return [(records[row], id_) for row, id_, text in each if not is_placeholder(text)]

    waiting: dict[tuple[int, int], str] = {}
    async for _, letters in _read(config.kafka, starts, ends):
        whole = ((_whole(letter, narratives), id_) for letter, id_ in await ids(letters))
        waiting |= {(origin.partition, origin.offset): id_ for origin, id_ in whole if origin}
    firsts = {TopicPartition(narratives.name, number): offset for number, offset in sorted(waiting, reverse=True)}
    latest = {(partition, id_): -1 for (partition, _), id_ in waiting.items()}
    async for at, records in _read(config.kafka, firsts, await cluster.ends(firsts, stable=True)):
        for record, id_ in await ids([each for each in records if (at.partition, first_offset(each)) not in waiting]):
            if (at.partition, id_) in latest:
                latest[at.partition, id_] = max(latest[at.partition, id_], first_offset(record))
    return {(partition, offset) for (partition, offset), id_ in waiting.items() if latest[partition, id_] > offset}


async def _read(kafka: Kafka, starts: Offsets, ends: Offsets) -> AsyncIterator[tuple[TopicPartition, list[Record]]]:
    async with running(new_consumer(kafka, fetch_max_wait_ms=50)) as consumer:
        for at, start in starts.items():
            consumer.assign([at])
            consumer.seek(at, start if start <= ends[at] else 0)  # past the end, the topic is a new one
            while await consumer.position(at) < ends[at]:
                found = (await consumer.getmany(timeout_ms=100, max_records=BATCH_RECORDS)).get(at, [])
                if records := [record for record in found if record.offset < ends[at]]:
                    yield at, records
