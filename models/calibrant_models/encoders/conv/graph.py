"""The convolutions as an ONNX graph, from one pack to its tokens' vectors."""

import onnx

from calibrant_models.encoders.conv.weights import EPSILON, Conv
from calibrant_models.encoders.graph import Graph


def build_graph(encoder: Conv, *, half: bool = False) -> onnx.ModelProto:
    graph, tensors, width = Graph(encoder.tensors, EPSILON, half), encoder.tensors, encoder.architecture.width
    x = graph.op("Gather", graph.real(tensors["words"]), "ids")
    mask = graph.op("Cast", graph.op("Unsqueeze", "mask", graph.ints(2)), to=graph.type)
    for block, reach in enumerate(encoder.architecture.dilations):
        h = graph.op("Transpose", graph.op("Mul", graph.norm(x, f"blocks.{block}.norm"), mask), perm=[0, 2, 1])
        weight = graph.real(tensors[f"blocks.{block}.conv.weight"].reshape(width, 3, width).transpose(0, 2, 1))
        bias = graph.real(tensors[f"blocks.{block}.conv.bias"])
        mixed = graph.op("Relu", graph.op("Conv", h, weight, bias, dilations=[reach], pads=[reach, reach]))
        x = graph.op("Add", x, graph.op("Transpose", mixed, perm=[0, 2, 1]))
    vectors = graph.op("Reshape", graph.float32(graph.norm(x, "norm")), graph.ints(-1, width))
    return graph.model(vectors, ["tokens", width], rows=1)
