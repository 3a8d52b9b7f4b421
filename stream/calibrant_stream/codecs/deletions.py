"""Which report a delete or a tombstone withdraws."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from calibrant_models.reports.cells import BadCell, parse_id
from calibrant_models.reports.parser import split_id
from calibrant_stream.codecs import connect
from calibrant_stream.codecs.records import FRAME_BYTES, Fields, is_framed

if TYPE_CHECKING:
    from calibrant_stream.codecs.registry import Registry

STRUCT = re.compile(r"Struct\{(.*)\}")  # a key of several fields, as Connect's StringConverter writes it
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

    def has_other_key(self, columns: Sequence[str]) -> bool:
        """Whether its row shows that its key, which could pass for an id, is that of some other column."""
        return bool(self.before) and self._in_plain_key(columns) not in (None, self._in_fields(columns))

    def _in_fields(self, columns: Sequence[str]) -> list[str] | None:
        # For a column that the database did not send, and that cannot be null, Debezium gives 0.
        sent = {name: cell for name, cell in (self.before or {}).items() if cell != 0 or self.plain_key == "0"}
        with suppress(BadCell):
            return [parse_id((sent | self.key_fields).get(name)) for name in columns]
        return None

    def _in_plain_key(self, columns: Sequence[str]) -> list[str] | None:
        with suppress(BadCell):
            key = parse_id(self.plain_key)
            if len(parts := split_id(key) if len(columns) > 1 else [key]) == len(columns):
                return parts
        return None


def read_key(key: bytes | None, registry: "Registry | None") -> Any:
    """As fields or as one value, whichever converter wrote it. None if it is neither."""
    with suppress(BadCell, RecursionError, ValueError):
        if key and registry and is_framed(key):
            registry.fetch(registry.unknown([key[:FRAME_BYTES]]))
            return registry.read_value(key)
        text = (key or b"").decode()
        if text.startswith(("{", '"')):
            found = orjson.loads(text)
            return connect.self_described(connect.payload_of(found)) if isinstance(found, dict) else found
        if struct := STRUCT.fullmatch(text):
            return dict(field.split("=", 1) for field in re.split(r",(?=\w+=)", struct[1]))
        return text if text.isprintable() else None
    return None
