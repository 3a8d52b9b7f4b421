"""A narrative's sentences."""

import re

import sentencex

MOST_SENTENCES = 40
MOST_CHARACTERS = 20_000  # far past what an encoder reads, which is the head and the tail
KANA, HAN = re.compile("[\u3040-\u30ff]"), re.compile("[\u4e00-\u9fff]")


def sentences(text: str) -> list[str]:
    """With the space after each, so that they join up again. A very long text's come in runs."""
    if len(text) > MOST_CHARACTERS:
        half = MOST_CHARACTERS // 2
        return sentences(text[:half]) + sentences(text[-half:])
    language = "ja" if KANA.search(text) else "zh" if HAN.search(text) else "en"
    found = [each for each in sentencex.segment(language, text) if each.strip()]
    step = -(-len(found) // MOST_SENTENCES) or 1
    return ["".join(found[at : at + step]) for at in range(0, len(found), step)]
