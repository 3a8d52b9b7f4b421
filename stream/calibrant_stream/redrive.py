"""Sending dead letters back to the input, each once, after their cause has been fixed."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from aiokafka import TopicPartition

from calibrant_models.bundle import load_bundle
from calibrant_models.errors import UserError
from calibrant_models.reports.status import Status
from calibrant_stream.codecs.deletions import Echoes
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import FIRST_OFFSET, Origin, Record, first_offset, origin_of
from calibrant_stream.config import Config, Kafka
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, new_consumer, new_producer, running
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.topics import Topic, partitions_of, prepare_topics

BATCH_RECORDS = 1000
Place = tuple[int, int]  # in the input: a partition, and the offset at which a record first came


@dataclass
class Redriven:
    sent: int = 0
    superseded: int = 0  # a later version of the report has come since
    deleted: int = 0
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
            followed, old_ids = await _what_followed(config, cluster, narratives, starts, ends)

            async def send(value: bytes | None, key: bytes | None, place: Place) -> Any:
                headers = [(FIRST_OFFSET, b"%d" % place[1])]
                return await producer.send(narratives.name, value, key, place[0], headers=headers)

            async for at, letters in _read(kafka, starts, ends):
                async with producer.transaction():
                    deliveries = []
                    for letter in letters:
                        if not (origin := _whole(letter, narratives)):
                            done.incomplete += 1
                        elif (since := followed.get(_place(origin))) and since.status != Status.PLACEHOLDER:
                            done.deleted += since.status == Status.DELETED
                            done.superseded += since.status != Status.DELETED
                        else:
                            done.sent += 1
                            deliveries.append(await send(letter.value, origin.key, _place(origin)))
                            if since:  # or the letter's fields would take the place of its later ones
                                update = since.record
                                place = update.partition, first_offset(update)
                                deliveries.append(await send(update.value, update.key, place))
                        if origin and (old_id := old_ids.get(_place(origin))):
                            deliveries.append(await send(None, old_id.encode(), _place(origin)))
                    await asyncio.gather(*deliveries)
                    await producer.send_offsets_to_transaction({at: letters[-1].offset + 1}, group)
    return done


def _whole(letter: Record, narratives: Topic) -> Origin | None:
    origin = origin_of(letter)
    ours = origin and origin.topic == narratives.name and origin.partition < narratives.partitions
    return origin if origin and ours and not origin.cut else None


class _Event(NamedTuple):
    """A record of the input that is about a report."""

    record: Record
    status: Status  # OK for any that is neither a deletion nor a placeholder
    version: float  # minus infinity if it has none

    def weight(self) -> tuple[bool, int]:
        """The last that replaces the report outweighs any placeholder."""
        return self.status != Status.PLACEHOLDER, first_offset(self.record)

    def follows(self, letter: Origin, sent_ms: int) -> bool:
        """Between partitions, times are all that there is to go by. In doubt, only a deletion counts."""
        if (record := self.record).partition == letter.partition:
            return first_offset(record) > letter.offset
        if self.status == Status.DELETED:
            return bool(record.timestamp >= sent_ms)
        return bool(0 < sent_ms < record.timestamp and first_offset(record) == record.offset)  # and not sent back

    def outranks(self, letter: "_Event") -> bool:
        """Given that it came later."""
        return Status.DELETED in (self.status, letter.status) or self.version >= letter.version


async def _what_followed(
    config: Config, cluster: Cluster, narratives: Topic, starts: Offsets, ends: Offsets
) -> tuple[dict[Place, _Event], dict[Place, str]]:
    """For each letter that would now undo something: the last deletion or amendment since, or else placeholder.

    And for each that changes an id: the old one, unless something has come under it since.
    """
    bundle, decoder = load_bundle(config.bundle), Decoder(config.kafka, "narratives")
    reader, is_placeholder = NarrativeReader(bundle.card(), config.scorer), bundle.reader().is_placeholder

    async def events(records: list[Record], follows: dict[int, bytes]) -> list[tuple[str, _Event]]:
        await asyncio.to_thread(decoder.prepare, values := [record.value for record in records])
        reports, rows, _ = reader.read(values, decoder, [record.key for record in records], follows)
        statuses = [Status.PLACEHOLDER if is_placeholder(text) else Status.OK for text in reports.texts]
        versions = np.fmax(reports.versions, -np.inf).tolist()
        return [
            (id_, _Event(records[row], Status.DELETED if at in reports.deleted else statuses[at], versions[at]))
            for at, (id_, row) in enumerate(zip(reports.ids, rows, strict=True))
        ]

    waiting: dict[str, list[tuple[Origin, _Event | None]]] = defaultdict(list)  # None under an old id
    async for _, letters in _read(config.kafka, starts, ends):
        read = await events(letters, {})
        last = {letter.record.offset: letter for _, letter in read}
        for id_, letter in read:
            if origin := _whole(letter.record, narratives):
                waiting[id_].append((origin, letter if letter is last[letter.record.offset] else None))
    places = {_place(origin) for own in waiting.values() for origin, _ in own}
    echoes = Echoes()
    sent_ms, later = dict.fromkeys(places, 0), defaultdict(list)  # 0 if Kafka no longer has the record
    async for at, records in _read(config.kafka, *await _stretch(cluster, narratives, places)):
        sent_ms |= {place: each.timestamp for each in records if (place := (at.partition, each.offset)) in places}
        for id_, event in await events(records, echoes.before_tombstones(records)):
            is_letter = (at.partition, first_offset(event.record)) in places  # those go back in their order
            if id_ in waiting and (not is_letter or event.status == Status.DELETED):
                later[id_].append(event)
    found, old_ids = {}, dict[Place, str]()
    for id_, own in waiting.items():
        for origin, waits in own:
            since = [each for each in later[id_] if each.follows(origin, sent_ms[_place(origin)])]
            if waits is None:
                old_ids |= {} if since else {_place(origin): id_}
            elif since := [each for each in since if each.outranks(waits)]:
                found[_place(origin)] = max(since, key=_Event.weight)
    return found, old_ids


def _place(origin: Origin) -> Place:
    return origin.partition, origin.offset


async def _stretch(cluster: Cluster, narratives: Topic, places: set[Place]) -> tuple[Offsets, Offsets]:
    """The starts and ends of what came to the input from the first of these records on."""
    firsts = {TopicPartition(narratives.name, number): offset for number, offset in sorted(places, reverse=True)}
    if not firsts:
        return {}, {}
    entries = [await cluster.stored_at(at, offset) for at, offset in firsts.items()]
    began_ms = min(entry.timestamp if entry else 0 for entry in entries)
    ends = await cluster.ends(partitions_of(narratives), stable=True)
    starts = {}
    for at, end in ends.items():
        by_time = await cluster.first_after(at, max(began_ms, 1) - 1)
        starts[at] = min(firsts.get(at, end), end if by_time is None else by_time)
    return starts, ends


async def _read(kafka: Kafka, starts: Offsets, ends: Offsets) -> AsyncIterator[tuple[TopicPartition, list[Record]]]:
    async with running(new_consumer(kafka, fetch_max_wait_ms=50)) as consumer:
        for at, start in starts.items():
            consumer.assign([at])
            consumer.seek(at, start if start <= ends[at] else 0)  # past the end, the topic is a new one
            while await consumer.position(at) < ends[at]:
                found = (await consumer.getmany(timeout_ms=100, max_records=BATCH_RECORDS)).get(at, [])
                if records := [record for record in found if record.offset < ends[at]]:
                    yield at, records
