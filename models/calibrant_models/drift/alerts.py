"""Wording, raising and clearing alerts. Each goes into the outbox in the transaction that caused it."""

import hashlib
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import orjson

from calibrant_models.drift.detectors import Change
from calibrant_models.drift.shifts import Signal
from calibrant_models.drift.store import Alert, Store
from calibrant_models.drift.windows import WindowFigures
from calibrant_models.schema import Variable

KINDS = ("calibration", "scores", "gap")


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


def kind_of(signal: str) -> str:
    return signal if signal in KINDS else "scores"


def raise_alert(store: Store, finding: Finding, id_: str | None = None) -> None:
    id_ = id_ or alert_id(finding.signal, finding.bundle, finding.variable, finding.trigger, store.count("alerts"))
    store.add("alerts", 1)
    _record(store, finding, id_, id_)


def clear_alert(store: Store, alert: Alert, finding: Finding) -> None:
    store.close_alert(alert)
    _record(store, replace(finding, bundle=alert.bundle), alert_id(alert.id, "cleared"), alert.id)


def alert_id(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:16]


def describe_change(name: str, variable: Variable, change: Change) -> tuple[str, dict[str, Any]]:
    """The start of a calibration alert's message, and the figures in it."""
    outcome = variable.classes[change.column - 1] if change.column else None
    if variable.binary or outcome:
        moved = f"{outcome or 'it'} was forecast at {change.forecast:.1%} on average"
        moved += f" and happened in {change.observed:.1%}"
    else:
        moved = f"its answers were given {change.forecast:.1%} on average and {change.observed:.1%} were right"
    among = (
        f", among the {change.rows:,} scored from {change.band[0]:.0%} to {change.band[1]:.0%}," if change.band else ""
    )
    figures = {"recent_labels": change.labels, "recent_forecast": change.forecast, "recent_rate": change.observed}
    story = f"{name} is no longer calibrated: over its last {change.labels:,} labels{among} {moved}"
    return story, figures | {"class": outcome}


def describe_window(figures: WindowFigures) -> str:
    return f"the window's ECE is {figures.ece:.3f} against a noise floor of {figures.ece_noise_floor:.3f}"


def _record(store: Store, finding: Finding, id_: str, episode: str) -> None:
    now, raised = datetime.now(UTC), id_ == episode
    alert = {
        "id": id_,
        "episode": episode,
        "time": now,
        "bundle": finding.bundle,
        "variable": finding.variable,
        "kind": kind_of(finding.signal),
        "signal": finding.signal,
        "state": "raised" if raised else "cleared",
        "message": finding.message,
        "records": finding.records,
        "labels": finding.labels,
        **finding.figures,
    }
    content = orjson.dumps(alert, option=orjson.OPT_UTC_Z | orjson.OPT_SERIALIZE_NUMPY)
    store.add_alert(
        Alert(id_, finding.signal, finding.variable, finding.bundle, raised, finding.seq, now.timestamp(), content)
    )
