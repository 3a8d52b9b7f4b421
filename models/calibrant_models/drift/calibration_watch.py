"""The sequential alarm on one variable of one bundle. Its results do not depend on how labels are batched."""

import math
from typing import Any

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_kernels.detectors import RIVAL_SLOPES, first_alarm, log_evidence
from calibrant_models.drift.alerts import Finding, clear_alert, open_alerts, raise_alert
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import State
from calibrant_models.drift.windows import Judged, window, window_figures

CHECKS_A_WINDOW = 10
BANDS = ((0, 1), (0, 0.1), (0, 0.5), (0.5, 0.9), (0.5, 1), (0.9, 1))
CLEARING_EVIDENCE = 1.0  # the log e over a window that no rival may pass, if an alert is to clear


class CalibrationWatch:
    def __init__(self, state: State, settings: MonitorSettings, bundle: str, variable: str) -> None:
        self._state, self._settings, self._bundle, self._variable = state, settings, bundle, variable
        self._card = state.card(bundle)

    def observe(self, new: Judged) -> None:
        """Take labels that the test has not seen. They are already in the state."""
        state, key = self._state, (self._bundle, self._variable)
        stored = state.all("SELECT labels, log_r FROM tracks WHERE bundle = ? AND variable = ?", *key)
        before, sums = stored[0] if stored else (0, b"")
        threshold = float(self._settings.labels_per_false_alarm * len(self._card.spec.variables))
        evidence, step, done = self._evidence(new), self._settings.window // CHECKS_A_WINDOW, 0
        log_r = np.r_[np.frombuffer(sums), np.full(evidence.shape[1], -np.inf)][: evidence.shape[1]]
        while done < len(evidence):
            alerts = open_alerts(state, "calibration", self._variable)
            end = min(len(evidence), done + step - (before + done) % step) if alerts else len(evidence)
            if all(alert.bundle != self._bundle for alert in alerts):
                alarm = done + first_alarm(evidence[done:end], log_r, threshold)
                if alarm < end:
                    end = alarm + 1
                    self._raise(new.ids[alarm], new.seqs[alarm], before + end)
                    log_r[:] = -np.inf
            if (before + end) % step == 0:
                self._clear_if_healthy(new.ids[end - 1], new.seqs[end - 1], before + end)
            done = end
        state.db.execute("REPLACE INTO tracks VALUES (?, ?, ?, ?)", (*key, before + done, log_r.tobytes()))

    def _evidence(self, judged: Judged) -> Floats:
        """A column for each rival of the answer, then of each class. The alarm is on their mean: one budget for all."""
        stake = np.minimum(judged.report_weights / self._card.reference.large_weight, 1.0)
        return np.hstack([log_evidence(p, np.nan_to_num(hit), stake * ~np.isnan(hit)) for p, hit in _bets(judged)])

    def _raise(self, trigger: str, seq: int, labels: int) -> None:
        judged = window(self._state, self._bundle, self._variable, self._settings.window, until=seq)
        # The change most likely began where the best rival's evidence, summed back from now, peaks.
        sums, variable = np.cumsum(self._evidence(judged)[::-1], axis=0), self._card.spec.variables[self._variable]
        back, rival = divmod(int(sums.argmax()), sums.shape[1])
        since, bet = back + 1, rival // len(RIVAL_SLOPES)
        p, hit, w = (values[-since:] for values in (*_bets(judged)[bet], judged.weights + 1e-300))
        p, hit, w = (values[~np.isnan(hit)] for values in (p, hit, w))
        (low, high), band = _worst_band(p, hit)
        forecast, observed = (float(np.average(values[band], weights=w[band])) for values in (p, hit))
        outcome = variable.classes[bet - 1] if bet else None
        if variable.binary or outcome:
            moved = f"{outcome or 'it'} was forecast at {forecast:.1%} on average and happened in {observed:.1%}"
        else:
            moved = f"its answers were given {forecast:.1%} on average and {observed:.1%} were right"
        among = "" if band.all() else f", among the {band.sum():,} scored from {low:.0%} to {high:.0%},"
        story = f"{self._variable} is no longer calibrated: over its last {since:,} labels{among} {moved}"
        recent = {"recent_labels": since, "recent_forecast": forecast, "recent_rate": observed, "class": outcome}
        raise_alert(self._state, self._finding(story, judged, recent, trigger, seq, labels))

    def _clear_if_healthy(self, trigger: str, seq: int, labels: int) -> None:
        """A retired bundle gets no more labels, so its alert is cleared by the bundle that took its place."""
        serving, size = self._state.recall("bundle") == self._bundle, self._settings.window
        for alert in open_alerts(self._state, "calibration", self._variable):
            if serving or alert.bundle == self._bundle:
                judged = window(self._state, self._bundle, self._variable, size, alert.seq, seq)
                allowed = CLEARING_EVIDENCE + math.log(len(_bets(judged)))  # among many classes, one has some by luck
                if len(judged.ids) == size and self._evidence(judged).sum(axis=0).max() <= allowed:
                    story = (
                        f"{self._variable} is calibrated again over {size:,} new labels, under bundle {self._bundle}"
                    )
                    clear_alert(self._state, alert, self._finding(story, judged, {}, trigger, seq, labels))

    def _finding(
        self, story: str, judged: Judged, extra: dict[str, Any], trigger: str, seq: int, labels: int
    ) -> Finding:
        if figures := window_figures(judged):
            story += f"; the window's ECE is {figures.ece:.3f} against a noise floor of {figures.ece_noise_floor:.3f}"
            extra = extra | figures.numbers()
        records = self._state.count("records")
        return Finding("calibration", self._bundle, self._variable, f"{story}.", extra, trigger, records, labels, seq)


def _bets(judged: Judged) -> list[tuple[Floats, Floats]]:
    """Forecasts and whether they came true: of the answer, then of each class."""
    classes = map(np.ascontiguousarray, (judged.class_forecasts.T, judged.class_hits.T))
    return [(judged.forecast, judged.hit), *zip(*classes, strict=True)]


def _worst_band(p: Floats, hit: Floats) -> tuple[tuple[float, float], Bools]:
    """All forecasts, unless one range of them is clearly further off: errors of slope cancel in the mean."""
    members = [(p > low) & (p <= high) for low, high in BANDS]
    surprise = [abs((hit - p)[rows].sum()) / np.sqrt((p * (1 - p))[rows].sum() + 1) for rows in members]
    worst = int(np.argmax(surprise)) if max(surprise) > 1.5 * surprise[0] else 0
    return BANDS[worst], members[worst]
