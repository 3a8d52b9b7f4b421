"""One contract for every backend. Those that need a GPU run where there is one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from calibrant.demo.synthetic import synthetic_reports
from calibrant_models.encoders.bert.weights import load_pretrained, pad
from calibrant_models.encoders.encoder import embed
from calibrant_models.encoders.runtimes import choice
from calibrant_models.encoders.runtimes.choice import CONCRETE, open_backend
from calibrant_models.errors import UserError
from calibrant_models.scoring.network import Network

TEXTS = ["leak", "", "road " * 500, *synthetic_reports(300, 5)["text"].to_pylist()]


def probabilities(bundle, network, texts):
    """Before CORD, which is exempt near ties."""
    z = network.encode(texts).logits.astype(float)
    return np.hstack([bundle.calibrations[name].map.apply(z[:, span]) for name, span in bundle.schema.spans.items()])


def assert_within_tolerance(found, expected):
    assert abs(found - expected).mean() <= 0.002
    assert np.quantile(abs(found - expected), 0.999) <= 0.02


@pytest.mark.parametrize("name", CONCRETE)
def test_contract(name, either_model):
    model = either_model
    if name in ("tensorrt", "torch-cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    bundle, network = model.bundle, Network(model.bundle, name)
    together = probabilities(bundle, network, TEXTS)
    assert_within_tolerance(together, probabilities(bundle, Network(bundle, "torch-cpu"), TEXTS))
    with ThreadPoolExecutor(4) as pool:
        assert_within_tolerance(
            np.vstack(list(pool.map(lambda t: probabilities(bundle, network, [t]), TEXTS))), together
        )
    assert network.encode([]).logits.shape == (0, bundle.schema.width)


@pytest.mark.parametrize("family", ["BertForMaskedLM", "DistilBertModel", "RobertaForMaskedLM", "XLMRobertaModel"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_family_matches_transformers(family, dtype, encoder, tmp_path):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    original = kind(kind.config_class(**sizes, intermediate_size=48, hidden_dim=48, initializer_range=0.2)).to(dtype)
    original.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((encoder / "tokenizer.json").read_bytes())
    rows = [np.random.default_rng(n).integers(2, 99, n).astype(np.int32) for n in (3, 4, 60, 70)]
    with torch.no_grad():
        body = original.float().eval().base_model
        expected = np.vstack(
            [body(torch.tensor(pad([row], len(row))[0]).long()).last_hidden_state.mean(1) for row in rows]
        )
    for name in ("openvino-fp32", "torch-cpu"):
        np.testing.assert_allclose(embed(open_backend(name, load_pretrained(str(tmp_path))), rows), expected, atol=2e-5)


def test_another_family_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mpnet", "hidden_act": "gelu"}')
    with pytest.raises(UserError, match="'mpnet'"):
        load_pretrained(str(tmp_path))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about machines without a GPU")
def test_a_named_backend_never_falls_back_and_auto_says_when_it_does(model, monkeypatch, caplog):
    for name, message in [
        ("torch-cuda", "no CUDA device"),
        ("tensorrt", r"tensorrt"),
        ("abacus", "no backend 'abacus'"),
    ]:
        with pytest.raises(UserError, match=message):
            Network(model.bundle, name)
    monkeypatch.setattr(choice, "_has_cuda_driver", lambda: True)
    assert Network(model.bundle).backend.name.startswith("openvino")
    assert "Passing over the torch-cuda backend" in caplog.text


@pytest.mark.parametrize("when", ["opening", "running"])
def test_auto_goes_on_without_a_gpu_that_runs_out_of_memory(model, monkeypatch, caplog, when):
    real = choice._open

    def fail(*_):
        raise RuntimeError("CUDA out of memory")

    def pretend(name, encoder, threads):
        if name != "torch-cuda":
            return real(name, encoder, threads)
        backend = fail() if when == "opening" else real("torch-cpu", encoder, threads)
        backend.precision = "FP16"
        return backend

    monkeypatch.setattr(choice, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(choice, "_open", pretend)
    network = Network(model.bundle)
    if when == "running":
        named = Network(model.bundle, "torch-cuda")
        named.backend.run = network.backend.run = fail
        with pytest.raises(RuntimeError):
            named.encode(TEXTS)
    assert_within_tolerance(*(probabilities(model.bundle, each, TEXTS) for each in (network, model.network)))
    assert network.backend.name.startswith("openvino") and "CUDA out of memory" in caplog.text


def test_an_encoder_too_large_for_its_graph_is_refused(encoder, monkeypatch):
    monkeypatch.setattr("calibrant_models.encoders.bert.weights.MOST_PARAMETERS", 1000)
    with pytest.raises(UserError, match="use --fast"):
        load_pretrained(str(encoder))


def test_a_backend_that_misses_the_probes_is_refused(model):
    probes = model.bundle.probes
    with pytest.raises(UserError, match="misses the bundle's probes"):
        Network(replace(model.bundle, probes=probes.model_copy(update={"embeddings": probes.embeddings * 1.5})))


def test_a_model_can_be_freed_on_another_thread_and_signals_still_arrive(bundle):
    """As in a swap. A signal stack left behind by the model would be unmapped, or by then something else's memory."""
    code = f"""
import ctypes, gc, signal, threading, calibrant
def signal_stack():
    assert ctypes.CDLL(None).sigaltstack(None, stack := ctypes.create_string_buffer(64)) == 0
    return stack.raw
before = signal_stack()
models = [calibrant.load({str(bundle)!r}, backend="openvino")]
models[0].score(["V1 rolled over."])
assert signal_stack() == before
(thread := threading.Thread(target=lambda: (models.clear(), gc.collect()))).start()
thread.join()
signal.signal(signal.SIGTERM, lambda *_: print("heard"))
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "heard\n"


def test_scoring_loads_neither_torch_nor_telemetry(bundle):
    code = f"import sys, calibrant; calibrant.load({str(bundle)!r}, backend='openvino').score(['a'])"
    code += "; print(*filter(sys.modules.get, sys.modules))"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "openvino" in loaded and not loaded & {"torch", "transformers", "openvino_telemetry", "aiokafka"}
