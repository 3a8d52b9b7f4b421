"""Parquet files, with a column for each field of a struct."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant_models.errors import UserError
from calibrant_models.tables.formats.rows import Row


class Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        flat = [(field.name, part.name) for field in parquet_schema(path) for part in field.flatten()]
        self._owners, self.names = [owner for owner, _ in flat], [name for _, name in flat]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        first, owners = 1, sorted({self._owners[at] for at in columns})
        with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(4096, columns=owners, use_threads=False):
                table = pa.table(batch).flatten()
                cells = [_microseconds(table[self.names[at]]).to_pylist() for at in columns]
                yield from enumerate(zip(*cells, strict=True), first)
                first += batch.num_rows


def parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _microseconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return column
