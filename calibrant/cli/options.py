"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from calibrant.tables.source import FileSource
from calibrant_models.reports.source import DateOrder, DecimalMark, TableSource, check_time_format

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that train wrote.")]
TablePath = Annotated[Path, Argument(metavar="TABLE", help="CSV, TSV, JSON Lines, Parquet or Excel.")]
ConfigPath = Annotated[Path, Argument(metavar="CONFIG", help="The service's TOML file.")]
NewBundle = Annotated[Path, Option(help="The bundle folder to write.")]
NewTable = Annotated[Path, Option(help="The table to write: .parquet, .csv, .tsv, .jsonl or .xlsx.")]
PolicyPath = Annotated[Path | None, Option(help="A TOML file of costs, to turn probabilities into actions.")]
Backend = Annotated[str, Option(help="auto, tensorrt, torch, torch-cuda, torch-cpu, openvino or openvino-fp32.")]
Seed = Annotated[int, Option(min=0, help="The seed of every random choice.")]
Reading = Callable[[Path], TableSource]


def _reading(
    encoding: Annotated[str, Option(help="Of text files: cp1252, gbk, utf-16, …")] = "utf-8",
    sheet: Annotated[str | None, Option(help="Of a workbook that has several.")] = None,
    id_column: Annotated[list[str] | None, Option(help="In place of the schema's. Repeat it to join several.")] = None,
    text_column: Annotated[
        list[str] | None, Option(help="In place of the schema's. Repeat it to join several.")
    ] = None,
    date_order: Annotated[DateOrder | None, Option(help="For dates like 03/04/2021.")] = None,
    time_format: Annotated[str | None, Option(help="Such as %Y%m%d%H%M, in place of the schema's.")] = None,
    decimal: Annotated[DecimalMark | None, Option(help="For numbers like 1,234.")] = None,
) -> Reading:
    columns, layout = (tuple(id_column or ()), tuple(text_column or ())), time_format and check_time_format(time_format)
    settings = FileSource(Path(), encoding, sheet, *columns, date_order, decimal, layout)
    return lambda path: replace(settings, path=path)


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for reading tables. It receives them as its first argument, `read`."""
    shared = inspect.signature(_reading).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(_reading(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *shared.values())]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options
