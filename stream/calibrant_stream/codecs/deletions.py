"""Which report a delete, a tombstone or a change of id withdraws."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from calibrant_models.reports.cells import BadCell, parse_id
from calibrant_models.reports.parser import split_id
from calibrant_stream.codecs import connect
from calibrant_stream.codecs.records import FRAME_BYTES, Fields, Record, is_framed

if TYPE_CHECKING:
    from calibrant_stream.codecs.registry import Registry

STRUCT = re.compile(r"Struct\{(.*)\}")  # a key of several fields, as Connect's StringConverter writes it
CONTROL = re.compile(r"[\x00-\x1f]")  # as in a number's bytes
TOMBSTONES = (None, b'{"schema":null,"payload":null}')  # as older converters write one
RECORDS_KEPT = 32  # of each partition
NO_ID = (
    "the record is a delete that does not give the report's {}. Key the topic by it, or have the database send the "
    "whole row, as PostgreSQL does with REPLICA IDENTITY FULL"
)


class Deletion(NamedTuple):
    before: Fields | None  # what a delete says of the row. None for a tombstone
    key_fields: Fields
    plain_key: Any

    @property
    def fields(self) -> Fields:
        return (self.before or {}) | self.key_fields

    def id_parts(self, columns: Sequence[str]) -> list[str] | None:
        """None for a tombstone whose key is no id. Raises BadCell for a delete that gives none."""
        parts = self._in_fields(columns) or (None if self.before else self._in_plain_key(columns))
        if not parts and self.before is not None:
            raise BadCell(NO_ID.format(" and ".join(map(repr, columns))))
        return parts

    def _in_fields(self, columns: Sequence[str]) -> list[str] | None:
        # For a column that the database did not send, and that cannot be null, Debezium gives 0.
        zero_in_key = "0" in (self._in_plain_key(columns) or ())
        sent = {name: cell for name, cell in (self.before or {}).items() if cell != 0 or zero_in_key}
        with suppress(BadCell):
            return [parse_id((sent | self.key_fields).get(name)) for name in columns]
        return None

    def _in_plain_key(self, columns: Sequence[str]) -> list[str] | None:
        with suppress(BadCell):
            key = parse_id(self.plain_key)
            if len(parts := split_id(key) if len(columns) > 1 else [key]) == len(columns):
                return parts
        return None


class Update(Fields):
    """A row as a database has changed it."""

    before: Fields  # empty unless the database sends that too

    def earlier_id(self, columns: Sequence[str]) -> list[str] | None:
        """Its parts, if the update changed it. A database sends a delete for that only where the id is its key."""
        try:
            old, new = ([parse_id(row.get(name)) for name in columns] for row in (self.before, self))
        except BadCell:
            return None
        changed = [was for was, now in zip(old, new, strict=True) if was != now]
        return old if changed and "0" not in changed else None  # 0 may stand for a column that was not sent


class Echoes:
    """Debezium follows each delete with a tombstone, which says less of what went, and must not act a second time.

    To tell those from other tombstones, this keeps the latest records, even from one batch to the next.
    """

    def __init__(self) -> None:
        self._recent: dict[int, deque[tuple[bytes | None, bytes | None]]] = defaultdict(
            lambda: deque(maxlen=RECORDS_KEPT)
        )

    def recall(self, partition: int, key: bytes | None, value: bytes | None) -> None:
        """A record from before a restart."""
        self._recent[partition].append((key, value))

    def before_tombstones(self, records: Sequence[Record]) -> dict[int, bytes]:
        """For each tombstone whose key was last that of a record with a value: its place, and that value."""
        found, last = {}, dict(each for own in {record.partition for record in records} for each in self._recent[own])
        for at, record in enumerate(records):
            if record.value in TOMBSTONES and (value := last.get(record.key)) not in TOMBSTONES and value:
                found[at] = value
            last[record.key] = record.value
            self._recent[record.partition].append((record.key, record.value))
        return found


def read_key(key: bytes | None, registry: "Registry | None") -> Any:
    """As fields or as one value, whichever converter wrote it. None if it is neither."""
    with suppress(BadCell, RecursionError, ValueError):
        if key and registry and is_framed(key):
            registry.fetch(registry.unknown([key[:FRAME_BYTES]]))
            return registry.read_value(key)
        text = (key or b"").decode()
        with suppress(orjson.JSONDecodeError):
            if text.startswith(("{", '"')):
                found = orjson.loads(text)
                return connect.self_described(connect.payload_of(found)) if isinstance(found, dict) else found
        if struct := STRUCT.fullmatch(text):
            return dict(field.split("=", 1) for field in re.split(r",(?=\w+=)", struct[1]))
        return None if CONTROL.search(text) else text
    return None
