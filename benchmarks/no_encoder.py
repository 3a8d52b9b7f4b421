"""Scoring with stored logits in place of the encoder, to time everything else."""

import numpy as np

from calibrant_models.bundle import load_bundle
from calibrant_models.scoring.model import Model
from calibrant_models.scoring.network import Encoded

PRELUDE = "import benchmarks.no_encoder as n, calibrant_models.scoring.model as s; s.Network = n.TokenizerOnly"


class StoredLogits:
    def __init__(self, bundle):
        self._logits = bundle.held_out.logits.astype(np.float32)

    def encode(self, texts):
        rows = len(texts)
        logits = self._logits[np.arange(rows) % len(self._logits)]
        return Encoded(None, logits, np.zeros(rows, np.int8), np.zeros(rows, bool))


class TokenizerOnly(StoredLogits):
    def __init__(self, bundle, *_):
        super().__init__(bundle)
        self._reader = bundle.reader()

    def encode(self, texts):
        self._reader.read(texts)
        return super().encode(texts)


def model_without_encoder(path):
    bundle = load_bundle(path)
    return Model(bundle, StoredLogits(bundle))
