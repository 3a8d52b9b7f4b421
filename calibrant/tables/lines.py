"""A text file as lines, in the encoding that the user named."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from calibrant_models.errors import UserError
from calibrant_models.reports.source import TableSource

MOST_CHARACTERS = 10_000_000  # in a cell of a CSV file, or a line of JSON
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def format_suffix(path: Path) -> str:
    """The extension that names the format: .csv for a.csv.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def text_lines(source: TableSource, most_characters: int = MOST_CHARACTERS) -> Iterator[str]:
    path = source.path
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding=source.encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, most_characters + 2), ""), 1):
                if "\0" in line and number == 1:
                    raise UnicodeError("it holds NUL bytes, as UTF-16 does")
                if len(line) > most_characters and len(line.rstrip("\r\n")) > most_characters:
                    raise UserError(
                        f"{path}, line {number} is past the limit of {most_characters:,} characters. "
                        "Shorten it, or check that each report has a line of its own."
                    )
                yield line.removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"--encoding {source.encoding} is not an encoding. Try cp1252, gbk or utf-16.") from None
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {source.encoding} text ({_undecodable(error)}). Name its encoding with "
            "--encoding: cp1252 for Western Windows, gbk for Chinese, cp932 for Japanese, or utf-16."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the system's error, and not the archive's
            raise
        raise UserError(f"{path} is not a whole {path.suffix} archive. Copy or compress it again.") from None


def _undecodable(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    before = re.split(rb"[^ -~]", error.object[max(error.start - 30, 0) : error.start])[-1].decode()
    return f"byte 0x{error.object[error.start]:02x}" + (f" after {before!r}" if before else "")


def escape(text: str) -> str:
    """Text that a spreadsheet would run as a formula goes behind an apostrophe, which `unescape` takes off."""
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text[:1] == "'" and FORMULA.match(text) else text
