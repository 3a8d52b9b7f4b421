"""The CPU backend: OpenVINO, in bf16 where the processor has it."""

import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.encoders.graph import build_graph
from calibrant_models.encoders.weights import EncoderWeights

# Importing openvino sends a telemetry event unless this module is missing, when it takes its own stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402


def has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend:
    """One single-threaded stream a core: no core waits for another inside a batch."""

    token_budget = 384  # the activations of a batch stay in the core's own cache
    width_step = 16  # a vector register's floats
    max_rows = 64

    def __init__(self, weights: EncoderWeights, *, fp32: bool = False) -> None:
        self.precision = "bf16" if has_bf16() and not fp32 else "fp32"
        self.name = f"openvino ({self.precision})"
        self.architecture = weights.architecture
        cores = joblib.cpu_count()  # respects affinity and container quotas
        core = openvino.Core()
        self._model = core.compile_model(
            core.read_model(build_graph(weights).SerializeToString()),
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": self.precision.replace("fp", "f"),
                "NUM_STREAMS": cores,
                "INFERENCE_NUM_THREADS": cores,
                "ENABLE_HYPER_THREADING": True,
                "ENABLE_CPU_PINNING": False,
            },
        )
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(cores, "encoder")
        # The bindings set up C++ statics on first use, and two threads that race there deadlock on the GIL.
        self._infer((np.zeros((1, 2), np.int32), np.ones((1, 2), np.int32)))

    def run(self, batches: Sequence[tuple[Ints, Ints]]) -> list[Floats]:
        return list(self._pool.map(self._infer, batches))

    def _infer(self, batch: tuple[Ints, Ints]) -> Floats:
        if not hasattr(self._local, "request"):
            self._local.request = self._model.create_infer_request()
        return np.asarray(self._local.request.infer(list(batch))[0])
