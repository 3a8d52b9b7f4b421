"""The demo's folder: its bundle, its table and its config."""

import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import tomli_w

from calibrant.demo.synthetic import SCHEMA, miscoded, synthetic_reports
from calibrant.reports import terminal
from calibrant.tables.source import FileSource
from calibrant.tables.writer import write_table
from calibrant_models.errors import UserError
from calibrant_models.reports.source import TableSource
from calibrant_models.training.train import Options, train

CONFIG, LOG, PARQUET, STATE = "demo.toml", "service.log", "parquet", "monitor.db"
SYNTHETIC = ("bundle", "labelled.csv", "stream.csv")
TRAINING_ROWS, HEALTHY_ROWS, DRIFTED_ROWS = 3000, 2500, 1500
LOGIN = re.compile(r"CALIBRANT_KAFKA__(SECURITY_PROTOCOL|SASL_.*|USERNAME|PASSWORD|.*_FILE|TOKEN_URL|OAUTH_.*|AWS_.*)")


def clear_stage(out: Path, inputs: list[Path]) -> None:
    """Remove what an earlier demo left, and nothing else."""
    results = [out / name for name in (PARQUET, LOG, STATE, f"{STATE}-wal", f"{STATE}-shm")]
    found = [path for path in results + [out / name for name in SYNTHETIC if not inputs] if path.exists()]
    needed = [path for path in found if any(each.resolve().is_relative_to(path.resolve()) for each in inputs)]
    if needed or (found and not (out / CONFIG).exists()):
        raise UserError(f"{(needed or found)[0]} is in the demo's way, and is left alone. Choose another --out.")
    for path in found:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    out.mkdir(parents=True, exist_ok=True)
    (out / CONFIG).touch()


def write_synthetic_tables(out: Path) -> None:
    later = pa.concat_tables([synthetic_reports(HEALTHY_ROWS, 2), synthetic_reports(DRIFTED_ROWS, 3, winter=True)])
    for name, table in zip(SYNTHETIC[1:], (synthetic_reports(TRAINING_ROWS, 1), later), strict=True):
        write_table(out / name, table.schema, [miscoded(table, len(table))])


def train_on_synthetic_reports(out: Path) -> tuple[Path, TableSource]:
    """The bundle, and the table to stream."""
    bundle_path, labelled, stream = (out / name for name in SYNTHETIC)
    write_synthetic_tables(out)
    with terminal.progress_bar() as progress:
        bundle, _ = train(SCHEMA, FileSource(labelled), Options("frozen"), progress)
    bundle.save(bundle_path)
    return bundle_path, FileSource(stream)


def write_config(out: Path, bundle: Path, bootstrap: str, prefix: str, *, own_cluster: bool) -> Path:
    # A real service's variables must not point the demo at its topics or folders. Only credentials carry over.
    for name in [name for name in os.environ if name.upper().startswith("CALIBRANT_")]:
        if name != "CALIBRANT_CACHE" and not (own_cluster and LOGIN.fullmatch(name.upper())):
            del os.environ[name]
    config = {
        "bundle": str(bundle.resolve()),
        "kafka": {"bootstrap": bootstrap, "prefix": prefix},
        "sink": {"path": PARQUET, "roll_s": 3},
        "monitor": {"state": STATE},
    }
    (out / CONFIG).write_text(tomli_w.dumps(config), "utf-8")
    return out / CONFIG
