"""Checking a backend against outputs that were stored in the bundle."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle, Probes
from calibrant_models.encoders.backend import Backend, BackendUnavailable, embed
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
MEAN_TOLERANCE, TAIL_TOLERANCE = 0.002, 0.02  # the tail is the 99.9th percentile
WORST_PROBE = 0.05  # probes are few and unlike the user's reports, so one of them may stray further
ROWS_TO_TRY = 300


def make_probes(weights: EncoderWeights, settings: Text) -> Probes:
    ids = TextReader(weights.tokenizer_json, settings).read(TEXTS).ids
    return Probes(texts=TEXTS, embeddings=embed(open_backend("openvino-fp32", weights), ids))


def settle_precision(bundle: Bundle, ids: Sequence[Ints]) -> Bundle:
    """Where this processor has bf16, try it on real reports, and rule it out if it breaks the tolerance."""
    from calibrant_models.encoders.openvino_backend import OpenVinoBackend, has_bf16

    if not has_bf16():
        return bundle
    found, exact = (embed(OpenVinoBackend(bundle.encoder, fp32=fp32), ids[:ROWS_TO_TRY]) for fp32 in (False, True))
    errors = _errors(bundle, found, exact)
    allowed = bool(errors.mean() <= MEAN_TOLERANCE and np.quantile(errors, 0.999) <= TAIL_TOLERANCE)
    return replace(bundle, probes=bundle.probes.model_copy(update={"allows_bf16": allowed}))


def check_probes(bundle: Bundle, reader: TextReader, backend: Backend) -> float:
    """The largest difference in any probe's probabilities. Raises if the backend is out of tolerance."""
    if backend.precision == "bf16" and not bundle.probes.allows_bf16:
        raise BackendUnavailable("this bundle needs fp32, as bf16 moved its probabilities too far in training")
    try:
        found = embed(backend, reader.read(bundle.probes.texts).ids)
    except FloatingPointError as error:
        raise UserError(f"On the bundle's probes, {error}. Choose another backend.") from None
    errors = _errors(bundle, found, bundle.probes.embeddings.astype(np.float32))
    if errors.mean() > MEAN_TOLERANCE or errors.max() > WORST_PROBE:
        raise UserError(
            f"The backend {backend.name} misses the bundle's probes by {errors.mean():.4f} on average and "
            f"{errors.max():.4f} at worst; {MEAN_TOLERANCE} and {WORST_PROBE} are allowed."
        )
    return float(errors.max())


def _errors(bundle: Bundle, embeddings: Floats, exact: Floats) -> Floats:
    """In the calibrated probabilities before CORD, which jumps where two logits tie."""

    def probabilities(of: Floats) -> Floats:
        z = bundle.head.logits(of).astype(np.float64)
        return np.hstack(
            [bundle.calibrations[n].map.apply(z[:, span].copy()) for n, span in bundle.schema.spans.items()]
        )

    return np.abs(probabilities(embeddings) - probabilities(exact))
