"""A table as the records of the narratives topic, or of the labels topic."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import orjson

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import LabelParser, parse_id, parse_text
from calibrant_models.reports.feedback import COLUMNS, feedback_columns, read_feedback
from calibrant_models.reports.labelled import read_labelled
from calibrant_models.reports.parser import VERSION, Kept, input_names
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Chunk
from calibrant_models.schema import Schema
from calibrant_stream.codecs.records import MOST_RECORD_BYTES

Keyed = tuple[bytes, bytes]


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


def label_records(source: TableSource, schema: Schema) -> Iterator[Keyed]:
    """From a table of labels, or one of right/wrong feedback."""
    kept: Kept = {schema.columns.weight: "weight"} if schema.columns.weight else {}
    kept = {**kept, VERSION: "version"} if schema.columns.version else kept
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
    for record in _feedback(table, schema) if feedback else _labels(table, schema):
        yield record["id"].encode(), orjson.dumps(record)


def _id_parts(table: ReportTable, chunk: Chunk, names: tuple[str, ...], ids: list[str]) -> dict[str, list[str]]:
    if len(names) == 1:
        return {names[0]: ids}
    if len(names) != len(table.id_columns):
        raise UserError(f"The schema joins its id from {', '.join(names)}. Give one --id-column for each.")
    return {name: chunk.parse(own, parse_id) for name, own in zip(names, table.id_columns, strict=True)}


def _labels(table: ReportTable, schema: Schema) -> Iterator[dict[str, Any]]:
    data = read_labelled(table, schema)
    spell = {name: cache(LabelParser(name, variable).spelling) for name, variable in schema.variables.items()}
    rows = list(zip(data.reports.unique_ids, data.labels.tolist(), data.weights.tolist(), strict=True))
    # A label that comes again is a correction, so those of a later version go later.
    for id_, codes, weight in (
        rows[row] for row in np.nan_to_num(data.reports.versions, nan=-np.inf).argsort(kind="stable")
    ):
        labels = {name: spell[name](code) for name, code in zip(spell, codes, strict=True) if code >= 0}
        if labels:
            yield {"id": id_, **labels, **({"weight": weight} if data.weighted or not weight else {})}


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
