"""Joining labels to scores, in whichever order they come, and watching the result.

Call each method inside a transaction of the state.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.card import Card
from calibrant_models.drift.calibration_watch import CalibrationWatch
from calibrant_models.drift.input_watch import InputWatch
from calibrant_models.drift.labels import Label
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import State
from calibrant_models.drift.windows import JUDGED, Judged

NO_SCORES = (None, None)
# Feedback takes the place of a known class only if it contradicts it: "not head_on" adds nothing to "angle".
STORE_LABEL = """
INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)
ON CONFLICT DO UPDATE SET value = excluded.value, correct = excluded.correct, weight = excluded.weight
WHERE excluded.correct IS NULL OR labels.correct IS 0 OR (excluded.value = labels.value) != excluded.correct
"""


@dataclass(frozen=True)
class Scores:
    """Records from one bundle and policy. `p` is NaN in the rows of those that have no scores."""

    card: Card
    ids: list[str]
    scored_at_us: Ints
    p: Floats
    logits: Floats
    weights: Floats  # NaN where a record has none
    versions: Floats  # likewise
    placeholders: Bools


class Monitor:
    def __init__(self, state: State, settings: MonitorSettings) -> None:
        self.state, self.settings = state, settings
        self._inputs = InputWatch(state, settings)

    def observe_scores(self, scores: Scores) -> None:
        state, card, now = self.state, scores.card, time.time()
        if not state.one("SELECT 1 FROM cards WHERE key = ?", card.key):
            state.add_card(card)
        # Nothing was scored later than it arrived. A time that says so would outrank every amendment.
        times = np.minimum(scores.scored_at_us, int(now * 1e6)).tolist()
        versions = np.nan_to_num(scores.versions, nan=-math.inf).tolist()
        stored = state.for_ids("SELECT id, version, scored_at, bundle FROM reports WHERE id IN ids", scores.ids)
        earlier = {id_: bundle for id_, _, _, bundle in stored}
        # In the order of `amendments`: a placeholder is below everything else.
        ranks = {id_: (-math.inf if version is None else version, when) for id_, version, when, _ in stored}
        latest: dict[str, int] = {}
        for row, (id_, placeholder) in enumerate(zip(scores.ids, scores.placeholders.tolist(), strict=True)):
            if placeholder:
                versions[row], times[row] = -math.inf, 0
            if id_ not in ranks or (not placeholder and (versions[row], times[row]) >= ranks[id_]):
                ranks[id_], latest[id_] = (versions[row], times[row]), row
        ok = (~np.isnan(scores.p[:, 0])).tolist()
        blobs = list(zip(_blobs(scores.p.astype(np.float64)), _blobs(scores.logits.astype(np.float32)), strict=True))
        # A report that lacks its sampling weight is taken as one of the commonplace, heavily weighted ones.
        weights = np.nan_to_num(scores.weights, nan=card.reference.large_weight).tolist()
        state.db.executemany(
            "REPLACE INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    id_,
                    card.bundle,
                    times[row],
                    now,
                    weights[row],
                    *(blobs[row] if ok[row] else NO_SCORES),
                    versions[row],
                )
                for id_, row in latest.items()
            ],
        )
        fresh = [row for id_, row in latest.items() if earlier.get(id_) != card.bundle]
        state.add("records", len(scores.ids))
        state.add("reports", len(latest.keys() - earlier.keys()))
        state.add(f"scored by {card.bundle}", sum(ok[row] for row in fresh))
        if max(times) >= (state.recall("scored at") or 0):
            state.note("scored at", max(times))
            state.note("bundle", card.bundle)
        self._inputs.observe_scores(card, [scores.ids[row] for row in fresh], scores.p[fresh])
        self._match(list(latest))

    def observe_labels(self, labels: Sequence[Label]) -> None:
        """A label that comes again is a correction: it changes the windows, and the test keeps the first."""
        random, now = [label for label in labels if label.weight != 0], time.time()
        self.state.add("labels_of_weight_0", len(labels) - len(random))
        # First labels go in before their corrections, so that the test sees them however they were batched.
        first: dict[tuple[str, str], Label] = {}
        repeats = [label for label in random if first.setdefault(label[:2], label) is not label]
        for each in filter(None, (list(first.values()), repeats)):
            self.state.db.executemany(STORE_LABEL, [(*label, now) for label in each])
            self._match(list(dict.fromkeys(label.id for label in each)))

    def observe_dead_letters(self, source: str, offsets: Sequence[int]) -> None:
        self.state.add("dead_letters", len(offsets))
        self._inputs.observe_dead_letters(source, offsets)

    def _match(self, ids: list[str]) -> None:
        """Attach these reports' labels to their latest scores, and test those never tested before."""
        state, place = self.state, {id_: at for at, id_ in enumerate(ids)}
        rows = state.for_ids(
            f"SELECT variable, l.bundle, r.bundle, {JUDGED} FROM labels l JOIN reports r USING (id) WHERE l.id IN ids",
            ids,
        )
        first = next_seq = state.count("matched")
        changes, untested = [], defaultdict(list)
        for name, was, bundle, id_, seq, value, *rest in sorted(rows, key=lambda row: place[row[3]]):
            variable = state.card(bundle).spec.variables.get(name)
            if rest[-1] is None or variable is None or value not in variable.outcomes:
                bundle = None
            elif seq is None:
                seq, next_seq = next_seq + 1, next_seq + 1
                untested[bundle, name].append((id_, seq, value, *rest))
            if bundle != was:
                changes.append((bundle, seq, id_, name))
        state.db.executemany("UPDATE labels SET bundle = ?, seq = ? WHERE id = ? AND variable = ?", changes)
        state.add("matched", next_seq - first)
        for (bundle, name), new in untested.items():
            CalibrationWatch(state, self.settings, bundle, name).observe(Judged.of(state.card(bundle), name, new))


def _blobs(matrix: Floats) -> list[bytes]:
    return list(np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel().tolist())
