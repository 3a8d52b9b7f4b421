"""Scoring with stored logits in place of the tokenizer and encoder, to time everything else."""

import numpy as np

from calibrant_models.bundle import load_bundle
from calibrant_models.network import Encoded
from calibrant_models.scoring import Model

PRELUDE = "import benchmarks.no_encoder as n, calibrant_stream.scorer.serving as s; s.Network = n.StoredLogits"


class StoredLogits:
    def __init__(self, bundle, backend=None):
        self._logits = bundle.held_out.logits.astype(np.float32)

    def encode(self, texts):
        rows = len(texts)
        return Encoded(
            None, self._logits[np.arange(rows) % len(self._logits)], np.zeros(rows, np.int8), np.zeros(rows, bool)
        )


def model_without_encoder(path):
    bundle = load_bundle(path)
    return Model(bundle, StoredLogits(bundle))
