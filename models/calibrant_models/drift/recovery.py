"""Recalibrating on the logits and labels that the monitor holds. No narrative is needed."""

from collections import Counter
from contextlib import closing
from itertools import compress
from pathlib import Path

import numpy as np

from calibrant_models.bundle import Bundle
from calibrant_models.drift.labels import class_codes
from calibrant_models.drift.store import LAST_SEQ, Store
from calibrant_models.errors import UserError
from calibrant_models.evaluation.samples import Sample
from calibrant_models.lineage import TableRecord
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.progress import Progress, silent
from calibrant_models.reports.feedback import feedback_codes
from calibrant_models.training.update import Update, recalibrate

STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
MOST_LABELS = 50_000  # the latest, of each variable
ASK_SINCE = "Give --since an alert's id, or --since start for every label."


def recalibrate_from_state(bundle: Bundle, path: Path, since: str | None, progress: Progress = silent) -> Update:
    """`since` is an alert's id or "start"; by default, each variable's own open alert.

    Labels from before a variable's change would pull its map back, and make its held-out figures look well.
    """
    sample, names, notes = _sample(path, bundle, since)
    state = TableRecord(name=path.name, use="recalibration", rows=len(set(sample.ids)), sha256=None)
    return recalibrate(bundle, sample, np.unique(sample.ids, return_inverse=True)[1], [state], notes, progress, names)


def _sample(path: Path, bundle: Bundle, since: str | None) -> tuple[Sample, list[str], list[str]]:
    with closing(Store(path, read_only=True)) as store, store.transaction():
        same_model = store.bundles_of(bundle.model_id)
        if not same_model:
            raise UserError(
                f"{path} holds no scores from this bundle's encoder and head. Give the bundle that was serving."
            )
        starts, notes = _starts(store, path, bundle, since)
        found = {
            name: store.labelled_logits(same_model, name, starts.get(name, LAST_SEQ), MOST_LABELS)
            for name in bundle.schema.variables
        }
    # A report's labels may differ in weight, so it gets a row for each weight.
    blobs = {(row.id, row.weight): row.logits for rows in found.values() for row in rows}
    row_of = {key: row for row, key in enumerate(blobs)}
    labels = np.full((len(blobs), len(found)), UNKNOWN)
    for column, (name, variable) in enumerate(bundle.schema.variables.items()):
        answers = np.array(class_codes(name, variable, values := [row.value for row in found[name]]), np.int64)
        if lacking := Counter(compress(values, answers == UNKNOWN)):
            notes.append(
                f"{lacking.total():,} labels of {name} name a class that the bundle lacks, most often "
                f"{lacking.most_common(1)[0][0]!r}. They are left out: add it to the schema, and train again."
            )
        correct = np.array([row.correct != 0 for row in found[name]], bool)
        labels[[row_of[row.id, row.weight] for row in found[name]], column] = feedback_codes(
            answers, correct, binary=variable.binary
        )
    logits = np.frombuffer(b"".join(blobs.values()), np.float32).reshape(-1, bundle.schema.width)
    sample = Sample([id_ for id_, _ in blobs], logits, labels, np.array([weight for _, weight in blobs]), path.name)
    return sample, list(starts), notes


def _starts(store: Store, path: Path, bundle: Bundle, since: str | None) -> tuple[dict[str, int], list[str]]:
    """For each variable, the `seq` after which its labels are used; and notes that say so."""
    names = list(bundle.schema.variables)
    if since == "start":
        return dict.fromkeys(names, 0), ["Using every label that the monitor holds."]
    if since is not None:
        if (alert := store.alert(since)) is None:
            raise UserError(f"{path} has no alert {since!r}. {ASK_SINCE}")
        return dict.fromkeys(names, alert.seq), [f"Using the labels since alert {since}."]
    if not (latest := {name: alert for name in names for alert in store.open_alerts("calibration", name)}):
        raise UserError(f"{path} has no open calibration alert. {ASK_SINCE}")
    notes = [f"{name} is fitted on its labels since alert {alert.id}." for name, alert in latest.items()]
    if quiet := [name for name in names if name not in latest]:
        notes.append(f"No alert is open, so unchanged: {', '.join(quiet)}.")
    return {name: alert.seq for name, alert in latest.items()}, notes
