"""The sequential alarm on one variable of one bundle. Its results do not depend on how labels are batched."""

import numpy as np

from calibrant_kernels.arrays import Bools, Floats
from calibrant_kernels.detectors import RIVAL_SLOPES, first_alarm, log_evidence
from calibrant_models.monitoring.alerts import Finding, clear_alert, open_alerts, raise_alert
from calibrant_models.monitoring.settings import MonitorSettings
from calibrant_models.monitoring.state import State
from calibrant_models.monitoring.windows import Judged, window, window_figures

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
        before, log_r = (
            (stored[0][0], np.frombuffer(stored[0][1]).copy()) if stored else (0, np.full(len(RIVAL_SLOPES), -np.inf))
        )
        threshold = float(self._settings.labels_per_false_alarm * len(self._card.spec.variables))
        evidence, step, done = self._evidence(new), self._settings.window // CHECKS_A_WINDOW, 0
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
        stake = np.minimum(judged.report_weights / self._card.reference.large_weight, 1.0)
        return log_evidence(judged.forecast, judged.hit, stake)

    def _raise(self, trigger: str, seq: int, labels: int) -> None:
        judged = window(self._state, self._bundle, self._variable, self._settings.window, until=seq)
        # The change most likely began where the best rival's evidence, summed back from now, peaks.
        since = int(np.cumsum(self._evidence(judged)[::-1], axis=0).max(axis=1).argmax()) + 1
        p, hit, w = (values[-since:] for values in (judged.forecast, judged.hit, judged.weights + 1e-300))
        (low, high), band = _worst_band(p, hit)
        forecast, observed = (float(np.average(values[band], weights=w[band])) for values in (p, hit))
        if self._card.spec.variables[self._variable].binary:
            moved = f"it was forecast at {forecast:.1%} on average and happened in {observed:.1%}"
        else:
            moved = f"its answers were given {forecast:.1%} on average and {observed:.1%} were right"
        among = "" if band.all() else f", among the {band.sum():,} scored from {low:.0%} to {high:.0%},"
        story = f"{self._variable} is no longer calibrated: over its last {since:,} labels{among} {moved}"
        recent = {"recent_labels": since, "recent_forecast": forecast, "recent_rate": observed}
        raise_alert(self._state, self._finding(story, judged, recent, trigger, seq, labels))

    def _clear_if_healthy(self, trigger: str, seq: int, labels: int) -> None:
        """A retired bundle gets no more labels, so its alert is cleared by the bundle that took its place."""
        serving, size = self._state.recall("bundle") == self._bundle, self._settings.window
        for alert in open_alerts(self._state, "calibration", self._variable):
            if serving or alert.bundle == self._bundle:
                judged = window(self._state, self._bundle, self._variable, size, alert.seq, seq)
                if len(judged.ids) == size and self._evidence(judged).sum(axis=0).max() <= CLEARING_EVIDENCE:
                    story = (
                        f"{self._variable} is calibrated again over {size:,} new labels, under bundle {self._bundle}"
                    )
                    clear_alert(self._state, alert, self._finding(story, judged, {}, trigger, seq, labels))

    def _finding(
        self, story: str, judged: Judged, extra: dict[str, float], trigger: str, seq: int, labels: int
    ) -> Finding:
        if figures := window_figures(judged):
            story += f"; the window's ECE is {figures.ece:.3f} against a noise floor of {figures.ece_noise_floor:.3f}"
            extra = extra | figures.numbers()
        records = self._state.count("records")
        return Finding("calibration", self._bundle, self._variable, f"{story}.", extra, trigger, records, labels, seq)


def _worst_band(p: Floats, hit: Floats) -> tuple[tuple[float, float], Bools]:
    """All forecasts, unless one range of them is clearly further off: errors of slope cancel in the mean."""
    members = [(p > low) & (p <= high) for low, high in BANDS]
    surprise = [abs((hit - p)[rows].sum()) / np.sqrt((p * (1 - p))[rows].sum() + 1) for rows in members]
    worst = int(np.argmax(surprise)) if max(surprise) > 1.5 * surprise[0] else 0
    return BANDS[worst], members[worst]
