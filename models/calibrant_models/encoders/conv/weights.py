"""A few residual convolutions over a table of word vectors, then pooling and one dense layer.

Texts lie end to end in packs of one size, so nothing is padded and a runtime meets a single shape. The input of each
convolution is zero between texts, for as far as it reaches, so no text is affected by its neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.tokens import pack, pooled_layer
from calibrant_models.encoders.encoder import Backend, Encoder, Limits, Profile, Shape

LEAST_PACK = 2048  # tokens
EPSILON = 1e-5


@dataclass(frozen=True)
class Architecture:
    width: int
    dilations: Sequence[int]
    hidden_size: int
    max_position_embeddings: int  # the longest text, as for the encoder whose words it began with
    kind: Literal["conv"] = "conv"


class Conv(Encoder):
    """Its network gives a vector for each token. `words` is stored in FP16, as it is nearly all of the size."""

    architecture: Architecture

    def embed(self, ids: Sequence[Ints], backend: Backend) -> Floats:
        lengths, size = np.fromiter(map(len, ids), np.int64), self.profiles(backend.limits)[0].most[1]
        packs, masks, starts, firsts = pack(np.concatenate(ids), lengths, size, max(self.architecture.dilations))
        weight, bias = self.tensors["dense.weight"], self.tensors["dense.bias"]

        def pooled(at: int, vectors: Floats) -> Floats:
            texts = slice(firsts[at], firsts[at + 1])
            return pooled_layer(vectors, starts[texts], lengths[texts], weight, bias)

        return np.vstack(backend.run(list(zip(packs[:, None], masks[:, None], strict=True)), pooled))

    def graph(self, *, half: bool = False) -> Any:
        from calibrant_models.encoders.conv.graph import build_graph

        return build_graph(self, half=half)

    def in_torch(self, device: str, *, half: bool) -> Callable[[Ints, Ints], Any]:
        from calibrant_models.encoders.conv.in_torch import serving_network

        return serving_network(self, device, half=half)

    def profiles(self, limits: Limits) -> list[Profile]:
        shape = (1, max(limits.tokens, LEAST_PACK, self.architecture.max_position_embeddings))
        return [Profile(shape, shape, shape)]

    def output_shape(self, batch: Shape) -> Shape:
        return batch[1], self.architecture.width
