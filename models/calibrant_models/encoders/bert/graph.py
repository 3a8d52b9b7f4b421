"""The encoder as an ONNX graph, written straight from its weights.

Inputs are `ids` and `mask` (int32, batch × tokens); the output is `embedding` (float32, batch × hidden).
"""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibrant_models.encoders.bert.weights import POSITIONS, TOKEN_TYPES, WORDS, Bert

OPSET = 17  # the first with LayerNormalization, without which sums of squares overflow FP16
MASKED = -1e4  # far enough to vanish in a softmax, and finite in FP16


def build_graph(weights: Bert, *, half: bool = False) -> onnx.ModelProto:
    """With `half`, weights and activations are FP16 and only the pooling is float32."""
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
    mask = graph.op("Cast", "mask", to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)
    bias = graph.op("Mul", graph.op("Sub", graph.real(1), mask), graph.real(MASKED))
    bias = graph.op("Unsqueeze", bias, graph.ints(1, 2))
    for layer in range(weights.architecture.num_hidden_layers):
        x = graph.attention(x, bias, f"encoder.layer.{layer}.attention")
        x = graph.feed_forward(x, f"encoder.layer.{layer}")
    share = graph.op("Unsqueeze", graph.op("Cast", "mask", to=TensorProto.FLOAT), graph.ints(2))
    weighted = graph.op("Mul", graph.op("Cast", x, to=TensorProto.FLOAT), share)
    total, count = (graph.op("ReduceSum", part, graph.ints(1), keepdims=0) for part in (weighted, share))
    graph.nodes.append(helper.make_node("Div", [total, count], ["embedding"]))
    inputs = [helper.make_tensor_value_info(n, TensorProto.INT32, ["batch", "tokens"]) for n in ("ids", "mask")]
    shape: list[str | int] = ["batch", weights.architecture.hidden_size]
    output = helper.make_tensor_value_info("embedding", TensorProto.FLOAT, shape)
    body = helper.make_graph(graph.nodes, "encoder", inputs, [output], graph.constants)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)


class _Graph:
    def __init__(self, weights: Bert, half: bool) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._tensors, self._architecture = weights.tensors, weights.architecture
        self._dtype = np.float16 if half else np.float32

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name=name, **attributes))
        return name

    def real(self, value: Any) -> str:
        return self._constant(np.asarray(value, self._dtype))

    def ints(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)

    def dense(self, x: str, name: str) -> str:
        product = self.op("MatMul", x, self.real(self._tensors[f"{name}.weight"].T))
        return self.op("Add", product, self.real(self._tensors[f"{name}.bias"]))

    def norm(self, x: str, name: str) -> str:
        scale, shift = (self.real(self._tensors[f"{name}.{part}"]) for part in ("weight", "bias"))
        return self.op("LayerNormalization", x, scale, shift, axis=-1, epsilon=self._architecture.layer_norm_eps)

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
