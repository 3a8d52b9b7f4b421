"""Periodic work on the state: recording ECE over time, and forgetting what is past retention."""

import time

from calibrant_models.drift.calibration_watch import CHECKS_A_WINDOW
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import State
from calibrant_models.drift.windows import window, window_figures

HISTORY_POINTS = 1000  # for each variable of each bundle
DAY_S = 86_400


def record_history(state: State, settings: MonitorSettings) -> None:
    """A point for each variable that has had a tenth of a window of labels since its last."""
    for bundle, variable, labels in state.all("SELECT bundle, variable, labels FROM tracks"):
        track = "FROM history WHERE bundle = ? AND variable = ?"
        if (
            labels - (state.one(f"SELECT max(labels) {track}", bundle, variable) or 0)
            < settings.window // CHECKS_A_WINDOW
        ):
            continue
        if figures := window_figures(window(state, bundle, variable, settings.window)):
            point = (bundle, variable, time.time(), labels, figures.ece, figures.ece_noise_floor)
            state.db.execute("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)", point)
            oldest = f"SELECT rowid {track} ORDER BY labels DESC LIMIT -1 OFFSET {HISTORY_POINTS}"
            state.db.execute(f"DELETE FROM history WHERE rowid IN ({oldest})", (bundle, variable))


def forget(state: State, settings: MonitorSettings, now: float) -> None:
    """Reports go with their labels. Labels that never met a score go on the same terms, and are counted."""
    cutoff, end = now - settings.retention_days * DAY_S, (state.one("SELECT max(rowid) FROM reports") or 0) + 1
    recent = state.one("SELECT rowid FROM reports WHERE received >= ? ORDER BY rowid LIMIT 1", cutoff) or end
    first_kept = recent
    if end - recent > settings.max_reports:  # an amendment leaves a gap among the row ids, so they must be counted
        oldest = state.one("SELECT rowid FROM reports ORDER BY rowid DESC LIMIT 1 OFFSET ?", settings.max_reports - 1)
        first_kept = max(recent, oldest or 0)
    state.db.execute(
        "DELETE FROM labels WHERE seq NOT NULL AND id IN (SELECT id FROM reports WHERE rowid < ?)", (first_kept,)
    )
    state.db.execute("DELETE FROM reports WHERE rowid < ?", (first_kept,))
    unmatched, waiting_since = "FROM labels WHERE bundle IS NULL AND seq IS NULL", cutoff
    if state.one(f"SELECT count(*) {unmatched}") > settings.max_reports:
        newest_dropped = state.one(
            f"SELECT received {unmatched} ORDER BY received DESC LIMIT 1 OFFSET ?", settings.max_reports
        )
        waiting_since = max(cutoff, newest_dropped)
    state.add("labels_expired", state.db.execute(f"DELETE {unmatched} AND received <= ?", (waiting_since,)).rowcount)
    state.db.execute("DELETE FROM history WHERE time < ?", (cutoff,))
    state.db.execute("DELETE FROM alerts WHERE time < ? AND NOT open AND published", (cutoff,))
