"""Joining labels to scores, in whichever order they come, and watching the result.

Call each method inside a transaction of the store.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.card import Card
from calibrant_models.drift.labels import Label, Reading
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Pair, Point, Report, Store, Swap
from calibrant_models.drift.watches import CalibrationWatch, InputWatch
from calibrant_models.drift.windows import window, window_figures

DAY_S = 86_400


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
    deleted: Bools

    def reports(self, now: float) -> Iterator[Report]:
        """Each record as if it were its report's only one."""
        # Nothing was scored later than it arrived. A time that says so would outrank every amendment.
        times, versions = np.minimum(self.scored_at_us, int(now * 1e6)), np.fmax(self.versions, -math.inf)
        # A report that lacks its sampling weight is taken as one of the commonplace, heavily weighted ones.
        weights = np.where(np.isnan(self.weights) & ~self.placeholders, self.card.reference.large_weight, self.weights)
        ok = ~np.isnan(self.p[:, 0])
        columns = (
            self.ids,
            [None if gone else self.card.bundle for gone in self.deleted.tolist()],
            np.where(self.placeholders, 0, times).tolist(),
            [now] * len(ok),
            [None if math.isnan(weight) else weight for weight in weights.tolist()],
            _blobs(self.p.astype(np.float64), ok),
            _blobs(self.logits.astype(np.float32), ok),
            np.where(self.placeholders, -math.inf, versions).tolist(),
            versions.tolist(),
            times.tolist(),
        )
        return map(Report._make, zip(*columns, strict=True))


class Monitor:
    def __init__(self, store: Store, settings: MonitorSettings) -> None:
        self.store, self.settings = store, settings
        self.inputs = InputWatch(store, settings)

    def observe_bundle(self, card: Card, since: float) -> None:
        """A scorer has announced that it serves this one."""
        self.store.add_card(card)
        self.store.note_swap(Swap(since, card.bundle))

    def observe_scores(self, scores: Scores) -> None:
        store, card, now = self.store, scores.card, time.time()
        versioned = bool(card.spec.columns.version)
        store.add_card(card)
        earlier = {report.id: report for report in store.reports(scores.ids)}
        current, giving = dict(earlier), dict[str, int]()  # the row that gave a report its scores
        for row, new in enumerate(scores.reports(now)):
            current[new.id], rescored = _amend(current[new.id], new, versioned) if new.id in current else (new, True)
            if rescored:
                giving[new.id] = row
        changed = [report for id_, report in current.items() if report is not earlier.get(id_)]
        store.save_reports(changed)
        tally = _tally(changed)
        tally.subtract(_tally([earlier[each.id] for each in changed if each.id in earlier]))
        for name, change in [("records", len(scores.ids)), *tally.items()]:
            store.add(name, change)
        times = np.minimum(scores.scored_at_us, int(now * 1e6))
        if (latest := int(np.where(scores.placeholders, 0, times).max())) >= (store.recall("scored at") or 0):
            store.note("scored at", latest)
            store.note("bundle", card.bundle)
        fresh = [row for id_, row in giving.items() if id_ not in earlier or earlier[id_].bundle != card.bundle]
        fresh = [row for row in fresh if not scores.deleted[row]]
        deleted = {each.id for each in changed if each.bundle is None}
        self.inputs.observe_scores(card, [scores.ids[row] for row in fresh], scores.p[fresh], deleted)
        self._review(self._match(list(giving), rescored=True))

    def observe_labels(self, labels: Sequence[Label]) -> None:
        """A label that comes again is a correction. That changes the windows, and can end an alert but raise none."""
        store, now = self.store, time.time()
        store.add("labels_of_weight_0", sum(label.weight == 0 for label in labels))
        withdrawn = {label[:2]: at for at, label in enumerate(labels) if label.value is None}
        gone = store.withdraw_labels(set(withdrawn)) if withdrawn else []
        store.add("labels_withdrawn", len(gone))
        revised = Counter((bundle, name) for bundle, name in gone if bundle)
        for (bundle, name), count in revised.items():
            store.add(f"moved to {bundle} {name}", -count)
        self._review(revised)
        random = [label for at, label in enumerate(labels) if label.weight != 0 and at > withdrawn.get(label[:2], -1)]
        # First labels go in before their corrections, so that the test sees them however they were batched.
        first: dict[tuple[str, str], Label] = {}
        repeats = [label for label in random if first.setdefault(label[:2], label) is not label]
        for each in filter(None, (list(first.values()), repeats)):
            store.save_labels(each, now)
            self._review(self._match(list(dict.fromkeys(label.id for label in each)), labelled=first.keys()))

    def observe_label_records(self, readings: Sequence[Reading]) -> None:
        self.inputs.observe_label_records(readings)
        self.store.add("label_records", len(readings))
        self.store.add("bad_labels", sum(bool(each.problems) for each in readings))

    def observe_dead_letters(self, source: str, offsets: Sequence[int], times: Sequence[float] = ()) -> None:
        """Of one partition of the input. Their topic may be read ahead of the scores', or behind it."""
        self.store.add("dead_letters", len(offsets))
        scored_at = (self.store.recall("scored at") or 0) / 1e6
        streak = (self.store.recall("unscored in a row") or 0) + sum(each > scored_at for each in times)
        self.store.note("unscored in a row", streak)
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

    def _match(
        self, ids: list[str], *, rescored: bool = False, labelled: Container[tuple[str, str]] = ()
    ) -> set[tuple[str, str]]:
        """Attach these reports' labels to their latest scores, and test those never tested before.

        Gives the bundle and variable of each window that has lost a label, or had one corrected.
        """
        store, place = self.store, {id_: at for at, id_ in enumerate(ids)}
        first = last_seq = store.count("matched")
        changes, untested, moved, revised = [], defaultdict(list), Counter[str](), set()
        serving = next(reversed(store.swaps()), None)
        for old in sorted(store.pairs(ids), key=lambda pair: place[pair.id]):
            bundle = self._judge_of(old, serving, rescored)
            if old.judged_under and (not bundle or old[:2] in labelled):
                revised.add((old.judged_under, old.variable))
            if bundle == old.judged_under:
                continue
            if old.seq is None and bundle:
                last_seq += 1
                changes.append(old._replace(judged_under=bundle, seq=last_seq))
                untested[bundle, old.variable].append(changes[-1])
            else:
                changes.append(old._replace(judged_under=bundle))
                moved.update({f"{bundle} {old.variable}": 1, f"{old.judged_under} {old.variable}": -1})
        store.attach(changes)
        store.add("matched", last_seq - first)
        for track, labels in moved.items():
            store.add(f"moved to {track}", labels)
        for (bundle, name), new in untested.items():
            CalibrationWatch(store, self.settings, bundle, name).observe(new)
        return revised

    def _judge_of(self, pair: Pair, serving: Swap | None, rescored: bool) -> str | None:
        """The bundle in whose window the label belongs.

        That is the one that scored the report. But a label that is sent after a swap judges the new bundle, if the
        logits are the same and so its probabilities can be worked out.
        """
        if not (pair.p and (bundle := pair.scored_by)):
            return None
        if pair.judged_under and not rescored:
            bundle = pair.judged_under
        elif serving and serving.bundle != bundle and pair.seq is None:
            late = pair.scored_at_us / 1e6 <= serving.time <= (pair.sent or 0)
            if late and self.store.card(serving.bundle).can_rescore(self.store.card(bundle)):
                bundle = serving.bundle
        if not (variable := self.store.card(bundle).spec.variables.get(pair.variable)):
            return None
        names_a_class = not variable.binary and pair.correct is None  # which may be one that the bundle lacks
        return bundle if names_a_class or pair.value in variable.outcomes else None

    def _review(self, windows: Iterable[tuple[str, str]]) -> None:
        for bundle, name in sorted(windows):
            CalibrationWatch(self.store, self.settings, bundle, name).review()


def _amend(old: Report, new: Report, versioned: bool) -> tuple[Report, bool]:
    """The report once another of its records has come, and whether that record gave it its scores.

    The rules are those of `identity.py`.
    """
    if (new.bundle is None or not versioned) and new.latest_at_us >= old.latest_at_us:
        version = old.latest_version if new.scored_at_us else new.version  # a placeholder gives no scores
        new = new._replace(version=version, latest_version=old.latest_version)
    rescored = (new.version, new.scored_at_us) >= (old.version, old.scored_at_us)
    is_latest = (new.latest_version, new.latest_at_us) >= (old.latest_version, old.latest_at_us)
    if not (rescored or is_latest):
        return old, False
    scored, latest = new if rescored else old, new if is_latest else old
    amended = scored._replace(
        bundle=latest.bundle and (scored.bundle or latest.bundle),
        received=new.received,
        weight=scored.weight if latest.weight is None else latest.weight,
        latest_version=latest.latest_version,
        latest_at_us=latest.latest_at_us,
    )
    return amended, rescored


def _blobs(matrix: Floats, present: Bools) -> list[bytes | None]:
    rows = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel().tolist()
    return [row if here else None for row, here in zip(rows, present.tolist(), strict=True)]


def _tally(reports: list[Report]) -> Counter[str]:
    """What these reports add to the store's counts."""
    tally = Counter[str]()
    for (bundle, scored), count in Counter((each.bundle, bool(each.p)) for each in reports).items():
        names = ["reports", f"scored by {bundle}" if scored else "unscored"] if bundle else ["deleted"]
        tally.update(dict.fromkeys(names, count))
    return tally
