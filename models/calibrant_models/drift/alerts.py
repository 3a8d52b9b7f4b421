"""Raising and clearing alerts. Each goes into the outbox in the transaction that caused it."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from calibrant_models.drift.store import State

Signal = Literal["calibration", "distribution", "actions", "unscored", "dead_letters"]


@dataclass(frozen=True)
class Finding:
    signal: Signal
    bundle: str | None
    variable: str | None
    message: str
    figures: dict[str, Any]
    trigger: str  # the report, or offset, at which it was found
    records: int
    labels: int
    seq: int


@dataclass(frozen=True)
class OpenAlert:
    id: str
    bundle: str | None
    seq: int


def open_alerts(state: State, signal: Signal, variable: str | None) -> list[OpenAlert]:
    rows = state.all("SELECT id, bundle, seq FROM alerts WHERE open AND signal = ? AND variable IS ?", signal, variable)
    return [OpenAlert(*row) for row in rows]


def raise_alert(state: State, finding: Finding) -> None:
    number = state.count("alerts")
    state.add("alerts", 1)
    id_ = _id(finding.signal, finding.bundle, finding.variable, finding.trigger, number)
    _record(state, finding, id_, id_, finding.bundle)


def clear_alert(state: State, alert: OpenAlert, finding: Finding) -> None:
    state.db.execute("UPDATE alerts SET open = 0 WHERE open AND id = ?", (alert.id,))
    _record(state, finding, _id(alert.id, "cleared"), alert.id, alert.bundle)


def _record(state: State, finding: Finding, id_: str, episode: str, bundle: str | None) -> None:
    now = datetime.now(UTC)
    alert = {
        "id": id_,
        "episode": episode,
        "time": now,
        "bundle": bundle,
        "variable": finding.variable,
        "kind": "calibration" if finding.signal == "calibration" else "scores",
        "signal": finding.signal,
        "state": "raised" if id_ == episode else "cleared",
        "message": finding.message,
        "records": finding.records,
        "labels": finding.labels,
        **finding.figures,
    }
    content = orjson.dumps(alert, option=orjson.OPT_UTC_Z | orjson.OPT_SERIALIZE_NUMPY)
    state.db.execute(
        "INSERT INTO alerts (id, signal, variable, bundle, open, seq, time, json) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (id_, finding.signal, finding.variable, bundle, id_ == episode, finding.seq, now.timestamp(), content),
    )


def _id(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:16]
