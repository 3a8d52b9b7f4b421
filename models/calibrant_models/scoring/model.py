"""A bundle that is ready to score, and the table of its scores."""

import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.bundle import Bundle, load_bundle
from calibrant_models.calibration.maps import uncalibrated
from calibrant_models.card import CALIBRATED, EVIDENCE, RAW, Card
from calibrant_models.encoders.runtimes.forks import after_fork
from calibrant_models.policy import Policy, read_policy
from calibrant_models.progress import overlapped
from calibrant_models.reports.frames import read_in_memory
from calibrant_models.reports.kept import TIMESTAMP
from calibrant_models.reports.parser import Reports
from calibrant_models.reports.status import STATUS_NAMES, Status
from calibrant_models.schema import Variable
from calibrant_models.scoring.evidence import find_evidence
from calibrant_models.scoring.network import Encoded, Network


class Clock:
    """Gives each report a microsecond of its own, so that `scored_at` always tells which came later."""

    def __init__(self) -> None:
        self._next = 0
        self._renew_lock()
        after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def reserve(self, reports: int) -> int:
        """The first of that many microseconds."""
        with self._lock:
            first = max(self._next, time.time_ns() // 1000)
            self._next = first + reports
        return first

    def move_past(self, time_us: int) -> None:
        """Give only later times from now on, whatever the wall clock says."""
        with self._lock:
            self._next = max(self._next, time_us)


CLOCK = Clock()


class Model:
    """A bundle, ready to score. Safe to call from several threads, to pickle, and to use after a fork."""

    def __init__(self, bundle: Bundle, network: Network, policy: Policy | None = None) -> None:
        self.bundle, self.network = bundle, network
        self.card = bundle.card(policy)

    def __reduce__(self) -> tuple[Any, ...]:
        """The bundle itself travels. Its backend is opened, and checked, where it arrives."""
        return open_model, (self.bundle, self.card.policy, self.network.choice, self.network.threads)

    def score(
        self, texts: Any, ids: Iterable[object] | None = None, *, raw: bool = False, explain: bool = False
    ) -> pa.Table:
        """One row a report, in order. `raw` adds the uncalibrated `v_prob`.

        `texts` is a list of texts; or a table with the schema's columns: a data frame, a dict or a list of dicts.
        Without ids, each is the row's number and a digest of its text.
        """
        pieces = read_in_memory(texts, ids, self.bundle.schema.columns, self.bundle.kept)
        return pa.concat_tables(self.score_pieces(pieces, raw=raw, explain=explain))

    def explain(self, texts: Any, ids: Iterable[object] | None = None) -> pa.Table:
        """The scores, with `v_evidence`: the sentence that most supports the probability or the answer, if any does."""
        return self.score(texts, ids, explain=True)

    def score_pieces(
        self, pieces: Iterable[Reports], *, raw: bool = False, explain: bool = False
    ) -> Iterator[pa.Table]:
        """In order, with `scored_at` following the rows."""
        timed = ((reports, CLOCK.reserve(len(reports.texts))) for reports in pieces)
        return overlapped(lambda piece: self.score_reports(*piece, raw=raw, explain=explain)[0], timed)

    def score_reports(
        self, reports: Reports, scored_at_us: int, *, raw: bool = False, explain: bool = False
    ) -> tuple[pa.Table, Encoded]:
        encoded = self.network.encode(reports.texts)
        encoded.status[list(reports.deleted)] = Status.DELETED
        return self.tabulate(reports, encoded, scored_at_us, raw=raw, explain=explain), encoded

    def tabulate(
        self, reports: Reports, encoded: Encoded, scored_at_us: int, *, raw: bool = False, explain: bool = False
    ) -> pa.Table:
        card, rows = self.card, len(reports.texts)
        null = None if encoded.ok.all() else ~encoded.ok
        columns: dict[str, Any] = dict(zip(reports.fields.column_names, reports.fields.columns, strict=True))
        columns |= {
            "bundle": pa.repeat(card.bundle, rows),
            "policy": pa.repeat(card.policy_id, rows),
            "scored_at": pa.array(scored_at_us + np.arange(rows), TIMESTAMP),
            "status": _names(STATUS_NAMES, encoded.status, None),
            "truncated": pa.array(encoded.truncated),
        }
        for name, span in card.spec.spans.items():
            p = self.bundle.calibrations[name].apply(encoded.logits[:, span])
            columns |= {name + suffix: array for suffix, array in self._fields(name, p, reports, null)}
        if raw:
            columns |= raw_probabilities(card, encoded.logits, null)
        if explain:
            found = find_evidence(self.bundle, self.network, reports.texts, encoded)
            columns |= {name + EVIDENCE: pa.array(each, pa.string()) for name, each in found.items()}
        schema = card.columns_with(raw=raw, explain=explain)
        return pa.table([columns[name] for name in schema.names], schema)

    def _fields(self, name: str, p: Floats, reports: Reports, null: Bools | None) -> Iterator[tuple[str, pa.Array]]:
        variable, interval = self.card.spec.variables[name], self.bundle.calibrations[name].interval
        yield CALIBRATED, probability_column(variable, p, null)
        if interval is not None:
            low, high = interval.around(p[:, 0])
            yield "_low", pa.array(low, mask=null)
            yield "_high", pa.array(high, mask=null)
        else:
            k = variable.width
            yield "_answer", _names(variable.classes, p.argmax(axis=1), null)
            yield "_confidence", pa.array((p.max(axis=1) - 1 / k) / (1 - 1 / k), mask=null)
            if variable.kind == "ordinal":
                yield "_expected", pa.array((p * np.arange(k)).sum(axis=1), mask=null)
        if rule := self.card.rules.get(name):
            if rule.actions:
                yield "_action", _names(rule.actions, rule.decide(p), null)
            if rule.explore is not None:
                shown, chance = rule.show(p, name, reports.unique_ids)
                yield "_shown", _names(variable.classes, shown, null)
                yield "_chance", pa.array(chance, mask=null)


def load_model(
    path: str | Path, policy: str | Path | None = None, backend: str = "auto", threads: int | None = None
) -> Model:
    """Open a bundle folder and, if given, a policy file. The backend is checked against the bundle's probes.

    `threads` limits the cores that it encodes on.
    """
    bundle = load_bundle(Path(path))
    return open_model(
        bundle, None if policy is None else read_policy(Path(policy), bundle.schema, bundle.id), backend, threads
    )


def open_model(bundle: Bundle, policy: Policy | None, backend: str, threads: int | None) -> Model:
    return Model(bundle, Network(bundle, backend, threads), policy)


def raw_probabilities(card: Card, logits: Floats, null: Bools | None) -> dict[str, pa.Array]:
    return {
        name + RAW: probability_column(card.spec.variables[name], uncalibrated(logits[:, span]), null)
        for name, span in card.spec.spans.items()
    }


def probability_column(variable: Variable, p: Floats, null: Bools | None) -> pa.Array:
    columns = [pa.array(column, mask=null) for column in np.ascontiguousarray(p.T)]
    if variable.binary:
        return columns[0]
    return pa.StructArray.from_arrays(columns, variable.classes, mask=None if null is None else pa.array(null))


def _names(names: tuple[str, ...], codes: Ints, null: Bools | None) -> pa.Array:
    return pa.array(names, pa.string()).take(pa.array(codes, mask=null))
