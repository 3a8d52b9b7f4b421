"""Recalibrating on the logits and labels that the monitor holds. No narrative is needed."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibrant_models.bundle import Bundle
from calibrant_models.errors import UserError
from calibrant_models.evaluation.evaluate import Sample
from calibrant_models.monitoring.state import State
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.progress import Progress, silent
from calibrant_models.tables.feedback import feedback_codes
from calibrant_models.training.recalibrate import recalibrate
from calibrant_models.training.update import Update

STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
MOST_LABELS = 50_000  # the latest, of each variable


def recalibrate_from_state(bundle: Bundle, path: Path, since: str | None, progress: Progress = silent) -> Update:
    """`since` is an alert's id or "start"; by default, the oldest open calibration alert."""
    sample, note = _sample(path, bundle, since)
    update = recalibrate(bundle, sample, np.unique(sample.ids, return_inverse=True)[1], progress)
    return replace(update, notes=[note, *update.notes])


def _sample(path: Path, bundle: Bundle, since: str | None) -> tuple[Sample, str]:
    with closing(State(path, read_only=True)) as state, state.transaction():
        known = [name for (name,) in state.all("SELECT DISTINCT bundle FROM cards")]
        same_model = [name for name in known if state.card(name).model == bundle.model_id]
        if not same_model:
            raise UserError(
                f"{path} holds no scores from this bundle's encoder and head. Give the bundle that was serving."
            )
        after, period = _period(state, path, since)
        found = {
            name: state.all(
                "SELECT id, coalesce(l.weight, r.weight), value, correct, logits "
                "FROM labels l JOIN reports r USING (id) "
                f"WHERE l.bundle IN ({', '.join('?' * len(same_model))}) AND variable = ? AND seq > ? "
                "ORDER BY seq DESC LIMIT ?",
                *(*same_model, name, after, MOST_LABELS),
            )
            for name in bundle.schema.variables
        }
    # A report's labels may differ in weight, so it gets a row for each weight.
    blobs = {(id_, weight): logits for rows in found.values() for id_, weight, _, _, logits in rows}
    row_of = {key: row for row, key in enumerate(blobs)}
    labels = np.full((len(blobs), len(found)), UNKNOWN)
    for column, (name, variable) in enumerate(bundle.schema.variables.items()):
        answers = np.array([variable.outcomes.index(row[2]) for row in found[name]], np.int64)
        correct = np.array([row[3] != 0 for row in found[name]], bool)
        labels[[row_of[row[:2]] for row in found[name]], column] = feedback_codes(
            answers, correct, binary=variable.binary
        )
    logits = np.frombuffer(b"".join(blobs.values()), np.float32).reshape(-1, bundle.schema.width)
    sample = Sample([id_ for id_, _ in blobs], logits, labels, np.array([weight for _, weight in blobs]))
    return sample, f"Using the {len(set(sample.ids)):,} labelled reports {period}."


def _period(state: State, path: Path, since: str | None) -> tuple[int, str]:
    if since == "start":
        return 0, "that the monitor holds"
    if since is None:
        rows = state.all("SELECT id, seq FROM alerts WHERE open AND signal = 'calibration' ORDER BY n LIMIT 1")
    else:
        rows = state.all("SELECT id, seq FROM alerts WHERE id = ?", since)
    if not rows:
        problem = f"no alert {since!r}" if since else "no open calibration alert"
        raise UserError(f"{path} has {problem}. Give --since an alert's id, or --since start for every label.")
    return rows[0][1], f"since alert {rows[0][0]}"
