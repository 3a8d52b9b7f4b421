"""Avro: reading any writer's records, and writing calibrated ones.

The schema of those follows from their card, so the sink and the monitor need no registry.
"""

import io
import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import fastavro
import pyarrow as pa

from calibrant_models.reports.kept import TIMESTAMP
from calibrant_stream.codecs import connect

AVRO_TYPES: dict[pa.DataType, Any] = {
    pa.string(): "string",
    pa.float64(): "double",
    pa.int64(): "long",
    pa.bool_(): "boolean",
    TIMESTAMP: {"type": "long", "logicalType": "timestamp-micros"},
}
CLASSES = {"type": "map", "values": "double"}  # its keys, unlike Avro's names, may be any text


TIME_UNITS = (
    connect.TIME_UNITS
    | {"date": connect.DAY}
    | {
        f"{zone}timestamp-{name}": unit
        for zone in ("", "local-")
        for name, unit in (
            ("millis", connect.MILLISECOND),
            ("micros", connect.MICROSECOND),
            ("nanos", connect.NANOSECOND),
        )
    }
)
# fastavro's own readers know nothing of Debezium's types, and fail a whole record for one value in any field.
_READERS: dict[str, Any] = fastavro.read.LOGICAL_READERS
_READERS |= {
    **dict.fromkeys(
        ("int-counted", "long-counted"), lambda count, schema, _: connect.since_1970(count, schema["unit"])
    ),
    **dict.fromkeys(
        ("bytes-scaled", "fixed-scaled"), lambda value, schema, _: {"value": value, "scale": schema.get("scale", 0)}
    ),
}


def avro_reader(schemas: Sequence[str]) -> Callable[[bytes], Any]:
    """For records of the last schema, which may name the types of those before it."""
    named: dict[str, Any] = {}
    for text in schemas:
        parsed = fastavro.parse_schema(json.loads(text, object_hook=_with_own_types), named, _ignore_default_error=True)
    return lambda value: fastavro.schemaless_reader(io.BytesIO(value), parsed)


def _with_own_types(part: dict[str, Any]) -> dict[str, Any]:
    name = str(part.pop("logicalType", None) or part.get("connect.name"))
    if name in TIME_UNITS and part.get("type") in ("int", "long"):
        return part | {"logicalType": "counted", "unit": TIME_UNITS[name]}
    return part | {"logicalType": "scaled"} if name == "decimal" else part


def avro_name(name: str) -> str:
    """Avro allows only ASCII letters, digits and _. Anything else is spelled as Debezium's avro_unicode does."""
    return re.sub(r"^\d|\W", lambda found: f"_u{ord(found[0]):04x}", name, flags=re.ASCII)


def avro_schema(columns: pa.Schema) -> dict[str, Any]:
    """Every field is optional, so that adding or dropping one is a compatible change."""
    fields = [
        {"name": avro_name(each.name), "type": ["null", AVRO_TYPES.get(each.type, CLASSES)], "default": None}
        for each in columns
    ]
    return {"type": "record", "name": "Calibrated", "namespace": "calibrant", "fields": fields}


def avro_rows(table: pa.Table, prefix: bytes) -> list[bytes]:
    schema, values = _parsed(table.schema), []
    for row in table.rename_columns(list(map(avro_name, table.column_names))).to_pylist():
        fastavro.schemaless_writer(buffer := io.BytesIO(), schema, row)
        values.append(prefix + buffer.getvalue())
    return values


def read_avro(values: Sequence[bytes], columns: pa.Schema) -> pa.Table:
    schema = _parsed(columns)
    rows = [fastavro.schemaless_reader(io.BytesIO(value), schema) for value in values]
    named = pa.schema([each.with_name(avro_name(each.name)) for each in columns])
    return pa.Table.from_pylist(rows, named).rename_columns(columns.names)


@cache
def _parsed(columns: pa.Schema) -> Any:
    return fastavro.parse_schema(avro_schema(columns))
