import huggingface_hub
import numpy as np
import pytest

from calibrant_models.encoders.bert.weights import WORDS, load_pretrained, load_words
from calibrant_models.errors import UserError
from calibrant_models.schema import DEFAULT_ENCODER


def test_word_embeddings_are_downloaded_alone_and_once(tmp_path, monkeypatch):
    whole = load_pretrained(DEFAULT_ENCODER)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path / "own"))
    words = load_words(DEFAULT_ENCODER)
    assert np.array_equal(words.vectors, whole.tensors[WORDS])
    assert words.positions == whole.architecture.max_position_embeddings
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*")) < 1.05 * words.vectors.nbytes
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(load_words(DEFAULT_ENCODER).vectors, words.vectors)


def test_a_folder_without_weights_is_named(encoder, tmp_path):
    (tmp_path / "config.json").write_bytes((encoder / "config.json").read_bytes())
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        load_words(str(tmp_path))
