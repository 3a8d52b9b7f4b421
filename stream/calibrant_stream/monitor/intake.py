"""From the monitor's three topics into its logic. Each batch is applied with its position in one transaction."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
from aiokafka import TopicPartition

from calibrant_models.card import CALIBRATED, Card
from calibrant_models.drift.labels import Label, LabelReader, Reading
from calibrant_models.drift.monitor import Monitor, Scores
from calibrant_models.drift.store import Store
from calibrant_models.reports.cells import BadCell
from calibrant_models.reports.parser import VERSION, join_id, weight_and_version
from calibrant_stream.codecs.calibrated import Run, runs
from calibrant_stream.codecs.deletions import Deletion, Echoes, Update
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.records import Record, place
from calibrant_stream.config import Role, TopicKind
from calibrant_stream.kafka.cards import Cards
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.positions import Fetched, Gap, Position, locate, record_before
from calibrant_stream.kafka.topics import INPUTS, Topics, partitions_of
from calibrant_stream.runtime.lifecycle import Context

log = logging.getLogger(__name__)


def stored_positions(store: Store, topics: Topics) -> dict[TopicPartition, Position]:
    found, bare = {}, store.offsets()
    for topic in (topics[kind] for kind in INPUTS["monitor"]):
        for at in partitions_of(topic):
            if content := store.recall(_note(topic.kind, at)):
                found[at] = Position.read(content, "The monitor's position")
            elif (offset := bare.get(f"{topic.id}/{at.partition}")) is not None:
                found[at] = Position(offset=offset)
    return found


def alert_on_gaps(monitor: Monitor, role: Role, gaps: list[Gap]) -> None:
    for gap in gaps:
        monitor.inputs.observe_gap(
            gap.id(role), gap.describe(role), {"role": role, **gap.model_dump(exclude={"origin"})}
        )


class Intake:
    def __init__(self, context: Context, monitor: Monitor, cluster: Cluster, topics: Topics, cards: Cards) -> None:
        self._context, self._monitor, self._store = context, monitor, monitor.store
        self._cluster, self._cards, self._lock = cluster, cards, asyncio.Lock()
        self.partitions = {at: topics[kind] for kind in INPUTS["monitor"] for at in partitions_of(topics[kind])}
        self._positions = stored_positions(self._store, topics)
        self._reader, self._reader_of = LabelReader(), list[str]()
        self._decoder, self._echoes = Decoder(cluster.kafka, "labels"), Echoes()

    def positions(self) -> dict[TopicPartition, Position]:
        return dict(self._positions)

    async def resume(self) -> Offsets:
        async with self._lock:
            for at, topic in self.partitions.items():
                position, gaps = await locate(self._cluster, topic, at.partition, self._positions.get(at, Position()))
                self._context.report(gaps)
                if topic.kind == "labels":
                    self._echoes.recall(at.partition, *await record_before(self._cluster, at, position))
                with self._advancing(at, position):
                    alert_on_gaps(self._monitor, "monitor", gaps)
            return {at: position.offset for at, position in self._positions.items()}

    async def take(self, fetched: Fetched) -> bool:
        async with self._lock:
            if not (position := self._positions.get(fetched.partition)) or fetched.after > position.offset:
                return False
            if fetched.until > position.offset:
                fetched = replace(
                    fetched, records=[record for record in fetched.records if record.offset >= position.offset]
                )
                await self.partitions[fetched.partition].confirm(self._cluster)
                await self._apply(fetched, position.past(fetched))
            return True

    async def _apply(self, fetched: Fetched, reached: Position) -> None:
        kind, records = self.partitions[fetched.partition].kind, fetched.records
        if kind == "calibrated":
            scores = [_scores(await self._cards.get(run.card), run) for run in runs(records)]
            with self._advancing(fetched.partition, reached):
                for each in scores:
                    self._monitor.observe_scores(each)
                self._store.add("foreign_records", len(records) - sum(len(each.ids) for each in scores))
        elif kind == "labels":
            readings = await self._labels(records)
            with self._advancing(fetched.partition, reached):
                self._monitor.observe_labels([label for each in readings for label in each.labels])
                self._monitor.observe_label_records(readings)
        else:
            with self._advancing(fetched.partition, reached):
                for source, letters in _origins(records).items():
                    self._monitor.observe_dead_letters(source, *zip(*letters, strict=True))

    @contextmanager
    def _advancing(self, at: TopicPartition, position: Position) -> Iterator[None]:
        with self._store.transaction():
            yield
            self._store.note(_note(self.partitions[at].kind, at), position.model_dump_json())
        self._positions[at] = position

    async def _labels(self, records: list[Record]) -> list[Reading]:
        if not self._decoder.is_prepared(values := [record.value for record in records]):
            await self._context.ask_registry(self._decoder.prepare, values)
        readings = self._read_labels(records, follows := self._echoes.before_tombstones(records))
        # They may be for a bundle that was announced a moment ago.
        if any(each.problems or each.strays for each in readings) and await self._cards.refresh_if_behind(
            self._cluster
        ):
            readings = self._read_labels(records, follows)
        if bad := [(record, each.problems[0]) for record, each in zip(records, readings, strict=True) if each.problems]:
            log.warning("%d label records have something unusable. At %s: %s", len(bad), place(bad[0][0]), bad[0][1])
        return readings

    def _read_labels(self, records: list[Record], follows: dict[int, bytes]) -> list[Reading]:
        if self._reader_of != (keys := list(self._cards.known)):
            self._reader, self._reader_of = LabelReader(*(self._cards.known[key].spec for key in reversed(keys))), keys
        return [self._read_record(record, follows.get(at)) for at, record in enumerate(records)]

    def _read_record(self, record: Record, follows: bytes | None) -> Reading:
        found = None
        try:
            if isinstance(found := self._decoder.decode(record.value, record.key, follows), Deletion):
                return Reading(self._withdrawals(found) if record.key or found.before is not None else [])
            reading = Reading() if found is None else self._reader.read(found, record.timestamp / 1000)
            if isinstance(found, Update) and not any(label.value and label.weight == 0 for label in reading.labels):
                old = found.earlier_id(["id"]) or found.earlier_id(["id", "variable"])
                reading.labels += self._reader.withdrawals(old[0], found.before) if old else []
            return reading
        except BadCell as problem:
            return Reading(problems=[self._decoder.reason(problem, found if isinstance(found, dict) else {})])

    def _withdrawals(self, deletion: Deletion) -> list[Label]:
        """A tombstone may have the key of the report's own records."""
        for columns in [("id",), *(card.spec.columns.id for card in self._cards.known.values())]:
            if parts := deletion.id_parts(columns):
                return self._reader.withdrawals(join_id(parts) if len(parts) > 1 else parts[0], deletion.fields)
        raise BadCell("the record is a tombstone whose key is no report's id")


def _scores(card: Card, run: Run) -> Scores:
    weight, probabilities = card.spec.columns.weight, [name + CALIBRATED for name in card.spec.variables]
    names = ["id", "scored_at", "status", *weight_and_version(card.kept), *probabilities]
    table = run.table(card, names)
    return Scores(
        card,
        table["id"].to_numpy().tolist(),
        table["scored_at"].cast(pa.int64()).to_numpy(),
        np.column_stack([column.to_numpy() for column in table.select(probabilities).flatten().columns]),
        run.logits,
        table[weight].to_numpy() if weight else np.ones(len(table)),
        table[VERSION].to_numpy() if card.spec.columns.version else np.full(len(table), np.nan),
        table["status"].to_numpy() == "placeholder",
        table["status"].to_numpy() == "deleted",
    )


def _origins(records: list[Record]) -> dict[str, list[tuple[int, float]]]:
    """Dead letters' offsets in the input, and their times, by its partition."""
    origins = defaultdict(list)
    for record in records:
        if (offset := (headers := dict(record.headers)).get("offset") or b"").isdigit():
            origins[repr(headers.get("partition"))].append((int(offset), record.timestamp / 1000))
    return origins


def _note(kind: TopicKind, at: TopicPartition) -> str:
    return f"position in {kind}, partition {at.partition}"
