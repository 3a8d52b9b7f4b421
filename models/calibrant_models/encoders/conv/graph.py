"""The convolutions as an ONNX graph, from one pack to its tokens' vectors."""

import onnx

from calibrant_models.encoders.conv.weights import EPSILON, Conv
from calibrant_models.encoders.graph import Graph

END = 2**31 - 1


def build_graph(encoder: Conv, *, half: bool = False) -> onnx.ModelProto:
    graph, tensors = Graph(encoder.tensors, EPSILON, half), encoder.tensors
    x = graph.op("Gather", graph.real(tensors["words"]), graph.op("Reshape", "ids", graph.ints(-1)))
    mask = graph.op("Cast", graph.op("Reshape", "mask", graph.ints(-1, 1)), to=graph.type)
    for block, reach in enumerate(encoder.architecture.dilations):
        h = graph.op("Mul", graph.norm(x, f"blocks.{block}.norm"), mask)
        padded = graph.op("Pad", h, graph.ints(reach, 0, reach, 0))
        before, after = (
            graph.op("Slice", padded, graph.ints(start), graph.ints(end), graph.ints(0))
            for start, end in ((0, -2 * reach), (2 * reach, END))
        )
        mixed = graph.dense(graph.op("Concat", before, h, after, axis=1), f"blocks.{block}.conv")
        x = graph.op("Add", x, graph.op("Relu", mixed))
    return graph.model(graph.float32(graph.norm(x, "norm")), ["tokens", encoder.architecture.width], rows=1)
