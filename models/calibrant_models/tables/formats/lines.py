"""A text file as lines, in the encoding that the user named."""

import re
from collections.abc import Iterator

from calibrant_models.errors import UserError
from calibrant_models.tables.source import TableSource


def text_lines(source: TableSource) -> Iterator[str]:
    try:
        with source.path.open(encoding=source.encoding, newline="") as file:
            for number, line in enumerate(file):
                if "\0" in line and number == 0:
                    raise UnicodeError("it holds NUL bytes, as UTF-16 does")
                yield line.removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"--encoding {source.encoding} is not an encoding. Try cp1252, gbk or utf-16.") from None
    except UnicodeError as error:
        raise UserError(
            f"{source.path} is not {source.encoding} text ({_undecodable(error)}). Name its encoding with "
            "--encoding: cp1252 for Western Windows, gbk for Chinese, cp932 for Japanese, or utf-16."
        ) from None


def _undecodable(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    before = re.split(rb"[^ -~]", error.object[max(error.start - 30, 0) : error.start])[-1].decode()
    return f"byte 0x{error.object[error.start]:02x}" + (f" after {before!r}" if before else "")
