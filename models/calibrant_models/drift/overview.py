"""What the store says now, for the dashboard and the metrics."""

from dataclasses import dataclass, field
from typing import Any, Literal

from calibrant_models.drift.alerts import ERROR_FROM, Severity, describe_window, severity_of
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Alert, Point, Store, Swap
from calibrant_models.drift.watches import LASTING_LABELS, is_about
from calibrant_models.drift.windows import WindowFigures, window, window_figures
from calibrant_models.evaluation.verdicts import LEAST_LABELS

COUNTS = (
    "records",
    "reports",
    "unscored",
    "deleted",
    "dead_letters",
    "label_records",
    "matched",
    "labels_expired",
    "labels_of_weight_0",
    "labels_withdrawn",
    "bad_labels",
    "foreign_records",
)
PAST_ALERTS_SHOWN = 50
Health = Literal["healthy", "drifting", "fix in place", "too few labels", "suspect", "far off"]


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
    labels_awaited: int  # before its alert can clear or, while it is drifting, before it can be recalibrated
    late_labels_count: bool  # towards clearing, though the alert's bundle scored their reports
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
    severity: Severity
    ece_now: float


@dataclass(frozen=True)
class Overview:
    bundle: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    measured: list[Measured] = field(default_factory=list)  # under the serving bundle, then the one before it
    variables: list[VariableState] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # the latest first
    swaps: list[Swap] = field(default_factory=list)
    unscored_in_a_row: int = 0  # of the latest reports

    @property
    def open(self) -> list[Episode]:
        """The worst first."""
        found = (episode for episode in self.episodes if not episode.cleared)
        return sorted(found, key=lambda episode: (episode.severity != "error", -episode.ece_now))


def overview(store: Store, settings: MonitorSettings) -> Overview:
    counts, changes = {name: store.count(name) for name in COUNTS}, store.swaps()
    counts["unmatched"], counts["unmatched_reports"] = store.unmatched()
    serving = store.serving()
    known = [serving, *(swap.bundle for swap in reversed(changes)), *store.bundles()] if serving else []
    measured = {
        (bundle, name): found
        for bundle in list(dict.fromkeys(known))[:2]
        for name in store.card(bundle).spec.variables
        if (found := _measure(store, bundle, name, settings))
    }
    variables = [
        _state(store, bundle, name, measured.get((bundle, name)), settings)
        for bundle in known[:1]
        for name in store.card(bundle).spec.variables
    ]
    alerts = store.alerts(PAST_ALERTS_SHOWN)
    contents = {alert.id: alert.content for alert in alerts}
    endings = {contents[alert.id]["episode"]: alert for alert in alerts if contents[alert.id]["state"] == "cleared"}
    episodes = []
    for alert in (alert for alert in reversed(alerts) if alert.open or alert.id in endings):
        ending, (size, ece) = endings.get(alert.id), _size_now(store, alert, measured) if alert.open else (None, 0)
        cleared, ended = (contents[ending.id], ending.time) if ending else (None, None)
        between = [swap for swap in changes if alert.time < swap.time < (ended or float("inf"))]
        episodes.append(
            Episode(contents[alert.id], cleared, alert.time, ended, between, size, severity_of(store, alert), ece)
        )
    return Overview(
        serving, counts, list(measured.values()), variables, episodes, changes, store.recall("unscored in a row") or 0
    )


def _measure(store: Store, bundle: str, variable: str, settings: MonitorSettings) -> Measured | None:
    if not (figures := window_figures(window(store, bundle, variable, settings.window))):
        return None
    # The test takes a label once, under the bundle that scored first. Its window follows it to the latest.
    labels = max(store.track(bundle, variable).labels + store.count(f"moved to {bundle} {variable}"), figures.window)
    return Measured(bundle, variable, labels, min(labels / max(store.count(f"scored by {bundle}"), 1), 1.0), figures)


def _state(store: Store, bundle: str, name: str, measured: Measured | None, settings: MonitorSettings) -> VariableState:
    standing, awaited = measured.figures.standing if measured else "too few labels to tell", 0
    health: Health
    late = True
    if not (alerts := store.open_alerts("calibration", name)) and measured and _is_far_off(measured.figures):
        health = "far off"
    elif not alerts:
        health = (
            "healthy"
            if standing == "near its floor"
            else "suspect"
            if standing == "above its floor"
            else "too few labels"
        )
    elif any(is_about(store, alert, bundle) for alert in alerts):
        health = "drifting"
    else:
        fresh = window(store, bundle, name, settings.window, after=alerts[-1].seq)
        awaited = settings.window - len(fresh.pairs)
        awaited += -(store.track(bundle, name).labels + awaited) % settings.check_every
        awaited, figures = awaited or settings.check_every, window_figures(fresh)
        health = "drifting" if figures and figures.standing == "above its floor" else "fix in place"
        late = (old := alerts[-1].bundle) in store.bundles() and store.card(bundle).can_rescore(store.card(old or ""))
    if health == "drifting":
        usable = store.labelled_logits(store.bundles_of(store.card(bundle).model), name, alerts[-1].seq, LEAST_LABELS)
        awaited = LEAST_LABELS - len(usable)
    return VariableState(name, health, awaited, late, measured, store.history(name))


def _is_far_off(figures: WindowFigures) -> bool:
    """Corrections raise no alert, as they are seldom a random sample. They can still leave a window like this."""
    return figures.window >= LASTING_LABELS and figures.ece - 2 * figures.ece_noise_floor >= ERROR_FROM["calibration"]


def _size_now(store: Store, alert: Alert, measured: dict[tuple[str, str], Measured]) -> tuple[str | None, float]:
    """In words, and as an ECE."""
    if alert.signal != "calibration":
        return store.recall(f"latest of {alert.id}"), 0
    serving, name = store.serving() or "", alert.variable or ""
    unchanged = measured.get((alert.bundle or "", name)) if serving and is_about(store, alert, serving) else None
    if found := measured.get((serving, name)) or unchanged:
        return f"{describe_window(found.figures)}, over {found.figures.window:,} labels", found.figures.ece
    return "the serving bundle has no labels yet", 0
