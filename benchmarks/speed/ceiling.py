"""The arithmetic ceiling: the best that bare matrix products do on these cores."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np

from benchmarks.measuring import best_seconds
from calibrant_models.encoders.runtimes.openvino_backend import new_core, openvino

SIZE, PRODUCTS = 512, 100


def ceiling_flops(precision):
    """In OpenVINO, whose products are faster here than torch's, with a chain of them on each core."""
    ops, cores, rng = openvino.opset13, joblib.cpu_count(), np.random.default_rng(0)
    x = given = ops.parameter([SIZE, SIZE], np.float32)
    weight = ops.constant(np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0].astype(np.float32))
    for _ in range(PRODUCTS):
        x = ops.matmul(x, weight, False, True)
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32", "NUM_STREAMS": cores}
    model = new_core().compile_model(openvino.Model(x, [given]), "CPU", settings)
    requests, start = (
        [model.create_infer_request() for _ in range(cores)],
        rng.normal(size=(SIZE, SIZE)).astype(np.float32),
    )
    with ThreadPoolExecutor(cores) as pool:
        [best] = best_seconds(
            lambda: list(pool.map(lambda request: request.infer([start]), requests)), number=1, rounds=150
        )
    return cores * PRODUCTS * 2 * SIZE**3 / best
