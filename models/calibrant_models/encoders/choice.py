"""Opening a backend by name."""

import ctypes
import importlib.util
import logging
from collections.abc import Callable
from typing import Literal

from calibrant_models.encoders.backend import Backend, BackendUnavailable
from calibrant_models.encoders.weights import EncoderWeights
from calibrant_models.errors import UserError
from calibrant_models.extras import require_extra

log = logging.getLogger(__name__)
BackendName = Literal["auto", "tensorrt", "torch-cuda", "openvino", "openvino-fp32", "torch-cpu", "torch"]
CONCRETE: tuple[BackendName, ...] = ("tensorrt", "torch-cuda", "openvino", "openvino-fp32", "torch-cpu")
ON_CPU = ("openvino", "openvino-fp32")


def open_backend(name: str, weights: EncoderWeights, check: Callable[[Backend], object] | None = None) -> Backend:
    """`auto` takes the fastest backend that opens and passes the check, and `openvino` the fastest precision."""
    *preferred, last = _by_preference() if name == "auto" else ON_CPU if name == "openvino" else [name]
    for candidate in preferred:
        try:
            return _checked(candidate, weights, check)
        except UserError as error:
            log.warning("Passing over the %s backend: %s", candidate, error)
    return _checked(last, weights, check)


def _by_preference() -> list[str]:
    installed = {"tensorrt": "tensorrt", "torch-cuda": "torch"} if _has_cuda_driver() else {}
    on_gpu = [name for name, module in installed.items() if importlib.util.find_spec(module)]
    return [*on_gpu, *ON_CPU]


def _has_cuda_driver() -> bool:
    """Asked first because importing torch only to learn that there is no GPU takes seconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _checked(name: str, weights: EncoderWeights, check: Callable[[Backend], object] | None) -> Backend:
    try:
        backend = _open(name, weights)
    except BackendUnavailable as error:
        raise UserError(f"The {name} backend cannot run here: {error}. Choose another, or auto.") from None
    if check:
        check(backend)
    return backend


def _open(name: str, weights: EncoderWeights) -> Backend:
    if name in ON_CPU:
        from calibrant_models.encoders.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(weights, fp32=name.endswith("fp32"))
    if name in ("torch", "torch-cuda", "torch-cpu"):
        require_extra("train", f"The {name} backend")
        from calibrant_models.encoders.torch_backend import TorchBackend

        return TorchBackend(weights, cuda=name == "torch-cuda" or (name == "torch" and _has_cuda_driver()))
    if name == "tensorrt":
        require_extra("tensorrt", "The tensorrt backend")
        from calibrant_models.encoders.tensorrt_backend import TensorRtBackend

        return TensorRtBackend(weights)
    raise UserError(f"There is no backend {name!r}. Use auto, torch, {', '.join(CONCRETE)}.")
