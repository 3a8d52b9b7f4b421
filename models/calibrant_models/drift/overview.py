"""What the store says now, for the dashboard and the metrics."""

from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from calibrant_models.drift.alerts import describe_window
from calibrant_models.drift.monitor import Swap, swaps
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Alert, Point, Store
from calibrant_models.drift.windows import WindowFigures, window, window_figures

COUNTS = (
    "records",
    "reports",
    "unscored",
    "dead_letters",
    "label_records",
    "matched",
    "labels_expired",
    "labels_of_weight_0",
    "bad_labels",
    "foreign_records",
)
PAST_ALERTS_SHOWN = 50
Health = Literal["healthy", "drifting", "fix in place", "too few labels", "suspect"]


@dataclass(frozen=True)
class Measured:
    """One variable under one bundle."""

    bundle: str
    variable: str
    labels: int
    coverage: float  # the share of the bundle's scored reports that have a label for the variable
    figures: WindowFigures


@dataclass(frozen=True)
class VariableState:
    """Under the serving bundle. It is suspect if its ECE is far above the floor, and the test has not alarmed."""

    name: str
    health: Health
    labels_awaited: int  # before its alert can clear
    measured: Measured | None
    history: list[Point]  # under every bundle


@dataclass(frozen=True)
class Episode:
    """An alert from its raising to its clearing."""

    raised: dict[str, Any]
    cleared: dict[str, Any] | None
    began: float
    ended: float | None
    swaps: list[Swap]  # in between
    size_now: str | None


@dataclass(frozen=True)
class Overview:
    bundle: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    measured: list[Measured] = field(default_factory=list)  # under the serving bundle, then the one before it
    variables: list[VariableState] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # the latest first
    swaps: list[Swap] = field(default_factory=list)

    @property
    def open(self) -> list[Episode]:
        return [episode for episode in self.episodes if not episode.cleared]


def overview(store: Store, settings: MonitorSettings) -> Overview:
    counts, changes = {name: store.count(name) for name in COUNTS}, swaps(store)
    counts["unmatched"], counts["unmatched_reports"] = store.unmatched()
    serving = changes[-1].bundle if changes else store.recall("bundle")
    known = [serving, *(swap.bundle for swap in reversed(changes)), *store.bundles()] if serving else []
    measured = {
        (bundle, name): found
        for bundle in list(dict.fromkeys(known))[:2]
        for name in store.card(bundle).spec.variables
        if (found := _measure(store, bundle, name, settings))
    }
    names = store.card(serving).spec.variables if serving else ()
    variables = [_state(store, serving, name, measured.get((serving, name)), settings) for name in names]
    alerts = store.alerts(PAST_ALERTS_SHOWN)
    contents = {alert.id: orjson.loads(alert.json) for alert in alerts}
    endings = {contents[alert.id]["episode"]: alert for alert in alerts if contents[alert.id]["state"] == "cleared"}
    episodes = []
    for alert in (alert for alert in reversed(alerts) if alert.open or alert.id in endings):
        ending, size = endings.get(alert.id), None
        if alert.open:
            size = _size_now(store, alert, serving, measured)
        cleared, ended = (contents[ending.id], ending.time) if ending else (None, None)
        between = [swap for swap in changes if alert.time < swap.time < (ended or float("inf"))]
        episodes.append(Episode(contents[alert.id], cleared, alert.time, ended, between, size))
    return Overview(serving, counts, list(measured.values()), variables, episodes, changes)


def _measure(store: Store, bundle: str, variable: str, settings: MonitorSettings) -> Measured | None:
    if not (figures := window_figures(window(store, bundle, variable, settings.window))):
        return None
    # The test takes a label once, under the bundle that scored first. Its window follows it to the latest.
    labels = max(store.track(bundle, variable).labels + store.count(f"moved to {bundle} {variable}"), figures.window)
    return Measured(bundle, variable, labels, min(labels / max(store.count(f"scored by {bundle}"), 1), 1.0), figures)


def _state(store: Store, bundle: str, name: str, measured: Measured | None, settings: MonitorSettings) -> VariableState:
    standing, awaited = measured.figures.standing if measured else "too few labels to tell", 0
    health: Health
    if not (alerts := store.open_alerts("calibration", name)):
        health = (
            "healthy"
            if standing == "near its floor"
            else "suspect"
            if standing == "above its floor"
            else "too few labels"
        )
    elif any(alert.bundle == bundle for alert in alerts):
        health = "drifting"
    else:
        fresh = window(store, bundle, name, settings.window, after=alerts[-1].seq)
        awaited = settings.window - len(fresh.pairs)
        awaited += -(store.track(bundle, name).labels + awaited) % settings.check_every
        awaited, figures = awaited or settings.check_every, window_figures(fresh)
        health = "drifting" if figures and figures.standing == "above its floor" else "fix in place"
    return VariableState(name, health, awaited, measured, store.history(name))


def _size_now(store: Store, alert: Alert, serving: str, measured: dict[tuple[str, str], Measured]) -> str | None:
    if alert.signal != "calibration":
        story: str | None = store.recall(f"latest of {alert.id}")
        return story
    if found := measured.get((serving, alert.variable or "")):
        return f"{describe_window(found.figures)}, over {found.figures.window:,} labels"
    return "the serving bundle has no labels yet"
