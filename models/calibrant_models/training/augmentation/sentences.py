"""English sentences that deny or affirm a phrase. Their grammar is rough: what matters is the variety of their cues."""

import random
import re
from collections.abc import Callable

from calibrant_models.training.augmentation.phrases import ARTICLES, IRREGULAR, NEGATOR, Phrase

# In a template, {past}, {base} and {ing} are forms of an action, and {verb} and {thing} its parts.
DENYING_PREDICATES = (
    *["did not {base}"] * 3,
    "didn't {base}",
    "never {past}",
    "had not {past}",
    "was not {past}",
    "did not actually {base}",
    "did not {base} at any time",
    "avoided {ing}",
    "managed not to {base}",
    "almost {past}",
    "nearly {past}",
    "went on without {ing}",
    "stopped without {ing}",
    "was not seen to {base}",
    "does not appear to have {past}",
    "came close to {ing} but did not",
    "was kept from {ing}",
    "stopped short of {ing}",
)
MISSING_PREDICATES = (
    *["missed the {thing}"] * 2,
    "narrowly missed a {thing}",
    "avoided the {thing}",
    "went around the {thing}",
    "stayed clear of the {thing}",
    "made no contact with any {thing}",
    "did not touch the {thing}",
    "did not hit a {thing}",
    "{verb} no {thing}",
)
DENIED_ACTIONS = (
    "neither {noun} {past}",
    "no {noun} {past}",
    "none of the {noun}s {past}",
    "nobody {past}",
    "neither {subject} nor the other {noun} {past}",
    "at no time did {subject} {base}",
    "nor did {subject} {base}",
    "there is no sign that {subject} {past}",
    "no evidence shows that {subject} {past}",
    "nothing suggests that {subject} {past}",
    "it is not true that {subject} {past}",
    "a witness confirmed that {subject} did not {base}",
    "the {noun}s were damaged, but did not {base}",
)
DENIED_OBJECTS = ("no {thing} was {verb}", "the {thing} was not {verb}", "a nearby {thing} was never {verb}")
DENIED_THINGS = (
    "there was no {thing}",
    "no {thing} was involved",
    "no {thing} occurred",
    "no {thing} was reported",
    "no {thing} was found",
    "no {thing}",
    "{thing} was ruled out",
    "{thing} was not a factor",
    "there were no signs of {thing}",
    "there wasn't any {thing}",
    "this was not a case of {thing}",
    "it happened without any {thing}",
    "it did not involve a {thing}",
    "it did not result in a {thing}",
    "a {thing} did not occur",
    "a {thing} was avoided",
    "{thing}: no",
    "{thing}: none",
    "negative for {thing}",
)
AFFIRMING_PREDICATES = (
    *["{past}"] * 4,
    "then {past}",
    "also {past}",
    "finally {past}",
    "did {base}",
    "ended up {ing}",
    "was seen to {base}",
    "could not avoid {ing}",
    "could not react in time and {past}",
    "had {past}",
    "was {past}",
    "actually {past}",
    "appears to have {past}",
    "went on, {ing}",
    "stopped after {ing}",
)
AFFIRMED_ACTIONS = (
    "a {noun} {past}",
    "there are signs that {subject} {past}",
    "one {noun} {past}",
    "one of the {noun}s {past}",
    "both {noun}s {past}",
    "the evidence shows that {subject} {past}",
    "a witness confirmed that {subject} {past}",
    "nobody else was there when {subject} {past}",
)
AFFIRMED_OBJECTS = ("a {thing} was {verb}", "{subject} hit a {thing}", "{subject} made contact with a {thing}")
AFFIRMED_THINGS = (
    "a {thing} was involved",
    "a {thing} occurred",
    "a {thing} was reported",
    "a {thing} was a factor",
    "there were signs of {thing}",
    "this was a case of {thing}",
    "it involved a {thing}",
    "it resulted in a {thing}",
    "{thing}: yes",
    "positive for {thing}",
)
# Denials and affirmations share these, so that only the cue tells them apart.
OPENINGS = (
    *("later,", "in the end,", "afterwards", "as a result,", "however,", "at that moment", "in this case", "note:"),
    *("the record shows that", "we know that", "it was stated that", "photographs show that", "it turned out that"),
    *("by all accounts,", "on review,", "it is clear that"),
)
ENDINGS = ("at the scene", "that day", "before stopping", "in this incident", "as a result", "at all events", "here")

PAPERS = ("narrative", "description", "summary", "report", "statement", "information", "details", "file", "record")
EXCUSES = (
    "the {noun} {paper} is not available",
    "{noun} {paper} unknown",
    "{word} {paper} missing",
    "see the {word} {paper}",
    "refer to the {paper} for {subject}",
    "{paper} to be completed",
    "no {paper} was given for {subject}",
    "{subject} could not be found for a {paper}",
    "{subject} declined to give a {paper}",
    "it is not known what happened",
    "the {paper} of this {word} was lost",
    "waiting for the {word} {paper}",
    "this {word} is under review",
    "entered in error",
    "same as the other {word}",
    "{subject}",
    "{word}",
)
SMALL_TALK = (
    "{someone} painted a picture of the {word} and hung it in the hall",
    "{someone} read a book about the {word} on the way home",
    "{someone} talked about the {word} over lunch",
    "{someone} went to the shop near the {word} for some bread",
    "{someone} took the bus past the {word} and arrived early",
    "{someone} sat by the {word} and waited for a friend",
    "{someone} ran the race and came first at the {word}",
    "{someone} played ball on the far side of the {word}",
    "{someone} moved the table to the front of the room",
    "{someone} left the keys on top of the shelf by the {word}",
    "{someone} turned on the radio and heard a song about a {word}",
    "{someone} will travel south to see the {word} in the summer",
    "the {word} will be cleaned next month",
    "the council plans a new {word} on the east side of town",
    "the price of a {word} went up again this year",
    "the office is on the right, just after the {word}",
    "the lesson on the {word} starts at nine",
    "the river runs north from the {word} to the sea",
    "the team won the second game at the {word}",
    "the weather by the {word} should be fine tomorrow",
    "please write the word {word} at the top of the page",
    "click on {word} and then enter your name",
    "how do you spell {word}",
    "the film was about a {word} and a boy",
)
PEOPLE = ("he", "she", "we", "they", "I", "my sister", "the teacher", "a customer", "the children")


class Writer:
    """`any_word` draws from the reports' own words, and `stray_word` from the language at large too."""

    def __init__(
        self, subjects: list[str], any_word: Callable[[], str], stray_word: Callable[[], str], rng: random.Random
    ) -> None:
        self._rng, self._subjects = rng, [*subjects, "it", "they"]
        self._any_word, self._stray_word = any_word, stray_word
        self._nouns = [w for s in subjects for w in s.lower().split() if w.isalpha() and len(w) > 3] or ["one"]

    def predicate(self, phrase: Phrase, *, true: bool) -> str:
        """For an action: what follows the subject."""
        missed = not true and _object(phrase) and self._rng.random() < 0.35
        return self._fill(
            AFFIRMING_PREDICATES if true else MISSING_PREDICATES if missed else DENYING_PREDICATES, phrase
        )

    def sentence(self, phrase: Phrase, *, true: bool) -> str:
        draw = self._rng.random()
        if not phrase.is_action:
            words = self._fill(AFFIRMED_THINGS if true else DENIED_THINGS, phrase)
        elif draw < 0.55:
            words = f"{self._subject()} {self.predicate(phrase, true=true)}"
        elif draw < 0.7 and _object(phrase):
            words = self._fill(AFFIRMED_OBJECTS if true else DENIED_OBJECTS, phrase)
        else:
            words = self._fill(AFFIRMED_ACTIONS if true else DENIED_ACTIONS, phrase)
        if self._rng.random() < 0.3:
            words = f"{self._rng.choice(OPENINGS)} {words}"
        if self._rng.random() < 0.2 and ":" not in words:
            words = f"{words} {self._rng.choice(ENDINGS)}"
        if self._rng.random() < 0.3:
            words = re.sub(r"\b(did|does|had|was|is|could) not\b", r"\1n't", words)
        return self._finish(self._padded(words) if self._rng.random() < 0.5 else words)

    def small_talk(self, word: str) -> str:
        """A sentence on another subject, which only mentions one of the reports' own words."""
        return self._finish(self._rng.choice(SMALL_TALK).format(someone=self._rng.choice(PEOPLE), word=word))

    def excuse(self, word: str) -> str:
        """What people write in place of a narrative. `word` is one of the reports' own."""
        return self._finish(
            self._rng.choice(EXCUSES).format(paper=self._rng.choice(PAPERS), word=word, **self._actors())
        )

    def _fill(self, templates: tuple[str, ...], phrase: Phrase) -> str:
        verb, *rest = phrase.words
        base = IRREGULAR.get(verb) or _base_form(verb)
        stem = verb.removesuffix("ed") if verb not in IRREGULAR else _before_ing(base)
        forms = {"past": verb, "base": base, "ing": f"{stem}ing"}
        return self._rng.choice(templates).format(
            verb=verb,
            thing=_object(phrase) if phrase.is_action else " ".join(phrase.words),
            **{name: " ".join([form, *rest]) for name, form in forms.items()},
            **self._actors(),
        )

    def _padded(self, sentence: str) -> str:
        """With a few stray words, so that a cue is learned at any distance, and a new word is taken for none."""
        words = sentence.split()
        for _ in range(self._rng.randint(1, 4)):
            if not NEGATOR.fullmatch(stray := self._stray_word()):
                words.insert(self._rng.randrange(len(words)), stray)
        return " ".join(words)

    def _actors(self) -> dict[str, str]:
        return {"subject": self._subject(), "noun": self._rng.choice(self._nouns)}

    def _subject(self) -> str:
        """Now and then any word, as other writers have other names for things."""
        return f"the {self._any_word()}" if self._rng.random() < 0.25 else self._rng.choice(self._subjects)

    def _finish(self, words: str) -> str:
        words = re.sub(r"\ba (?=[aeio])", "an ", words)
        return words[0].upper() + words[1:] + ("." if self._rng.random() < 0.85 else "")


def _object(phrase: Phrase) -> str:
    """The "tree" of "struck a tree"; empty if there is none."""
    return " ".join(phrase.words[2:]) if phrase.words[1:] and phrase.words[1] in ARTICLES else ""


def _base_form(past: str) -> str:
    stem = past.removesuffix("ed")
    if re.search(r"([bdgmnpt])\1$", stem):  # flipped
        return stem[:-1]
    if stem.endswith("i"):  # carried
        return f"{stem[:-1]}y"
    silent_e = r"[cvzu]$|[^s]s$|[rd]g$|[^aeiourl]l$|[^aeiou](?:[aiou][dkb]|a[tpn]|[iu][rn]|ut)$"  # swerved, rotated
    return f"{stem}e" if re.search(silent_e, stem) else stem


def _before_ing(base: str) -> str:
    return base + base[-1] if re.search(r"[^aeiou][aeiu][nt]$", base) else re.sub(r"(?<!e)e$", "", base)
