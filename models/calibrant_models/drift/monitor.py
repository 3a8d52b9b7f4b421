"""Joining labels to scores, in whichever order they come, and watching the result.

Call each method inside a transaction of the store.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.card import Card
from calibrant_models.drift.labels import Label
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Point, Report, Store
from calibrant_models.drift.watches import CalibrationWatch, InputWatch
from calibrant_models.drift.windows import window, window_figures
from calibrant_models.identity import recency

DAY_S = 86_400
SWAPS_KEPT = 50


class Swap(NamedTuple):
    time: float
    bundle: str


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
    def __init__(self, store: Store, settings: MonitorSettings) -> None:
        self.store, self.settings = store, settings
        self.inputs = InputWatch(store, settings)

    def observe_bundle(self, card: Card, since: float) -> None:
        """A scorer has announced that it serves this one."""
        self.store.add_card(card)
        if not (known := swaps(self.store)) or known[-1].bundle != card.bundle:
            self.store.note("swaps", orjson.dumps([*map(tuple, known[1 - SWAPS_KEPT :]), (since, card.bundle)]))

    def observe_scores(self, scores: Scores) -> None:
        store, card, now = self.store, scores.card, time.time()
        store.add_card(card)
        # Nothing was scored later than it arrived. A time that says so would outrank every amendment.
        arrivals = np.minimum(scores.scored_at_us, int(now * 1e6))
        earlier = {report.id: report for report in store.reports(scores.ids)}
        # A placeholder is stored with no version, and the time 0.
        ranks = {
            r.id: (r.scored_at_us > 0, -math.inf if r.version is None else r.version, r.scored_at_us)
            for r in earlier.values()
        }
        keys = (each.tolist() for each in recency(scores.placeholders, scores.versions, arrivals))
        latest: dict[str, int] = {}
        for row, (id_, rank) in enumerate(zip(scores.ids, zip(*keys, strict=True), strict=True)):
            if id_ not in ranks or rank >= ranks[id_]:
                ranks[id_], latest[id_] = rank, row
        times = np.where(scores.placeholders, 0, arrivals).tolist()
        versions = np.where(scores.placeholders | np.isnan(scores.versions), -math.inf, scores.versions).tolist()
        ok = ~np.isnan(scores.p[:, 0])
        p, logits = _blobs(scores.p.astype(np.float64), ok), _blobs(scores.logits.astype(np.float32), ok)
        # A report that lacks its sampling weight is taken as one of the commonplace, heavily weighted ones.
        weights = np.nan_to_num(scores.weights, nan=card.reference.large_weight).tolist()
        store.save_reports(
            Report(id_, card.bundle, times[row], now, weights[row], p[row], logits[row], versions[row])
            for id_, row in latest.items()
        )
        amended = [earlier[id_] for id_ in latest.keys() & earlier.keys()]
        fresh = [row for id_, row in latest.items() if id_ not in earlier or earlier[id_].bundle != card.bundle]
        store.add("records", len(scores.ids))
        store.add("reports", len(latest) - len(amended))
        store.add("unscored", sum(p[row] is None for row in latest.values()) - sum(old.p is None for old in amended))
        store.add(f"scored by {card.bundle}", int(ok[fresh].sum()))
        if max(times) >= (store.recall("scored at") or 0):
            store.note("scored at", max(times))
            store.note("bundle", card.bundle)
        self.inputs.observe_scores(card, [scores.ids[row] for row in fresh], scores.p[fresh])
        self._match(list(latest))

    def observe_labels(self, labels: Sequence[Label]) -> None:
        """A label that comes again is a correction: it changes the windows, and the test keeps the first."""
        random, now = [label for label in labels if label.weight != 0], time.time()
        self.store.add("labels_of_weight_0", len(labels) - len(random))
        # First labels go in before their corrections, so that the test sees them however they were batched.
        first: dict[tuple[str, str], Label] = {}
        repeats = [label for label in random if first.setdefault(label[:2], label) is not label]
        for each in filter(None, (list(first.values()), repeats)):
            self.store.save_labels(each, now)
            self._match(list(dict.fromkeys(label.id for label in each)))

    def observe_dead_letters(self, source: str, offsets: Sequence[int]) -> None:
        self.store.add("dead_letters", len(offsets))
        self.inputs.observe_dead_letters(source, offsets)

    def record_history(self) -> None:
        """A point for each variable that has had a tenth of a window of labels since its last."""
        store = self.store
        for track in store.tracks():
            due = track.labels - store.labels_at_last_point(track) >= self.settings.check_every
            if due and (figures := window_figures(window(store, track.bundle, track.variable, self.settings.window))):
                store.add_point(
                    Point(track.bundle, track.variable, time.time(), track.labels, figures.ece, figures.ece_noise_floor)
                )

    def forget(self, now: float) -> None:
        self.inputs.clear_old_gaps(now)
        self.store.forget(now - self.settings.retention_days * DAY_S, self.settings.max_reports)

    def _match(self, ids: list[str]) -> None:
        """Attach these reports' labels to their latest scores, and test those never tested before."""
        store, place = self.store, {id_: at for at, id_ in enumerate(ids)}
        first = last_seq = store.count("matched")
        changes, untested, moved = [], defaultdict(list), Counter[str]()
        for old in sorted(store.pairs(ids), key=lambda pair: place[pair.id]):
            variable = store.card(old.scored_by).spec.variables.get(old.variable)
            bundle = old.scored_by if old.p and variable and old.value in variable.outcomes else None
            if bundle == old.judged_under:
                continue
            if old.seq is None:
                last_seq += 1
                changes.append(old._replace(judged_under=bundle, seq=last_seq))
                untested[old.scored_by, old.variable].append(changes[-1])
            else:
                changes.append(old._replace(judged_under=bundle))
                moved.update({f"{bundle} {old.variable}": 1, f"{old.judged_under} {old.variable}": -1})
        store.attach(changes)
        store.add("matched", last_seq - first)
        for track, labels in moved.items():
            store.add(f"moved to {track}", labels)
        for (bundle, name), new in untested.items():
            CalibrationWatch(store, self.settings, bundle, name).observe(new)


def swaps(store: Store) -> list[Swap]:
    """Each bundle that was announced, in order. The last is the serving one."""
    return list(map(Swap._make, orjson.loads(store.recall("swaps") or b"[]")))


def _blobs(matrix: Floats, present: Bools) -> list[bytes | None]:
    rows = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel().tolist()
    return [row if here else None for row, here in zip(rows, present.tolist(), strict=True)]
