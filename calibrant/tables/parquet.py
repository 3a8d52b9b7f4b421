"""Parquet files, and folders of them."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from calibrant_models.errors import UserError
from calibrant_models.reports.frames import BATCH_ROWS, ArrowRows, range_indexes, with_range_index
from calibrant_models.reports.table import CHUNK_BYTES
from calibrant_stream.sink.folder import is_parquet


class Parquet(ArrowRows):
    """A folder is one table, with a column for each level of folders named like year=2021."""

    def __init__(self, path: Path) -> None:
        self._files, schema = _open_folder(path) if path.is_dir() else ({path: {}}, parquet_schema(path))
        super().__init__(path, schema)

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for path, levels in self._files.items():
            metadata = pq.read_metadata(path)
            schema = metadata.schema.to_arrow_schema()
            stored = [name for name in columns if name in schema.names]
            rows, repetitive = _sizes(metadata, stored)
            settings = {
                "metadata": metadata,
                "read_dictionary": repetitive,
                "pre_buffer": False,
                "buffer_size": 1 << 20,
            }
            with pq.ParquetFile(path, **settings) as file:
                batches = file.iter_batches(rows, columns=stored, use_threads=False)
                for batch in with_range_index(batches, schema, metadata.num_rows, columns, path):
                    for name in (name for name in columns if name not in batch.schema.names):
                        batch = batch.append_column(
                            name, pa.repeat(pa.scalar(levels.get(name), pa.string()), len(batch))
                        )
                    yield batch


def _sizes(metadata: pq.FileMetaData, columns: list[str]) -> tuple[int, list[str]]:
    """How many rows to read at a time; and the columns whose cells should share their texts, as a few make them up."""
    wanted = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path.split(".")[0] in columns]
    widest, repetitive = 1.0, set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        parts = list(map(group.column, wanted))
        widest = max(widest, sum(part.total_uncompressed_size for part in parts) / (group.num_rows or 1))
        repetitive |= {
            part.path_in_schema
            for part in parts
            if part.physical_type == "BYTE_ARRAY"
            and part.dictionary_page_offset
            and 2 * (part.data_page_offset - part.dictionary_page_offset) > part.total_compressed_size
        }
    return int(min(BATCH_ROWS, CHUNK_BYTES // widest + 1)), sorted(repetitive.intersection(columns))


def parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def parquet_files(folder: Path) -> list[Path]:
    found = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] not in "._"]
        found += [Path(root, name) for name in names if is_parquet(PurePath(name))]
    return sorted(found)


def _open_folder(folder: Path) -> tuple[dict[Path, dict[str, str | None]], pa.Schema]:
    """Each file with the values that its folders' names give, and the columns of them all."""
    if not (files := parquet_files(folder)):
        raise UserError(f"{folder} is a folder with no .parquet files. Name a table, or a folder of Parquet files.")
    stored = [parquet_schema(file) for file in files]
    for file, own in zip(files, stored, strict=True):
        if {*own.names, *range_indexes(own)} != {*stored[0].names, *range_indexes(stored[0])}:
            raise UserError(f"{file} and {files[0]} have different columns. Give them one at a time.")
    keys = dict.fromkeys(p.split("=")[0] for file in files for p in file.relative_to(folder).parts[:-1] if "=" in p)
    try:
        schema = pa.unify_schemas(stored, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"The files in {folder} do not make one table ({error}). Give them one at a time.") from None
    levels = pa.schema([(key, pa.string()) for key in keys if key not in schema.names])  # as text, so 007 stays 007
    dataset = pyarrow.dataset.dataset(
        list(map(str, files)),
        pa.schema([*schema, *levels]),
        partitioning=pyarrow.dataset.partitioning(levels, flavor="hive") if len(levels) else None,
        partition_base_dir=str(folder),
    )
    found = (pyarrow.dataset.get_partition_keys(each.partition_expression) for each in dataset.get_fragments())
    return dict(zip(files, found, strict=True)), pa.schema([*schema, *levels], stored[0].metadata)
