"""Feeding the narratives and labels topics, from records or from a table."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np
import orjson

from calibrant_models.bundle import load_bundle
from calibrant_models.errors import UserError
from calibrant_models.identity import current_rows
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.audits import REVIEW_WEIGHT, review_weights
from calibrant_models.reports.cells import LabelParser, is_missing, parse_id, parse_text
from calibrant_models.reports.feedback import COLUMNS, feedback_columns, read_feedback
from calibrant_models.reports.labelled import NoLabels, label_columns, read_labelled
from calibrant_models.reports.parser import Kept, input_names, version_of
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk
from calibrant_models.schema import Schema
from calibrant_stream.codecs.records import MOST_RECORD_BYTES
from calibrant_stream.config import Config, Kafka, TopicKind
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS, new_producer, running
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import prepare_topics

CONFIRM_EVERY = 2048  # records
CONFIRM_WITHIN_S = 60
Keyed = tuple[bytes, bytes]


def can_publish(kafka: Kafka, kind: str) -> bool:
    """Whether that topic is read as the flat JSON that is written here."""
    return getattr(kafka.formats, kind) in ("json", "connect") and (kind == "labels" or not kafka.fields)


def publish_table(
    config: Config, source: TableSource, *, labels: bool, rate: float | None
) -> tuple[int, str, list[str]]:
    """The records sent, their topic, and notes. The whole table is checked before any of it is sent."""
    bundle = load_bundle(config.bundle)
    kind: TopicKind = "labels" if labels else "narratives"
    if not can_publish(config.kafka, kind):
        form = getattr(config.kafka.formats, kind)
        setting = "[kafka.fields]" if form in ("json", "connect") else f"[kafka.formats] {kind} = {form!r}"
        raise UserError(f"publish writes flat JSON, which is not read under {setting}. Use that topic's own producer.")
    notes = [] if labels else ReportTable(source, bundle.schema.columns, bundle.kept).notes

    def records() -> Iterator[Keyed]:
        if labels:
            return label_records(source, bundle.schema, notes)
        return narrative_records(source, bundle.schema, bundle.kept)

    deque(records(), maxlen=0)
    return asyncio.run(publish(config.kafka, kind, records(), rate)), config.kafka.topic(kind), notes


async def publish(kafka: Kafka, kind: TopicKind, records: Iterable[Keyed], rate: float | None = None) -> int:
    """Returns once the broker has confirmed every record. `rate` is in records a second."""
    sent = confirmed = 0
    try:
        with closing(Cluster(kafka)) as cluster:
            topic = (await prepare_topics(cluster, {kind: "Write"}))[kind]
        async with running(new_producer(kafka, linger_ms=5)) as producer:
            began, deliveries = time.monotonic(), []
            for key, value in records:
                if rate and (early := began + sent / rate - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                deliveries.append(await producer.send(topic.name, value, key))
                if (sent := sent + 1) % CONFIRM_EVERY == 0:
                    await asyncio.wait_for(asyncio.gather(*deliveries), CONFIRM_WITHIN_S)
                    deliveries, confirmed = [], sent
            await asyncio.wait_for(asyncio.gather(*deliveries), CONFIRM_WITHIN_S)
    except TRANSIENT_ERRORS as error:
        raise UserError(
            f"Publishing stopped after {confirmed:,} confirmed records: {str(error) or repr(error)}. Check that Kafka "
            "is running (`calibrant broker` starts one) and publish again; a report that comes twice counts once."
        ) from None
    return sent


def narrative_records(source: TableSource, schema: Schema, kept: Kept) -> Iterator[Keyed]:
    """Under the schema's column names, whatever the table calls them."""
    table, columns = ReportTable(source, schema.columns, kept), schema.columns
    for chunk in table.table.chunks(table.columns):
        reports = table.reports(chunk)
        ids, found = reports.unique_ids, reports.fields.to_pydict()
        # A version that is also kept, or is the time, goes in that form: both can be read from it.
        fields = {name: found[field] for field, name in reversed(input_names(columns, kept).items())}
        fields |= _id_parts(table, chunk, columns.id, ids)
        if len(table.text_columns) == len(columns.text) and table.text_width == columns.text_width:
            parts = (chunk.parse(own, parse_text) for own in table.text_columns)
            fields |= dict(zip(columns.text, parts, strict=True))
        else:
            fields[columns.text[0]] = reports.texts
        for number, id_, row in zip(chunk.numbers, ids, zip(*fields.values(), strict=True), strict=True):
            value = orjson.dumps(dict(zip(fields, row, strict=True)), option=orjson.OPT_UTC_Z)
            if len(value) > MOST_RECORD_BYTES:
                raise UserError(
                    f"{source.path}, row {number}: {len(value):,} bytes, "
                    f"and a record holds {MOST_RECORD_BYTES:,}. Shorten it."
                )
            yield id_.encode(), value


def label_records(source: TableSource, schema: Schema, notes: list[str] | None = None) -> Iterator[Keyed]:
    """From a table of labels, or one of right/wrong feedback. `notes` is filled with those on the labels."""
    kept: Kept = {schema.columns.weight: "weight"} if schema.columns.weight else {}
    kept = {**kept, **version_of(schema.columns)}
    columns = schema.columns.model_copy(update={"time": None})
    table = ReportTable(source, columns, kept, need_text=False)
    if not table.id_columns:
        if not all(map(table.table.find, source.text_columns or columns.text)):
            raise UserError(
                f"{source.path} has neither ids nor narratives, so its labels cannot find their reports. "
                "Name a column with --id-column or --text-column."
            )
        table = ReportTable(source, columns, kept)
    feedback = all(map(table.table.find, COLUMNS))
    for record in _feedback(table, schema) if feedback else _labels(table, schema, [] if notes is None else notes):
        yield record["id"].encode(), orjson.dumps(record)


def _id_parts(table: ReportTable, chunk: Chunk, names: tuple[str, ...], ids: list[str]) -> dict[str, list[str]]:
    if len(names) == 1:
        return {names[0]: ids}
    if len(names) != len(table.id_columns):
        raise UserError(f"The schema joins its id from {', '.join(names)}. Give one --id-column for each.")
    return {name: chunk.parse(own, parse_id) for name, own in zip(names, table.id_columns, strict=True)}


def _labels(table: ReportTable, schema: Schema, notes: list[str]) -> Iterator[dict[str, Any]]:
    columns = label_columns(table, schema)
    data = read_labelled(table, schema, need_labels=not columns).each_id_once()  # it may only withdraw some
    notes[:] = data.notes
    spell = {name: cache(LabelParser(name, variable).spelling) for name, variable in schema.variables.items()}
    [chunk], ids = data.chunks, data.reports.unique_ids
    written: dict[str, dict[str, str]] = defaultdict(dict)
    for name, column in columns.items():  # a blank, or R's NA for one, says nothing; but "unknown" withdraws a label
        parser = LabelParser(name, schema.variables[name])
        for id_, text in zip(ids, chunk.parse(column, parse_text), strict=True):
            if text and not is_missing(text) and parser(text) == UNKNOWN:
                written[id_][name] = text
    chosen = (review_weights(chunk) == 0) & (data.weights == 0)
    if not written and not (data.labels[~chosen] != UNKNOWN).any():
        raise NoLabels(f"{table.table.source.path} has no label to send or withdraw. Label some random rows.")
    for row in sorted(set(current_rows(ids, data.reports.versions, np.zeros(len(ids), bool)).tolist())):
        codes, weight = data.labels[row].tolist(), float(data.weights[row])
        labels = written[ids[row]] | {n: spell[n](code) for n, code in zip(spell, codes, strict=True) if code >= 0}
        extra = {"weight": weight} if data.weighted or not weight else {}
        if labels:
            yield {"id": ids[row], **labels, **extra, **({REVIEW_WEIGHT: 0} if chosen[row] else {})}


def _feedback(table: ReportTable, schema: Schema) -> Iterator[dict[str, Any]]:
    for chunk in table.table.chunks([*table.columns, *feedback_columns(table.table)]):
        feedback = read_feedback(table.table, chunk, schema)
        for row, (id_, name) in enumerate(zip(table.reports(chunk).unique_ids, feedback.variables, strict=True)):
            yield {
                "id": id_,
                "variable": name,
                "answer": schema.variables[name].outcomes[feedback.answers[row]],
                "correct": bool(feedback.correct[row]),
                "chance": float(feedback.chances[row]),
                **({"weight": float(feedback.weights[row])} if table.table.find("weight") else {}),
            }
