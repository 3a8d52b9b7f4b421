"""What can be checked without a GPU: the FP16 graph, the engine's build, and the calls that would run it."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import onnx
import pytest

from calibrant_models.encoders.bert.weights import by_length, load_pretrained
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes import tensorrt_engine
from calibrant_models.encoders.runtimes.choice import open_backend
from calibrant_models.encoders.runtimes.tensorrt_engine import LIMITS, cached_engine
from calibrant_models.probes import check_probes
from calibrant_models.schema import DEFAULT_ENCODER
from tests.support.half import HalfOnCpu

trt = pytest.importorskip("tensorrt_rtx_bindings", reason="its wheels are for x86-64 Linux")
cudart = pytest.importorskip("cuda.bindings.runtime")


def test_the_graph_is_fp16_but_for_its_norms_and_its_output(either_model):
    graph = onnx.shape_inference.infer_shapes(either_model.bundle.encoder.graph(half=True), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    heavy = [node for node in graph.node if node.op_type in ("MatMul", "Conv", "Softmax")]
    assert {types[node.output[0]] for node in heavy} == {onnx.TensorProto.FLOAT16}
    norms = [node.input[0] for node in graph.node if node.op_type == "LayerNormalization"]
    assert norms and {types[name] for name in [*norms, "embedding"]} == {onnx.TensorProto.FLOAT}


def test_fp16_arithmetic_passes_the_probes(either_model):
    model = either_model
    assert 0 < check_probes(model.bundle, model.network.reader, HalfOnCpu(model.bundle.encoder)) < 0.01


def test_the_default_encoder_builds_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    weights, logger = load_pretrained(DEFAULT_ENCODER), trt.Logger(trt.Logger.ERROR)
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path))
    engine = cached_engine(trt, logger, weights, "a card")
    parameters = sum(tensor.size for tensor in weights.tensors.values())
    assert 1.9 * parameters < len(engine) < 3.5 * parameters  # two bytes a weight, not four
    monkeypatch.setattr(tensorrt_engine, "build_engine", lambda *_: b"built again")
    assert cached_engine(trt, logger, weights, "a card") == engine
    [path] = tmp_path.rglob("*.engine")
    path.write_bytes(path.read_bytes()[:-1])
    assert (
        cached_engine(trt, logger, weights, "a card")
        == cached_engine(trt, logger, weights, "another")
        == b"built again"
    )


@pytest.mark.parametrize("positions", [40, 128, 512, 514, 8192])
def test_every_batch_fits_a_profile(model, positions):
    encoder = model.bundle.encoder
    profiles = replace(encoder, architecture=replace(encoder.architecture, max_position_embeddings=positions)).profiles(
        LIMITS
    )
    lengths = np.minimum(np.random.default_rng(0).geometric(0.01, 30_000), positions)
    assert profiles[-1].most[1] == positions
    for rows in by_length(lengths, LIMITS.tokens, LIMITS.rows):
        [profile] = [p for p in profiles if p.least[1] <= lengths[rows].max() <= p.most[1]]
        assert len(rows) <= profile.most[0]


class SimulatedGpu:
    """Host memory, with work deferred until its stream is synchronised, so that a missing wait gives wrong numbers.

    Each CUDA call first goes to NVIDIA's own binding, which checks its arguments before it finds no driver.
    """

    def __init__(self, weights, monkeypatch):
        self.run, self.memory, self.queues = open_backend("torch-cpu", weights).run, [], {}
        self.profiles, self.output_shape = weights.profiles(LIMITS), weights.output_shape
        properties = cudart.cudaDeviceProp()
        properties.name = b"Simulated".ljust(256, b"\0")
        for name, action in {
            "cudaGetDevice": lambda: 0,
            "cudaGetDeviceProperties": lambda device: properties,
            "cudaStreamCreateWithFlags": self.stream,
            "cudaMalloc": self.allocate,
            "cudaMallocHost": self.allocate,
            "cudaMemcpyAsync": lambda to, source, size, kind, on: self.queues[int(on)].append(
                lambda: ctypes.memmove(to, source, size)
            ),
            "cudaStreamSynchronize": lambda on: [self.queues[int(on)].pop(0)() for _ in list(self.queues[int(on)])],
        }.items():
            monkeypatch.setattr(cudart, name, self.checked(getattr(cudart, name), action))
        engine = create_autospec(trt.ICudaEngine, instance=True, spec_set=True)
        engine.get_tensor_dtype.side_effect = lambda name: trt.float32 if name == "embedding" else trt.int32
        engine.create_execution_context.side_effect = self.context
        runtime = create_autospec(trt.Runtime, instance=True, spec_set=True)
        runtime.deserialize_cuda_engine.return_value = engine
        monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(**vars(trt) | {"Runtime": lambda logger: runtime}))

    def checked(self, real, action):
        def call(*arguments):
            assert real(*arguments)[0] != cudart.cudaError_t.cudaSuccess
            return cudart.cudaError_t.cudaSuccess, action(*arguments)

        return call

    def stream(self, flags):
        self.queues[len(self.queues) + 1] = []
        return cudart.cudaStream_t(len(self.queues))

    def allocate(self, size):
        self.memory.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self.memory[-1])

    def context(self):
        context, state = create_autospec(trt.IExecutionContext, instance=True, spec_set=True), {"profile": 0}

        def tensor(name, kind, shape):
            return np.ctypeslib.as_array(ctypes.cast(state[name], ctypes.POINTER(kind)), shape)

        def execute(stream):
            shape, profile = state["shape"], self.profiles[state["profile"]]

            def work():
                inputs = tuple(tensor(name, ctypes.c_int32, shape) for name in ("ids", "mask"))
                tensor("embedding", ctypes.c_float, self.output_shape(shape))[:] = self.run(
                    [inputs], lambda _, out: out
                )[0]

            self.queues[stream].append(work)
            return profile.least[1] <= shape[1] <= profile.most[1] and shape[0] <= profile.most[0]

        context.set_optimization_profile_async.side_effect = lambda at, stream: not state.update(profile=at)
        context.set_input_shape.side_effect = lambda name, shape: not state.update(shape=shape)
        context.set_tensor_address.side_effect = lambda name, address: not state.update({name: address})
        context.execute_async_v3.side_effect = execute
        return context


def test_buffers_streams_and_profiles_give_each_row_its_own_embedding(either_model, monkeypatch, tmp_path):
    if cudart.cudaGetDevice()[0] == cudart.cudaError_t.cudaSuccess:
        pytest.skip("the contract suite runs the real thing here")
    from calibrant_models.encoders.runtimes.tensorrt_backend import TensorRtBackend

    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path))
    weights, rng = either_model.bundle.encoder, np.random.default_rng(0)
    SimulatedGpu(weights, monkeypatch)
    backend, rows = TensorRtBackend(weights), [rng.integers(4, 99, n) for n in [*rng.integers(2, 513, 60), *[5] * 1500]]
    for some in (rows, rows[:1], []):
        np.testing.assert_allclose(embed(backend, some), embed(open_backend("openvino-fp32", weights), some), atol=1e-5)
    assert backend.name == "tensorrt (FP16, Simulated)"
