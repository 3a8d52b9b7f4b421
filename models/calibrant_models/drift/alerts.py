"""Wording, raising and clearing alerts. Each goes into the outbox in the transaction that caused it."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from calibrant_models.drift.detectors import Change
from calibrant_models.drift.shifts import Signal
from calibrant_models.drift.store import Alert, Store
from calibrant_models.drift.windows import WindowFigures
from calibrant_models.schema import Variable

KINDS = ("calibration", "scores", "labels", "gap")
CLASSES_NAMED = 3
Severity = Literal["warning", "error"]
# The size from which an alert is an error: a gap in probability, or a share of records. Winter puts CISS's
# snow_or_ice about 0.06 out by this measure. A mere change of the scores may be real, so it is never an error.
ERROR_FROM = {"calibration": 0.1, "unscored": 0.5, "dead_letters": 0.5, "labels": 0.5, "gap": 0.0}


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
    size: float = 0
    first_seq: int = 0  # of the labels that show it

    @property
    def severity(self) -> Severity:
        return _severity(self.signal, self.size)


def kind_of(signal: str) -> str:
    return signal if signal in KINDS else "scores"


def raise_alert(store: Store, finding: Finding, id_: str | None = None) -> None:
    id_ = id_ or alert_id(finding.signal, finding.bundle, finding.variable, finding.trigger, store.count("alerts"))
    store.add("alerts", 1)
    if finding.first_seq:
        store.note(f"first seq of {id_}", finding.first_seq)
    _record(store, finding, id_, id_)


def escalate(store: Store, alert: Alert, finding: Finding) -> None:
    """Raise a warning again as an error, if that is what it has become."""
    if (severity_of(store, alert), finding.severity) == ("warning", "error"):
        store.note(f"severity of {alert.id}", "error")
        _record(store, replace(finding, bundle=alert.bundle), alert_id(alert.id, "error"), alert.id)


def folded(
    alerts: Sequence[Alert], tried: Callable[[Alert], bool] = lambda _: False
) -> list[tuple[Alert, list[Alert]]]:
    """What to send for these, each with the alerts that it stands for.

    A warning that has grown goes as one error, unless sending it has been tried, and so it may have arrived.
    """
    found = {alert.id: (alert, [alert]) for alert in alerts}
    for first in alerts:
        if (rise_id := alert_id(first.id, "error")) in found and not tried(first):
            rise, told = found.pop(rise_id)[0], first.content
            since = rise.content["message"].partition(": ")[2]
            told |= {"severity": "error", "message": f"{told['message']} It has since grown: {since}"}
            found[first.id] = first._replace(json=orjson.dumps(told)), [first, rise]
    return list(found.values())


def severity_of(store: Store, alert: Alert) -> Severity:
    """Of an alert that was raised. One from release 0.2.0 has only its figures."""
    told = alert.content
    size = told["ece"] - told["ece_noise_floor"] if "ece" in told else told.get("share", 0)
    return store.recall(f"severity of {alert.id}") or told.get("severity") or _severity(alert.signal, size)


def _severity(signal: str, size: float) -> Severity:
    return "error" if size >= ERROR_FROM.get(signal, math.inf) else "warning"


def clear_alert(store: Store, alert: Alert, finding: Finding) -> None:
    store.close_alert(alert)
    _record(store, replace(finding, bundle=alert.bundle), alert_id(alert.id, "cleared"), alert.id, cleared=True)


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


def describe_lacking(classes: Counter[str]) -> str:
    named = ", ".join(f"{name!r} ({count:,})" for name, count in classes.most_common(CLASSES_NAMED))
    return f"; {classes.total():,} of them name a class that the bundle lacks: {named}" if classes else ""


def describe_window(figures: WindowFigures) -> str:
    return f"the window's ECE is {figures.ece:.3f} against a noise floor of {figures.ece_noise_floor:.3f}"


def _record(store: Store, finding: Finding, id_: str, episode: str, *, cleared: bool = False) -> None:
    """Only an episode's first record is open in the store."""
    now, first = datetime.now(UTC), id_ == episode
    alert = {
        "id": id_,
        "episode": episode,
        "time": now,
        "bundle": finding.bundle,
        "variable": finding.variable,
        "kind": kind_of(finding.signal),
        "signal": finding.signal,
        "state": "cleared" if cleared else "raised",
        "severity": "info" if cleared else finding.severity,
        "message": finding.message,
        "records": finding.records,
        "labels": finding.labels,
        **finding.figures,
    }
    content = orjson.dumps(alert, option=orjson.OPT_UTC_Z | orjson.OPT_SERIALIZE_NUMPY)
    store.add_alert(
        Alert(id_, finding.signal, finding.variable, finding.bundle, first, finding.seq, now.timestamp(), content)
    )
