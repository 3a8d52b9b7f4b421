"""What a reader of the figures should be told, in plain words."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.calibration.maps import Calibration
from calibrant_models.identity import text_key
from calibrant_models.outcomes import label_losses
from calibrant_models.reports.status import STATUS_NAMES, Status
from calibrant_models.schema import Schema

EXAMPLES = 5
SURPRISING = 0.02  # a label that was given less probability than this


def text_notes(status: Ints, truncated: Bools, max_tokens: int) -> list[str]:
    notes = []
    counts = np.bincount(status, minlength=len(Status))
    if left_out := [f"{counts[code]:,} {STATUS_NAMES[code]}" for code in Status if code != Status.OK and counts[code]]:
        notes.append(f"Left out, as their text gives no score: {', '.join(left_out)}.")
    if truncated.any():
        notes.append(
            f"{truncated.sum():,} reports ({truncated.mean():.1%}) are longer than {max_tokens} tokens "
            "and were truncated: only their head and tail are read."
        )
    return notes


def conflict_notes(schema: Schema, ids: Sequence[str], texts: Sequence[str], labels: Ints) -> list[str]:
    """On different reports that have the same text. `texts` are normalised, and each report has labels in one row."""
    copies = defaultdict(list)
    for row, text in enumerate(texts):
        copies[text_key(text)].append(row)
    conflicts = []
    for rows in (rows for key, rows in copies.items() if key and len(rows) > 1):
        for name, codes in zip(schema.variables, labels[rows].T.tolist(), strict=True):
            given = {code: ids[row] for row, code in zip(rows, codes, strict=True) if code >= 0}
            if len(given) > 1:
                conflicts.append(f"{' and '.join(list(given.values())[:2])} ({name})")
                break
    if not conflicts:
        return []
    return [f"Duplicate texts with conflicting labels: {len(conflicts):,}, such as {'; '.join(conflicts[:3])}."]


def doubtful_labels(ids: Sequence[str], p: Floats, y: Ints, outcomes: Sequence[str]) -> list[str]:
    given = np.exp(-label_losses(p, y))
    worst = [row for row in np.argsort(given)[:EXAMPLES] if given[row] < SURPRISING]
    listed = ", ".join(f"{ids[row]} ({outcomes[y[row]]}, given {given[row]:.1%})" for row in worst)
    return [f"The labels most likely to be wrong: {listed}."] if worst else []


def cord_note(calibration: Calibration, changed: float, loss_with: float, loss_without: float) -> str:
    if changed == 0:
        return "The calibrator changes no top class here, so CORD has nothing to repair."
    effect = f"The calibrator changes the top class of {changed:.1%} of reports"
    price = f"log loss is {loss_with:.4f} with CORD and {loss_without:.4f} without"
    if calibration.eta is None:
        return f"{effect}, and CORD is off, so those changes stand: {price}."
    return f"{effect}, and CORD restores it: {price}."
