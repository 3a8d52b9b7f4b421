"""How much memory a workbook would take, found without loading it.

Calamine holds a whole sheet as a rectangle of cells, each with its own copy of its text. So one stray cell, or one long
text in many cells, can make gigabytes of a small file.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from xml.parsers import expat

import numpy as np

from calibrant_models.errors import UserError

# A workbook is refused only past both. One that is full of real reports takes about ten times its size.
MOST_BYTES, MOST_TIMES_ITS_SIZE = 250_000_000, 100
CELL_BYTES, BLOCK_BYTES = 32, 1 << 22
REFERENCE = re.compile(rb""" r=["']([A-Z]{1,3})(\d{1,9})["']""")
SHARED_TEXT = re.compile(rb""" t=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d{1,9})<""")
ROW_END, TEXT_END = re.compile(rb"</(?:\w+:)?row>"), re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si ?/>")


@dataclass
class _SheetSize:
    rows: int = 0
    columns: int = 0
    text_bytes: int = 0


def check_size(path: Path) -> None:
    """What is no whole zip archive is left to the reader: it is damaged, or an xls file, whose sheets are small."""
    limit = max(MOST_BYTES, MOST_TIMES_ITS_SIZE * path.stat().st_size)
    with suppress(zipfile.BadZipFile, zlib.error, expat.ExpatError), zipfile.ZipFile(path) as archive:
        sheets = [_SheetSize(text_bytes=sum(each.file_size for each in archive.infolist()))]
        if sheets[0].text_bytes <= limit:
            sheets = _ods_sheets(archive) if "content.xml" in archive.namelist() else list(_xlsx_sheets(archive))
        cells, text = sum(CELL_BYTES * s.rows * s.columns for s in sheets), sum(s.text_bytes for s in sheets)
        if cells + text > limit:
            cause = "Its cells hold that much text. Save it as .csv."
            if cells > text:
                widest = max(sheets, key=lambda sheet: sheet.rows * sheet.columns)
                cause = (
                    f"A sheet has cells as far as row {widest.rows:,} and column {widest.columns:,}. "
                    "Delete any stray ones, or save it as .csv."
                )
            raise UserError(
                f"{path} would take {(cells + text) / 1e6:,.0f} MB to open, and the limit is {MOST_BYTES // 10**6} MB "
                f"or {MOST_TIMES_ITS_SIZE} times a workbook's size. {cause}"
            )


def _xlsx_sheets(archive: zipfile.ZipFile) -> Iterator[_SheetSize]:
    """By patterns, as an XML parser in Python would take longer than reading the workbook does."""
    shared = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
    texts = (
        text for name in shared for block in _blocks(archive, name, TEXT_END) for text in TEXT_END.split(block)[:-1]
    )
    lengths = np.append(np.fromiter(map(len, texts), np.int64), 0)
    for name in (name for name in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", name, re.I)):
        size = _SheetSize()
        for block in _blocks(archive, name, ROW_END):
            for row in block.split(b"row>"):  # its last cell that has a value reaches furthest
                value = max(row.rfind(b"v>"), row.rfind(b"is>"), 0)
                if found := REFERENCE.match(row, row.rfind(b" r=", 0, value), value):
                    size.rows, size.columns = max(size.rows, int(found[2])), max(size.columns, _column_number(found[1]))
            size.text_bytes += int(lengths.take(np.array(SHARED_TEXT.findall(block), np.int64), mode="clip").sum())
        yield size


def _blocks(archive: zipfile.ZipFile, name: str, ending: re.Pattern[bytes]) -> Iterator[bytes]:
    """Each stops at an ending."""
    rest: list[bytes] = []
    with archive.open(name) as file:
        while block := file.read(BLOCK_BYTES):
            if found := ending.search(block, max(len(block) - BLOCK_BYTES // 8, 0)):
                yield b"".join([*rest, block[: found.end()]])
                rest, block = [], block[found.end() :]
            rest.append(block)
    yield b"".join(rest)


@cache
def _column_number(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))


def _ods_sheets(archive: zipfile.ZipFile) -> list[_SheetSize]:
    """OpenDocument says how often a row or a cell repeats."""
    sheets = [_SheetSize()]
    row = column = rows = copies = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, rows, copies
        if tag == "table:table":
            row = 0
            sheets.append(_SheetSize())
        elif tag == "table:table-row":
            rows = _repeats(attributes.get("table:number-rows-repeated", ""))
            row, column = row + rows, 0
        elif tag.endswith("table-cell"):
            columns = _repeats(attributes.get("table:number-columns-repeated", ""))
            column, copies = column + columns, rows * columns * ("office:value-type" in attributes)
            if copies:
                sheets[-1].rows, sheets[-1].columns = row, max(sheets[-1].columns, column)

    def text(content: str) -> None:
        sheets[-1].text_bytes += copies * len(content.strip())

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.CharacterDataHandler = start, text
    with archive.open("content.xml") as file:
        parser.ParseFile(file)
    return sheets


def _repeats(written: str) -> int:
    return int(written) if written.isdecimal() else 1
