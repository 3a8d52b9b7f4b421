"""Chat endpoints: their replies, and a small real model in the form that llama.cpp reads."""

import json
import math
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def completion(content, chances=None):
    top = [{"token": token, "logprob": math.log(p)} for token, p in (chances or {}).items()]
    logprobs = {"content": [{"token": content, "logprob": 0, "top_logprobs": top}]} if chances else None
    return {"choices": [{"index": 0, "message": {"role": "assistant", "content": content}, "logprobs": logprobs}]}


def write_gguf(path):
    config, tokenizer, settings = (
        json.loads(Path(hf_hub_download(SMALL_MODEL, f"{name}.json")).read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer, heads = (
        gguf.GGUFWriter(path, "llama"),
        {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]},
    )
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(SMALL_MODEL, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            tensor = tensor.reshape(heads[name[-13]], 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        array = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
