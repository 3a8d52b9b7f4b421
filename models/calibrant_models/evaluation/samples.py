"""Labelled reports beside a bundle's logits: each report once, and none that the bundle was fitted on."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.errors import UserError
from calibrant_models.evaluation.diagnostics import text_notes
from calibrant_models.progress import Progress
from calibrant_models.reports.labelled import Labelled
from calibrant_models.scoring.model import Model

NOT_A_WORD = re.compile(r"[\W_]+")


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


def unseen_sample(
    model: Model, data: Labelled, place: object, progress: Progress, *, to_recalibrate: bool = False
) -> tuple[Sample, list[str]]:
    """The sample, row for row with the data; and notes on what was left out."""
    bundle, texts, notes = model.bundle, data.reports.texts, []
    prints = fingerprints(list(map(model.network.reader.normalise, texts)))
    seen = np.isin(prints, [] if to_recalibrate else bundle.training.recalibrated_on)
    if bundle.training.fingerprints is None:
        notes.append("This bundle is too old to recognise its training reports. Make sure that none is among these.")
    else:
        seen |= np.isin(prints, bundle.training.fingerprints)
    if seen.any():
        notes.append(f"{seen.sum():,} rows have a text that trained or calibrated this bundle, and are left out.")
    fresh = np.flatnonzero(~seen)
    encoded = model.network.encode_all(
        [None if skip else text for text, skip in zip(texts, seen, strict=True)], progress
    )
    data = data.each_id_once(encoded.placeholders)
    if len(fresh):
        notes += text_notes(encoded.status[fresh], encoded.truncated[fresh], bundle.schema.text.max_tokens)
    weights = data.weights * encoded.ok
    if not weights[(data.labels >= 0).any(axis=1)].any():
        raise UserError(f"{place} has no labelled report that is new to the bundle and gets a score. {' '.join(notes)}")
    return Sample(data.reports.ids, encoded.logits, data.labels, weights, data.name), [*data.notes, *notes]


def fingerprints(texts: Sequence[str]) -> Ints:
    """64 bits of each normalised text. Case, spacing and punctuation do not count, as exports change them."""
    words = (NOT_A_WORD.sub("", text.casefold()).encode() for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in words), "<i8")
