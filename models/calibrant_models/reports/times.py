"""From a cell, or a field of a Kafka record, to a time in UTC. A time without a zone is taken as UTC.

Incidents lie in the past. That settles the century of a two-digit year, and shows up a number that only looks like
seconds since 1970.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from calibrant_models.reports.cells import Ambiguous, BadCell, is_missing, parse_number, parse_text
from calibrant_models.reports.source import DateOrder

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
COUNTS = {  # the start, and the seconds in a unit
    "epoch_s": (EPOCH, 1.0),
    "epoch_ms": (EPOCH, 0.001),
    "excel": (datetime(1899, 12, 30, tzinfo=UTC), 86_400.0),
    "sas": (datetime(1960, 1, 1, tzinfo=UTC), 86_400.0),
}
EXCEL_1990 = 32_874  # a smaller count of days is as likely to be SAS's or Unix's
MS_1980 = 3.2e11  # a smaller count of 12 digits is more likely a date and time run together
RUN_TOGETHER = ("%y%m%d%H%M", "%d%m%y%H%M", "%m%d%y%H%M")  # they have as many digits as seconds since 1970
LEAST_TO_SUSPECT = 4  # distinct times. One or two counts of seconds in a hundred fit such a pattern by chance
NUMBER = re.compile(r"\d+(\.\d*)?|\d{5},\d+")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?!\d)")
UTC_DATE = re.compile(r"\d{4}-\d\d-\d\dZ")  # as Debezium's IsoDate and XML write it
PLAIN_UTC = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,6})?Z", re.ASCII)
YEAR_LAST = re.compile(r"(\d{1,2})([-/. ]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?!\d)(.*)")
YEAR_FIRST = re.compile(r"(\d{4}) ?[-/.年] ?(\d{1,2})(?:(?: ?[-/.月] ?(\d{1,2})日?)|月)?(?![\d])(.*)")
MONTH_BY_NAME = re.compile(r"^(\d{1,2})-?([A-Za-z]{3})-?(\d{4}|\d\d)(?:[: ]|$)")  # as SAS and Oracle write
DOTTED_CLOCK = re.compile(  # after a date, or before one
    r"(?:(?<=\d),?\s+(?:at )?|(?<=\d{4}-\d\d-\d\d)[_-]|^(?=\d\d?\.\d\d[ ,APap]))(\d\d?)\.(\d\d)(?:\.(\d\d))?(?!\d)"
)
NAMED_OFFSET = re.compile(r"(:\d\d(?:\.\d+)? ?(?:[AaPp][Mm] ?)?)(?![AP]M)\(?((?i:UTC|GMT) ?|[A-Z]{2,5})([+-][\d:]+)\)?")
# Python and dateutil take any other point between digits for that of a second too, and would drop the minutes.
SECONDS_FRACTION, POINT = re.compile(r"(:\d\d:\d\d|\d{6})[.,]\d+"), re.compile(r"\d[.,]\d")
NO_YEAR = datetime(1, 1, 1)
NOT_A_TIME = tuple(
    f"is not a time. Write it like 2021-03-01T08:00:00Z, or give its pattern as {section} time_format"
    for section in ("[columns]", "[scorer]")
)
DAY_OR_MONTH = "may have its day or its month first"


class _PastYears(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year >= 100 else _past_year(year)


def date_orders(cell: Any) -> set[DateOrder]:
    """The orders under which a cell reads as a date."""
    match = YEAR_LAST.match(cell.strip()) if isinstance(cell, str) else None
    if match is None:
        return {"dmy", "mdy"}
    if int(match[1]) > 12 or (match[2] == "." and int(match[3]) <= 12):  # only day-first countries write dots
        return {"dmy"}
    return {"mdy"} if int(match[3]) > 12 else {"dmy", "mdy"}


def run_together(cells: Iterable[Any]) -> list[str]:
    """The patterns that fit every one of these times, which one by one would be read as seconds since 1970."""
    layouts, seen = list(RUN_TOGETHER), set()
    for text in ((parse_text(cell) or "").strip().zfill(10) for cell in cells if not is_missing(cell)):
        if not (layouts := [layout for layout in layouts if text.isdigit() and _by_pattern(text, layout)]):
            break
        seen.add(text)
    return layouts if len(seen) >= LEAST_TO_SUSPECT else []


def parse_time(cell: Any, order: DateOrder | None = None, layout: str | None = None) -> datetime | None:
    """`layout` is a time format. ISO 8601 is read beside it, as that is what Calibrant itself writes."""
    if is_missing(cell):
        return None
    try:
        if not layout and type(cell) is str and PLAIN_UTC.fullmatch(cell):  # what most producers send
            return datetime.fromisoformat(cell)
        if isinstance(cell, datetime):
            time = cell
        elif isinstance(cell, date):
            time = datetime(cell.year, cell.month, cell.day)
        elif layout:
            time = _formatted(cell, layout)
        elif isinstance(cell, str) and not NUMBER.fullmatch(cell.strip()):
            time = _written(cell.strip(), order)
        else:
            time = _numeric(_count(cell))
        return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)
    except BadCell:
        raise
    except (ValueError, TypeError, ArithmeticError):
        raise (BadCell(f"does not fit the time format {layout}") if layout else BadCell(*NOT_A_TIME)) from None


def _formatted(cell: Any, layout: str) -> datetime:
    text = (parse_text(cell) or "").strip()
    if layout not in COUNTS and (time := _by_pattern(text, layout)):
        return time
    if ISO_DATE.match(text):
        return _written(text, None)
    if layout not in COUNTS:
        raise ValueError(text)
    return _counted(parse_number(cell, "comma" if "," in text else "point") or 0, layout)


def _by_pattern(text: str, layout: str) -> datetime | None:
    with suppress(ValueError):
        time = datetime.strptime(text, layout)
        # strptime takes one digit for two, so a number that has lost its leading 0 would be cut up wrongly.
        if not text.isdigit() or time.strftime(layout) == text:
            return time.replace(year=_past_year(time.year % 100)) if "%y" in layout else time
    return None


def _count(cell: Any) -> float:
    if isinstance(cell, str) and cell.strip().startswith("0"):  # as 0103210830 does, and no count
        raise BadCell(*NOT_A_TIME)
    return float(cell.replace(",", ".") if isinstance(cell, str) else cell)


def _numeric(number: float) -> datetime:
    latest = _latest_year()
    if number.is_integer() and 1900 <= number <= 2200:
        return datetime(int(number), 1, 1)
    # 200305 may be May 2003, or the fifth of March 2020.
    if number.is_integer() and 1900 <= number // 100 <= latest and not 1 <= number // 100 % 100 <= 12:
        return _formatted(int(number), "%Y%m")
    for digits, layout in ((8, "%Y%m%d"), (14, "%Y%m%d%H%M%S")):
        if number.is_integer() and 19 <= number / 10 ** (digits - 2) < 22:
            return _formatted(int(number), layout)
    for least, most, count in ((EXCEL_1990, 1e5, "excel"), (1e8, 1e10, "epoch_s"), (MS_1980, 1e13, "epoch_ms")):
        if least <= number < most and (time := _counted(number, count)).year <= latest:
            return time
    problem = "is a number that is not plainly a time. Say how to read it with"
    choices = f"a pattern such as %Y%m%d%H%M, or one of {', '.join(COUNTS)}"
    raise BadCell(
        f"{problem} [columns] time_format or --time-format: {choices}", f"{problem} [scorer] time_format: {choices}"
    )


def _counted(number: float, count: str) -> datetime:
    start, unit_s = COUNTS[count]
    return start + timedelta(seconds=round(number * unit_s) if unit_s > 1 else number * unit_s)


def _written(text: str, order: DateOrder | None) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text[:-1] if UTC_DATE.fullmatch(text) else _without_stray_point(text))
    text = MONTH_BY_NAME.sub(r"\1 \2 \3 ", unicodedata.normalize("NFKC", text[:100]).replace("−", "-")).strip()
    text = NAMED_OFFSET.sub(_bare_offset, DOTTED_CLOCK.sub(_with_colons, re.sub(r"(?<=\d)T(?=\d)", " ", text)))
    if match := YEAR_FIRST.match(text):
        day, rest = date(int(match[1]), int(match[2]), int(match[3] or 1)), match[4]
    elif match := YEAR_LAST.match(text):
        orders = {order} if order else date_orders(text)
        if len(orders) > 1 and int(match[1]) != int(match[3]):
            raise Ambiguous(DAY_OR_MONTH, "date_order", "dmy or mdy")
        year = int(match[4]) if len(match[4]) == 4 else _past_year(int(match[4]))
        day_and_month = (match[1], match[3]) if "dmy" in orders else (match[3], match[1])
        day, rest = date(year, int(day_and_month[1]), int(day_and_month[0])), match[5]
    else:
        time = parser.parse(
            _without_stray_point(re.sub(r",(?=\d{4})", ", ", text)), _PastYears(), default=NO_YEAR, tzinfos=_zone
        )
        if time.year == NO_YEAR.year or not re.search("[A-Za-z]{3}", text):
            raise BadCell(*NOT_A_TIME)
        return time
    return parser.parse(f"{day.isoformat()} {_without_stray_point(rest.strip(' T,'))}", tzinfos=_zone)


def _without_stray_point(text: str) -> str:
    if POINT.search(SECONDS_FRACTION.sub("", text)):
        raise BadCell(*NOT_A_TIME)
    return text


def _latest_year() -> int:
    """With a year to spare, for zones and wrong clocks."""
    return date.today().year + 1


def _past_year(two_digits: int) -> int:
    return (latest := _latest_year()) - (latest - two_digits) % 100


def _with_colons(match: re.Match[str]) -> str:
    return " " + ":".join(filter(None, match.groups()))


def _bare_offset(match: re.Match[str]) -> str:
    """People mean east by UTC+8. dateutil, like POSIX, would take it for west."""
    if (name := match[2].strip().upper()) not in ("UTC", "GMT"):
        _zone(name, None)
    return f"{match[1]} {match[3]}"


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise BadCell(f"names the time zone {name}, which is not unique. Give an offset such as +01:00")
    return offset
