"""The FP16 graph, run on the CPU with every intermediate value rounded to FP16."""

import numpy as np
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scipy.special import erf

from calibrant_models.encoders.encoder import Limits


class MatMul(OpRun):
    """Accumulates in float32, as tensor cores do."""

    def _run(self, a, b):
        return ((a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype),)


class Conv(OpRun):
    """Of one dimension, and likewise."""

    def _run(self, x, weight, bias, dilations, pads, **_):
        wide = (torch.tensor(each.astype(np.float32)) for each in (x, weight, bias))
        return (torch.conv1d(*wide, padding=pads[0], dilation=dilations[0]).numpy().astype(x.dtype),)


class Erf(OpRun):
    def _run(self, x):
        return (erf(x.astype(np.float32)).astype(x.dtype),)


class HalfOnCpu:
    name, precision, limits = "the graph", "FP16", Limits(1024, 64, 8)

    def __init__(self, weights):
        self.encoder = weights
        self._graph = ReferenceEvaluator(weights.graph(half=True), new_ops=[MatMul, Conv, Erf])

    def run(self, batches, reduce):
        return [
            reduce(at, self._graph.run(None, {"ids": ids, "mask": mask})[0]) for at, (ids, mask) in enumerate(batches)
        ]
