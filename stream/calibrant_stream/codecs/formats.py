"""The formats that `[kafka.formats]` names: from an input's bytes to its fields, and from scores to bytes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import orjson
import pyarrow as pa

from calibrant_models.errors import require_extra
from calibrant_models.reports.cells import BadCell, BadField
from calibrant_stream.codecs import connect
from calibrant_stream.codecs.arrow import json_rows
from calibrant_stream.codecs.calibrated import enveloped
from calibrant_stream.codecs.deletions import Deletion, Update, read_key
from calibrant_stream.codecs.records import Fields, check_size, is_framed, parse_object
from calibrant_stream.config import Kafka

if TYPE_CHECKING:
    from calibrant_stream.codecs.registry import Registry

FORMAT_NAMES = {
    "json": "plain JSON",
    "registry": "in a schema registry's framing",
    "connect": "in a Kafka Connect envelope",
    "debezium": "a Debezium change event",
}
ABSENT = object()


class Decoder:
    """Of one input topic. Call `prepare` on a batch before any of it is decoded."""

    def __init__(self, kafka: Kafka, topic: Literal["narratives", "labels"]) -> None:
        self.format, self._topic, self._paths = getattr(kafka.formats, topic), topic, kafka.fields
        self._reads_envelopes = any(path.split(".")[0] in ("after", "payload") for path in kafka.fields.values())
        self._registry = _registry(kafka) if self.format == "registry" else None
        self._withdraws = getattr(kafka.deletes, topic) == "withdraw"

    def is_prepared(self, values: Sequence[bytes | None]) -> bool:
        return not self._unknown(values)

    def prepare(self, values: Sequence[bytes | None]) -> None:
        """It blocks, and raises RegistryUnavailable."""
        if self._registry:
            self._registry.fetch(self._unknown(values))

    def decode(
        self, value: bytes | None, key: bytes | None = None, follows: bytes | None = None
    ) -> Fields | Deletion | None:
        """None for a record that changes nothing. `follows` is what `Echoes` gives for a tombstone."""
        if follows:
            self.prepare([follows])
            with suppress(BadCell):
                if isinstance(self.decode(follows, key), Deletion):
                    return None
        try:
            row = None if value is None else self._row(value)
        except RecursionError:
            raise BadCell("the record's Connect schema is nested too deeply") from None
        if row is None:
            return self._deletion(None, key)
        if connect.is_marked_deleted(row):
            return self._deletion(row, key)
        if self.format in ("json", "connect") or not connect.is_change_event(row):
            if self._topic == "labels" and self._registry and self._registry.is_avro(value or b""):
                row = {name: cell for name, cell in row.items() if cell is not None}  # Avro cannot leave a field out
            return row if self.format == "json" and not self._paths else self._placed(row)
        if row["op"] == "t" and self._withdraws:
            raise BadCell("the record says that the table was truncated, which withdraws nothing. Delete its rows")
        if row["op"] == "d":
            in_mongodb = isinstance(source := row.get("source"), dict) and source.get("connector") == "mongodb"
            return self._deletion(connect.as_row(row.get("before") or {}), key, in_mongodb)
        if row["op"] in ("t", "m"):
            return None
        after = self._placed(connect.as_row(row.get("after")))
        if row["op"] == "u":
            after = Update(after)
            after.before = self._placed(connect.as_row(row.get("before") or {})) if self._withdraws else {}
        return after

    def _deletion(self, before: Fields | None, key: bytes | None, in_mongodb: bool = False) -> Deletion | None:
        if not self._withdraws:
            return None
        found, before = read_key(key, self._registry), None if before is None else self._placed(before)
        if not isinstance(found, dict):
            return Deletion(before, {}, found)
        if in_mongodb:
            found = {"_id": read_key(str(found.get("id")).encode(), None)}
        return Deletion(before, self._placed(found, only_by_path=True), None)

    def _placed(self, row: Fields, *, only_by_path: bool = False) -> Fields:
        fields = dict(row)
        for name, path in self._paths.items():
            if (found := _follow(row, path)) is not ABSENT:
                fields[name] = found
            elif only_by_path or self._topic == "narratives":  # a label record may be flat, though reports are nested
                fields.pop(name, None)
        return {name: connect.self_described(cell) for name, cell in fields.items()}

    def reason(self, problem: BadCell, fields: Fields) -> str:
        """Why the fields were refused, in the terms of the record and the config."""
        if (found := _json_format(fields)) != "json" and not self._reads_envelopes:
            return str(self._other_format(found))
        if not isinstance(problem, BadField):
            return str(problem)
        if path := self._paths.get(problem.field):
            return f"{problem}. [kafka.fields] puts it at {path}"
        cell = fields.get(problem.field)
        if (
            self.format in ("connect", "debezium")
            and isinstance(cell, str)
            and problem.problem.startswith("is not a number")
        ):
            return f"{problem}. A base64 decimal needs its schema: set the converter's schemas.enable to true"
        nested = problem.field not in fields and any(isinstance(each, dict) for each in fields.values())
        return f"{problem}. If it is nested, give its path under [kafka.fields]" if nested else str(problem)

    def _row(self, value: bytes) -> Fields | None:
        if is_framed(value) != bool(self._registry):
            if self._registry and not value.lstrip().startswith(b"{"):
                raise BadCell(f"the record is not {FORMAT_NAMES['registry']}, which begins with a zero byte")
            raise self._other_format(_json_format(parse_object(value)) if self._registry else "registry")
        if self.format == "json":
            return parse_object(value)
        row = connect.unwrap(self._registry.read(check_size(value)) if self._registry else parse_object(value))
        if self.format == "debezium" and row is not None and not connect.is_change_event(row):
            raise self._other_format(_json_format(parse_object(value)))
        return row

    def _unknown(self, values: Sequence[bytes | None]) -> set[bytes]:
        return self._registry.unknown(filter(is_framed, filter(None, values))) if self._registry else set()

    def _other_format(self, found: str) -> BadCell:
        return BadCell(
            f"the record is {FORMAT_NAMES[found]}, and [kafka.formats] {self._topic} is {self.format!r}. "
            f"To read such records, set it to {found!r}"
        )


class Encoder:
    """Of calibrated records. Call `prepare` for their columns first."""

    def __init__(self, kafka: Kafka) -> None:
        self._format = kafka.formats.calibrated
        self._registry = _registry(kafka) if self._format == "registry" else None

    def prepare(self, columns: pa.Schema) -> None:
        """It blocks, and raises RegistryUnavailable."""
        if self._registry:
            self._registry.frame(columns)

    def encode(self, table: pa.Table) -> list[bytes]:
        if self._registry:
            from calibrant_stream.codecs.avro import avro_rows

            return avro_rows(table, self._registry.frame(table.schema))
        if self._format == "json":
            return json_rows(table)
        schema = orjson.dumps(connect.connect_schema(table.schema))
        return [enveloped(schema, row) for row in json_rows(table)]


def _registry(kafka: Kafka) -> "Registry":
    require_extra("registry", "The format 'registry'")
    from calibrant_stream.codecs.registry import Registry

    return Registry(kafka)


def _json_format(fields: Fields) -> str:
    payload = fields["payload"] if connect.has_envelope(fields) else fields
    if isinstance(payload, dict) and connect.is_change_event(payload):
        return "debezium"
    return "connect" if connect.has_envelope(fields) else "json"


def _follow(value: Any, path: str) -> Any:
    """A path's steps are keys, or places in a list from 0. A null on the way makes the field null."""
    for step in path.split("."):
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        elif value is not None:
            return ABSENT
    return value
