"""The draft as a whole: its columns, its encoder and placeholders, and its variables."""

import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import tomli_w

from calibrant.analysis.drafting.columns import Cells, guess_columns
from calibrant_models.encoders.hub import encoder_file
from calibrant_models.encoders.text.cleaning import clean, is_null_word, is_stock_placeholder
from calibrant_models.encoders.text.familiarity import other_language_share
from calibrant_models.encoders.text.reader import MOST_FOREIGN_SHARE, TextReader, foreign_share
from calibrant_models.errors import UserError
from calibrant_models.identity import name_key, whole_numbers
from calibrant_models.reports.cells import is_missing, parse_text, truth_of
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.table import Table
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, UNKNOWN_NAME, Columns, Schema, Text

HEADING = "# A draft: describe what you want predicted. Remove the rest, or move it to keep.\n"
TEXTS_TO_TRY = 5000
LEAST_REPEATS, REPEATED_SHARE, PLACEHOLDER_SHARE = 5, 0.005, 0.05
MOST_PLACEHOLDERS = 10
MOST_CLASSES = 100  # of a column that nobody has named
MOST_NAMED_CLASSES = 1000
MANY_VARIABLES = 8
MOST_STRAYS = 0.02  # as a share of a column's yeses and noes; more are taken for a class
NUMERIC = re.compile(r"[-+\d.,']+(e[-+]?\d+)?")
NO_ANSWER = re.compile(r"[\W_]+|#[A-Z/0]+[!?]")  # beside yes and no: a dash, say, or a spreadsheet's error
LIST_MARK, LOOSE_MARK = re.compile(r"[;|；\n]"), re.compile(r"[,/+&、，]")


def template(name: str) -> str:
    folder = resources.files(__package__) / "templates"
    known = {file.name.removesuffix(".toml"): file for file in folder.iterdir()}
    if name not in known:
        raise UserError(f"There is no template {name!r}. Use one of: {', '.join(known)}.")
    return known[name].read_text("utf-8")


def draft_schema(
    source: TableSource, template_name: str | None = None, labels: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """TOML, and notes. With a template, the table gives the columns and the encoder, and the template the variables."""
    table = Table(source, [*source.id_columns, *source.text_columns])
    chunk = table.whole([name for name in table.names if name])
    cells = {name: [_shown(cell) for cell in column] for name, column in chunk.cells.items()}
    named = {own: cells.pop(own) for own in dict.fromkeys(table.require(name, "Check --label.") for name in labels)}
    if not cells:
        raise UserError(f"{source.path} has no column left for the narrative. Check --label.")
    columns, rest, notes = guess_columns(table, cells)
    reports = ReportTable(source, Columns(text=columns["text"]), {})
    if reports.text_width:
        columns["text_width"] = reports.text_width
    texts = [text for text in map(clean, reports.parser.texts(chunk)) if not is_null_word(text)]
    # A line break in a column's name would end the comment, so such a note is only printed.
    comments = "".join(f"# {note}\n" for note in notes if note.isprintable())
    blocks = [tomli_w.dumps({"columns": columns}) + comments, _text_section(texts, notes)]
    if template_name:
        blocks.append(tomli_w.dumps({"variables": tomllib.loads(template(template_name))["variables"]}))
    elif named:
        blocks += [_named_variable(source, name, column) for name, column in named.items()]
    else:
        variables = _variables(source, {name: cells[name] for name in rest}, notes)
        blocks += variables.values()
        rest = [name for name in rest if name not in variables]
    if rest:
        blocks[0] += f"# Other columns, for keep = [...] or weight: {', '.join(map(repr, rest))}\n"
        blocks[0] += '# One that is only ticked or blank can be a binary variable, with codes = { "" = "no" }.\n'
    drafted = "\n".join([HEADING, *blocks])
    Schema.model_validate(tomllib.loads(drafted))
    return drafted, notes


def _shown(cell: Any) -> str:
    return "" if is_missing(cell) or isinstance(cell, list | dict | bytes) else (parse_text(cell) or "").strip()


def _text_section(texts: Sequence[str], notes: list[str]) -> str:
    least = max(LEAST_REPEATS, REPEATED_SHARE * len(texts))
    repeated = {text: n for text, n in Counter(texts).most_common(MOST_PLACEHOLDERS) if n >= least}
    # A short true report, such as "V1 struck a deer.", is repeated too; but not in a table of a few stock texts alone.
    varied = len(set(texts)) > 2 * len(repeated)
    sure = [
        t for t, n in repeated.items() if is_stock_placeholder(t) or (varied and n >= PLACEHOLDER_SHARE * len(texts))
    ]
    narratives = [text for text in texts if text not in sure and not is_stock_placeholder(text)]
    section = tomli_w.dumps({"text": {"encoder": _encoder(narratives)} | ({"placeholders": sure} if sure else {})})
    if sure:
        rows = sum(map(repeated.__getitem__, sure))
        notes.append(f"{rows:,} rows repeat a text that is drafted as a placeholder, and so will get no scores.")
        section += "# Placeholders get no scores. Remove any that is a real narrative.\n"
    for text, rows in repeated.items():
        if text not in sure:
            section += f"# In {rows:,} rows; add it to placeholders if it is no narrative: {text!r:.200}\n"
    return section


def _encoder(texts: Sequence[str]) -> str:
    texts = texts[:: len(texts) // TEXTS_TO_TRY + 1]
    if other_language_share(texts) > MOST_FOREIGN_SHARE:
        return MULTILINGUAL_ENCODER
    if all(map(str.isascii, texts)):
        return DEFAULT_ENCODER
    reader = TextReader(encoder_file(DEFAULT_ENCODER, "tokenizer.json").read_text("utf-8"), Text())
    return MULTILINGUAL_ENCODER if foreign_share(texts, reader.read(texts)) > MOST_FOREIGN_SHARE else DEFAULT_ENCODER


def _variables(source: TableSource, cells: Cells, notes: list[str]) -> dict[str, str]:
    blocks = {}
    for name, column in cells.items():
        if joined := joined_labels(column):
            notes.append(_several_labels(name, joined))
        elif block := draft_variable(name, column):
            blocks[name] = block
    others = (name for name, column in cells.items() if name not in blocks and not joined_labels(column))
    if left := [name for name in others if draft_variable(name, cells[name], named=True)]:
        notes.append(
            f"These hold numbers or many classes. To predict one, name it with --label: {', '.join(left[:20])}."
        )
    if len(blocks) > MANY_VARIABLES:
        notes.append(f"{len(blocks)} columns look like labels. To draft only those you want, name each with --label.")
    if not blocks:
        raise UserError(
            f"{source.path} has no column that looks like labels: yes/no, or up to {MOST_CLASSES} named "
            f"classes. Add one, or start from a ready schema with --template road-crash. {' '.join(notes)}".strip()
        )
    return blocks


def _named_variable(source: TableSource, name: str, column: Sequence[str]) -> str:
    if joined := joined_labels(column):
        raise UserError(f"{source.path}: {_several_labels(name, joined)}")
    if not (block := draft_variable(name, column, named=True)):
        raise UserError(
            f"{source.path}: {name!r} has {len(set(filter(None, column))):,} different values. A variable needs from 2 "
            f"to {MOST_NAMED_CLASSES:,} classes, and on average two rows of each."
        )
    return block


def _several_labels(name: str, cell: str) -> str:
    return (
        f"{name!r} has several labels in one cell, such as {cell!r:.80}, so it is not drafted: "
        "a report has just one class. Give each label a yes/no column of its own."
    )


def joined_labels(column: Sequence[str]) -> str | None:
    """A cell that lists several labels, if there is one.

    Classes have commas and slashes in their own names, so those count only between labels that also stand alone.
    """
    values = Counter(filter(None, column))
    lists = {value: list(filter(None, map(name_key, LIST_MARK.split(value)))) for value in values}
    alone, anywhere = set(map(name_key, values)), Counter(part for parts in lists.values() for part in set(parts))
    if len(anywhere) > MOST_CLASSES or all(map(NUMERIC.fullmatch, anywhere)):
        return None
    for value, _ in values.most_common():
        listed, loose = lists[value], list(map(name_key, LOOSE_MARK.split(value)))
        if len(listed) > 1 and (alone.intersection(listed) or min(map(anywhere.__getitem__, listed)) > 1):
            return value
        if len(loose) > 1 and alone.issuperset(loose):
            return value
    return None


def draft_variable(name: str, column: Sequence[str], *, named: bool = False) -> str | None:
    """Unless the user named it, numbers other than 0 and 1 are left out: they may as well be years or sites."""
    values = [value for value in column if value and name_key(value) != UNKNOWN_NAME]
    counts, written = Counter(map(name_key, values)), Counter(values).most_common()
    spelling = {name_key(value): value for value, _ in reversed(written)}
    truths = [truth for value, n in written if (truth := truth_of(value)) in (0, 1) for _ in range(n)]
    others = {spelling[key]: n for key, n in counts.items() if truth_of(spelling[key]) is None}
    strays = {value: n for value, n in others.items() if not NO_ANSWER.fullmatch(value)}
    if truths and sum(strays.values()) <= MOST_STRAYS * len(truths) and not any(map(NUMERIC.fullmatch, strays)):
        if not 0 < (share := sum(truths) / len(truths)) < 1:
            return None
        fields: dict[str, Any] = {"kind": "binary"}
        summary, values = f"{share:.1%} yes", [value for value in values if truth_of(value) in (0, 1)]
        if unknowns := [value for value in others if value not in strays]:
            fields["codes"] = dict.fromkeys(unknowns, UNKNOWN_NAME)
            summary += "\n# Check those codes: a mark that is drafted as unknown may mean no."
        if strays:
            summary += f"\n# Neither yes nor no; correct them, or give their meaning in `codes`: {strays!r:.200}"
    elif 2 <= len(counts) <= min(MOST_NAMED_CLASSES if named else MOST_CLASSES, len(values) / 2) and (
        named or not all(map(NUMERIC.fullmatch, counts))
    ):
        fields = {"kind": "choice", "classes": [spelling[key] for key, _ in counts.most_common()]}
        summary = "classes hold " + ", ".join(f"{n / len(values):.1%}" for _, n in counts.most_common(20))
        summary += ", …" if len(counts) > 20 else ""
        if twins := [
            each for each in fields["classes"] if set(whole_numbers(each)) & (counts.keys() - {name_key(each)})
        ]:
            summary += (
                f"\n# These are drafted apart from their whole numbers. Remove any that is no code: {twins!r:.200}"
            )
    else:
        return None
    return tomli_w.dumps({"variables": {name: fields | {"description": ""}}}) + f"# {len(values):,} labels; {summary}\n"
