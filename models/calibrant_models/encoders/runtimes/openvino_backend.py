"""The CPU backend: OpenVINO, in bf16 where the processor has it."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import joblib
import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_models.encoders.encoder import Batch, Encoder, Limits, Reduce
from calibrant_models.encoders.runtimes.forks import after_fork

# Importing openvino sends a telemetry event unless this module is missing, when it takes its own stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402


def new_core() -> Any:
    """A core whose CPU plugin was loaded by a thread that has since ended.

    The plugin gives the thread that loads it a signal stack, and unmaps that stack when it is freed, by whichever
    thread. The next signal to the first thread, such as SIGTERM after a swap, would crash it or overwrite other data.
    """
    core = openvino.Core()
    with ThreadPoolExecutor(1) as passing:
        passing.submit(core.get_versions, "CPU").result()
    return core


@cache
def has_bf16() -> bool:
    return "BF16" in new_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend:
    """One single-threaded stream a core: no core waits for another inside a batch."""

    def __init__(self, encoder: Encoder, *, fp32: bool = False, threads: int | None = None) -> None:
        self.precision = "bf16" if has_bf16() and not fp32 else "fp32"
        self.name = f"openvino ({self.precision})"
        self.encoder = encoder
        # A batch stays in the core's own cache, and its width fills whole vector registers.
        self.limits = Limits(384, 64, 16 if has_bf16() else 8)
        self._cores = threads or joblib.cpu_count()  # which respects affinity and container quotas
        self._model: Any = None
        self._lock = threading.Lock()
        self._compile()
        after_fork(self._after_fork)

    def run(self, batches: Sequence[Batch], reduce: Reduce) -> list[Floats]:
        with self._lock:
            if self._model is None:
                self._compile()
        return list(self._pool.map(lambda at: reduce(at, self._infer(batches[at])), range(len(batches))))

    def _compile(self) -> None:
        core, profiles = new_core(), self.encoder.profiles(self.limits)
        model = core.read_model(self.encoder.graph().SerializeToString())
        if (shape := profiles[0].least) == profiles[-1].most:
            model.reshape({name: list(shape) for name in ("ids", "mask")})
        self._model = core.compile_model(
            model,
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": self.precision.replace("fp", "f"),
                "NUM_STREAMS": self._cores,
                "INFERENCE_NUM_THREADS": self._cores,
                "ENABLE_HYPER_THREADING": True,
                "ENABLE_CPU_PINNING": False,
            },
        )
        self._local, self._pool = threading.local(), ThreadPoolExecutor(self._cores, "encoder")
        # The bindings set up C++ statics on first use, and two threads that race there deadlock on the GIL.
        self._infer((np.zeros(shape, np.int32), np.ones(shape, np.int32)))

    def _after_fork(self) -> None:
        """The parent's model is never freed here: that would wait for its threads, or hand them to the next model."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._model, self._local)))
        self._model, self._lock = None, threading.Lock()

    def _infer(self, batch: Batch) -> Floats:
        if not hasattr(self._local, "request"):
            self._local.request = self._model.create_infer_request()
        return np.asarray(self._local.request.infer(list(batch), share_outputs=True)[0])
