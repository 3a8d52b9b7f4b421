"""Opening a backend by name."""

import ctypes
import importlib.util
import logging
from collections.abc import Callable
from typing import Literal

from calibrant_models.encoders.encoder import Backend, BackendUnavailable, Encoder
from calibrant_models.errors import UserError, require_extra

log = logging.getLogger(__name__)
BackendName = Literal["auto", "tensorrt", "torch-cuda", "openvino", "openvino-fp32", "torch-cpu", "torch"]
Check = Callable[[Backend], object]
CONCRETE: tuple[BackendName, ...] = ("tensorrt", "torch-cuda", "openvino", "openvino-fp32", "torch-cpu")
RUNTIME_FAILURES = (RuntimeError, MemoryError, FloatingPointError)  # a failed allocation, or an overflow in FP16
ON_CPU = ("openvino", "openvino-fp32")


def open_backend(name: str, encoder: Encoder, check: Check | None = None, threads: int | None = None) -> Backend:
    """`auto` takes the fastest backend that opens and passes the check, and `openvino` the fastest precision."""
    *preferred, last = _by_preference() if name == "auto" else ON_CPU if name == "openvino" else [name]
    for candidate in preferred:
        try:
            return _checked(candidate, encoder, check, threads)
        except Exception as error:  # TensorRT raises even TypeError when it cannot set up CUDA
            log.warning("Passing over the %s backend: %s", candidate, error)
    return _checked(last, encoder, check, threads)


def successor(failed: Backend, check: Check | None = None, threads: int | None = None) -> Backend | None:
    """What `auto` goes on with when a GPU backend fails in mid-run."""
    return (
        open_backend("openvino" if has_openvino() else "torch-cpu", failed.encoder, check, threads)
        if failed.precision == "FP16"
        else None
    )


def _by_preference() -> list[str]:
    installed = {"tensorrt": "tensorrt", "torch-cuda": "torch"} if _has_cuda_driver() else {}
    on_gpu = [name for name, module in installed.items() if importlib.util.find_spec(module)]
    return [*on_gpu, *(ON_CPU if has_openvino() else ["torch-cpu"])]


def has_openvino() -> bool:
    """A bare GPU machine may have only torch."""
    return importlib.util.find_spec("openvino") is not None


def _has_cuda_driver() -> bool:
    """Asked first because importing torch only to learn that there is no GPU takes seconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _checked(name: str, encoder: Encoder, check: Check | None, threads: int | None) -> Backend:
    try:
        backend = _open(name, encoder, threads)
    except BackendUnavailable as error:
        raise UserError(f"The {name} backend cannot run here: {error}. Choose another, or auto.") from None
    if check:
        check(backend)
    return backend


def _open(name: str, encoder: Encoder, threads: int | None) -> Backend:
    if name in ON_CPU:
        if not has_openvino():
            raise BackendUnavailable("OpenVINO is not installed")
        from calibrant_models.encoders.runtimes.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(encoder, fp32=name.endswith("fp32"), threads=threads)
    if name in ("torch", "torch-cuda", "torch-cpu"):
        require_extra("train", f"The {name} backend", "torch")
        from calibrant_models.encoders.runtimes.torch_backend import TorchBackend

        return TorchBackend(
            encoder, cuda=name == "torch-cuda" or (name == "torch" and _has_cuda_driver()), threads=threads
        )
    if name == "tensorrt":
        require_extra("tensorrt", "The tensorrt backend")
        from calibrant_models.encoders.runtimes.tensorrt_backend import TensorRtBackend

        return TensorRtBackend(encoder)
    raise UserError(f"There is no backend {name!r}. Use auto, torch, {', '.join(CONCRETE)}.")
