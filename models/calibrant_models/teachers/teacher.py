"""What a teacher is asked, and what every kind of teacher offers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from calibrant_models.errors import UserError
from calibrant_models.schema import Schema

Answer = list[float] | None
"""The probability of yes, or of each class. None is unknown."""


@dataclass(frozen=True)
class Question:
    description: str
    options: tuple[str, ...]  # each class in words; none for a binary variable


class Teacher(Protocol):
    name: str
    identity: str  # it differs whenever the answers might
    concurrency: int  # how many reports it should be given at once

    @property
    def notes(self) -> Sequence[str]:
        """On its answers so far."""

    def answer(self, text: str, questions: Sequence[Question]) -> Iterator[Answer]:
        """In order, and each as soon as it is known. Safe to call from several threads."""


def questions_of(schema: Schema) -> dict[str, Question]:
    if blank := [name for name, variable in schema.variables.items() if not variable.description.strip()]:
        raise UserError(
            f"A teacher needs a description of {', '.join(blank)}. Under [variables.{blank[0]}] give a statement "
            'that a report could bear out, such as description = "A cyclist was involved."'
        )
    questions = {}
    for name, variable in schema.variables.items():
        subject = variable.description.strip()
        options = (
            variable.class_descriptions.get(each) or f"{subject.rstrip('.。?')}: {each.replace('_', ' ')}."
            for each in variable.classes
        )
        questions[name] = Question(subject, tuple(options))
    return questions
