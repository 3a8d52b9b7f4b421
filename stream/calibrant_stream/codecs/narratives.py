"""From the fields of records, or of requests, to reports."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import Any

from calibrant_models.card import Card
from calibrant_models.reports.cells import BadCell, BadField, parse_field
from calibrant_models.reports.parser import Notation, ReportParser, Reports, input_names, reads_times
from calibrant_models.reports.times import parse_time
from calibrant_stream.codecs.connect import counted_time
from calibrant_stream.codecs.deletions import Deletion, Update
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.records import Fields
from calibrant_stream.config import InputFormat, Scorer

log = logging.getLogger(__name__)
MOST_REPORTS_A_RECORD = 2  # an update that changes an id also deletes the old one


class NarrativeReader:
    """A lone record cannot show how its dates are written, so they are read as the config says, or as in training."""

    def __init__(self, card: Card, settings: Scorer) -> None:
        columns, self._layout_is_set = card.spec.columns, bool(settings.time_format)
        self._notation = Notation(
            settings.date_order or columns.date_order, settings.time_format or columns.time_format, "point"
        )
        self._parser = ReportParser(
            columns.id, columns.text, columns.text_width, input_names(columns, card.kept), card.kept
        )

    def read(
        self,
        values: Sequence[bytes | None],
        decoder: Decoder,
        keys: Sequence[bytes | None] = (),
        follows: Mapping[int, bytes] = {},
        was_sent_back: Callable[[int], bool] = lambda _: False,
    ) -> tuple[Reports, list[int], dict[int, str]]:
        """The reports and deletions; their places among the values; and the reason for each dead letter.

        The rest change nothing. An update that was sent back withdraws no old id, as only `redrive` knows whether
        another report has taken that since.
        """
        decoded: list[Fields] = []
        rows, reasons, deleted = list[int](), {}, set()
        ids, texts = self._parser.id_columns, dict.fromkeys(self._parser.text_columns)
        for row, (value, key) in enumerate(zip_longest(values, keys)):
            try:
                gone, found = None, decoder.decode(value, key, follows.get(row))
                if isinstance(found, Update):
                    gone = old if (old := found.earlier_id(ids)) and not was_sent_back(row) else None
                elif isinstance(found, Deletion) and not (gone := found.id_parts(ids)) and key:
                    _warn_of_keys(tuple(ids))
                if gone:
                    deleted.add(len(rows))
                    rows.append(row)
                    decoded.append(texts | dict(zip(ids, gone, strict=True)))
                if isinstance(found, dict):
                    rows.append(row)
                    decoded.append(found)
            except BadCell as problem:
                reasons[row] = str(problem)
        reports, problems = self.parse(decoded, decoder.format)
        reasons |= {rows[at]: decoder.reason(problem, decoded[at]) for at, problem in problems.items()}
        reports = replace(reports, deleted=frozenset(deleted))
        if problems:  # an update that is a dead letter does not withdraw its old id either
            reports = reports.take([at for at, row in enumerate(rows) if row not in reasons])
        return reports, [row for row in rows if row not in reasons], reasons

    def parse(self, fields: Sequence[Fields], form: InputFormat = "json") -> tuple[Reports, dict[int, BadField]]:
        """A report for each record; and by its place, what is wrong with any whose report must not be used."""
        records, names = _Records(fields, self._notation, form, self._layout_is_set), self._parser.text_columns
        reports = self._parser.parse(records)
        for row, own in enumerate(fields):
            if own.keys().isdisjoint(names):
                records.problems.setdefault(row, BadField(names[0], "is missing"))
        return reports, records.problems


@cache
def _warn_of_keys(ids: tuple[str, ...]) -> None:
    log.warning("A tombstone's key does not give %s, so it withdraws nothing. This is said once", " and ".join(ids))


class _Records:
    def __init__(self, fields: Sequence[Fields], notation: Notation, form: InputFormat, layout_is_set: bool) -> None:
        self._fields, self._notation, self._counts = fields, notation, form != "json"
        # How the training file wrote its times says nothing of how a connector counts them.
        self._counts_first = form in ("connect", "debezium") and not layout_is_set
        self.problems: dict[int, BadField] = {}

    def parse(self, column: str, parser: Callable[[Any], Any]) -> list[Any]:
        values = []
        for row, fields in enumerate(self._fields):
            try:
                values.append(parse_field(fields, column, parser))
            except BadField as problem:
                self.problems.setdefault(row, problem)
                values.append(None)
        return values

    def parse_written(self, column: str, parser: Callable[[Any, Any], Any]) -> list[Any]:
        parse = self._notation.applied_to(parser)
        if not (self._counts and reads_times(parser)):
            return self.parse(column, parse)
        if self._counts_first and parser is parse_time:
            return self.parse(column, lambda cell: parse(counted_time(cell) if isinstance(cell, int) else cell))

        def parse_or_count(cell: Any) -> Any:
            try:
                return parse(cell)
            except BadCell:
                return parse(counted_time(cell))

        return self.parse(column, parse_or_count)
