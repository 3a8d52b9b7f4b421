"""What the state says now, for the dashboard and the metrics."""

from dataclasses import dataclass
from typing import Any

import orjson

from calibrant_models.drift.store import State
from calibrant_models.drift.windows import WindowFigures, window, window_figures

COUNTS = (
    "records",
    "reports",
    "dead_letters",
    "label_records",
    "matched",
    "labels_expired",
    "labels_of_weight_0",
    "bad_labels",
    "foreign_records",
)
BUNDLES_SHOWN = 2  # the serving one, and the latest other
ALERTS_SHOWN = 50


@dataclass(frozen=True)
class Track:
    bundle: str
    variable: str
    labels: int
    coverage: float  # the share of the bundle's scored reports that have a label for the variable
    alerting: bool
    figures: WindowFigures
    history: list[tuple[float, float, float]]  # time, ECE, noise floor


@dataclass(frozen=True)
class Overview:
    bundle: str | None
    counts: dict[str, int]
    tracks: list[Track]
    alerts: list[dict[str, Any]]  # open ones first, then the latest


def overview(state: State, window_size: int) -> Overview:
    serving, counts = state.recall("bundle"), {name: state.count(name) for name in COUNTS}
    counts["unmatched"] = state.one("SELECT count(*) FROM labels WHERE bundle IS NULL")
    bundles = state.all(
        "SELECT bundle FROM cards GROUP BY bundle ORDER BY bundle = ? DESC, max(rowid) DESC LIMIT ?",
        serving,
        BUNDLES_SHOWN,
    )
    tracks = []
    for (bundle,) in bundles:
        for variable in state.card(bundle).spec.variables:
            if figures := window_figures(window(state, bundle, variable, window_size)):
                of_track, key = "WHERE bundle = ? AND variable = ?", (bundle, variable)
                labels = state.one(f"SELECT labels FROM tracks {of_track}", *key) or 0
                coverage = min(labels / max(state.count(f"scored by {bundle}"), 1), 1.0)
                alerting = bool(state.one(f"SELECT 1 FROM alerts {of_track} AND open AND signal = 'calibration'", *key))
                history = state.all(f"SELECT time, ece, noise_floor FROM history {of_track} ORDER BY labels", *key)
                tracks.append(Track(bundle, variable, labels, coverage, alerting, figures, history))
    alerts = state.all("SELECT json, open FROM alerts ORDER BY open DESC, n DESC LIMIT ?", ALERTS_SHOWN)
    return Overview(
        serving, counts, tracks, [orjson.loads(content) | {"open": bool(is_open)} for content, is_open in alerts]
    )
