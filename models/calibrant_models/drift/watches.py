"""Feeding the detectors, keeping their state in the store, and turning their verdicts into alerts."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
import orjson

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.drift.alerts import (
    Finding,
    clear_alert,
    describe_change,
    describe_lacking,
    describe_window,
    escalate,
    raise_alert,
    severity_of,
)
from calibrant_models.drift.detectors import CalibrationDetector, ShareDetector, find_change, is_healthy
from calibrant_models.drift.labels import Reading
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.shifts import Shift, Signal, shifts
from calibrant_models.drift.store import Alert, Pair, Store
from calibrant_models.drift.windows import Window, window, window_figures

QUIET_WINDOWS = 2  # of records with few bad ones, before their alert clears
UNMENDED_SHARE = 0.2  # of the unusable labels that raise an alert. Once no more are left, it clears
WEAK_EVIDENCE = 0.01  # of the alarm's threshold. Well below it, so that one withdrawn label does not end an alert
REVIEWED_WINDOWS = 10  # as a slight drift takes many labels to show
LASTING_LABELS = 200  # a gap over fewer counts for less, as one snowstorm can make a large one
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
        detector = CalibrationDetector(self._threshold, np.frombuffer(track.log_r))
        step, done = self._settings.check_every, 0
        while done < len(pairs):
            alerts = self._store.open_alerts("calibration", self._variable)
            end = min(len(pairs), done + step - (track.labels + done) % step) if alerts else len(pairs)
            testing = not any(is_about(self._store, alert, self._bundle) for alert in alerts)
            if testing and (alarm := detector.update(forecasts[done:end])) is not None:
                end = done + alarm + 1
                raise_alert(self._store, self._drift(pairs[end - 1], track.labels + end))
            if (track.labels + end) % step == 0:
                self._check(pairs[end - 1], track.labels + end)
            done = end
        self._store.save_track(track._replace(labels=track.labels + done, log_r=detector.log_r.tobytes()))

    def review(self) -> None:
        """After labels were withdrawn or corrected: take back the evidence that they gave, and an alert that it raised.

        The test is run afresh on the labels that are left. It can only lower the evidence, so it adds no false alarm.
        """
        store, name, weak = self._store, self._variable, self._threshold * WEAK_EVIDENCE
        track = store.track(self._bundle, name)
        alerts = [alert for alert in store.open_alerts("calibration", name) if alert.bundle == self._bundle]
        # Labels that have only been forgotten were never taken back.
        forgotten = store.recall("forgotten seq") or 0
        alerts = [alert for alert in alerts if (store.recall(f"first seq of {alert.id}") or alert.seq) > forgotten]
        if not alerts and np.frombuffer(track.log_r).max(initial=-np.inf) < np.log(weak):
            return
        since = store.seq_of_last_closing("calibration", name)
        left = window(store, self._bundle, name, REVIEWED_WINDOWS * self._settings.window, since).forecasts
        (afresh := CalibrationDetector(np.inf)).update(left)
        if len(before := np.frombuffer(track.log_r)) == len(afresh.log_r):
            store.save_track(track._replace(log_r=np.minimum(before, afresh.log_r).tobytes()))
        for alert in alerts if CalibrationDetector(weak).update(left) is None else ():
            message = f"The labels that showed {name} to be miscalibrated have been withdrawn or corrected."
            seen = store.count("records"), track.labels, store.count("matched")
            clear_alert(store, alert, Finding("calibration", self._bundle, name, message, {}, "", *seen))

    @property
    def _threshold(self) -> float:
        return self._settings.labels_per_false_alarm * len(self._card.spec.variables)

    def _drift(self, last: Pair, labels: int) -> Finding:
        recent, variable = self._window(last), self._card.spec.variables[self._variable]
        story, figures = describe_change(self._variable, variable, change := find_change(recent.forecasts))
        lacking = Counter(
            compress([p.value for p in recent.pairs[-change.labels :]], recent.off_list[-change.labels :])
        )
        to_blame = lacking and 2 * lacking.total() >= abs(change.forecast - change.observed) * change.rows
        figures["unknown_class"] = lacking.most_common(1)[0][0] if to_blame else None
        found = self._finding(story + describe_lacking(lacking), figures, recent, last, labels)
        excess = found.figures.get("ece", 0) - 2 * found.figures.get("ece_noise_floor", 0)
        lasting = min(LASTING_LABELS, self._settings.window)
        sizes = (change.least_error, change.labels), (excess, len(recent.pairs))
        size = max(gap * min(over / lasting, 1) for gap, over in sizes)
        return replace(found, size=size, first_seq=recent.pairs[-change.labels].seq or 0)

    def _check(self, last: Pair, labels: int) -> None:
        """A retired bundle gets no more labels, so its alert is cleared by the bundle that took its place."""
        store, size = self._store, self._settings.window
        serving = self._bundle in (store.serving(), store.recall("bundle"))
        for alert in store.open_alerts("calibration", self._variable):
            if not (serving or alert.bundle == self._bundle):
                continue
            recent = self._window(last, alert.seq)
            if len(recent.pairs) == size and is_healthy(recent.forecasts):
                story = f"{self._variable} is calibrated again over {size:,} new labels, under bundle {self._bundle}"
                clear_alert(store, alert, self._finding(story, {}, recent, last, labels))
            elif is_about(store, alert, self._bundle) and severity_of(store, alert) == "warning":
                escalate(store, alert, self._drift(last, labels))

    def _window(self, last: Pair, after: int = -1) -> Window:
        return window(self._store, self._bundle, self._variable, self._settings.window, after, last.seq or 0)

    def _finding(self, story: str, extra: dict[str, Any], recent: Window, last: Pair, labels: int) -> Finding:
        if figures := window_figures(recent):
            story, extra = f"{story}; {describe_window(figures)}", extra | figures.numbers()
        seen = self._store.count("records"), labels, last.seq or 0
        return Finding("calibration", self._bundle, self._variable, f"{story}.", extra, last.id, *seen)


def is_about(store: Store, alert: Alert, bundle: str) -> bool:
    """Whether the bundle gives the alert's variable the very probabilities that raised it."""
    if alert.bundle == bundle or alert.bundle not in store.bundles():
        return alert.bundle == bundle
    return store.card(bundle).scores_alike(store.card(alert.bundle), alert.variable or "")


class InputWatch:
    """Alerts that need no labels. They show a change of input, or its loss, and not miscalibration."""

    def __init__(self, store: Store, settings: MonitorSettings) -> None:
        self._store, self._settings = store, settings

    def observe_scores(self, card: Card, ids: Sequence[str], p: Floats, deleted: Container[str] = ()) -> None:
        """Windows follow one another without overlap. The rows left over wait for the next call, or until deleted."""
        store, size = self._store, self._settings.score_window
        waiting = np.frombuffer(store.recall(f"window {card.key}") or b"").reshape(-1, card.spec.width)[-size + 1 :]
        named = [""] * len(waiting) + orjson.loads(store.recall(f"window ids {card.key}") or b"[]")  # 0.2.0 kept none
        named = named[len(named) - len(waiting) :]
        if deleted:
            standing = np.array([id_ not in deleted for id_ in named], bool)
            waiting, named = waiting[standing], list(compress(named, standing))
        scores, named, records = np.vstack([waiting, p]), [*named, *ids], store.count("records")
        for end in range(size, len(scores) + 1, size):
            for shift in shifts(card, scores[end - size : end], self._settings):
                self._judge(shift, card.bundle, named[end - 1], records - len(scores) + end)
            if records - (store.recall("dead letters at") or 0) >= QUIET_WINDOWS * size:
                story = f"few of the last {QUIET_WINDOWS * size:,} records were dead letters"
                self._judge(Shift("dead_letters", None, 0, 1, False, story, {}), card.bundle, "", records)
        streak = int(np.append(np.isnan(p[::-1, 0]), False).argmin())
        store.note("unscored in a row", streak + (streak == len(p)) * (store.recall("unscored in a row") or 0))
        store.note(f"window {card.key}", scores[(judged := len(scores) // size * size) :].tobytes())
        store.note(f"window ids {card.key}", orjson.dumps(named[judged:]))

    def observe_dead_letters(self, source: str, offsets: Sequence[int]) -> None:
        store, settings = self._store, self._settings
        recent = orjson.loads(store.recall(f"dead letters of {source}") or b"[]")
        detector = ShareDetector(settings.rejected_share, settings.score_window, recent)
        for offset in offsets:
            if span := detector.update(offset):
                story = f"{detector.enough} of {span} consecutive records were malformed, and went to dead-letters"
                share = detector.enough / span
                shift = Shift("dead_letters", None, detector.size, 0, True, story, {"share": share})
                self._judge(shift, store.recall("bundle"), f"{source} {offset}", store.count("records"))
                store.note("dead letters at", store.count("records"))
        store.note(f"dead letters of {source}", orjson.dumps(list(detector.recent)))

    def observe_label_records(self, readings: Sequence[Reading]) -> None:
        """Before they are counted. Their alert clears once few more come, or once those that came are put right."""
        store, settings, before = self._store, self._settings, self._store.count("label_records")
        recent, reasons, alarmed_at, unmended = orjson.loads(store.recall("unusable labels") or b"[[], [], 0, []]")
        faults = {(id_, variable): number for id_, variable, number in unmended}  # the number of its record
        detector = ShareDetector(settings.rejected_share, settings.score_window, recent)
        quiet, seen = QUIET_WINDOWS * settings.score_window, (store.recall("bundle"), store.count("records"))
        for number, reading in enumerate(readings, before + 1):
            mended = [label for label in reading.labels if faults.pop(label[:2], None)] if faults else []
            if own := reading.problems:
                reasons = [*reasons[1 - detector.enough :], own]
                faults |= dict.fromkeys(reading.unusable or [("", str(number))], number)
            if own and (span := detector.update(number)):
                [(commonest, _)] = Counter(chain.from_iterable(reasons)).most_common(1)
                story = f"{detector.enough} of {span} consecutive label records had something unusable. Most often, "
                share, alarmed_at = detector.enough / span, number
                shift = Shift("labels", None, detector.size, 0, True, story + commonest, {"share": share})
                self._judge(shift, seen[0], f"label {number}", seen[1])
            elif number == alarmed_at + quiet:
                story = f"few of the last {quiet:,} label records were unusable"
                self._judge(Shift("labels", None, 0, 1, False, story, {}), seen[0], "", seen[1])
            elif mended and store.open_alerts("labels", None):
                left = {each for each in faults.values() if each > alarmed_at - settings.score_window}
                if len(left) <= UNMENDED_SHARE * detector.enough:
                    story = "the unusable labels have been corrected or withdrawn"
                    self._judge(Shift("labels", None, 0, 1, False, story, {}), seen[0], "", seen[1])
                    detector.recent.clear()
        oldest = before + len(readings) - quiet - settings.score_window
        unmended = [(*label, number) for label, number in faults.items() if number > oldest]
        store.note("unusable labels", orjson.dumps([list(detector.recent), reasons, alarmed_at, unmended]))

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
        if not (alerts or shift.alarming):
            return
        message = f"The input {'is as usual again' if alerts and shift.calm else 'has changed'}: {shift.story}."
        finding = self._finding(shift.signal, shift.variable, message, shift.figures, bundle, trigger, records)
        if not alerts:
            raise_alert(self._store, replace(finding, size=shift.size))
        elif shift.calm:
            clear_alert(self._store, alerts[0], finding)
        else:
            self._store.note(f"latest of {alerts[0].id}", shift.story)
            escalate(self._store, alerts[0], replace(finding, size=shift.size))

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
