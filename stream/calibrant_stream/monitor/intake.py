"""From the monitor's three topics into its logic. Each batch is applied with its offset in one transaction."""

import logging
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
from aiokafka import TopicPartition

from calibrant_models.card import Card
from calibrant_models.columns import CALIBRATED
from calibrant_models.drift.labels import SHARED_FIELDS, Label, LabelReader
from calibrant_models.drift.monitor import Monitor, Scores
from calibrant_models.tables.cells import BadCell
from calibrant_models.tables.reports import VERSION, weight_and_version
from calibrant_stream.codecs.calibrated import Run, runs
from calibrant_stream.codecs.records import parse_object, place
from calibrant_stream.config import TopicKind
from calibrant_stream.kafka.cards import Cards
from calibrant_stream.kafka.topics import Topics
from calibrant_stream.monitor.faust_patches import Fetched

log = logging.getLogger(__name__)
KINDS: tuple[TopicKind, ...] = ("calibrated", "labels", "dead_letters")


class Intake:
    def __init__(self, monitor: Monitor, topics: Topics, cards: Cards) -> None:
        self._monitor, self._state, self._cards = monitor, monitor.state, cards
        self._kinds = {topics[kind].name: kind for kind in KINDS}
        self._sources = {
            TopicPartition(topic.name, number): f"{topic.id}/{number}"
            for topic in map(topics.__getitem__, KINDS)
            for number in range(topic.partitions)
        }
        self._readers: dict[str, LabelReader] = {}
        self._unknown_fields: set[str] = set()

    def offsets(self) -> dict[TopicPartition, int]:
        stored = self._state.offsets()
        return {partition: stored[source] for partition, source in self._sources.items() if source in stored}

    async def take(self, fetched: Fetched) -> bool:
        """False, with nothing applied, if records before this batch have been missed."""
        start, state = self.offsets().get(fetched.partition, 0), self._state
        if fetched.after > start or fetched.partition not in self._sources:
            return False
        if not (records := [record for record in fetched.records if record.offset >= start]):
            return True
        kind = self._kinds[fetched.partition.topic]
        scores = (
            [_scores(await self._cards.get(run.card), run) for run in runs(records)] if kind == "calibrated" else []
        )
        labels, refused = await self._labels(records) if kind == "labels" else ([], 0)
        with state.transaction():
            for each in scores:
                self._monitor.observe_scores(each)
            if kind == "calibrated":
                state.add("foreign_records", len(records) - sum(len(each.ids) for each in scores))
            elif kind == "labels":
                self._monitor.observe_labels(labels)
                state.add("label_records", len(records))
                state.add("bad_labels", refused)
            else:
                for source, offsets in _origins(records).items():
                    self._monitor.observe_dead_letters(source, offsets)
            state.advance(self._sources[fetched.partition], records[-1].offset + 1)
        return True

    async def _labels(self, records: list[Any]) -> tuple[list[Label], int]:
        self._unknown_fields.clear()
        labels, problems = self._read_labels(records)
        if problems or self._unknown_fields:  # they may be for a bundle that was announced a moment ago
            await self._cards.refresh()
            labels, problems = self._read_labels(records)
        if problems:
            log.warning("Ignoring %d label records. The first is at %s", len(problems), problems[0])
        return labels, len(problems)

    def _read_labels(self, records: list[Any]) -> tuple[list[Label], list[str]]:
        for key, card in self._cards.known.items():
            self._readers[key] = self._readers.get(key) or LabelReader(card.spec)
        labels, problems = [], []
        for record in (record for record in records if record.value is not None):
            try:
                labels += self._read_record(parse_object(record.value))
            except BadCell as problem:
                problems.append(f"{place(record)}: {problem}")
        return labels, problems

    def _read_record(self, fields: dict[str, Any]) -> list[Label]:
        """By the newest bundle that understands it; and by earlier ones, for the fields that that one lacks."""
        labels, problems, understood = [], [], False
        for reader in (self._readers[key] for key in reversed(self._cards.known)):
            try:
                labels += reader.read(fields)
            except BadCell as problem:
                problems.append(problem)
                continue
            fields, understood = reader.unread(fields), True
            if fields.keys() <= set(SHARED_FIELDS):
                return labels
        if not understood:
            raise problems[0]
        self._unknown_fields.update(fields)
        return labels


def _scores(card: Card, run: Run) -> Scores:
    weight, probabilities = card.spec.columns.weight, [name + CALIBRATED for name in card.spec.variables]
    names = ["id", "scored_at", "status", *weight_and_version(card.kept), *probabilities]
    table = run.table(pa.schema(map(card.columns.field, names)))
    return Scores(
        card,
        table["id"].to_numpy().tolist(),
        table["scored_at"].cast(pa.int64()).to_numpy(),
        np.column_stack([column.to_numpy() for column in table.select(probabilities).flatten().columns]),
        run.logits,
        table[weight].to_numpy() if weight else np.ones(len(table)),
        table[VERSION].to_numpy() if card.spec.columns.version else np.full(len(table), np.nan),
        table["status"].to_numpy() == "placeholder",
    )


def _origins(records: list[Any]) -> dict[str, list[int]]:
    """Dead letters' offsets in the input, by its partition."""
    origins = defaultdict(list)
    for headers in (dict(record.headers) for record in records):
        if (offset := headers.get("offset") or b"").isdigit():
            origins[repr(headers.get("partition"))].append(int(offset))
    return origins
