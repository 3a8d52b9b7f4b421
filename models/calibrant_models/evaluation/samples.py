"""Labelled reports beside a bundle's logits: each report once, and none that the bundle was fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.errors import UserError
from calibrant_models.evaluation.diagnostics import text_notes
from calibrant_models.identity import fingerprints
from calibrant_models.progress import Progress
from calibrant_models.reports.labelled import Labelled
from calibrant_models.scoring.model import Model
from calibrant_models.scoring.network import Encoded


@dataclass(frozen=True)
class Sample:
    """Scored reports with their labels. Rows of weight 0 count for nothing."""

    ids: Sequence[str]
    logits: Floats
    labels: Ints
    weights: Floats
    table: str = ""  # its name, for people
    groups: Sequence[str] | None = None
    cross_fitted: Floats | None = (
        None  # for rows that calibrated the bundle: probabilities from maps fitted without them
    )

    def probabilities(self, bundle: Bundle) -> Floats:
        return bundle.probabilities(self.logits) if self.cross_fitted is None else self.cross_fitted


def encode_unseen(
    model: Model, texts: Sequence[str | None], progress: Progress, *, to_refit: bool
) -> tuple[Encoded, Bools, list[str]]:
    """Rows on which the bundle would look better than it is are encoded as empty. Gives those rows too, and notes.

    Those that only fitted a calibrator which is about to be replaced are kept.
    """
    training, notes = model.bundle.training, []
    prints = fingerprints(map(model.network.reader.normalise, texts))
    seen = np.isin(prints, [] if to_refit else training.recalibrated_on)
    if training.fingerprints is None:
        notes.append("This bundle is too old to recognise its training reports. Make sure that none is among these.")
    else:
        seen |= np.isin(prints, training.fingerprints)
    if seen.any():
        notes.append(f"{seen.sum():,} rows have a text that trained or calibrated this bundle, and are left out.")
    unseen = [None if skip else text for text, skip in zip(texts, seen, strict=True)]
    return model.network.encode_all(unseen, progress), seen, notes


def unseen_sample(
    model: Model, data: Labelled, place: object, progress: Progress, *, to_recalibrate: bool = False
) -> tuple[Sample, list[str]]:
    """The sample, row for row with the data; and notes on what was left out."""
    encoded, seen, notes = encode_unseen(model, data.reports.texts, progress, to_refit=to_recalibrate)
    bundle, fresh = model.bundle, np.flatnonzero(~seen)
    data = data.each_id_once(encoded.placeholders)
    if len(fresh):
        notes += text_notes(encoded.status[fresh], encoded.truncated[fresh], bundle.schema.text.max_tokens)
    weights = data.weights * encoded.ok
    if not weights[(data.labels >= 0).any(axis=1)].any():
        raise UserError(f"{place} has no labelled report that is new to the bundle and gets a score. {' '.join(notes)}")
    return Sample(data.reports.ids, encoded.logits, data.labels, weights, data.name), [*data.notes, *notes]
