"""The `--fast` recipe: convolutions over a pretrained encoder's word embeddings.

A word's vector is its frozen embedding times a trained projection, so that words unseen in training keep a meaning,
plus a trained offset if it is common. For serving, both fold into one table.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.tokens import pack
from calibrant_models.encoders.bert.weights import Words
from calibrant_models.encoders.conv.in_torch import Convolutions
from calibrant_models.encoders.conv.weights import Architecture, Conv
from calibrant_models.training.augmentation.augmenter import Edits
from calibrant_models.training.finetune import Body, Schedule, as_array, trains_in_bf16

SCHEDULE = Schedule(
    "Training", epochs=10, least_steps=500, most_epochs=30, batch_rows=32, learning_rate=2e-3, keep_last=True
)
TAUGHT_EPOCHS = 14
EDITS = Edits(denied=0.36, affirmed=0.5, dropped=0.2)  # it knows no language to begin with, so it needs many
WIDTH, DILATIONS, HIDDEN_SIZE = 128, (1, 3, 9), 256
LEAST_COUNT = 3  # for a word to get an offset
DROPOUT_BY_ROWS = ((1000, 8000), (0.4, 0.1))  # a small table is soon learned by heart
PACK_STEP = 64  # torch compiles code for each size that it meets
ROWS_A_FOLD = 16_384


class ConvBody(Body):
    pretrained: torch.Tensor
    slots: torch.Tensor

    def __init__(self, words: Words, ids: Sequence[Ints]) -> None:
        super().__init__()
        self._architecture = Architecture(WIDTH, DILATIONS, HIDDEN_SIZE, words.positions)
        self._tokenizer_json, self.hidden_size = words.tokenizer_json, HIDDEN_SIZE
        self._dropout, self._bf16 = float(np.interp(len(ids), *DROPOUT_BY_ROWS)), trains_in_bf16()
        counts = np.bincount(np.concatenate(ids), minlength=len(words.vectors))
        common = counts >= LEAST_COUNT
        self.register_buffer("pretrained", functional.layer_norm(torch.tensor(words.vectors), words.vectors.shape[1:]))
        self.register_buffer("slots", torch.tensor(np.cumsum(common) * common))
        self.offsets = nn.Embedding(int(common.sum()) + 1, WIDTH, padding_idx=0)
        self.offsets.weight.data.zero_()
        self.projection = nn.Parameter(torch.tensor(_principal_axes(self.pretrained.numpy()[counts > 0], WIDTH)))
        self.convolutions, self.dense = Convolutions(self._architecture), nn.Linear(2 * WIDTH, HIDDEN_SIZE)

    def forward(self, ids: Sequence[Ints]) -> torch.Tensor:
        lengths, gap, device = np.array(list(map(len, ids))), max(DILATIONS), self.projection.device
        size = PACK_STEP * math.ceil((lengths + gap).sum() / PACK_STEP)
        [packed], [mask], _, _ = pack(np.concatenate(ids), lengths, size, gap)
        distinct, places = (torch.from_numpy(part).to(device) for part in np.unique(packed, return_inverse=True))
        x, real = functional.embedding(places, self._vectors(distinct)), torch.from_numpy(mask).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=self._bf16):
            vectors = self.convolutions(x, real.float())
        rows, offsets = real.nonzero()[:, 0], torch.from_numpy(np.cumsum(lengths) - lengths).to(device)
        pooled = torch.cat(
            [functional.embedding_bag(rows, vectors, offsets, mode=mode) for mode in ("mean", "max")], dim=1
        )
        return functional.relu(self.dense(functional.dropout(pooled, self._dropout, self.training)))

    def export(self) -> Conv:
        every = torch.arange(len(self.slots), device=self.slots.device)
        tensors = {name: as_array(each) for name, each in self.convolutions.state_dict().items()}
        tensors |= {f"dense.{name}": as_array(each) for name, each in self.dense.state_dict().items()}
        tensors["words"] = np.vstack([as_array(self._vectors(part).half()) for part in every.split(ROWS_A_FOLD)])  # type: ignore[no-untyped-call]
        return Conv(self._architecture, tensors, self._tokenizer_json)

    def _vectors(self, ids: torch.Tensor) -> torch.Tensor:
        vectors: torch.Tensor = self.pretrained[ids] @ self.projection + self.offsets(self.slots[ids])
        return vectors


def _principal_axes(vectors: Floats, count: int) -> Floats:
    """Scaled so that a projected vector has entries of about 1. Past the vectors' own width they are 0."""
    variances, axes = np.linalg.eigh(np.cov(vectors.T))
    axes = axes[:, ::-1][:, :count] / np.sqrt(variances[::-1][:count].mean())
    return np.pad(axes, ((0, 0), (0, count - axes.shape[1]))).astype(np.float32)
