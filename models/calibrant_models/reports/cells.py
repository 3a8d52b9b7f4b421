"""From a cell, or a field of a Kafka record, to a value. An empty cell is None.

A parser raises BadCell with what is wrong; its caller adds where.
"""

import math
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

from calibrant_models.identity import Spellings, name_key
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.reports.source import DecimalMark
from calibrant_models.schema import UNKNOWN_NAME, Variable

T = TypeVar("T")
MOST_ID_CHARACTERS = 1024
MOST_SPELLINGS = 4096  # of a variable's labels, that are remembered
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat", "\\n"}
    | {"#null!", ".", "._", *(f".{letter}" for letter in string.ascii_lowercase)}  # of SPSS, SAS and Stata
)
TRUTH = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "是"), 1),
    **dict.fromkeys(("0", "no", "n", "false", "f", "否"), 0),
}
NEITHER = ("不详", "未知", "不明")  # beside 是 and 否
NO_LABEL = Spellings(dict.fromkeys((*MISSING, UNKNOWN_NAME), UNKNOWN))
YES_OR_NO = Spellings(dict.fromkeys((*MISSING, UNKNOWN_NAME, *NEITHER), UNKNOWN) | TRUTH)
GROUPED = {
    "point": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    "comma": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
WHOLE_ID = re.compile(r"(0|[1-9]\d*)[.,](?:0{1,2}|0{4,})")  # 12.000 may be twelve thousand
ROUNDED_ID = re.compile(r"\d([.,]\d+[eE]\+?|[eE]\+)\d+")


class BadCell(ValueError):
    """Completes a sentence that begins with the cell's value. `in_record` does so for a field of a record."""

    def __init__(self, problem: str, in_record: str | None = None) -> None:
        super().__init__(problem)
        self.in_record = in_record or problem


class Ambiguous(BadCell):
    """The rest of the column, or a setting, may settle it."""

    def __init__(self, doubt: str, setting: str, choices: str) -> None:
        flag = f"--{setting.replace('_', '-')}"
        super().__init__(f"{doubt}. Say {flag} {choices}", f"{doubt}. Set [scorer] {setting} to {choices}")


class OffList(BadCell):
    """A label that is none of its variable's."""


class BadField(BadCell):
    """It names the field and not its value, which may be a narrative and may be logged."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"the field {field!r} {problem}")
        self.field, self.problem = field, problem


def parse_field(record: Mapping[str, Any], field: str, parser: Callable[[Any], T]) -> T:
    try:
        return parser(record.get(field))
    except BadCell as problem:
        raise BadField(field, problem.in_record if field in record else "is missing") from None


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def parse_text(cell: Any) -> str | None:
    if isinstance(cell, str):
        return cell or None
    if is_missing(cell):
        return None
    if isinstance(cell, bool):
        return str(cell).lower()
    if (isinstance(cell, float) and cell.is_integer()) or (isinstance(cell, Decimal) and cell == cell.to_integral()):
        return str(int(cell))
    if isinstance(cell, date):
        return cell.isoformat()
    if isinstance(cell, list | dict | bytes):
        raise BadCell(f"is of type {type(cell).__name__}. Give text")
    return str(cell)


def parse_id(cell: Any) -> str:
    if isinstance(cell, bool) or (isinstance(cell, float) and abs(cell) >= 1e15):
        raise BadCell("cannot be kept exactly as an id. Give it as text")
    text = (parse_text(cell) or "").strip()
    if not text or len(text) > MOST_ID_CHARACTERS:
        raise BadCell(f"is no id. Give every report one, of at most {MOST_ID_CHARACTERS} characters")
    if text.isalnum() or not text[0].isdigit():
        return text
    if ROUNDED_ID.fullmatch(text):
        raise BadCell(
            "is an id that a spreadsheet has rounded. Export the ids again, from a column formatted as text",
            "is an id that has been rounded. Send all of its digits, as a string",
        )
    return plain_id(text)


def plain_id(text: str) -> str:
    """12.0 is 12 that has been through a column of floats. 007 stays as it is."""
    return whole[1] if (whole := WHOLE_ID.fullmatch(text)) else text


def decimal_marks(cell: Any) -> set[DecimalMark]:
    """The marks under which a cell reads as a number."""
    digits = _digits(cell) if isinstance(cell, str) else ""
    marks: tuple[DecimalMark, ...] = ("point", "comma")
    return {mark for mark in marks if GROUPED[mark].fullmatch(digits)}


def usual_mark(cells: Iterable[Any], *, doubtful: bool) -> DecimalMark | None:
    """The one mark under which a column reads. Failing any sign, 1.234 is a fraction, unless it is `doubtful`."""
    left, commas = decimal_marks(""), False
    for cell in cells:
        left &= decimal_marks(cell) or left
        commas = commas or "," in str(cell)
    return left.pop() if len(left) == 1 else None if commas or doubtful or not left else "point"


def parse_number(cell: Any, mark: DecimalMark | None = None) -> float | None:
    if is_missing(cell):
        return None
    if isinstance(cell, str):
        cell, marks = _digits(cell), decimal_marks(cell)
        if len(marks) == 2 and mark is None and ("," in cell or "." in cell):
            raise Ambiguous("may hold a decimal mark or a thousands separator", "decimal", "point or comma")
        if not marks or (mark and mark not in marks) or not any(map(str.isdigit, cell)):
            raise BadCell("is not a number" + (f" with a decimal {mark}" if mark else ""))
        cell = cell.replace(",", "") if (mark or marks.pop()) == "point" else cell.replace(".", "").replace(",", ".")
    elif isinstance(cell, bool) or not isinstance(cell, int | float | Decimal):
        raise BadCell("is not a number")
    try:
        number = float(cell)
    except ValueError:
        raise BadCell("is not a number") from None
    if not math.isfinite(number):
        raise BadCell("is not a finite number")
    return number


def parse_integer(cell: Any, mark: DecimalMark | None = None) -> int | None:
    if isinstance(cell, str) and re.fullmatch(r"\s*[+-]?\d{1,19}\s*", cell):
        cell = int(cell)
    if type(cell) is int and -(2**63) <= cell < 2**63:
        return cell
    number = parse_number(cell, mark)
    if number is not None and not (number.is_integer() and abs(number) < 2**53):
        raise BadCell("is not a whole number that fits 64 bits, as this column's were in training")
    return None if number is None else int(number)


def parse_weight(cell: Any, mark: DecimalMark | None = None) -> float | None:
    weight = parse_number(cell, mark)
    if weight is not None and weight < 0:
        raise BadCell("is negative. A weight is 0 or more")
    return weight


def parse_truth(cell: Any) -> bool | None:
    if is_missing(cell):
        return None
    if (truth := truth_of(parse_text(cell) or "")) not in (0, 1):
        raise BadCell("is neither yes nor no. Use 1/0, yes/no or true/false")
    return bool(truth)


def truth_of(text: str) -> int | None:
    """1 for yes, 0 for no, UNKNOWN for a way of saying so, and None for anything else."""
    return next(iter(YES_OR_NO.meanings(text)), None)


class LabelParser:
    """A publisher's codes come before the names of classes, and both before the usual words."""

    def __init__(self, name: str, variable: Variable) -> None:
        self._name, self._variable = name, variable
        meanings = {UNKNOWN_NAME: UNKNOWN} | {outcome: code for code, outcome in enumerate(variable.outcomes)}
        self._codes = {code: meanings[meaning] for code, meaning in variable.codes.items()}
        coded = set(map(name_key, self._codes))
        named = {outcome: meanings[outcome] for outcome in variable.outcomes if name_key(outcome) not in coded}
        self._declared, self._usual = Spellings(named | self._codes), YES_OR_NO if variable.binary else NO_LABEL
        self._remembered = lru_cache(MOST_SPELLINGS, typed=True)(self._code)

    def __call__(self, cell: Any) -> int:
        return self._remembered(cell) if cell is None or isinstance(cell, (str, int, float)) else self._code(cell)

    def _code(self, cell: Any) -> int:
        text, name = parse_text(cell) or "", self._name
        was_number = bool(text) and isinstance(cell, int | float | Decimal) and not isinstance(cell, bool)
        found = self._declared.meanings(text, was_number=was_number) or self._usual.meanings(text)
        if not found:
            raise OffList(
                f"is not a label of {name}. Use one of {', '.join(self._variable.outcomes)}, leave it empty if "
                f"unknown, or give its meaning under [variables.{name}.codes] in the schema"
            )
        if len(found) > 1:
            either = " or ".join((*self._variable.outcomes, UNKNOWN_NAME)[code] for code in sorted(found))
            raise BadCell(f"may be {either}, as a label of {name}. Give it as text, spelled as in the schema")
        return next(iter(found))

    def on_sheet(self, cell: Any) -> int:
        """A review sheet starts out blank, so a blank there is unknown whatever the codes say."""
        return self(cell) if name_key(parse_text(cell) or "") else UNKNOWN

    def spelling(self, code: int) -> str | bool:
        """What reads back as that outcome: its name, unless a publisher's code has taken the name for another."""
        name = bool(code) if self._variable.binary else self._variable.classes[code]
        others: tuple[str | bool, ...] = (name, self._variable.outcomes[code], *self._codes, *TRUTH)
        return next(each for each in others if self(each) == code)


def _digits(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'")
    return re.sub(r"(?<=\d)[ '](?=\d{3}(?!\d))", "", cell.strip())
