"""bf16 is used only once it has kept the tolerance on real reports.

Most processors lack it, so its place is taken by OpenVINO on weights that are rounded as coarsely as the test needs.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.encoders.bert.weights import WORDS
from calibrant_models.encoders.runtimes import choice
from calibrant_models.probes import ROWS_TO_TRY, TEXTS, settle_precision, with_bf16
from calibrant_models.scoring.network import Network
from calibrant_stream.runtime.listener import Listener
from calibrant_stream.runtime.serving import Served, Serving

REPORTS = synthetic_reports(2 * ROWS_TO_TRY, 4)["text"].to_pylist()


@pytest.fixture
def processor(model, monkeypatch):
    """Its bf16 is off by `error` in the words that the probes lack, so it always passes them."""
    state, opened = SimpleNamespace(error=0.0), choice._open
    probed = np.concatenate(model.network.reader.tokenize(TEXTS).ids)

    def open_(name, weights, threads):
        if name != "openvino":
            return opened(name, weights, threads)
        noise = np.random.default_rng(0).normal(0, state.error, weights.tensors[WORDS].shape).astype(np.float32)
        noise[probed] = 0
        backend = opened(
            "openvino-fp32",
            replace(weights, tensors=weights.tensors | {WORDS: weights.tensors[WORDS] + noise}),
            threads,
        )
        backend.precision = "bf16"
        return backend

    monkeypatch.setattr(choice, "_open", open_)
    return state


@pytest.mark.parametrize(("error", "precision"), [(1e-4, "bf16"), (0.3, "fp32")])
def test_a_bundle_is_tried_where_it_is_first_served_and_is_exact_meanwhile(model, processor, error, precision):
    processor.error, exact = error, Network(model.bundle, "openvino-fp32").encode(REPORTS).logits
    network = Network(with_bf16(model.bundle, None), "openvino")
    for _ in range(4):  # the same reports again are no more evidence
        np.testing.assert_allclose(network.encode(REPORTS[:100]).logits, exact[:100], atol=1e-4)
    assert network.backend.precision == "fp32"
    np.testing.assert_allclose(network.encode(REPORTS).logits, exact, atol=0.02)
    assert network.backend.precision == precision


@pytest.mark.parametrize(("error", "allowed"), [(1e-4, True), (0.3, False)])
def test_training_records_a_verdict_only_on_enough_reports(model, processor, error, allowed):
    processor.error, ids = error, model.network.reader.read(REPORTS).ids
    settled = settle_precision(model.bundle, ids)
    assert (settled.probes.allows_bf16, settle_precision(model.bundle, ids[:50]).probes.allows_bf16) == (allowed, None)
    assert Network(settled, "openvino").backend.precision == ("bf16" if allowed else "fp32")


def test_a_swap_to_a_bundle_that_needs_fp32_falls_back_as_a_restart_would(model, processor, tmp_path):
    precisions = []
    with_bf16(model.bundle, True).save(tmp_path / "bundle")
    serving = Serving(Listener("test"), lambda: Served(tmp_path / "bundle", None, "openvino"))
    for allowed in (True, False, True):
        with_bf16(model.bundle, allowed).save(tmp_path / "bundle")
        precisions.append(serving._load(serving.model.card).network.backend.precision)
    assert precisions == ["bf16", "fp32", "bf16"]
