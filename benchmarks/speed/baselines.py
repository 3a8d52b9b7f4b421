"""The usual ways to run the same weights over the same texts."""

import os

import joblib
import numpy as np
import transformers
from tokenizers import Tokenizer

from calibrant_models.encoders.bert.graph import build_graph
from calibrant_models.encoders.bert.in_torch import torch_bert
from calibrant_models.encoders.bert.weights import by_length, pad

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
transformers.logging.set_verbosity_error()


def hub_tokenizer(bundle):
    tokenizer = Tokenizer.from_str(bundle.encoder.tokenizer_json)
    tokenizer.no_padding()
    tokenizer.enable_truncation(bundle.schema.text.max_tokens)
    return tokenizer


def fast_tokenizer(bundle):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=hub_tokenizer(bundle), pad_token="[PAD]", model_max_length=bundle.schema.text.max_tokens
    )


def pipeline(bundle):
    """One text at a time, its default and, on a CPU, its fastest."""
    bert = torch_bert(bundle.encoder)
    bert.config.num_labels = bundle.schema.width
    model = transformers.BertForSequenceClassification(bert.config).eval()
    model.bert.load_state_dict(bert.state_dict(), strict=False)
    classify = transformers.pipeline("text-classification", model=model, tokenizer=fast_tokenizer(bundle), device="cpu")
    return lambda texts: classify(texts, truncation=True, top_k=None)


def onnx_runtime(bundle):
    """fp32 on every core, with all texts sorted by length into batches of the size that suits it best."""
    import onnxruntime

    options, tokenizer = onnxruntime.SessionOptions(), hub_tokenizer(bundle)
    options.intra_op_num_threads = joblib.cpu_count()
    session = onnxruntime.InferenceSession(
        build_graph(bundle.encoder).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def run(texts):
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        for rows in by_length(np.array(list(map(len, ids))), 1024, 64):
            padded, mask = pad([ids[row] for row in rows], len(ids[rows[0]]))
            bundle.head.logits(session.run(None, {"ids": padded, "mask": mask})[0])

    return run


def sentence_transformers_fp16(bundle, folder):
    from sentence_transformers import SentenceTransformer

    torch_bert(bundle.encoder).save_pretrained(folder)
    fast_tokenizer(bundle).save_pretrained(folder)
    model = SentenceTransformer(folder, device="cuda").half()
    return lambda texts: model.encode(texts, batch_size=256)
