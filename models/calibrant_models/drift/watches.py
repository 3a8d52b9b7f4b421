"""Feeding the detectors, keeping their state in the store, and turning their verdicts into alerts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.drift.alerts import Finding, clear_alert, describe_change, describe_window, raise_alert
from calibrant_models.drift.detectors import CalibrationDetector, DeadLetterDetector, find_change, is_healthy
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.shifts import Shift, Signal, shifts
from calibrant_models.drift.store import Pair, Store
from calibrant_models.drift.windows import Window, window, window_figures

QUIET_WINDOWS = 2  # of records with few dead letters, before that alert clears
GAP_OPEN_S = 86_400  # what is lost does not come back, so a gap's alert is cleared by time


class CalibrationWatch:
    """Of one variable under one bundle."""

    def __init__(self, store: Store, settings: MonitorSettings, bundle: str, variable: str) -> None:
        self._store, self._settings, self._bundle, self._variable = store, settings, bundle, variable
        self._card = store.card(bundle)

    def observe(self, pairs: Sequence[Pair]) -> None:
        """Take labels that the test has not seen. They are already in the store."""
        track, forecasts = (
            self._store.track(self._bundle, self._variable),
            Window.of(self._card, self._variable, pairs).forecasts,
        )
        threshold = self._settings.labels_per_false_alarm * len(self._card.spec.variables)
        detector, step, done = CalibrationDetector(threshold, np.frombuffer(track.log_r)), self._settings.check_every, 0
        while done < len(pairs):
            alerts = self._store.open_alerts("calibration", self._variable)
            end = min(len(pairs), done + step - (track.labels + done) % step) if alerts else len(pairs)
            testing = all(alert.bundle != self._bundle for alert in alerts)
            if testing and (alarm := detector.update(forecasts[done:end])) is not None:
                end = done + alarm + 1
                self._raise(pairs[end - 1], track.labels + end)
            if (track.labels + end) % step == 0:
                self._clear_if_healthy(pairs[end - 1], track.labels + end)
            done = end
        self._store.save_track(track._replace(labels=track.labels + done, log_r=detector.log_r.tobytes()))

    def _raise(self, last: Pair, labels: int) -> None:
        recent, variable = self._window(last), self._card.spec.variables[self._variable]
        story, figures = describe_change(self._variable, variable, find_change(recent.forecasts))
        raise_alert(self._store, self._finding(story, figures, recent, last, labels))

    def _clear_if_healthy(self, last: Pair, labels: int) -> None:
        """A retired bundle gets no more labels, so its alert is cleared by the bundle that took its place."""
        serving, size = self._store.recall("bundle") == self._bundle, self._settings.window
        for alert in self._store.open_alerts("calibration", self._variable):
            if serving or alert.bundle == self._bundle:
                recent = self._window(last, alert.seq)
                if len(recent.pairs) == size and is_healthy(recent.forecasts):
                    story = (
                        f"{self._variable} is calibrated again over {size:,} new labels, under bundle {self._bundle}"
                    )
                    clear_alert(self._store, alert, self._finding(story, {}, recent, last, labels))

    def _window(self, last: Pair, after: int = -1) -> Window:
        return window(self._store, self._bundle, self._variable, self._settings.window, after, last.seq or 0)

    def _finding(self, story: str, extra: dict[str, Any], recent: Window, last: Pair, labels: int) -> Finding:
        if figures := window_figures(recent):
            story, extra = f"{story}; {describe_window(figures)}", extra | figures.numbers()
        seen = self._store.count("records"), labels, last.seq or 0
        return Finding("calibration", self._bundle, self._variable, f"{story}.", extra, last.id, *seen)


class InputWatch:
    """Alerts that need no labels. They show a change of input, or its loss, and not miscalibration."""

    def __init__(self, store: Store, settings: MonitorSettings) -> None:
        self._store, self._settings = store, settings

    def observe_scores(self, card: Card, ids: Sequence[str], p: Floats) -> None:
        """Windows follow one another without overlap. The rows left over wait for the next call."""
        store, size = self._store, self._settings.score_window
        waiting = np.frombuffer(store.recall(f"window {card.key}") or b"").reshape(-1, card.spec.width)[-size + 1 :]
        scores, records = np.vstack([waiting, p]), store.count("records")
        for end in range(size, len(scores) + 1, size):
            for shift in shifts(card, scores[end - size : end], self._settings):
                self._judge(shift, card.bundle, ids[end - len(waiting) - 1], records - len(scores) + end)
            if records - (store.recall("dead letters at") or 0) >= QUIET_WINDOWS * size:
                story = f"few of the last {QUIET_WINDOWS * size:,} records were dead letters"
                self._judge(Shift("dead_letters", None, 0, 1, False, story, {}), card.bundle, "", records)
        store.note(f"window {card.key}", scores[len(scores) // size * size :].tobytes())

    def observe_dead_letters(self, source: str, offsets: Sequence[int]) -> None:
        store, settings = self._store, self._settings
        recent = orjson.loads(store.recall(f"dead letters of {source}") or b"[]")
        detector = DeadLetterDetector(settings.rejected_share, settings.score_window, recent)
        for offset in offsets:
            if span := detector.update(offset):
                story = f"{detector.enough} of {span} consecutive records were malformed, and went to dead-letters"
                share = detector.enough / span
                shift = Shift("dead_letters", None, share, 0, True, story, {"share": share})
                self._judge(shift, store.recall("bundle"), f"{source} {offset}", store.count("records"))
                store.note("dead letters at", store.count("records"))
        store.note(f"dead letters of {source}", orjson.dumps(detector.recent))

    def observe_gap(self, id_: str, message: str, facts: dict[str, Any]) -> None:
        """A gap is alerted once, however often it is seen."""
        if not self._store.recall(f"gap {id_}"):
            self._store.note(f"gap {id_}", True)
            raise_alert(self._store, self._finding("gap", None, message, facts), id_)

    def clear_old_gaps(self, now: float) -> None:
        for alert in self._store.open_alerts("gap", None):
            if now - alert.time >= GAP_OPEN_S:
                message = "This gap was reported a day ago. What it lost has not come back."
                clear_alert(self._store, alert, self._finding("gap", None, message, {}))

    def _judge(self, shift: Shift, bundle: str | None, trigger: str, records: int) -> None:
        alerts = self._store.open_alerts(shift.signal, shift.variable)
        if alerts and not shift.calm:
            self._store.note(f"latest of {alerts[0].id}", shift.story)
        elif alerts or shift.alarming:
            message = f"The input {'is as usual again' if alerts else 'has changed'}: {shift.story}."
            finding = self._finding(shift.signal, shift.variable, message, shift.figures, bundle, trigger, records)
            if alerts:
                clear_alert(self._store, alerts[0], finding)
            else:
                raise_alert(self._store, finding)

    def _finding(
        self,
        signal: Signal,
        variable: str | None,
        message: str,
        figures: dict[str, Any],
        bundle: str | None = None,
        trigger: str = "",
        records: int | None = None,
    ) -> Finding:
        labels = max((track.labels for track in self._store.tracks() if track.bundle == bundle), default=0)
        records = self._store.count("records") if records is None else records
        return Finding(
            signal, bundle, variable, message, figures, trigger, records, labels, self._store.count("matched")
        )
