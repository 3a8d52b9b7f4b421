"""What the commands do, for notebooks and programs.

A table is a pandas or Polars data frame, an Arrow table or anything that exports one, a dataset of Arrow's or Hugging
Face's, or the path of a file.
`train` and `recalibrate` take a list of them too.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from calibrant.analysis.policy_file import check_replaceable_policy, write_policy_file
from calibrant.extras import install_advice
from calibrant.reports.pages import evaluation_page, update_page
from calibrant.tables.source import FileSource
from calibrant_models.bundle import check_replaceable, load_bundle
from calibrant_models.drift.recovery import STATE_SUFFIXES, recalibrate_from_state
from calibrant_models.errors import UserError
from calibrant_models.evaluation.decisions import Goals
from calibrant_models.evaluation.evaluate import Evaluation, evaluate_table
from calibrant_models.files import refuse_overwriting, write_atomically
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.frames import FrameSource, loaded
from calibrant_models.reports.labelled import NoLabels
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import Schema, read_schema
from calibrant_models.scoring.model import load_model
from calibrant_models.settings import check_settings
from calibrant_models.training import train as training
from calibrant_models.training.targets import Loss
from calibrant_models.training.update import Update, recalibrate_from_tables

Location = str | Path


@install_advice()
def train(
    schema: Location | Mapping[str, Any],
    table: Any,
    out: Location,
    *,
    answers: Any = None,
    frozen: bool = False,
    fast: bool = False,
    encoder: str | None = None,
    loss: Loss = "log",
    split_by_time: bool = False,
    distil_from: Location | None = None,
    unlabelled: Any = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Evaluation:
    """Write a bundle to `out`, and give its figures on held-out rows. `schema` is a TOML file, or its content."""
    if frozen and fast:
        raise UserError("--frozen and --fast are different recipes. Choose one.")
    if (distil_from or unlabelled is not None) and not fast:
        raise UserError("--distil-from and --unlabelled are for distillation. Add --fast.")
    if answers is not None and (distil_from or unlabelled is not None):
        raise UserError("--answers and distillation each bring a teacher. Choose one.")
    if loss not in ("log", "brier"):
        raise UserError(f"The loss is log or brier, not {loss!r}.")
    refuse_overwriting([Path(out)], _paths(schema, *_several(table), distil_from, unlabelled, answers))
    check_replaceable(Path(out))
    if isinstance(schema, Mapping):
        spec = check_settings("The schema", schema, Schema.model_validate)
    else:
        spec = read_schema(Path(schema))
    mode: training.Mode = "frozen" if frozen else "fast" if fast else "full"
    more, answered = (None if each is None else _source(each) for each in (unlabelled, answers))
    options = training.Options(
        mode,
        encoder,
        seed,
        loss,
        split_by_time,
        more,
        load_bundle(Path(distil_from)) if distil_from else None,
        answered,
    )
    try:
        if not (sources := list(map(_source, _several(table)))):
            raise NoLabels("No table of labels was given.")
        bundle, evaluation = training.train(spec, sources, options, progress)
    except NoLabels as error:
        sheet = f"calibrant review SCHEMA REPORTS{' --answers ANSWERS' * bool(answered)} --budget 300 --out sheet.xlsx"
        raise UserError(
            f"{error} Only people's labels can calibrate a bundle. If you have none, run `{sheet}`, fill the sheet "
            "in, and train on it. If they go by another name, set `column` under each variable in the schema."
        ) from None
    bundle.save(Path(out), evaluation_page(evaluation))
    return evaluation


@install_advice()
def evaluate(
    bundle: Location,
    table: Any,
    *,
    policy: Location | None = None,
    by: str | None = None,
    recall: float = 0.9,
    precision: float = 0.9,
    html: Location | None = None,
    write_policy: Location | None = None,
    backend: str = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """A bundle's figures on labelled reports that are new to it. `html` and `write_policy` are files to write."""
    refuse_overwriting(_paths(html, write_policy), _paths(bundle, table, policy))
    if write_policy:
        check_replaceable_policy(Path(write_policy))
    model = load_model(bundle, policy, backend)
    evaluation = evaluate_table(model, _source(table), Goals(recall, precision), by, progress)
    if html:
        write_atomically(Path(html), evaluation_page(evaluation).encode())
    if write_policy:
        write_policy_file(Path(write_policy), evaluation)
    return evaluation


@install_advice()
def recalibrate(
    bundle: Location,
    table: Any,
    out: Location,
    *,
    since: str | None = None,
    backend: str = "auto",
    progress: Progress = silent,
) -> Update:
    """Write a bundle with new calibrators, wherever they are better. `table` may be the monitor's file."""
    refuse_overwriting([Path(out)], _paths(bundle, *_several(table)))
    check_replaceable(Path(out))
    if not (sources := list(map(_source, _several(table)))):
        raise UserError("Give at least one table of labels.")
    if since or any(source.path.suffix.lower() in STATE_SUFFIXES for source in sources):
        if len(sources) > 1:
            raise UserError("Give the monitor's state alone, or only tables.")
        update = recalibrate_from_state(load_bundle(Path(bundle)), sources[0].path, since, progress)
    else:
        update = recalibrate_from_tables(load_model(bundle, backend=backend), sources, progress)
    update.bundle.save(Path(out), update_page(update))
    return update


def _several(given: Any) -> list[Any]:
    """A list of records is one table. So a dict of columns that goes with others must be made a data frame."""
    is_list = isinstance(given, list | tuple) and not any(isinstance(each, Mapping) for each in given)
    return list(given) if is_list else [given]


def _source(table: Any) -> TableSource:
    if isinstance(table, Location):
        return FileSource(Path(table))
    table = loaded(table)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "columns"):  # a stream, which can be read only once
        table = pa.table(table)
    return table if isinstance(table, TableSource) else FrameSource(frame=table)


def _paths(*given: Any) -> list[Path | None]:
    places = (each.path if isinstance(each, FileSource) else each for each in given)
    return [Path(place) for place in places if isinstance(place, Location)]
