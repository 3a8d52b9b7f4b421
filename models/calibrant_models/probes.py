"""Checking a backend against outputs that were stored in the bundle."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.bundle import Bundle, Probes
from calibrant_models.encoders.encoder import Backend, BackendUnavailable, Encoder, embed
from calibrant_models.encoders.runtimes.choice import has_openvino, open_backend
from calibrant_models.encoders.text.reader import TextReader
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


def make_probes(encoder: Encoder, settings: Text) -> Probes:
    ids = TextReader(encoder.tokenizer_json, settings).tokenize(TEXTS).ids
    return Probes(
        texts=TEXTS, embeddings=embed(open_backend("openvino-fp32" if has_openvino() else "torch-cpu", encoder), ids)
    )


class PrecisionTrial:
    """bf16 against fp32 on real reports. Probes are too few to show whether it keeps the tolerance."""

    def __init__(self, bundle: Bundle, reduced: Backend, threads: int | None = None) -> None:
        self._bundle, self.reduced = bundle, reduced
        self.exact = open_backend("openvino-fp32", bundle.encoder, threads=threads)
        self._tried: set[bytes] = set()
        self._errors: list[Floats] = []

    @property
    def finished(self) -> bool:
        return len(self._tried) >= ROWS_TO_TRY

    @property
    def passed(self) -> bool:
        errors = np.vstack(self._errors)
        return bool(errors.mean() <= MEAN_TOLERANCE and np.quantile(errors, 0.999) <= TAIL_TOLERANCE)

    def take(self, ids: Sequence[Ints]) -> dict[int, Floats]:
        """Try as many new texts as are still needed, and give the fp32 embeddings of those rows."""
        rows = []
        for row, tokens in enumerate(ids):
            if len(tokens) and not self.finished and tokens.tobytes() not in self._tried:
                self._tried.add(tokens.tobytes())
                rows.append(row)
        exact, found = (embed(backend, [ids[row] for row in rows]) for backend in (self.exact, self.reduced))
        self._errors.append(_errors(self._bundle, found, exact))
        return dict(zip(rows, exact, strict=True))


def settle_precision(bundle: Bundle, ids: Sequence[Ints]) -> Bundle:
    """Record whether the bundle allows bf16, if this processor and these reports can tell."""
    allowed = None
    if has_openvino() and (backend := open_backend("openvino", bundle.encoder)).precision == "bf16":
        trial = PrecisionTrial(bundle, backend)
        trial.take(ids)
        allowed = trial.passed if trial.finished else None
    return with_bf16(bundle, allowed)


def with_bf16(bundle: Bundle, allowed: bool | None) -> Bundle:
    return replace(bundle, probes=bundle.probes.model_copy(update={"allows_bf16": allowed}))


def check_probes(bundle: Bundle, reader: TextReader, backend: Backend) -> float:
    """The largest difference in any probe's probabilities. Raises if the backend is out of tolerance."""
    if backend.precision == "bf16" and bundle.probes.allows_bf16 is False:
        raise BackendUnavailable("this bundle needs fp32, as bf16 moved its probabilities too far in training")
    try:
        found = embed(backend, reader.tokenize(bundle.probes.texts).ids)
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
        each = zip(bundle.calibrations.values(), bundle.schema.spans.values(), strict=True)
        return np.hstack([own.limited(own.map.apply(z[:, span].copy())) for own, span in each])

    return np.abs(probabilities(embeddings) - probabilities(exact))
