"""From narratives to logits: tokenizer, encoder and head."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.backend import Backend, embed
from calibrant_models.encoders.choice import open_backend
from calibrant_models.encoders.text import TextReader
from calibrant_models.overlap import in_steps
from calibrant_models.probes import check_probes
from calibrant_models.progress import Progress
from calibrant_models.status import Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoded:
    """Rows whose status is not OK hold values that mean nothing."""

    embeddings: Floats
    logits: Floats
    status: Ints
    truncated: Bools

    @property
    def ok(self) -> Bools:
        return np.asarray(self.status == Status.OK)


class Network:
    """Safe to call from several threads, which is how tokenizing overlaps encoding."""

    def __init__(self, bundle: Bundle, backend: str | Backend = "auto") -> None:
        """`backend` is a name, or one that is already open on the same encoder."""
        self._bundle = bundle
        self.reader = TextReader(bundle.encoder.tokenizer_json, bundle.schema.text)
        if isinstance(backend, str):
            backend = open_backend(backend, bundle.encoder, self._check)
        else:
            self._check(backend)
        self.backend = backend
        log.info("Scoring with %s", self.backend.name)

    def check(self) -> float:
        """Score the bundle's probes again, and give the largest error."""
        return self._check(self.backend)

    def encode(self, texts: Sequence[str | None]) -> Encoded:
        tokens = self.reader.read(texts)
        embeddings = embed(self.backend, tokens.ids)
        return Encoded(embeddings, self._bundle.head.logits(embeddings), tokens.status, tokens.truncated)

    def encode_all(self, texts: Sequence[str | None], progress: Progress) -> Encoded:
        parts = in_steps(self.encode, texts, progress)
        return Encoded(**{field: np.concatenate([vars(part)[field] for part in parts]) for field in vars(parts[0])})

    def _check(self, backend: Backend) -> float:
        return check_probes(self._bundle, self.reader, backend)
