"""Building the FP16 engine. `trt` is the module tensorrt, or TensorRT-RTX's, which builds without a GPU."""

import hashlib
import logging
from typing import Any

import filelock

from calibrant_models.encoders.encoder import BackendUnavailable, Encoder, Limits
from calibrant_models.files import cache_folder, write_atomically

log = logging.getLogger(__name__)
GRAPH_VERSION = 3  # part of the key of cached engines
LIMITS = Limits(32_768, 1024, 8)  # tensor cores take FP16 in eights


def build_engine(trt: Any, logger: Any, encoder: Encoder) -> bytes:
    """Networks are strongly typed, so the engine is FP16 because the graph is."""
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(encoder.graph(half=True).SerializeToString()):
        raise BackendUnavailable("; ".join(str(parser.get_error(at)) for at in range(parser.num_errors)))
    config = builder.create_builder_config()
    for profile in encoder.profiles(LIMITS):
        shapes = builder.create_optimization_profile()
        for name in ("ids", "mask"):
            shapes.set_shape(name, *profile)
        config.add_optimization_profile(shapes)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise BackendUnavailable("TensorRT could not build the engine, and has logged why")
    return bytes(engine)


def cached_engine(trt: Any, logger: Any, encoder: Encoder, device: str) -> bytes:
    """An engine is tied to the encoder, the TensorRT version and the GPU. A damaged one is built again."""
    key = repr((encoder.digest, GRAPH_VERSION, encoder.profiles(LIMITS), trt.__name__, trt.__version__, device))
    path = cache_folder("engines") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.engine"
    with filelock.FileLock(f"{path}.lock"):
        stored = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
        log.info("Building a TensorRT engine for %s, once", device)
        engine = build_engine(trt, logger, encoder)
        write_atomically(path, hashlib.sha256(engine).digest() + engine)
        return engine
