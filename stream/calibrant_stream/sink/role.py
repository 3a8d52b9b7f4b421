"""The sink: every calibrated record into Parquet, exactly once."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from calibrant_models.card import Card
from calibrant_models.scoring.model import raw_probabilities
from calibrant_stream.codecs.calibrated import Run, runs
from calibrant_stream.codecs.records import Record
from calibrant_stream.kafka.cards import Cards
from calibrant_stream.kafka.clients import new_consumer, running
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.kafka.positions import Fetched, Position, locate
from calibrant_stream.kafka.topics import Topic, Topics
from calibrant_stream.runtime.lifecycle import Context, Lifecycle
from calibrant_stream.sink.folder import LEDGER, file_content, gather_old_folders, keep_card
from calibrant_stream.sink.ledger import Ledger
from calibrant_stream.sink.stores import open_store

log = logging.getLogger(__name__)
POLL_S = 0.5
POLL_RECORDS = 2048
DECODE_BYTES = 2 * 2**20  # records wait as JSON until there are this many, so that tables are not tiny
CATCH_UP_S = 10  # on stopping, so that a folder is complete when the scorer has stopped first


@dataclass
class _Pending:
    """What will be one partition's next file."""

    ledger: Ledger
    position: Position
    opened: float = math.inf  # until the position has moved
    cards: dict[str, Card] = field(default_factory=dict)
    tables: list[pa.Table] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    table_bytes: int = 0
    record_bytes: int = 0

    @property
    def size(self) -> int:
        return self.table_bytes + self.record_bytes

    def advance(self, fetched: Fetched) -> None:
        self.position, self.opened = self.position.past(fetched), min(self.opened, time.monotonic())

    def commit(self) -> None:
        weights = {card.bundle: card.spec.columns.weight for card in self.cards.values()}
        self.ledger.commit(file_content(pa.concat_tables(self.tables), weights) if self.tables else None, self.position)


class Sink:
    def __init__(self, context: Context) -> None:
        self.context, self.store, self._checked = context, open_store(context.config.sink.path), False
        self.rows = context.endpoints.counter("rows", "Rows written to Parquet")
        self.files = context.endpoints.counter("files", "Parquet files written")

    async def run(self) -> None:
        await Lifecycle(self.context).run(self._work)

    async def _work(self, cluster: Cluster, topics: Topics) -> None:
        if not self._checked:
            await asyncio.to_thread(self.store.check, LEDGER)
            self._checked = True
        async with running(new_consumer(cluster.kafka, "sink")) as consumer:
            await _Session(self, cluster, topics["calibrated"], consumer).run()


class _Session:
    """One consumer's time in the group."""

    def __init__(self, sink: Sink, cluster: Cluster, topic: Topic, consumer: AIOKafkaConsumer) -> None:
        self._sink, self._context, self._settings = sink, sink.context, sink.context.config.sink
        self._cluster, self._topic, self._consumer, self._cards = cluster, topic, consumer, Cards(cluster.kafka)
        self._pending: dict[TopicPartition, _Pending] = {}
        self._untold: dict[TopicPartition, Position] = {}  # committed, and not yet copied to the group
        self._kept_cards: set[str] = set()

    async def run(self) -> None:
        member, stop_by = Membership(self._consumer, self._topic.name, self._resume, self._release), math.inf
        try:
            while time.monotonic() < stop_by:
                batch, epoch = await member.poll(POLL_S, POLL_RECORDS), member.epoch
                if batch:
                    await self._topic.confirm(self._cluster)
                async with member.lock:
                    for fetched in batch if epoch == member.epoch else ():
                        await self._take(fetched)
                    await self._flush(self._due())
                    await self._tell_group()
                if self._context.stop.is_set():
                    stop_by = min(stop_by, 0 if not batch and member.caught_up() else time.monotonic() + CATCH_UP_S)
            async with member.lock:
                await self._release()
        finally:
            with suppress(OSError):  # whatever has gone wrong, Kafka may no longer have these records
                await self._flush(list(self._pending))

    async def _resume(self, partitions: set[TopicPartition]) -> Offsets:
        self._context.endpoints.working = False
        of_group = await self._cluster.committed(self._cluster.kafka.group("sink"), partitions)
        for at in partitions:
            ledger = Ledger(self._sink.store, self._topic.id, at.partition)
            stored = await asyncio.to_thread(ledger.resume)
            # A new folder goes on where the group's last one ended.
            known = stored or (
                Position.of_group(of_group[at])
                if at in of_group
                else await asyncio.to_thread(ledger.predecessor) or Position()
            )
            position, gaps = await locate(self._cluster, self._topic, at.partition, known)
            self._context.report(gaps)
            if gaps:
                await asyncio.to_thread(ledger.commit, None, position)
            self._pending[at], self._untold[at] = _Pending(ledger, position), position
        if moved := await asyncio.to_thread(gather_old_folders, self._sink.store):
            log.info("Moved %d files from v2 and the like to their days' folders, where every reader finds them", moved)
        self._context.endpoints.working = True
        return {partition: pending.position.offset for partition, pending in self._pending.items()}

    async def _release(self) -> None:
        await self._flush(list(self._pending))
        await self._tell_group()
        self._pending, self._untold = {}, {}

    async def _take(self, fetched: Fetched) -> None:
        """A file has one set of columns, so it ends where they change."""
        at = fetched.partition
        for run in runs(fetched.records):
            card = await self._cards.get(run.card)
            if card.bundle not in self._kept_cards:
                await asyncio.to_thread(keep_card, self._sink.store, card)
                self._kept_cards.add(card.bundle)
            if any(other.raw_columns != card.raw_columns for other in self._pending[at].cards.values()):
                await self._flush([at])
            pending = self._pending[at]
            pending.cards[card.key] = card
            pending.records += run.records
            pending.record_bytes += sum(record.serialized_value_size for record in run.records)
            pending.advance(replace(fetched, records=run.records, until=run.records[-1].offset + 1))
        self._pending[at].advance(replace(fetched, records=[]))
        if self._pending[at].record_bytes >= DECODE_BYTES:
            self._decode(self._pending[at])

    def _decode(self, pending: _Pending) -> None:
        if tables := [_with_raw(run, pending.cards[run.card]) for run in runs(pending.records)]:
            pending.tables.append(pa.concat_tables(tables).combine_chunks())
            pending.table_bytes += pending.tables[-1].nbytes
        pending.records, pending.record_bytes = [], 0

    def _due(self) -> list[TopicPartition]:
        """Those that are old enough; and the largest, when together they hold as much as memory may."""
        pending, now = self._pending, time.monotonic()
        due = {partition for partition, each in pending.items() if now - each.opened >= self._settings.roll_s}
        if sum(each.size for each in pending.values()) >= self._settings.roll_mb * 2**20:
            due.add(max(pending, key=lambda partition: pending[partition].size))
        return list(due)

    async def _flush(self, partitions: list[TopicPartition]) -> None:
        for partition in partitions:
            if partition not in self._pending or self._pending[partition].opened == math.inf:
                continue
            pending = self._pending.pop(partition)  # so that a commit in doubt is never tried twice
            self._decode(pending)
            await asyncio.to_thread(pending.commit)
            self._pending[partition] = _Pending(pending.ledger, pending.position)
            self._untold[partition] = pending.position
            if pending.tables:
                self._sink.rows.inc(sum(map(len, pending.tables)))
                self._sink.files.inc()

    async def _tell_group(self) -> None:
        """The ledger is the truth. The group's copy is for measuring lag, alerting on gaps, and the next folder."""
        if self._untold:
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(
                    self._consumer.commit({p: each.for_group() for p, each in self._untold.items()}), 2
                )
                self._untold = {}


def _with_raw(run: Run, card: Card) -> pa.Table:
    table, columns = run.table(card), card.raw_columns
    null = table["status"].to_numpy() != "ok"
    found = dict(zip(table.column_names, table.columns, strict=True)) | raw_probabilities(card, run.logits, null)
    return pa.table([found[name] for name in columns.names], columns)
