"""The sink: every calibrated record into Parquet, exactly once."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from calibrant_models.card import Card, parquet_metadata
from calibrant_models.columns import column_changes
from calibrant_models.errors import UserError
from calibrant_models.scoring import raw_probabilities
from calibrant_stream.codecs.calibrated import Run, runs
from calibrant_stream.codecs.records import place
from calibrant_stream.kafka.cards import Cards
from calibrant_stream.kafka.clients import new_consumer, running
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.kafka.offsets import committed_offset
from calibrant_stream.kafka.topics import Topics
from calibrant_stream.runtime.lifecycle import Context, keep_working
from calibrant_stream.sink.ledger import Ledger, claim_columns, folder_columns

POLL_S = 0.5
POLL_RECORDS = 2048
DECODE_BYTES = 2 * 2**20  # records wait as JSON until there are this many, so that tables are not tiny
CATCH_UP_S = 10  # on stopping, so that a folder is complete when the scorer has stopped first


@dataclass
class _Pending:
    """What will be one partition's next file."""

    ledger: Ledger
    first_offset: int
    next_offset: int = 0
    opened: float = 0.0
    cards: dict[str, Card] = field(default_factory=dict)
    tables: list[pa.Table] = field(default_factory=list)
    records: list[Any] = field(default_factory=list)
    table_bytes: int = 0
    record_bytes: int = 0

    @property
    def size(self) -> int:
        return self.table_bytes + self.record_bytes


class Sink:
    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.config.sink
        self._rows = context.endpoints.counter("rows", "Rows written to Parquet")
        self._files = context.endpoints.counter("files", "Parquet files written")
        self._pending: dict[TopicPartition, _Pending] = {}
        self._columns: pa.Schema | None = None
        self._misfit: str | None = None

    async def run(self) -> None:
        await keep_working(self._context, self._work)

    async def _work(self, topics: Topics) -> None:
        kafka, topic = self._context.config.kafka, topics["calibrated"]
        cards, self._pending, self._columns = Cards(kafka, topics["bundles"]), {}, None
        async with running(new_consumer(kafka, "sink")) as consumer:

            async def resume(partitions: set[TopicPartition]) -> dict[TopicPartition, int]:
                self._pending = {}
                for partition in partitions:
                    ledger = Ledger(self._settings.path, topic.id, partition.partition)
                    # A new folder goes on where the group's last one ended.
                    start = await asyncio.to_thread(ledger.resume) or await committed_offset(consumer, partition) or 0
                    self._pending[partition] = _Pending(ledger, start)
                return {partition: pending.first_offset for partition, pending in self._pending.items()}

            async def release() -> None:
                await self._flush(consumer, list(self._pending))

            member, stop_by = Membership(self._context, consumer, topic.name, resume, release), np.inf
            while time.monotonic() < stop_by:
                fetched = await member.poll(POLL_S, POLL_RECORDS)
                epoch = member.epoch
                async with member.lock:
                    for partition, records in fetched.items() if epoch == member.epoch else ():
                        if not await self._take(cards, self._pending[partition], records):
                            consumer.pause(partition)
                    await self._flush(consumer, self._due())
                if self._context.stop.is_set() or self._misfit:
                    stop_by = min(
                        stop_by, 0 if not fetched and await member.caught_up() else time.monotonic() + CATCH_UP_S
                    )
            async with member.lock:
                await release()
        if self._misfit:
            raise UserError(self._misfit)

    async def _take(self, cards: Cards, pending: _Pending, records: list[Any]) -> bool:
        """Whether all the records fit the folder. Those before the first that does not are taken."""
        for run in runs(records):
            card = await cards.get(run.card)
            if self._columns is None:
                await cards.refresh()
                newest = list(cards.known.values())[-1].raw_columns
                self._columns = folder_columns(self._settings.path) or claim_columns(self._settings.path, newest)
            if card.key not in pending.cards and (changes := column_changes(self._columns, card.raw_columns)):
                self._misfit = (
                    f"The record at {place(run.records[0])} does not fit {self._settings.path}: bundle {card.key} "
                    f"{changes}. Nothing is lost. If that bundle is the newer, set a new sink.path; if it is the "
                    "older, run the sink on the old path until it stops with this message."
                )
                return False
            pending.opened = pending.opened or time.monotonic()
            pending.cards[card.key] = card
            pending.records += run.records
            pending.record_bytes += sum(len(record.value) for record in run.records)
            pending.next_offset = run.records[-1].offset + 1
        if pending.record_bytes >= DECODE_BYTES:
            self._decode(pending)
        return True

    def _decode(self, pending: _Pending) -> None:
        tables = [_with_raw(run, pending.cards[run.card], self._columns) for run in runs(pending.records)]
        if tables:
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

    async def _flush(self, consumer: Any, partitions: list[TopicPartition]) -> None:
        for partition in partitions:
            if not (pending := self._pending[partition]).size:
                continue
            self._decode(pending)
            table = pa.concat_tables(pending.tables).replace_schema_metadata(
                parquet_metadata(list(pending.cards.values()))
            )
            await asyncio.to_thread(pending.ledger.commit, table, pending.first_offset, pending.next_offset)
            self._pending[partition] = _Pending(pending.ledger, pending.next_offset)
            self._rows.inc(len(table))
            self._files.inc()
            with suppress(KafkaError, TimeoutError):  # the ledger is the truth; the group's offset follows it
                await asyncio.wait_for(consumer.commit({partition: pending.next_offset}), 5)


def _with_raw(run: Run, card: Card, columns: pa.Schema) -> pa.Table:
    table = run.table(card.columns)
    null = table["status"].to_numpy() != "ok"
    found = dict(zip(table.column_names, table.columns, strict=True)) | raw_probabilities(card, run.logits, null)
    return pa.table([found[name] for name in columns.names], columns)
