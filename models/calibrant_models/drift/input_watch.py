"""Alerts that need no labels. They show a change of input, not miscalibration."""

from collections.abc import Sequence

import numpy as np
import orjson

from calibrant_kernels.arrays import Floats
from calibrant_models.card import Card
from calibrant_models.drift.alerts import Finding, clear_alert, open_alerts, raise_alert
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.shifts import Shift, shifts
from calibrant_models.drift.store import State

QUIET_WINDOWS = 2  # of records with few dead letters, before that alert clears


class InputWatch:
    def __init__(self, state: State, settings: MonitorSettings) -> None:
        self._state, self._settings = state, settings

    def observe_scores(self, card: Card, ids: Sequence[str], p: Floats) -> None:
        """Windows follow one another without overlap. The rows left over wait for the next call."""
        state, size = self._state, self._settings.score_window
        waiting = np.frombuffer(state.recall(f"window {card.key}") or b"").reshape(-1, card.spec.width)[-size + 1 :]
        scores, records = np.vstack([waiting, p]), state.count("records")
        for end in range(size, len(scores) + 1, size):
            for shift in shifts(card, scores[end - size : end], self._settings):
                self._judge(shift, card.bundle, ids[end - len(waiting) - 1], records - len(scores) + end)
            if records - (state.recall("dead letters at") or 0) >= QUIET_WINDOWS * size:
                story = f"few of the last {QUIET_WINDOWS * size:,} records were dead letters"
                self._judge(Shift("dead_letters", None, 0, 1, False, story, {}), card.bundle, "", records)
        state.note(f"window {card.key}", scores[len(scores) // size * size :].tobytes())

    def observe_dead_letters(self, source: str, offsets: Sequence[int]) -> None:
        """Their share is read from how close together they lay in the input, so a backlog cannot distort it."""
        state, share = self._state, self._settings.rejected_share
        enough = max(round(share * self._settings.score_window), 2)
        recent = orjson.loads(state.recall(f"dead letters of {source}") or b"[]")
        for offset in offsets:
            recent = [*recent[1 - enough :], offset]
            if len(recent) == enough and 0 < (span := offset - recent[0] + 1) <= enough / share:
                story = f"{enough} of {span} consecutive records were malformed, and went to dead-letters"
                shift = Shift("dead_letters", None, enough / span, 0, True, story, {"share": enough / span})
                self._judge(shift, state.recall("bundle"), f"{source} {offset}", state.count("records"))
                state.note("dead letters at", state.count("records"))
        state.note(f"dead letters of {source}", orjson.dumps(recent))

    def _judge(self, shift: Shift, bundle: str | None, trigger: str, records: int) -> None:
        state, alerts = self._state, open_alerts(self._state, shift.signal, shift.variable)
        if not (shift.calm if alerts else shift.alarming):
            return
        message = f"The input {'is as usual again' if alerts else 'has changed'}: {shift.story}."
        labels = state.one("SELECT max(labels) FROM tracks WHERE bundle = ?", bundle) or 0
        finding = Finding(
            shift.signal,
            bundle,
            shift.variable,
            message,
            shift.figures,
            trigger,
            records,
            labels,
            state.count("matched"),
        )
        if alerts:
            clear_alert(state, alerts[0], finding)
        else:
            raise_alert(state, finding)
