"""The envelopes of Kafka Connect's JsonConverter and of Debezium, and their logical types."""

import base64
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from calibrant_models.reports.cells import BadCell
from calibrant_models.reports.times import EPOCH
from calibrant_stream.codecs.records import Fields, parse_object

DAY, MILLISECOND, MICROSECOND, NANOSECOND = 86_400 * 10**9, 10**6, 10**3, 1  # in nanoseconds
TIME_UNITS = {
    "org.apache.kafka.connect.data.Date": DAY,
    "org.apache.kafka.connect.data.Timestamp": MILLISECOND,
    "io.debezium.time.Date": DAY,
    "io.debezium.time.Timestamp": MILLISECOND,
    "io.debezium.time.MicroTimestamp": MICROSECOND,
    "io.debezium.time.NanoTimestamp": NANOSECOND,
}
FROM_1980 = 3652 * DAY  # from then on, the size of a count tells its unit
MOST_SCALE = 1000  # of a decimal, in powers of ten
EXTENDED_JSON: dict[str, Callable[[Any], Any]] = {
    "$oid": str,
    "$numberInt": int,
    "$numberLong": int,
    "$numberDouble": float,
    "$numberDecimal": lambda text: _finite(Decimal(text)),
    "$date": lambda time: (
        datetime.fromisoformat(time)
        if isinstance(time, str)
        else since_1970(time["$numberLong"] if isinstance(time, dict) else time, MILLISECOND)
    ),
}
CONNECT_TYPES = {pa.float64(): "double", pa.int64(): "int64", pa.bool_(): "boolean"}


def has_envelope(fields: Fields) -> bool:
    return fields.keys() == {"schema", "payload"}


def is_change_event(fields: Fields) -> bool:
    return "op" in fields and not fields.keys().isdisjoint(("after", "before", "source"))


def unwrap(fields: Fields) -> Fields | None:
    """The payload, with its logical types read if it has a schema. None if it is null, as a tombstone's is."""
    return None if (found := payload_of(fields)) is None else as_row(found)


def payload_of(fields: Fields) -> Any:
    try:
        return _typed(fields["payload"], fields["schema"] or {}) if has_envelope(fields) else fields
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise BadCell("the record's payload does not fit its Connect schema") from None


def is_marked_deleted(row: Fields) -> bool:
    """As Debezium's flattening marks a delete."""
    return row.get("__deleted") in ("true", True)


def counted_time(cell: Any) -> Any:
    """A time that lost its logical type with its schema."""
    count = int(cell) if isinstance(cell, str) and cell.isascii() and cell.isdigit() and len(cell) < 20 else cell
    if type(count) is int:
        latest = (datetime.now(UTC) - EPOCH).days * DAY + 730 * DAY
        for unit in (DAY, MILLISECOND, MICROSECOND, NANOSECOND):
            if FROM_1980 <= count * unit < latest:
                return since_1970(count, unit)
    return cell


def self_described(cell: Any) -> Any:
    """A decimal that carries its own scale, as Debezium's and Confluent's do; Protobuf's date; or one of MongoDB's."""
    if isinstance(cell, dict):
        try:
            if {"scale", "value"} <= cell.keys() <= {"scale", "value", "precision"}:
                return decimal(cell["value"], cell["scale"])
            if cell.keys() == {"year", "month", "day"}:
                return datetime(cell["year"], cell["month"], cell["day"], tzinfo=UTC)
            if len(cell) == 1 and (read := EXTENDED_JSON.get(*cell)):
                return read(*cell.values())
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
            pass  # if the field is one that is read, its parser refuses it
    return cell


def connect_schema(columns: pa.Schema | pa.StructType) -> dict[str, Any]:
    """Of the JSON of calibrated records, whose times are text."""
    described = [
        (
            connect_schema(each.type)
            if pa.types.is_struct(each.type)
            else {"type": CONNECT_TYPES.get(each.type, "string")}
        )
        | {"optional": True, "field": each.name}
        for each in columns
    ]
    return {"type": "struct", "fields": described}


def as_row(value: Any) -> Fields:
    if isinstance(value, str):  # a document, as MongoDB's connectors give it
        return parse_object(value.encode())
    if not isinstance(value, dict):
        raise BadCell("the record's envelope holds no row")
    return value


def _typed(value: Any, schema: dict[str, Any]) -> Any:
    if value is None:
        return None
    if (name := schema.get("name")) == "org.apache.kafka.connect.data.Decimal":
        return decimal(value, schema["parameters"]["scale"])
    if name in TIME_UNITS:
        return since_1970(value, TIME_UNITS[name])
    if schema.get("type") == "struct":
        return value | {
            each["field"]: _typed(value[each["field"]], each) for each in schema["fields"] if each["field"] in value
        }
    return [_typed(each, schema["items"]) for each in value] if schema.get("type") == "array" else value


def decimal(value: Any, scale: Any) -> Decimal:
    if isinstance(value, int | float):  # decimal.format = NUMERIC
        return Decimal(str(value))
    content = base64.b64decode(value, validate=True) if isinstance(value, str) else value
    if len(content) > 128 or abs(int(scale)) > MOST_SCALE:
        raise ValueError("the decimal is too long")
    return Decimal(f"{int.from_bytes(content, signed=True)}e{-int(scale)}")


def _finite(number: Decimal) -> Decimal:
    if not number.is_finite() or abs(number.adjusted()) > MOST_SCALE:
        raise ValueError("the decimal is no quantity")
    return number


def since_1970(count: int, unit: int) -> datetime | str:
    """PostgreSQL's infinity is no time, but may stand in a column that is not read."""
    try:
        return EPOCH + timedelta(microseconds=int(count) * unit // MICROSECOND)
    except OverflowError:
        return "out of range"
