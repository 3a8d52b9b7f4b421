"""An Arrow table as JSON objects or as Parquet, alike for topics and for files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calibrant_kernels.arrays import Floats

ROW_GROUP_ROWS = 16_384
COMMA = ord(",")
OPTIONS = orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z


def json_rows(table: pa.Table) -> list[bytes]:
    """orjson writes the values, a column at a time, and Arrow joins them. No Python object is made for a float."""
    if not len(table):
        return []
    floats = [column.to_numpy() for column in table.flatten().columns if pa.types.is_float64(column.type)]
    written = _floats(np.concatenate([np.zeros(1), *floats]))
    columns = (written.slice(1 + at * len(table), len(table)) for at in range(len(floats)))
    return list(
        _objects(table.column_names, [each.combine_chunks() for each in table.columns], columns).to_numpy(
            zero_copy_only=False
        )
    )


def _objects(names: Sequence[str], arrays: Sequence[pa.Array], floats: Iterator[pa.Array]) -> pa.Array:
    """Every value is written with a comma after it. `floats` has those of each float column in turn."""
    pieces = []
    for name, array in zip(names, arrays, strict=True):
        if pa.types.is_float64(array.type):
            values = next(floats)
        elif pa.types.is_struct(array.type):
            inner = _joined([_objects(array.type.names, array.flatten(), floats), b","])
            values = pc.if_else(array.is_valid(), inner, _scalar(b"null,")) if array.null_count else inner
        else:
            values = _cells(array)
        pieces += [orjson.dumps(name) + b":", values]
    return _joined([b"{", *pieces[:-1], pc.binary_slice(pieces[-1], 0, -1), b"}"])


def _cells(array: pa.Array) -> pa.Array:
    """Each distinct value is written once."""
    coded = array.dictionary_encode()
    distinct = coded.dictionary.to_numpy(zero_copy_only=False).tolist()
    written = pa.array([orjson.dumps(cell, option=OPTIONS) + b"," for cell in distinct], pa.large_binary())
    return written.take(coded.indices).fill_null(_scalar(b"null,"))


def _floats(values: Floats) -> pa.Array:
    """A null float has become NaN, which orjson writes as null."""
    text = np.frombuffer(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY), np.uint8)[1:].copy()
    text[-1] = COMMA
    offsets = np.r_[0, np.flatnonzero(text == COMMA) + 1]
    return pa.Array.from_buffers(pa.large_binary(), len(values), [None, pa.py_buffer(offsets), pa.py_buffer(text)])


def _joined(pieces: Sequence[bytes | pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*(_scalar(each) if isinstance(each, bytes) else each for each in [*pieces, b""]))


@lru_cache(4096)
def _scalar(text: bytes) -> pa.Scalar:
    return pa.scalar(text, pa.large_binary())


def parquet_writer(path: Path | pa.NativeFile, schema: pa.Schema, **settings: Any) -> pq.ParquetWriter:
    words = [field.name for field in schema if pa.types.is_string(field.type)]
    return pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=words, **settings)


def write_parquet(path: Path, schema: pa.Schema, pieces: Iterable[pa.Table]) -> None:
    with parquet_writer(path, schema) as writer:
        group: list[pa.Table] = []
        for piece in pieces:
            group.append(piece)
            if sum(map(len, group)) >= ROW_GROUP_ROWS:
                writer.write_table(pa.concat_tables(group))
                group.clear()
        if group:
            writer.write_table(pa.concat_tables(group))
