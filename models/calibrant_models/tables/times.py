"""From a cell, or a field of a Kafka record, to a time in UTC. A time without a zone is taken as UTC."""

import re
import unicodedata
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from calibrant_models.tables.cells import Ambiguous, BadCell, is_missing
from calibrant_models.tables.source import DateOrder

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
YEAR_LAST = re.compile(r"(\d{1,2})([-/. ]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?!\d)(.*)")
YEAR_FIRST = re.compile(r"(\d{4}) ?[-/.年] ?(\d{1,2})(?:(?: ?[-/.月] ?(\d{1,2})日?)|月)?(?![\d])(.*)")
NAMED_OFFSET = re.compile(r"(:\d\d(?:\.\d+)? ?(?:[AaPp][Mm] ?)?)(?![AP]M)\(?((?i:UTC|GMT) ?|[A-Z]{2,5})([+-][\d:]+)\)?")
NO_YEAR = datetime(1, 1, 1)
NOT_A_TIME = "is not a time. Write it like 2021-03-01 or 2021-03-01T08:00:00Z"


def date_orders(cell: Any) -> set[DateOrder]:
    """The orders under which a cell reads as a date."""
    match = YEAR_LAST.match(cell.strip()) if isinstance(cell, str) else None
    if match is None:
        return {"dmy", "mdy"}
    if int(match[1]) > 12 or (match[2] == "." and int(match[3]) <= 12):  # only day-first countries write dots
        return {"dmy"}
    return {"mdy"} if int(match[3]) > 12 else {"dmy", "mdy"}


def parse_time(cell: Any, order: DateOrder | None = None) -> datetime | None:
    if is_missing(cell):
        return None
    try:
        if isinstance(cell, datetime):
            time = cell
        elif isinstance(cell, date):
            time = datetime(cell.year, cell.month, cell.day)
        elif isinstance(cell, str) and not cell.strip().replace(".", "", 1).isdigit():
            time = _written(cell.strip(), order)
        else:
            time = _numeric(float(cell))
        return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)
    except BadCell:
        raise
    except (ValueError, TypeError, ArithmeticError):
        raise BadCell(NOT_A_TIME) from None


def _numeric(number: float) -> datetime:
    if number.is_integer() and 1900 <= number <= 2200:
        return datetime(int(number), 1, 1)
    for digits, layout in ((6, "%Y%m"), (8, "%Y%m%d"), (14, "%Y%m%d%H%M%S")):
        if number.is_integer() and 19 <= number / 10 ** (digits - 2) < 22:
            return datetime.strptime(str(int(number)), layout)
    if 1e8 <= number < 1e10:
        return EPOCH + timedelta(seconds=number)
    if 1e11 <= number < 1e13:
        return EPOCH + timedelta(milliseconds=number)
    raise BadCell(f"{NOT_A_TIME}; in a spreadsheet, format the column as dates")


def _written(text: str, order: DateOrder | None) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        text = unicodedata.normalize("NFKC", text[:100]).replace("−", "-")
    text = NAMED_OFFSET.sub(_bare_offset, text)
    if match := YEAR_FIRST.match(text):
        day, rest = date(int(match[1]), int(match[2]), int(match[3] or 1)), match[4]
    elif match := YEAR_LAST.match(text):
        orders = {order} if order else date_orders(text)
        if len(orders) > 1 and int(match[1]) != int(match[3]):
            raise Ambiguous("may have its day or its month first. Say --date-order dmy or mdy")
        layout = ("%d %m " if "dmy" in orders else "%m %d ") + ("%Y" if len(match[4]) == 4 else "%y")
        day, rest = datetime.strptime(f"{match[1]} {match[3]} {match[4]}", layout).date(), match[5]
    else:
        time = parser.parse(text, default=NO_YEAR, tzinfos=_zone)
        if time.year == NO_YEAR.year or not re.search("[A-Za-z]{3}", text):
            raise BadCell(NOT_A_TIME)
        return time
    return parser.parse(f"{day.isoformat()} {rest.strip(' T,')}", tzinfos=_zone)


def _bare_offset(match: re.Match[str]) -> str:
    """People mean east by UTC+8. dateutil, like POSIX, would take it for west."""
    if (name := match[2].strip().upper()) not in ("UTC", "GMT"):
        _zone(name, None)
    return f"{match[1]} {match[3]}"


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise BadCell(f"names the time zone {name}, which is not unique. Give an offset such as +01:00")
    return offset
