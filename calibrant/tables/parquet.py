"""Parquet files, and folders of them."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from calibrant_models.errors import UserError
from calibrant_models.reports.frames import BATCH_ROWS, ArrowRows


class Parquet(ArrowRows):
    def __init__(self, path: Path) -> None:
        self._folder = _open_folder(path) if path.is_dir() else None
        super().__init__(path, self._folder.schema if self._folder else parquet_schema(path))

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        if self._folder:
            for file in self._folder.get_fragments():
                try:
                    yield from file.to_batches(self._folder.schema, columns, batch_size=BATCH_ROWS, use_threads=False)
                except pa.ArrowInvalid as error:
                    raise UserError(f"{file.path} does not fit the other files ({error}). Give it alone.") from None
        else:
            with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 20) as file:
                yield from file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)


def parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def parquet_files(folder: Path) -> list[Path]:
    """Names that begin with . or _ are a writer's own, as for Spark and Arrow."""
    found = (
        file for file in folder.rglob("*") if file.suffix.lower() in (".parquet", ".parq", ".pq") and file.is_file()
    )
    return sorted(file for file in found if not any(part[0] in "._" for part in file.relative_to(folder).parts))


def _open_folder(folder: Path) -> pyarrow.dataset.Dataset:
    """As one table, with a column for each level of folders named like year=2021."""
    if not (files := parquet_files(folder)):
        raise UserError(f"{folder} is a folder with no .parquet files. Name a table, or a folder of Parquet files.")
    stored = [parquet_schema(file) for file in files]
    for file, own in zip(files, stored, strict=True):
        if set(own.names) != set(stored[0].names):
            raise UserError(f"{file} and {files[0]} have different columns. Give them one at a time.")
    keys = dict.fromkeys(p.split("=")[0] for file in files for p in file.relative_to(folder).parts[:-1] if "=" in p)
    try:
        schema = pa.unify_schemas(stored, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"The files in {folder} do not make one table ({error}). Give them one at a time.") from None
    levels = pa.schema([(key, pa.string()) for key in keys if key not in schema.names])  # as text, so 007 stays 007
    return pyarrow.dataset.dataset(
        list(map(str, files)),
        pa.schema([*schema, *levels]),
        partitioning=pyarrow.dataset.partitioning(levels, flavor="hive") if len(levels) else None,
        partition_base_dir=str(folder),
    )
