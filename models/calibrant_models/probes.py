"""Checking a backend against outputs that were stored in the bundle."""

import numpy as np

from calibrant_models.bundle import Bundle, Probes
from calibrant_models.encoders.backend import Backend, embed
from calibrant_models.encoders.choice import open_backend
from calibrant_models.encoders.text import TextReader
from calibrant_models.encoders.weights import EncoderWeights
from calibrant_models.errors import UserError
from calibrant_models.schema import Text

SENTENCES = (
    "V1 left the road on a curve, struck a tree and rolled over.",
    "The driver of V2 stopped at a red light and was hit from behind by V1, which could not brake on the ice.",
    "A deer ran out.",
    "While turning left across the intersection, the van met an oncoming motorcycle; the rider was badly hurt.",
    "The worker slipped on a wet floor while carrying a box.",
    "Both cars were heading north when one drifted into the next lane and their sides touched.",
)
TEXTS = (*SENTENCES, " ".join(SENTENCES), " ".join(SENTENCES * 6))
MEAN_TOLERANCE, WORST_TOLERANCE = 0.002, 0.02


def make_probes(weights: EncoderWeights, settings: Text) -> Probes:
    ids = TextReader(weights.tokenizer_json, settings).read(TEXTS).ids
    return Probes(texts=TEXTS, embeddings=embed(open_backend("openvino-fp32", weights), ids))


def check_probes(bundle: Bundle, reader: TextReader, backend: Backend) -> float:
    """The largest difference in any probe's probabilities. Raises if the backend is out of tolerance."""
    try:
        found = bundle.head.logits(embed(backend, reader.read(bundle.probes.texts).ids))
    except FloatingPointError as error:
        raise UserError(f"On the bundle's probes, {error}. Choose another backend.") from None
    stored = bundle.head.logits(bundle.probes.embeddings.astype(np.float32))
    # Before CORD, which jumps where two logits tie.
    differences = np.hstack(
        [
            np.subtract(*(bundle.calibrations[name].map.apply(z[:, span].astype(np.float64)) for z in (found, stored)))
            for name, span in bundle.schema.spans.items()
        ]
    )
    mean, worst = float(abs(differences).mean()), float(abs(differences).max())
    if mean > MEAN_TOLERANCE or worst > WORST_TOLERANCE:
        raise UserError(
            f"The {backend.name} backend misses the bundle's probes by {mean:.4f} on average and {worst:.4f} "
            f"at worst; {MEAN_TOLERANCE} and {WORST_TOLERANCE} are allowed. Choose another, such as openvino-fp32."
        )
    return worst
