"""A transformer as an ONNX graph, from a padded batch to its embeddings."""

import math

import onnx
from onnx import TensorProto

from calibrant_models.encoders.bert.weights import POSITIONS, TOKEN_TYPES, WORDS, Bert
from calibrant_models.encoders.graph import Graph

MASKED = -1e4  # far enough to vanish in a softmax, and finite in FP16


def build_graph(weights: Bert, *, half: bool = False) -> onnx.ModelProto:
    graph = _Graph(weights, half)
    tensors = weights.tensors
    tokens = graph.op("Shape", "ids", start=1)
    positions = graph.real(tensors[POSITIONS] + tensors[TOKEN_TYPES])
    x = graph.op(
        "Add",
        graph.op("Gather", graph.real(tensors[WORDS]), "ids"),
        graph.op("Slice", positions, graph.ints(0), tokens, graph.ints(0)),
    )
    x = graph.norm(x, "embeddings.LayerNorm")
    mask = graph.op("Cast", "mask", to=graph.type)
    bias = graph.op("Mul", graph.op("Sub", graph.real(1), mask), graph.real(MASKED))
    bias = graph.op("Unsqueeze", bias, graph.ints(1, 2))
    for layer in range(weights.architecture.num_hidden_layers):
        x = graph.attention(x, bias, f"encoder.layer.{layer}.attention")
        x = graph.feed_forward(x, f"encoder.layer.{layer}")
    share = graph.op("Unsqueeze", graph.op("Cast", "mask", to=TensorProto.FLOAT), graph.ints(2))
    weighted = graph.op("Mul", graph.float32(x), share)
    total, count = (graph.op("ReduceSum", part, graph.ints(1), keepdims=0) for part in (weighted, share))
    return graph.model(graph.op("Div", total, count), ["batch", weights.architecture.hidden_size])


class _Graph(Graph):
    def __init__(self, weights: Bert, half: bool) -> None:
        super().__init__(weights.tensors, weights.architecture.layer_norm_eps, half)
        self._architecture = weights.architecture

    def attention(self, x: str, bias: str, name: str) -> str:
        heads, hidden = self._architecture.num_attention_heads, self._architecture.hidden_size

        def by_head(projected: str) -> str:
            split = self.op("Reshape", projected, self.ints(0, 0, heads, hidden // heads))
            return self.op("Transpose", split, perm=[0, 2, 1, 3])

        query, key, value = (self.dense(x, f"{name}.self.{part}") for part in ("query", "key", "value"))
        # Scaled before the product, which keeps that small in FP16.
        query = self.op("Mul", query, self.real(1 / math.sqrt(hidden // heads)))
        # As a transposition of its own, OpenVINO folds this into the product. Merged with the other, it copies.
        key = self.op("Transpose", by_head(key), perm=[0, 1, 3, 2])
        scores = self.op("Add", self.op("MatMul", by_head(query), key), bias)
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=-1), by_head(value))
        joined = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), self.ints(0, 0, hidden))
        return self._residual(x, joined, name)

    def feed_forward(self, x: str, name: str) -> str:
        h = self.dense(x, f"{name}.intermediate.dense")
        gate = self.op("Add", self.op("Erf", self.op("Div", h, self.real(math.sqrt(2)))), self.real(1))
        return self._residual(x, self.op("Mul", self.op("Mul", h, gate), self.real(0.5)), name)

    def _residual(self, x: str, update: str, name: str) -> str:
        total = self.op("Add", self.dense(update, f"{name}.output.dense"), x)
        return self.norm(total, f"{name}.output.LayerNorm")
