"""From narratives to logits: tokenizer, encoder and head."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.encoder import Backend, embed
from calibrant_models.encoders.runtimes.choice import RUNTIME_FAILURES, open_backend, successor
from calibrant_models.encoders.runtimes.forks import after_fork
from calibrant_models.encoders.text.reader import NO_TOKENS
from calibrant_models.errors import UserError
from calibrant_models.probes import ROWS_TO_TRY, PrecisionTrial, check_probes
from calibrant_models.progress import Progress, in_steps
from calibrant_models.reports.status import Status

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

    @property
    def placeholders(self) -> Bools:
        return np.asarray(self.status == Status.PLACEHOLDER)


class Network:
    """Safe to call from several threads, which is how tokenizing overlaps encoding."""

    def __init__(self, bundle: Bundle, backend: str = "auto", threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise UserError(f"threads = {threads} must be 1 or more.")
        self._bundle, self.reader, self.choice, self.threads = bundle, bundle.reader(), backend, threads
        self._trial: PrecisionTrial | None = None
        self._lock = threading.Lock()
        self._use(open_backend(backend, bundle.encoder, self._check, threads))
        after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _use(self, backend: Backend) -> None:
        if backend.precision == "bf16" and self._bundle.probes.allows_bf16 is None:
            self._trial = PrecisionTrial(self._bundle, backend, self.threads)
            backend = self._trial.exact
        self.backend: Backend = backend
        log.info("Scoring with %s", self.backend.name)

    def check(self) -> float:
        """Score the bundle's probes again, and give the largest error."""
        return self._check(self.backend)

    def encode(self, texts: Sequence[str | None]) -> Encoded:
        tokens = self.reader.read(texts)
        embeddings = self.embed(tokens.ids)
        if extent := self._bundle.training.extent:
            tokens.status[(tokens.status == Status.OK) & ~extent.holds(embeddings)] = Status.UNFAMILIAR
        return Encoded(embeddings, self._bundle.head.logits(embeddings), tokens.status, tokens.truncated)

    def embed(self, ids: Sequence[Ints]) -> Floats:
        backend = self.backend
        try:
            return self._embed(ids)
        except RUNTIME_FAILURES as error:
            with self._lock:
                if self.backend is backend:  # or another thread has seen to it
                    if not (self.choice == "auto" and (other := successor(backend, self._check, self.threads))):
                        raise
                    log.warning("%s has failed: %s", backend.name, error)
                    self._use(other)
            return self._embed(ids)

    def _embed(self, ids: Sequence[Ints]) -> Floats:
        """While bf16 is on trial, every result is in fp32."""
        with self._lock:
            tried = self._trial.take(ids) if self._trial else {}
            if self._trial and self._trial.finished:
                self.backend, self._trial = self._trial.reduced if self._trial.passed else self._trial.exact, None
                log.info("Having tried bf16 on %d reports, scoring with %s", ROWS_TO_TRY, self.backend.name)
        embeddings = embed(self.backend, [NO_TOKENS if row in tried else each for row, each in enumerate(ids)])
        for row, exact in tried.items():
            embeddings[row] = exact
        return embeddings

    def encode_all(self, texts: Sequence[str | None], progress: Progress) -> Encoded:
        parts = in_steps(self.encode, texts, progress)
        return Encoded(**{field: np.concatenate([vars(part)[field] for part in parts]) for field in vars(parts[0])})

    def _check(self, backend: Backend) -> float:
        return check_probes(self._bundle, self.reader, backend)
