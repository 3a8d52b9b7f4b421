"""Made-up examples of what labelled reports seldom show.

Reports rarely say what did not happen, so a model learns "roll" and overlooks "did not". Nor do they hold texts that
say nothing, so a model is sure of nonsense there. These examples only ever train: they never calibrate or test.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.encoders.text.familiarity import other_language_share
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.schema import Schema
from calibrant_models.training.augmentation.phrases import NEGATOR, Phrase, Phrasebook, is_past
from calibrant_models.training.augmentation.sentences import Writer
from calibrant_models.training.targets import Examples, Targets

FILLER_SHARE, STATEMENT_SHARE = 0.07, 0.04  # short texts that are added to the reports
SURE = 0.85  # a phrase with this precision is taken to state its fact
BEARING = 0.3  # one that raises another fact by this much bears on it
SENTENCE_END = re.compile(r"(?<=[.!?]) ")


@dataclass(frozen=True)
class Edits:
    """What is done to the reports in each epoch."""

    denied: float  # the chance that one is made to deny a false fact
    affirmed: float  # or else, to state one
    dropped: float = 0.0  # the share of its tokens that it loses if neither is done: one could be the "not"


class Augmenter:
    """`texts` are the normalised training reports, and `train` their tokens and labels."""

    def __init__(self, schema: Schema, reader: TextReader, texts: Sequence[str], train: Examples, seed: int) -> None:
        self._reader, self._texts, self._train, self._rng = reader, texts, train, random.Random(seed)
        self._prevalence, self._english = train.targets.prevalence(), other_language_share(texts) < 0.5
        book = Phrasebook.count(texts, train.targets) if self._english else Phrasebook({}, [])
        self._writer = Writer(book.subjects, self._neutral_word, self._stray_word, self._rng)
        self._phrases = book.phrases
        spans = schema.spans.values()
        self._facts = [found for s in spans if (found := [at for at in range(s.start, s.stop) if at in book.phrases])]
        self._variables = np.repeat(np.arange(len(spans)), [variable.width for variable in schema.variables.values()])
        self._sure = {
            span.start: sure
            for span in spans
            if span.stop - span.start == 1
            and (sure := [each for each in book.phrases.get(span.start, []) if each.rates[span.start] >= SURE])
        }
        self._false = train.targets.known & (train.targets.values == 0)
        self._telling, self._neutral = _sort_tokens(train, reader.language.frequencies > 0)
        self._words = [*self._neutral, *np.flatnonzero(self._telling).tolist()]
        self._at_large = np.cumsum(reader.language.frequencies * ~self._telling).tolist()

    def epoch(self, examples: Examples, edits: Edits) -> Examples:
        """A fresh draw. `examples` begin with the training reports, and may have other targets than the labels."""
        noise = np.random.default_rng(self._rng.getrandbits(64))
        ids = [_thinned(row, edits.dropped, noise) for row in examples.ids]
        values, known = examples.targets.values.copy(), examples.targets.known.copy()
        embeddings = None if examples.embeddings is None else examples.embeddings.copy()
        edited = {}
        for row, text in enumerate(self._texts if self._facts else ()):
            if self._rng.random() < edits.denied and (phrase := self._false_phrase(row)):
                edited[row] = text = self._insert(text, phrase, true=False)
            if self._sure and self._rng.random() < edits.affirmed:
                column = self._rng.choice(list(self._sure))
                if self._false[row, column] and row not in edited:
                    edited[row] = self._insert(text, phrase := self._draw(self._sure[column]), true=True)
                    # The variables that the phrase bears on are no longer known.
                    known[row] &= ~np.isin(self._variables, self._variables[phrase.rates > self._prevalence + BEARING])
                    known[row, column] = values[row, column] = True
                    if embeddings is not None:
                        embeddings[row] = np.nan
        for row, tokens in zip(edited, self._tokens(list(edited.values())), strict=True):
            ids[row] = tokens if len(tokens) else ids[row]
        short = self.short_texts(round(FILLER_SHARE * len(self._texts)), round(STATEMENT_SHARE * len(self._texts)))
        if embeddings is not None:
            embeddings = np.pad(embeddings, ((0, len(short.ids)), (0, 0)), constant_values=np.nan)
        return replace(Examples(ids, Targets(values, known)).joined(short), embeddings=embeddings)

    def short_texts(self, fillers: int, statements: int) -> Examples:
        """Texts that say nothing, whose answer is the prevalence; and lone sentences that say one thing."""
        said = [self._statement() for _ in range(statements if self._facts else 0)]
        ids = [self._filler() for _ in range(fillers)] + self._tokens([text for text, _ in said])
        values = np.array([self._prevalence] * fillers + [rates for _, rates in said], np.float32)
        rows = np.flatnonzero([len(row) for row in ids])
        return Examples([ids[row] for row in rows], Targets(values, np.ones(values.shape, bool))[rows])

    def _false_phrase(self, row: int) -> Phrase | None:
        """One that the report does not have, and whose facts its labels rule out."""
        for _ in range(3):
            phrase = self._draw(self._phrases[self._rng.choice(self._rng.choice(self._facts))])
            if self._false[row, phrase.states].all() and " ".join(phrase.words) not in self._texts[row].lower():
                return phrase
        return None

    def _draw(self, phrases: list[Phrase]) -> Phrase:
        return self._rng.choices(phrases, [phrase.evidence**0.5 for phrase in phrases])[0]

    def _insert(self, text: str, phrase: Phrase, *, true: bool) -> str:
        """As a sentence, or before one of the report's own verbs, which shows where a negation ends."""
        words = text.lower().split()
        verbs = [
            at
            for at in range(1, len(words))
            if is_past(words[at]) and words[at - 1] not in ("a", "the", "was", "were", "had", "be")
            if not any(map(NEGATOR.fullmatch, words[max(at - 3, 0) : at]))
        ]
        if phrase.is_action and verbs and self._rng.random() < 0.25:
            parts, at = text.split(), self._rng.choice(verbs)
            added = f"{self._writer.predicate(phrase, true=true)} {'and' if true else self._rng.choice(['and', 'but'])}"
        else:
            parts = SENTENCE_END.split(text)
            at = self._rng.choice([len(parts), self._rng.randint(0, len(parts))])
            added = self._writer.sentence(phrase, true=true).rstrip(".") + "."
        return " ".join([*parts[:at], added.upper() if text.isupper() else added, *parts[at:]])

    def _statement(self) -> tuple[str, Floats]:
        if self._sure and self._rng.random() < 0.5:
            column = self._rng.choice(list(self._sure))
            phrase = self._draw(self._sure[column])
            rates = phrase.rates.copy()
            rates[column] = 1
            return self._writer.sentence(phrase, true=True), rates
        columns = self._rng.choice(self._facts)
        phrase, rates = self._draw(self._phrases[column := self._rng.choice(columns)]), self._prevalence.copy()
        if (others := self._train.targets[np.flatnonzero(self._false[:, column])]).known.any():
            rates = others.prevalence()
        return self._writer.sentence(phrase, true=False), rates

    def _filler(self) -> Ints:
        rng, report = self._rng, self._rng.choice(self._train.ids)
        draw, neutral = rng.random(), rng.choices(self._neutral, k=rng.randint(1, 8))
        if draw < 0.25 and self._english:
            return self._tokens([self._writer.excuse(self._neutral_word())])[0]
        if draw < 0.55 and self._english:
            return self._tokens([self._writer.small_talk(self._reader.spell(rng.choice(self._words)))])[0]
        if draw < 0.7:
            return np.array([report[0], *neutral, report[-1]], np.int32)
        # A stretch of a report about something else: its telling words, and many others, become any words.
        stretch = report[1:-1][rng.randrange(max(len(report) - 8, 1)) :][: rng.randint(4, 40)]
        others = self._tokens_at_large(len(stretch))
        replaced = self._telling[stretch] | [rng.random() < 0.3 for _ in stretch]
        return np.array([report[0], *np.where(replaced, others, stretch), report[-1]], np.int32)

    def _neutral_word(self) -> str:
        return self._reader.spell(self._rng.choice(self._neutral))

    def _stray_word(self) -> str:
        return self._reader.spell(self._tokens_at_large(1)[0]) if self._rng.random() < 0.5 else self._neutral_word()

    def _tokens_at_large(self, count: int) -> list[int]:
        return self._rng.choices(range(len(self._at_large)), cum_weights=self._at_large, k=count)

    def _tokens(self, texts: list[str]) -> list[Ints]:
        return self._reader.tokenize(texts).ids


def _thinned(ids: Ints, share: float, rng: np.random.Generator) -> Ints:
    kept = rng.random(len(ids)) >= share
    kept[[0, -1]] = True  # the special tokens
    return ids[kept]


def _sort_tokens(train: Examples, words: Bools) -> tuple[Bools, list[int]]:
    """Which tokens make some fact much likelier; and the words of the reports that do not."""
    distinct = [np.unique(row) for row in train.ids]
    starts = np.cumsum([0, *map(len, distinct)])
    has = sparse.csc_array(
        (np.ones(starts[-1], np.float32), np.concatenate(distinct), starts), (len(words), len(distinct))
    )
    present = np.flatnonzero(has.sum(axis=1))
    has, prevalence = has.tocsr()[present], train.targets.prevalence()
    seen = has @ train.targets.known.astype(np.float32)
    rise = (has @ train.targets.values + 2 * prevalence) / (seen + 2) - prevalence
    telling = np.zeros(len(words), bool)
    telling[present] = words[present] & ((rise > 0.2) & (rise**2 * seen > 9 * prevalence * (1 - prevalence))).any(
        axis=1
    )
    neutral = present[words[present] & ~telling[present] & (seen.max(axis=1) >= 5)]
    return telling, (neutral if len(neutral) else present).tolist()
