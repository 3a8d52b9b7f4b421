"""The cache gives the ids of `tokenizers`, for each family of tokenizer and each script."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from calibrant_models.encoders.hub import encoder_file
from calibrant_models.encoders.text import word_cache
from calibrant_models.encoders.text.cleaning import clean
from calibrant_models.encoders.text.word_cache import WordCache
from calibrant_models.schema import DEFAULT_ENCODER, MULTILINGUAL_ENCODER

SCRIPTS = [
    "V1 didn't stop; it's 45mph, (V2's) rear-end 3.5% e.g. [SEP] <s> </s> <mask> ##ing 's 'll ... -- a_b",
    "Größe naïve İstanbul ŒUVRE São ǅ ß ﬁ Việt",
    "Водитель не справился ΟΔΟΣ ΣΑΣ",
    "车辆侧翻 撞到了树。 トラックが転倒、 트럭이 전복",
    "انقلبت السيارة ؀١ הרכב התהפך गाड़ी पलट รถคว่ำ",
    "🚗 👩‍🚒 \u0301a e\u0301 \u200b \u200d \ufeff \u00ad \ufffd \u2581 Ġ \x00 \x07 \x7f ´ ¨ " + "x" * 120,
]


def trained(model, pre_tokenizer, trainer, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    tokenizer.train_from_iterator(SCRIPTS * 3, trainer(special_tokens=["<s>", "</s>", "<unk>"], show_progress=False))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return tokenizer


def published(name):
    return Tokenizer.from_file(str(encoder_file(name, "tokenizer.json")))


FAMILIES = {
    "BERT": lambda: published(DEFAULT_ENCODER),
    "XLM-R": lambda: published(MULTILINGUAL_ENCODER),
    "cased BERT": lambda: trained(
        models.WordPiece(unk_token="<unk>"),
        pre_tokenizers.BertPreTokenizer(),
        trainers.WordPieceTrainer,
        normalizers.BertNormalizer(lowercase=False),
    ),
    "RoBERTa": lambda: trained(models.BPE(), pre_tokenizers.ByteLevel(add_prefix_space=False), trainers.BpeTrainer),
    "RoBERTa with a first space": lambda: trained(
        models.BPE(), pre_tokenizers.ByteLevel(add_prefix_space=True), trainers.BpeTrainer
    ),
    "SentencePiece": lambda: trained(
        models.BPE(unk_token="<unk>"), pre_tokenizers.Metaspace(), trainers.BpeTrainer, normalizers.NFKC()
    ),
    "tokens across spaces": lambda: trained(
        models.BPE(unk_token="<unk>"), pre_tokenizers.Metaspace(split=False), trainers.BpeTrainer
    ),
}


def open_cache(tokenizer):
    tokenizer.no_truncation(), tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return WordCache(tokenizer, json.loads(tokenizer.to_str()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ids_are_those_of_tokenizers(family):
    tokenizer, rng = FAMILIES[family](), random.Random(0)
    cache = open_cache(tokenizer)
    for _ in range(3000):
        words = " ".join(rng.sample(SCRIPTS, rng.randint(1, 2))).split(" ")
        pieces = (
            rng.choice(words)[rng.randint(0, 1) :] + rng.choice(["", " ", " ", " "]) for _ in range(rng.randint(1, 8))
        )
        if text := clean("".join(pieces)):
            assert np.frombuffer(cache.encode(text), np.int32).tolist() == tokenizer.encode(text).ids, text
    assert bool(cache._later) == (family != "tokens across spaces")


def test_a_flood_of_distinct_words_is_not_all_kept(monkeypatch):
    monkeypatch.setattr(word_cache, "MOST_WORDS", 100)
    cache = open_cache(published(DEFAULT_ENCODER))
    cache.encode(" ".join([*(f"w{n}" for n in range(1050)), "x" * 500]))
    assert len(cache._later) <= 100 and max(map(len, cache._later)) < 10
