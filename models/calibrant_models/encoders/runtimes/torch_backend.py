"""The torch backend: FP16 on CUDA, and the float32 reference on the CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from calibrant_kernels.arrays import Floats
from calibrant_models.encoders.encoder import BackendUnavailable, Batch, Encoder, Limits, Reduce
from calibrant_models.encoders.runtimes.forks import after_fork


class TorchBackend:
    def __init__(self, encoder: Encoder, *, cuda: bool, threads: int | None = None) -> None:
        if cuda and not torch.cuda.is_available():
            raise BackendUnavailable("torch finds no CUDA device")
        self.precision = "FP16" if cuda else "fp32"
        self.name = f"torch ({self.precision}, {torch.cuda.get_device_name() if cuda else 'CPU'})"
        self.encoder, self.limits = encoder, Limits(32_768 if cuda else 1024, 1024, 8)
        self._network = encoder.in_torch("cuda" if cuda else "cpu", half=cuda)
        self._start_thread(threads)
        after_fork(self._after_fork)

    def run(self, batches: Sequence[Batch], reduce: Reduce) -> list[Floats]:
        return self._thread.submit(self._run, batches, reduce).result()

    def _run(self, batches: Sequence[Batch], reduce: Reduce) -> list[Floats]:
        with torch.inference_mode():
            results = [self._network(ids, mask) for ids, mask in batches]
            return [reduce(at, result.cpu().numpy()) for at, result in enumerate(results)]

    def _start_thread(self, threads: int | None) -> None:
        """One that lasts: a thread that has used MKL takes a lock as it ends, and a fork just then would keep it."""
        self._thread = ThreadPoolExecutor(1, "encoder", lambda: torch.set_num_threads(threads) if threads else None)

    def _after_fork(self) -> None:
        self._start_thread(1)  # OpenMP would wait for its parent's threads
