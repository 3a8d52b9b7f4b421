"""Writing an ONNX graph straight from weights. Its inputs are `ids` and `mask`, and its output is `embedding`."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibrant_kernels.arrays import Floats

OPSET = 17  # the first with LayerNormalization


class Graph:
    """With `half`, weights and activations are FP16."""

    def __init__(self, tensors: dict[str, Floats], epsilon: float, half: bool) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._tensors, self._epsilon, self._half = tensors, epsilon, half
        self.type = TensorProto.FLOAT16 if half else TensorProto.FLOAT

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name=name, **attributes))
        return name

    def real(self, value: Any) -> str:
        return self._constant(np.asarray(value, np.float16 if self._half else np.float32))

    def ints(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def float32(self, x: str) -> str:
        return self.op("Cast", x, to=TensorProto.FLOAT) if self._half else x

    def dense(self, x: str, name: str) -> str:
        product = self.op("MatMul", x, self.real(self._tensors[f"{name}.weight"].T))
        return self.op("Add", product, self.real(self._tensors[f"{name}.bias"]))

    def norm(self, x: str, name: str) -> str:
        """Always in float32, as its sums of squares come close to the largest FP16 number."""
        scale, shift = (
            self._constant(self._tensors[f"{name}.{part}"].astype(np.float32)) for part in ("weight", "bias")
        )
        normed = self.op("LayerNormalization", self.float32(x), scale, shift, axis=-1, epsilon=self._epsilon)
        return self.op("Cast", normed, to=self.type) if self._half else normed

    def model(self, result: str, shape: list[str | int], rows: str | int = "batch") -> onnx.ModelProto:
        nodes = [*self._nodes, helper.make_node("Identity", [result], ["embedding"])]
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT32, [rows, "tokens"]) for name in ("ids", "mask")]
        output = helper.make_tensor_value_info("embedding", TensorProto.FLOAT, shape)
        body = helper.make_graph(nodes, "encoder", inputs, [output], self._constants)
        return helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)

    def _constant(self, array: Any) -> str:
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return str(self._constants[-1].name)
