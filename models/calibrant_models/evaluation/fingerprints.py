"""Recognising the texts that a bundle was fitted on, without holding them."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from calibrant_kernels.arrays import Ints

NOT_A_WORD = re.compile(r"[\W_]+")


def fingerprints(texts: Sequence[str]) -> Ints:
    """64 bits of each normalised text. Case, spacing and punctuation do not count, as exports change them."""
    words = (NOT_A_WORD.sub("", text.casefold()).encode() for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in words), "<i8")
