"""Building the FP16 engine. `trt` is the module tensorrt, or TensorRT-RTX's, which builds without a GPU."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

import filelock

from calibrant_models.cache import cache_folder
from calibrant_models.encoders.backend import BackendUnavailable
from calibrant_models.encoders.graph import GRAPH_VERSION, build_graph
from calibrant_models.encoders.weights import EncoderWeights
from calibrant_models.files import write_atomically

log = logging.getLogger(__name__)
TOKEN_BUDGET = 32_768
MAX_ROWS = 1024
WIDTHS = (64, 128, 256, 512)


@dataclass(frozen=True)
class Profile:
    """Kernels are tuned for each range of lengths, and no range reserves memory for many long rows."""

    least_tokens: int
    most_tokens: int

    @property
    def most_rows(self) -> int:
        return min(max(TOKEN_BUDGET // self.least_tokens, 1), MAX_ROWS)

    @property
    def usual_shape(self) -> tuple[int, int]:
        tokens = max(self.most_tokens * 3 // 4, self.least_tokens)
        return min(max(TOKEN_BUDGET // tokens, 1), self.most_rows), tokens


def profiles(positions: int) -> list[Profile]:
    """None reaches past the model's positions: TensorRT would only warn."""
    ends = [*(width for width in WIDTHS if width < positions), positions]
    return [Profile(start + 1, end) for start, end in zip([0, *ends], ends, strict=False)]


def build_engine(trt: Any, logger: Any, weights: EncoderWeights) -> bytes:
    """Networks are strongly typed, so the engine is FP16 because the graph is."""
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(build_graph(weights, half=True).SerializeToString()):
        raise BackendUnavailable("; ".join(str(parser.get_error(at)) for at in range(parser.num_errors)))
    config = builder.create_builder_config()
    for profile in profiles(weights.architecture.max_position_embeddings):
        shapes = builder.create_optimization_profile()
        for name in ("ids", "mask"):
            shapes.set_shape(
                name, (1, profile.least_tokens), profile.usual_shape, (profile.most_rows, profile.most_tokens)
            )
        config.add_optimization_profile(shapes)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise BackendUnavailable("TensorRT could not build the engine, and has logged why")
    return bytes(engine)


def cached_engine(trt: Any, logger: Any, weights: EncoderWeights, device: str) -> bytes:
    """An engine is tied to the encoder, the TensorRT version and the GPU. A damaged one is built again."""
    shapes = [(p, p.usual_shape, p.most_rows) for p in profiles(weights.architecture.max_position_embeddings)]
    key = repr((weights.digest, GRAPH_VERSION, shapes, trt.__name__, trt.__version__, device))
    path = cache_folder("engines") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.engine"
    with filelock.FileLock(f"{path}.lock"):
        stored = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
        log.info("Building a TensorRT engine for %s, once", device)
        engine = build_engine(trt, logger, weights)
        write_atomically(path, hashlib.sha256(engine).digest() + engine)
        return engine
