"""The GPU backend: a TensorRT FP16 engine, fed from pinned memory on two streams in turn."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.encoder import BackendUnavailable, Batch, Encoder, Reduce
from calibrant_models.encoders.runtimes.tensorrt_engine import LIMITS, cached_engine

LANES = 2  # while the GPU works on one's batch, the other's is copied in or out


class TensorRtBackend:
    precision = "FP16"
    limits = LIMITS

    def __init__(self, encoder: Encoder) -> None:
        try:
            import tensorrt as trt

            device = _call(cudart.cudaGetDeviceProperties, _call(cudart.cudaGetDevice))
        except (ImportError, RuntimeError) as error:
            raise BackendUnavailable(str(error)) from None
        card = bytes(device.name).partition(b"\0")[0].decode()
        self.name, self.encoder = f"tensorrt (FP16, {card})", encoder
        # The logger and the runtime must outlive the engine.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        plan = cached_engine(trt, self._logger, encoder, f"{card} sm_{device.major}{device.minor}")
        if (engine := self._runtime.deserialize_cuda_engine(plan)) is None:
            raise BackendUnavailable("TensorRT could not load the engine, and has logged why")
        self._lanes = [_Lane(trt, engine, encoder) for _ in range(LANES)]
        self._lock = threading.Lock()

    def run(self, batches: Sequence[Batch], reduce: Reduce) -> list[Floats]:
        """Waiting for the GPU releases the GIL, so another thread tokenizes meanwhile."""
        results = []
        with self._lock:
            for at in range(len(batches) + LANES):
                lane = self._lanes[at % LANES]
                if at >= LANES:
                    results.append(reduce(at - LANES, lane.collect()))
                if at < len(batches):
                    lane.launch(*batches[at])
        return results


class _Lane:
    """A stream, with an execution context and buffers of its own."""

    def __init__(self, trt: Any, engine: Any, encoder: Encoder) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        self._profiles, self._profile = encoder.profiles(LIMITS), 0
        self._stream = _call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking)
        resources.callback(cudart.cudaStreamDestroy, self._stream)
        self._context = engine.create_execution_context()
        if self._context is None:
            raise BackendUnavailable("the GPU has too little free memory")
        tokens, self._shape = max(LIMITS.tokens, self._profiles[-1].most[1]), (0, 0)
        self._output_shape = encoder.output_shape
        outputs = max(math.prod(encoder.output_shape(profile.most)) for profile in self._profiles)
        self._host: dict[str, Any] = {}
        self._device: dict[str, int] = {}
        for name, size in {"ids": tokens, "mask": tokens, "embedding": outputs}.items():
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            pinned = _call(cudart.cudaMallocHost, size * dtype.itemsize)
            resources.callback(cudart.cudaFreeHost, pinned)
            self._host[name] = np.frombuffer((ctypes.c_byte * (size * dtype.itemsize)).from_address(pinned), dtype)
            self._device[name] = _call(cudart.cudaMalloc, size * dtype.itemsize)
            resources.callback(cudart.cudaFree, self._device[name])

    def launch(self, ids: Ints, mask: Ints) -> None:
        context, stream, kind = self._context, self._stream, cudart.cudaMemcpyKind
        _call(cudart.cudaStreamSynchronize, stream)  # it is idle already, unless an earlier run failed midway
        profile = next(at for at, each in enumerate(self._profiles) if ids.shape[1] <= each.most[1])
        if profile != self._profile:
            _require(context.set_optimization_profile_async(profile, int(stream)), "change profile")
            self._profile = profile
        for name, array in (("ids", ids), ("mask", mask)):
            staged = self._host[name][: array.size]
            staged[:] = array.ravel()
            _require(context.set_input_shape(name, array.shape), f"take the shape {array.shape}")
            _call(
                cudart.cudaMemcpyAsync,
                self._device[name],
                staged.ctypes.data,
                staged.nbytes,
                kind.cudaMemcpyHostToDevice,
                stream,
            )
        for name, address in self._device.items():
            _require(context.set_tensor_address(name, address), f"bind {name}")
        _require(context.execute_async_v3(int(stream)), "run the engine")
        self._shape = self._output_shape((len(ids), ids.shape[1]))
        out = self._output()
        _call(
            cudart.cudaMemcpyAsync,
            out.ctypes.data,
            self._device["embedding"],
            out.nbytes,
            kind.cudaMemcpyDeviceToHost,
            stream,
        )

    def collect(self) -> Floats:
        _call(cudart.cudaStreamSynchronize, self._stream)
        return self._output()

    def _output(self) -> Floats:
        return np.asarray(self._host["embedding"][: math.prod(self._shape)].reshape(self._shape))


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


def _require(succeeded: bool, step: str) -> None:
    if not succeeded:
        raise RuntimeError(f"TensorRT could not {step}")
