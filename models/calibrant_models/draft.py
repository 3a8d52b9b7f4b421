"""Drafting a schema from a table, for a person to check."""

import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import tomli_w

from calibrant_models.encoders.text import MOST_FOREIGN_SHARE, TextReader, foreign_share
from calibrant_models.encoders.weights import encoder_file
from calibrant_models.errors import UserError
from calibrant_models.review.sheet import REASON
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, UNKNOWN_NAME, Schema, Text, fold
from calibrant_models.tables.cells import NEITHER, TRUTH, BadCell, is_missing, label_key, parse_text
from calibrant_models.tables.labelled import REVIEW_WEIGHT
from calibrant_models.tables.reader import Table
from calibrant_models.tables.reports import REVIEW_ROW, join_text
from calibrant_models.tables.source import TableSource
from calibrant_models.tables.times import parse_time

HEADING = "# A draft: describe what you want predicted. Remove the rest, or move it to keep.\n"
MOST_CLASSES = 40
MOST_STRAYS = 0.02  # as a share of a column's yeses and noes; more are taken for a class
TEXTS_TO_TRY = 5000
ID_NAME = re.compile(r"id$|^id|number$|no\.?$|key$|ref|编号|番号")
NUMERIC = re.compile(r"[-+\d.,']+(e[-+]?\d+)?")
TIME_NAME = re.compile(r"time|date|日期|时间|日時|日付")


def template(name: str) -> str:
    known = {file.name.removesuffix(".toml"): file for file in (resources.files(__package__) / "templates").iterdir()}
    if name not in known:
        raise UserError(f"There is no template {name!r}. Use one of: {', '.join(known)}.")
    return known[name].read_text("utf-8")


def draft_schema(source: TableSource, template_name: str | None = None) -> str:
    """TOML. With a template, the table gives the columns and the encoder, and the template the variables."""
    table = Table(source, [*source.id_columns, *source.text_columns])
    chunk = table.whole([name for name in table.names if name])
    cells = {name: [_shown(cell) for cell in column] for name, column in chunk.cells.items()}
    text = [table.require(name, "Check --text-column.") for name in source.text_columns] or [
        max(cells, key=lambda name: sum(map(len, cells[name])) * len(set(cells[name])))
    ]
    others = [name for name in cells if name not in (*text, REASON, REVIEW_ROW, REVIEW_WEIGHT)]
    ids = [table.require(name, "Check --id-column.") for name in source.id_columns] or _id_column(cells, others)
    times = [name for name in others if name not in ids and _holds_times(name, cells[name])]
    time = sorted(times, key=lambda name: not TIME_NAME.search(fold(name)))[:1]
    columns: dict[str, Any] = {
        key: n[0] if len(n) == 1 else n for key, n in {"id": ids, "text": text, "time": time}.items() if n
    }
    blocks = [tomli_w.dumps({"columns": columns}), tomli_w.dumps({"text": {"encoder": _encoder(cells, text)}})]
    rest = [name for name in others if name not in (*ids, *times)]
    if template_name:
        blocks.append(tomli_w.dumps({"variables": tomllib.loads(template(template_name))["variables"]}))
    else:
        variables = {name: block for name in rest if (block := _variable(name, cells[name]))}
        if not variables:
            raise UserError(
                f"{source.path} has no column that looks like labels: yes/no, or up to {MOST_CLASSES} named "
                "classes. Add one, or start from a ready schema with --template road-crash."
            )
        blocks += variables.values()
        rest = [name for name in rest if name not in variables]
    if rest:
        blocks[0] += f"# Other columns, for keep = [...] or weight: {', '.join(map(repr, rest))}\n"
        blocks[0] += '# One that is only ticked or blank can be a binary variable, with codes = { "" = "no" }.\n'
    drafted = "\n".join([HEADING, *blocks])
    Schema.model_validate(tomllib.loads(drafted))
    return drafted


def _shown(cell: Any) -> str:
    return "" if is_missing(cell) or isinstance(cell, list | dict | bytes) else (parse_text(cell) or "").strip()


def _id_column(cells: dict[str, list[str]], names: Sequence[str]) -> list[str]:
    """A column named id; else one so named, or the first, whose values nearly all differ."""
    filled = [name for name in names if all(cells[name])]
    unique = [name for name in filled if len(set(cells[name])) >= 0.95 * len(cells[name])]
    first = [name for name in unique if name == next(iter(cells)) and not _holds_times(name, cells[name])]
    return [*(n for n in filled if fold(n) == "id"), *(n for n in unique if ID_NAME.search(fold(n))), *first][:1]


def _holds_times(name: str, column: Sequence[str]) -> bool:
    values = set(filter(None, column))
    if not values or (
        all(re.fullmatch(r"[\d.]+", v) and v.count(".") < 2 for v in values) and not TIME_NAME.search(fold(name))
    ):
        return False
    for order in ("dmy", "mdy"):
        try:
            return all(parse_time(value, order) for value in values)
        except BadCell:
            continue
    return False


def _encoder(cells: dict[str, list[str]], columns: Sequence[str]) -> str:
    texts = [join_text(parts) for parts in zip(*(cells[name] for name in columns), strict=True)]
    texts = texts[:: len(texts) // TEXTS_TO_TRY + 1]
    if all(map(str.isascii, texts)):
        return DEFAULT_ENCODER
    reader = TextReader(encoder_file(DEFAULT_ENCODER, "tokenizer.json").read_text("utf-8"), Text())
    return MULTILINGUAL_ENCODER if foreign_share(texts, reader.read(texts)) > MOST_FOREIGN_SHARE else DEFAULT_ENCODER


def _variable(name: str, column: Sequence[str]) -> str | None:
    """Numbers other than 0 and 1 are left out: they are as likely to be years or sites as classes."""
    values = [value for value in column if value and label_key(value) != UNKNOWN_NAME]
    counts = Counter(map(label_key, values))
    spelling = {label_key(value): value for value, _ in reversed(Counter(values).most_common())}
    truths = [TRUTH[key] for key in counts.elements() if key in TRUTH]
    strays = {spelling[key]: n for key, n in counts.items() if key not in TRUTH and key not in NEITHER}
    if truths and sum(strays.values()) <= MOST_STRAYS * len(truths) and not any(map(NUMERIC.fullmatch, strays)):
        if not 0 < (share := sum(truths) / len(truths)) < 1:
            return None
        fields: dict[str, Any] = {"kind": "binary"}
        summary = f"{share:.1%} yes"
        if strays:
            summary += f"\n# Neither yes nor no; correct them, or give their meaning in `codes`: {strays!r:.200}"
    elif 2 <= len(counts) <= min(MOST_CLASSES, len(values) / 2) and not all(map(NUMERIC.fullmatch, counts)):
        fields = {"kind": "choice", "classes": [spelling[key] for key, _ in counts.most_common()]}
        summary = "classes hold " + ", ".join(f"{n / len(values):.1%}" for _, n in counts.most_common())
    else:
        return None
    return tomli_w.dumps({"variables": {name: fields | {"description": ""}}}) + f"# {len(values):,} labels; {summary}\n"
