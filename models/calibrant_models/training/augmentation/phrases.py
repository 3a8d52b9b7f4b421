"""The phrases that most strongly state each fact in English reports, found by counting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.training.targets import Targets

CLAUSE_END = re.compile(r"[.,;:!?()]|\b(?:and|but|when|while|because|then)\b")
WORD = re.compile(r"[a-z0-9]+(?:['/-][a-z0-9]+)*")
NEGATOR = re.compile(
    r"no|not|never|n?either|nor|none|nobody|nothing|without|w/o|cannot|\w+n't|unable|almost|nearly|"
    r"(?:fail|lack|miss|avoid|neglect|refus)(?:s|es|ed|ing|ure|e)?|absent|absence"
)
NEGATED = "¬"  # marks a word that shares its clause with a negator
SCOPE_WORDS = 5
SUBJECT = re.compile(r"(?:^|[.!?] )([A-Za-z][\w#]*(?: [\w#]+){0,2}?) (?:was|WAS|had|HAD|[a-z]+ed|[A-Z]+ED) ")
ARTICLES = ("a", "an", "the")
PARTICLES = ("over", "off", "out", "down", "up", "back", "on")
NOT_CONTENT = ENGLISH_STOP_WORDS - {"fire", "top", "front", "back", "side", "bottom", "system", "mill", "empty"}
IRREGULAR = {
    "struck": "strike",
    "hit": "hit",
    "ran": "run",
    "lost": "lose",
    "slid": "slide",
    "spun": "spin",
    "fell": "fall",
    "went": "go",
    "came": "come",
    "took": "take",
    "caught": "catch",
    "broke": "break",
    "drove": "drive",
    "made": "make",
    "cut": "cut",
    "began": "begin",
    "fled": "flee",
    "sped": "speed",
    "threw": "throw",
    "wore": "wear",
    "bit": "bite",
    "blew": "blow",
    "met": "meet",
    "drank": "drink",
    "rode": "ride",
    "got": "get",
}
MOST_WORDS = 4
LEAST_TEXTS = 4
LEAST_RISE = 0.4  # a strong phrase takes its fact this much of the way from the prevalence to certainty,
LEAST_SURPRISE = 12.0  # and chance would do that about once in e to this power
LEAST_STATED_SHARE = 0.08  # of a fact's reports have its commonest phrase; with less, writers do not state it
LEAST_NEGATED_SHARE = 0.05
ACTIONS_A_FACT, THINGS_A_FACT, SUBJECTS = 12, 6, 8


@dataclass(frozen=True)
class Phrase:
    """An action such as "struck a tree", or a thing such as "utility pole"."""

    words: tuple[str, ...]
    is_action: bool
    evidence: float  # grows with its precision and the number of texts that have it
    rates: Floats  # among those texts, in the layout of the logits
    states: Ints  # the columns of its fact, and of any rarer one that it is strong evidence for


@dataclass(frozen=True)
class Phrasebook:
    phrases: dict[int, list[Phrase]]  # by the fact's column
    subjects: list[str]  # how sentences usually begin: "V1", "The driver"

    @classmethod
    def count(cls, texts: Sequence[str], targets: Targets) -> "Phrasebook":
        counter = CountVectorizer(analyzer=_terms, binary=True, min_df=LEAST_TEXTS, dtype=np.float32)
        try:
            has = counter.fit_transform(texts).T
        except ValueError:  # no term is in enough texts
            return cls({}, [])
        terms = [tuple(term.split()) for term in counter.get_feature_names_out()]
        prevalence, seen = targets.prevalence(), has @ targets.known.astype(np.float32)
        rates = (has @ targets.values + prevalence) / (seen + 1)
        hits, positives = seen * rates, targets.values.sum(axis=0)
        strong = (rates >= prevalence + LEAST_RISE * (1 - prevalence)) & (
            hits * np.log(rates / np.maximum(prevalence, 1e-9) + 1e-9) >= LEAST_SURPRISE
        )
        # Where "no seat belt" is itself the evidence for a fact, no sentence about belts may be made up.
        telling = (strong & (hits >= LEAST_NEGATED_SHARE * positives)).any(axis=1)
        spared = {_stem(t[0][1:]) for t, tells in zip(terms, telling, strict=True) if tells and t[0][0] == NEGATED}
        usable = np.array([t[0][0] != NEGATED and _stem(_key_word(t)) not in spared for t in terms])
        actions, phrases = np.array([is_past(term[0]) for term in terms]), {}
        for column, evidence in enumerate((hits * (rates - prevalence) ** 2).T):
            ranked = np.argsort(-evidence, kind="stable")
            ranked = ranked[(usable & strong[:, column])[ranked]]
            best = [*ranked[actions[ranked]][:ACTIONS_A_FACT], *ranked[~actions[ranked]][:THINGS_A_FACT]]
            if best and hits[best, column].max() >= LEAST_STATED_SHARE * positives[column]:
                stated = strong & (prevalence <= prevalence[column])
                phrases[column] = [
                    Phrase(terms[at], actions[at], evidence[at], rates[at], np.flatnonzero(stated[at])) for at in best
                ]
        subjects = Counter(subject for text in texts for subject in SUBJECT.findall(text))
        whole = [subject for subject, _ in subjects.most_common() if subject.lower().split()[-1] not in NOT_CONTENT]
        return cls(phrases, whole[:SUBJECTS])


def is_past(word: str) -> bool:
    return word in IRREGULAR or (len(word) > 3 and word.endswith("ed") and not word.endswith("eed"))


def _terms(text: str) -> Iterator[str]:
    """The phrases that a text affirms, and the single words that it negates."""
    for clause in CLAUSE_END.split(text.lower()):
        words = WORD.findall(clause)
        if (at := next((at for at, word in enumerate(words) if NEGATOR.fullmatch(word)), None)) is not None:
            before, after = words[max(at - 3, 0) : at], words[at + 1 :]
            scope = after[:2] if after[:1] == ["to"] else after[:SCOPE_WORDS]  # a curve is there if you fail to take it
            if before and before[-1] in ("was", "were", "is"):  # "a helmet was not worn"
                scope += before
            yield from (NEGATED + word for word in scope if _is_content(word))
            words = words[: at - len(before)]
        for start, first in enumerate(words):
            if is_past(first) and words[start - 1 : start] not in ([article] for article in ARTICLES):
                yield first
                for end in range(start + 2, min(start + MOST_WORDS, len(words)) + 1):
                    if _ends_thing(words, end) or (end == start + 2 and words[start + 1] in PARTICLES):
                        yield " ".join(words[start:end])
            elif _ends_thing(words, start + 1) and not is_past(first):
                yield first
                if start and _is_content(words[start - 1]) and not is_past(words[start - 1]):
                    yield f"{words[start - 1]} {first}"


def _ends_thing(words: Sequence[str], end: int) -> bool:
    """As "pole" does in "a utility pole", and "utility" does not."""
    goes_on = end < len(words) and _is_content(words[end]) and not words[end].endswith(("ed", "ing"))
    return _is_content(words[end - 1]) and not goes_on


def _is_content(word: str) -> bool:
    return len(word) > 2 and word not in NOT_CONTENT and word.replace("-", "").isalpha()


def _key_word(words: Sequence[str]) -> str:
    return next((word for word in reversed(words) if _is_content(word)), words[0])


def _stem(word: str) -> str:
    stem = re.sub(r"(?<=\w{3})(?:ing|ed|es|s|e)$", "", IRREGULAR.get(word, word))
    return re.sub(r"(\w)\1$", r"\1", stem)
