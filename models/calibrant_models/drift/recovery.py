"""Recalibrating on the logits and labels that the monitor holds. No narrative is needed."""

from contextlib import closing
from pathlib import Path

import numpy as np

from calibrant_models.bundle import Bundle
from calibrant_models.drift.store import State
from calibrant_models.drift.windows import LAST
from calibrant_models.errors import UserError
from calibrant_models.evaluation.samples import Sample
from calibrant_models.outcomes import UNKNOWN
from calibrant_models.progress import Progress, silent
from calibrant_models.tables.feedback import feedback_codes
from calibrant_models.training.recalibrate import recalibrate
from calibrant_models.training.update import Update

STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
MOST_LABELS = 50_000  # the latest, of each variable
ASK_SINCE = "Give --since an alert's id, or --since start for every label."


def recalibrate_from_state(bundle: Bundle, path: Path, since: str | None, progress: Progress = silent) -> Update:
    """`since` is an alert's id or "start"; by default, each variable's own open alert.

    Labels from before a variable's change would pull its map back, and make its held-out figures look well.
    """
    sample, names, notes = _sample(path, bundle, since)
    return recalibrate(bundle, sample, np.unique(sample.ids, return_inverse=True)[1], notes, progress, names)


def _sample(path: Path, bundle: Bundle, since: str | None) -> tuple[Sample, list[str], list[str]]:
    with closing(State(path, read_only=True)) as state, state.transaction():
        known = [name for (name,) in state.all("SELECT DISTINCT bundle FROM cards")]
        same_model = [name for name in known if state.card(name).model == bundle.model_id]
        if not same_model:
            raise UserError(
                f"{path} holds no scores from this bundle's encoder and head. Give the bundle that was serving."
            )
        starts, notes = _starts(state, path, bundle, since)
        found = {
            name: state.all(
                "SELECT id, coalesce(l.weight, r.weight), value, correct, logits "
                "FROM labels l JOIN reports r USING (id) "
                f"WHERE l.bundle IN ({', '.join('?' * len(same_model))}) AND variable = ? AND seq > ? "
                "ORDER BY seq DESC LIMIT ?",
                *(*same_model, name, starts.get(name, LAST), MOST_LABELS),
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
    return sample, list(starts), notes


def _starts(state: State, path: Path, bundle: Bundle, since: str | None) -> tuple[dict[str, int], list[str]]:
    """For each variable, the `seq` after which its labels are used; and notes that say so."""
    names = list(bundle.schema.variables)
    if since == "start":
        return dict.fromkeys(names, 0), ["Using every label that the monitor holds."]
    if since is not None:
        if (seq := state.one("SELECT seq FROM alerts WHERE id = ?", since)) is None:
            raise UserError(f"{path} has no alert {since!r}. {ASK_SINCE}")
        return dict.fromkeys(names, seq), [f"Using the labels since alert {since}."]
    rows = state.all("SELECT variable, id, seq FROM alerts WHERE open AND signal = 'calibration' ORDER BY n")
    if not (latest := {name: (id_, seq) for name, id_, seq in rows if name in names}):
        raise UserError(f"{path} has no open calibration alert. {ASK_SINCE}")
    notes = [f"{name} is fitted on its labels since alert {id_}." for name, (id_, _) in latest.items()]
    if quiet := [name for name in names if name not in latest]:
        notes.append(f"No alert is open, so unchanged: {', '.join(quiet)}.")
    return {name: seq for name, (_, seq) in latest.items()}, notes
