"""An Arrow table as JSON objects or as Parquet, alike for topics and for files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

ROW_GROUP_ROWS = 16_384
OPTIONS = orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z


def json_rows(table: pa.Table) -> list[bytes]:
    names, record, lines = table.column_names, dict[str, Any](), []
    for row in zip(*(_values(column.combine_chunks()) for column in table.columns), strict=True):
        record.update(zip(names, row, strict=True))  # a new dict would grow several times over
        lines.append(_trimmed(orjson.dumps(record, option=OPTIONS)))
    return lines


def _trimmed(dumped: bytes) -> bytes:
    """orjson's result holds on to a buffer of some ten times its length."""
    return memoryview(dumped).tobytes()


def _values(array: pa.Array) -> list[Any]:
    kind = array.type
    if pa.types.is_struct(kind):
        rows = zip(*map(_values, array.flatten()), strict=True)
        names, valid = kind.names, _values(array.is_valid())
        return [dict(zip(names, row, strict=True)) if ok else None for row, ok in zip(rows, valid, strict=True)]
    if pa.types.is_integer(kind) and array.null_count:
        return list(array.to_pylist())
    # Far faster than to_pylist. A null float becomes NaN, which orjson writes as null.
    return list(array.to_numpy(zero_copy_only=False).tolist())


def write_parquet(path: Path, schema: pa.Schema, pieces: Iterable[pa.Table]) -> None:
    words = [field.name for field in schema if pa.types.is_string(field.type)]
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=words) as writer:
        group: list[pa.Table] = []
        for piece in pieces:
            group.append(piece)
            if sum(map(len, group)) >= ROW_GROUP_ROWS:
                writer.write_table(pa.concat_tables(group))
                group.clear()
        if group:
            writer.write_table(pa.concat_tables(group))
