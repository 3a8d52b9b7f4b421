"""A labelled table, checked, tokenized and split for training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Ints
from calibrant_models.bundle import Bundle
from calibrant_models.calibration.selection import FEW
from calibrant_models.card import output_columns
from calibrant_models.encoders.text.familiarity import other_language_share
from calibrant_models.encoders.text.reader import MOST_FOREIGN_SHARE, TextReader, Tokens, foreign_share
from calibrant_models.errors import UserError
from calibrant_models.evaluation.diagnostics import conflict_notes, text_notes
from calibrant_models.evaluation.evaluate import RANDOM_SAMPLING
from calibrant_models.identity import fingerprints
from calibrant_models.reports.kept import KeptType
from calibrant_models.reports.labelled import Labelled, NoLabels, label_columns, places, read_together
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.reports.status import Status
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, Columns, Schema
from calibrant_models.training.parts import LEAST_ROWS, Parts, duplicate_groups, parse_part, split


@dataclass(frozen=True)
class Dataset:
    columns: Columns  # the schema's, with what the table showed of how to read them
    data: Labelled
    texts: list[str]  # normalised
    kept: dict[str, KeptType]
    tokens: Tokens
    parts: Parts
    notes: list[str]
    has_chosen_rows: bool


def read_dataset(
    schema: Schema,
    sources: Sequence[TableSource],
    reader: TextReader,
    seed: int,
    by_time: bool,
    teacher: Bundle | None = None,
) -> Dataset:
    """Rows that the teacher trained on neither calibrate nor test. The first table settles the kept columns' types."""
    table, place = ReportTable(sources[0], schema.columns), places(sources)
    tables = [table, *(ReportTable(source, schema.columns, table.kept) for source in sources[1:])]
    output_columns(schema, table.kept, None, raw=True)  # names that clash are refused before any training
    if not (labelled := {name for each in tables for name in label_columns(each, schema)}):
        raise NoLabels(
            f"{place} has no column of labels, such as {schema.label_column(next(iter(schema.variables)))!r}."
        )
    for name in schema.variables.keys() - labelled:
        table.table.require(schema.label_column(name), f"Add it, or set `column` under [variables.{name}].")
    part_column = schema.columns.split
    data = read_together(tables, schema, [part_column] if part_column else [])
    tokens = reader.read(data.reports.texts)
    _check_readable(schema.text.encoder, data.reports.texts, tokens)
    data = data.each_id_once(tokens.status == Status.PLACEHOLDER)
    usable = (tokens.status == Status.OK) & (data.labels >= 0).any(axis=1)
    _check_variety(schema, data.labels[usable], place)
    texts = [reader.normalise(text) for text in data.reports.texts]
    taught = np.isin(fingerprints(texts), teacher.trained_on) if teacher else None
    if taught is not None and (fresh := int((usable & (data.weights > 0) & ~taught).sum())) < LEAST_ROWS:
        raise UserError(
            f"The teacher trained on all but {fresh} of the random rows of {place}, and only the others can "
            "calibrate and test its student. Add labelled reports that are new to it."
        )
    parts = split(
        duplicate_groups(data.reports.unique_ids, texts),
        usable,
        data.weights > 0,
        seed,
        given=np.array(data.parse(part_column, parse_part)) if part_column else None,
        taught=taught,
        times=_times(data) if by_time else None,
    )
    chosen = bool((usable & (data.weights == 0)).any())
    notes = [
        *data.notes,
        *text_notes(tokens.status, tokens.truncated, schema.text.max_tokens),
        *conflict_notes(schema, data.reports.ids, texts, data.labels),
    ]
    if parts.dropped:
        notes.append(f"{parts.dropped:,} rows repeat the id or text of a row in an earlier part, and are left out.")
    if schema.text.encoder == DEFAULT_ENCODER and (share := other_language_share(texts)) > MOST_FOREIGN_SHARE:
        notes.append(f"{share:.0%} of the texts are not in English. {MULTILINGUAL_ENCODER} would read them better.")
    if not data.weighted:
        notes.append(RANDOM_SAMPLING)
    return Dataset(table.learned_columns(), data, texts, table.kept, tokens, parts, notes, chosen)


def shared_variables(schema: Schema, teacher: Bundle) -> list[str]:
    theirs = teacher.schema.variables
    return [name for name, own in schema.variables.items() if name in theirs and theirs[name].classes == own.classes]


def check_teacher(schema: Schema, teacher: Bundle) -> None:
    """Its training reports must not test its student, so they must be recognisable."""
    theirs = teacher.schema
    if not shared_variables(schema, teacher):
        raise UserError(
            f"The teacher has none of the schema's variables and classes. It has {', '.join(theirs.variables)}."
        )
    if teacher.training.fingerprints is None:
        raise UserError("The teacher is too old to recognise its training reports. Train it again.")
    if (len(theirs.columns.text), theirs.text.replace) != (len(schema.columns.text), schema.text.replace):
        raise UserError(
            "The teacher's texts have other columns or replacements, so its training reports cannot be recognised. "
            "Give the schema the teacher's [columns] text and [text] replace."
        )


def _check_readable(encoder: str, texts: Sequence[str | None], tokens: Tokens) -> None:
    if encoder != MULTILINGUAL_ENCODER and (share := foreign_share(texts, tokens)) > MOST_FOREIGN_SHARE:
        raise UserError(
            f"{share:.1%} of the texts are unreadable to the encoder {encoder}. "
            f'Use one that knows their script: encoder = "{MULTILINGUAL_ENCODER}" under [text] in the schema.'
        )


def _check_variety(schema: Schema, labels: Ints, place: str) -> None:
    for (name, variable), codes in zip(schema.variables.items(), labels.T, strict=True):
        seen = [variable.outcomes[code] for code in np.unique(codes[codes >= 0])]
        if len(seen) < 2:
            found = f"only one class, {seen[0]!r}" if seen else "no labels"
            # With none among n, the rate is below 3/n.
            more = f" For {FEW} of another, expect to need over {FEW * (codes >= 0).sum() // 3:,} more random labels."
            raise UserError(
                f"{place}: {name} has {found}, so nothing can be learned.{more if seen else ''} Add labels or "
                f'drop the variable. If an empty cell means no, say codes = {{ "" = "no" }} under [variables.{name}].'
            )


def _times(data: Labelled) -> Ints:
    times = data.reports.fields["time"]
    if times.null_count:
        place = data.place(int(times.is_null().to_numpy().argmax()))
        raise UserError(f"{place} has no time. To split by time, the schema's time column needs one in each row.")
    return np.asarray(times.cast(pa.int64()).to_numpy())
