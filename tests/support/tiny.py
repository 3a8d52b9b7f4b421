"""A real transformer, small enough to make in milliseconds, and bundles trained on it."""

import json
import string
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from calibrant.demo.synthetic import SCHEMA, synthetic_reports
from calibrant.tables.source import FileSource
from calibrant.tables.writer import write_table
from calibrant_models.training.train import Options, train


def write_encoder(folder, hidden=64, layers=1):
    words = {
        word.strip(".,;").lower() for text in synthetic_reports(300, 0)["text"].to_pylist() for word in text.split()
    }
    letters = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *sorted({*words, *letters, *string.punctuation} - {""}),
        *(f"##{c}" for c in letters),
    ]
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.enable_truncation(16)  # as published tokenizer files do, at 128
    rng, tensors = np.random.default_rng(0), {}
    for name, rows, scale in (("word", len(tokens), 1), ("position", 512, 0.05), ("token_type", 2, 0.05)):
        tensors[f"embeddings.{name}_embeddings.weight"] = rng.normal(0, scale, (rows, hidden))
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        square = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
        shapes = dict.fromkeys(square, (hidden, hidden))
        shapes |= {"intermediate.dense": (2 * hidden, hidden), "output.dense": (hidden, 2 * hidden)}
        for name, shape in shapes.items():
            tensors[f"{layer}.{name}.weight"] = rng.normal(0, 0.04, shape)
            tensors[f"{layer}.{name}.bias"] = rng.normal(0, 0.02, shape[0])
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    for name in norms:
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = rng.normal(1, 0.05, hidden), rng.normal(0, 0.05, hidden)
    folder.mkdir(parents=True)
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "bert", "hidden_act": "gelu", "num_hidden_layers": layers, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def brief_training():
    """Without extra epochs for small tables, and on one thread: beside other tests, more only wait for each other."""
    from calibrant_models.training import bert_body, conv_body

    with ExitStack() as patches:
        patches.enter_context(mock.patch("joblib.cpu_count", lambda: 1))
        patches.enter_context(mock.patch.object(conv_body, "TAUGHT_EPOCHS", 3))
        for body in (bert_body, conv_body):
            patches.enter_context(mock.patch.object(body, "SCHEDULE", replace(body.SCHEDULE, epochs=3, least_steps=1)))
        yield


def save(table, path):
    write_table(path, table.schema, [table])
    return path


def write_bundle(folder, encoder, rows=3000, seed=1, schema=SCHEMA, table=None, mode="frozen"):
    source = save(synthetic_reports(rows, seed) if table is None else table, folder.with_suffix(".parquet"))
    bundle, _ = train(schema, FileSource(source), Options(mode, str(encoder)))
    bundle.save(folder)
    return folder
