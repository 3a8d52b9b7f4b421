"""Scoring a large Parquet dataset on Ray Data or Spark, into Parquet that `aggregate` reads.

The driver loads the bundle and sends it to the workers, so they need Calibrant installed and no shared disk.
"""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.fs

from calibrant_models.bundle import Bundle, load_bundle
from calibrant_models.card import BACKFILL_CARD, Card
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key
from calibrant_models.policy import Policy, read_policy
from calibrant_models.reports.frames import BATCH_ROWS, FrameSource
from calibrant_models.reports.kept import TIMESTAMP
from calibrant_models.reports.parser import input_names
from calibrant_models.reports.source import DateOrder, DecimalMark
from calibrant_models.scoring.model import Model, open_model

Location = str | Path
SPARK_TIMES = "spark.sql.parquet.outputTimestampType"
ON_GPU = ("auto", "tensorrt", "torch", "torch-cuda")  # the backends that may be
_loaded: dict[str, Model] = {}  # by this worker


@dataclass(frozen=True)
class _Job:
    bundle: Bundle
    policy: Policy | None
    card: Card
    backend: str
    cores: int
    reading: FrameSource  # a batch is too few rows to show how a column is written, so that is settled for all
    scored_at_us: int  # the same in every row, as rows have no order here

    @classmethod
    def of(
        cls,
        path: Location,
        policy: Location | None,
        backend: str,
        cores: int,
        date_order: DateOrder | None = None,
        decimal: DecimalMark = "point",
    ) -> "_Job":
        bundle = load_bundle(Path(path))
        rules = None if policy is None else read_policy(Path(policy), bundle.schema, bundle.id)
        reading = FrameSource(date_order=date_order or bundle.schema.columns.date_order, decimal=decimal)
        return cls(bundle, rules, bundle.card(rules), backend, cores, reading, time.time_ns() // 1000)

    def needed(self, names: Sequence[str], source: Location) -> list[str]:
        """Of the dataset's columns. Row numbers cannot stand in for ids, as each worker would have its own."""
        columns, present = self.card.spec.columns, set(map(name_key, names))
        if absent := [name for name in (*columns.id, *columns.text) if name_key(name) not in present]:
            raise UserError(f"{source} has no column {absent[0]!r}, which a backfill needs. It has {', '.join(names)}.")
        wanted = set(map(name_key, (*columns.id, *columns.text, *input_names(columns, self.card.kept).values())))
        return [name for name in names if name_key(name) in wanted]

    def score(self, reports: pa.Table) -> pa.Table:
        if (key := f"{self.card.key} {self.backend} {self.cores}") not in _loaded:
            _loaded.clear()
            _loaded[key] = open_model(self.bundle, self.policy, self.backend, self.cores)
        scored = _loaded[key].score(replace(self.reading, frame=reports))
        times = pa.repeat(pa.scalar(self.scored_at_us, TIMESTAMP), len(scored))
        return scored.set_column(scored.column_names.index("scored_at"), "scored_at", times)


def on_ray(
    bundle: Location,
    source: Location,
    out: Location,
    *,
    workers: int,
    cores: int = 1,
    policy: Location | None = None,
    backend: str = "auto",
    date_order: DateOrder | None = None,
    decimal: DecimalMark = "point",
) -> None:
    """With that many actors of `cores` each, which share any GPUs. The cluster needs one core more, for the files."""
    import ray

    store, folder = pyarrow.fs.FileSystem.from_uri(str(out) if "://" in str(out) else Path(out).absolute())
    if store.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True)):
        raise UserError(f"{out} is not empty, and its rows would be mixed with the new ones. Choose another.")
    job, reports = _Job.of(bundle, policy, backend, cores, date_order, decimal), ray.data.read_parquet(str(source))
    # An actor that asks Ray for no GPU still sees them all, and each would take the first.
    gpus = ray.cluster_resources().get("GPU", 0) if backend in ON_GPU else 0
    reports.select_columns(job.needed(reports.schema().names, source)).map_batches(
        _Actor,
        fn_constructor_args=([ray.put(job)],),
        batch_format="pyarrow",
        batch_size=BATCH_ROWS // 4,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=cores,
        num_gpus=gpus and 1 / math.ceil(workers / gpus),
    ).write_parquet(str(out))
    store.create_dir(f"{folder}/{BACKFILL_CARD}")
    with store.open_output_stream(f"{folder}/{BACKFILL_CARD}/part-0.txt") as file:
        file.write(job.card.model_dump_json().encode())


class _Actor:
    def __init__(self, job: list[Any]) -> None:
        import ray

        [self._job] = ray.get(job)

    def __call__(self, reports: pa.Table) -> pa.Table:
        return self._job.score(reports)


def keep_to_gpus(resources: Mapping[str, Any], backend: str) -> None:
    """Those of a Spark task, or every task on a machine would take its first."""
    if gpu := resources.get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.addresses)
    elif backend == "auto":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def on_spark(
    spark: Any,
    bundle: Location,
    source: Location,
    out: Location,
    *,
    policy: Location | None = None,
    backend: str = "auto",
    date_order: DateOrder | None = None,
    decimal: DecimalMark = "point",
) -> None:
    """Each task keeps to `spark.task.cpus` cores, and to the GPU that Spark gives it. `out` must not exist."""
    from pyspark.sql.pandas.types import from_arrow_schema

    job, reports = _Job.of(bundle, policy, backend, 1, date_order, decimal), spark.read.parquet(str(source))
    try:
        shared = spark.sparkContext.broadcast(job)
    except (AttributeError, NotImplementedError):  # Spark Connect has none, so the bundle goes with the function
        shared = SimpleNamespace(value=job)

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        keep_to_gpus((task := TaskContext.get()).resources(), backend)
        own = replace(shared.value, cores=math.ceil(task.cpus()))
        for batch in batches:
            yield from own.score(pa.table(batch)).to_batches()

    quoted = (f"`{name.replace('`', '``')}`" for name in job.needed(reports.columns, source))
    scored, times = (
        reports.select(*quoted).mapInArrow(score, from_arrow_schema(job.card.columns)),
        spark.conf.get(SPARK_TIMES),
    )
    spark.conf.set(SPARK_TIMES, "TIMESTAMP_MICROS")  # its default, INT96, does not say that times are in UTC
    try:
        scored.write.parquet(str(out))
    finally:
        spark.conf.set(SPARK_TIMES, times)
    spark.createDataFrame([(job.card.model_dump_json(),)]).coalesce(1).write.text(f"{out}/{BACKFILL_CARD}")
