"""An amount to total, such as a claim's cost, as ledgers write it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import BadCell, decimal_marks, parse_number, usual_mark
from calibrant_models.reports.source import TableSource

CODES = "USD|EUR|GBP|JPY|CNY|RMB|CAD|AUD|NZD|CHF|SEK|NOK|DKK|PLN|CZK|INR|KRW|HKD|SGD|BRL|MXN|ZAR"
CURRENCY = re.compile(rf"[A-Z]{{0,2}}[$£€¥₹₩₽₺₪฿＄￥]|{CODES}|[元円]")
NEGATIVE = re.compile(r"\((.+)\)|(.+)-")


class Amount(NamedTuple):
    column: str
    was_number: bool  # when Calibrant wrote it as text. Otherwise nothing tells whether its 1.200 is over a thousand


def bare_amount(text: str) -> str:
    """Without its currency. (12) and 12- are negative, and a currency with a dash alone is a spreadsheet's 0."""
    bare = CURRENCY.sub("", text).strip()
    if bare == "-" and bare != text.strip():
        return "0"
    if not any(map(str.isdigit, bare)):
        return text
    negative = NEGATIVE.fullmatch(bare)
    return f"-{(negative[1] or negative[2]).strip()}" if negative else re.sub(r"^-\s+", "-", bare)


def define_amounts(db: duckdb.DuckDBPyConnection, source: TableSource, amount: Amount) -> str:
    """SQL for each report's amount in the view `standing`. Text is read once for each different cell."""
    query = "SELECT written, min(id) AS id FROM standing WHERE written NOTNULL GROUP BY ALL ORDER BY id"
    cells, (column, was_number) = db.sql(query).to_arrow_table(), amount
    if not (written := cells["written"].to_pylist()):
        return "number"
    _check_one_currency(source, column, written)
    bare = list(map(bare_amount, written))
    mark, numbers = source.decimal or usual_mark(bare, doubtful=not was_number), []
    try:
        for cell in bare:
            numbers.append(parse_number(cell, mark if source.decimal or mark in decimal_marks(cell) else None))
    except BadCell as problem:
        id_, cell = cells["id"][len(numbers)].as_py(), written[len(numbers)]
        raise UserError(f"{source.path}, the report {id_!r}, column {column!r}: {cell!r:.80} {problem}.") from None
    db.register("amounts", pa.table({"cell": cells["written"], "meaning": pa.array(numbers, pa.float64())}))
    return "coalesce(number, (SELECT meaning FROM amounts WHERE cell = written))"


def _check_one_currency(source: TableSource, column: str, cells: Iterable[Any]) -> None:
    found = {each for cell in cells if any(map(str.isdigit, cell)) for each in CURRENCY.findall(cell)}
    if len(found) > 1:
        listed = ", ".join(sorted(found)[:5])
        raise UserError(f"{source.path}, column {column!r} has amounts in {listed}. Convert them to one currency.")
