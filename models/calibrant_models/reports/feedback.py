"""Right/wrong feedback on answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.identity import name_key
from calibrant_models.outcomes import UNKNOWN, ruled_out
from calibrant_models.reports.cells import BadCell, LabelParser, parse_number, parse_text, parse_truth, parse_weight
from calibrant_models.reports.source import DecimalMark
from calibrant_models.reports.table import Chunk, Table
from calibrant_models.schema import Schema

COLUMNS = ("variable", "answer", "correct")
OPTIONAL_COLUMNS = ("chance", "weight")


@dataclass(frozen=True)
class Feedback:
    variables: list[str]
    answers: Ints
    correct: Bools
    chances: Floats  # that the answer was shown; 1 where not given
    weights: Floats


class FeedbackParser:
    def __init__(self, schema: Schema) -> None:
        self._names = {name_key(name): name for name in schema.variables}
        self._answers = {  # an answer is as Calibrant gave it, so a publisher's codes do not apply
            name: LabelParser(name, variable.model_copy(update={"codes": {}}))
            for name, variable in schema.variables.items()
        }

    def variable(self, cell: Any) -> str:
        if (name := self._names.get(name_key(parse_text(cell) or ""))) is None:
            raise BadCell(f"is not a variable. Use one of {', '.join(self._answers)}")
        return name

    def answer(self, variable: str, cell: Any) -> int:
        if (code := self._answers[variable](cell)) == UNKNOWN:
            raise BadCell(f"is no answer. Give the class of {variable} that was shown")
        return code


def parse_correct(cell: Any) -> bool:
    if (correct := parse_truth(cell)) is None:
        raise BadCell("does not say whether the answer was right. Use true or false")
    return correct


def parse_chance(cell: Any, mark: DecimalMark | None = None) -> float:
    chance = parse_number(cell, mark)
    if chance is not None and not 0 < chance <= 1:
        raise BadCell("is outside (0, 1]. Give the chance that the answer was shown, or leave it empty")
    return chance or 1.0


def feedback_codes(answers: Ints, correct: Bools, *, binary: bool) -> Ints:
    """Of two classes, ruling one out names the other."""
    return np.where(correct, answers, 1 - answers if binary else ruled_out(answers))


def feedback_columns(table: Table) -> list[str]:
    remedy = f"Feedback has the columns {', '.join(COLUMNS)} and, for sampled answers, chance."
    return [*(table.require(name, remedy) for name in COLUMNS), *filter(None, map(table.find, OPTIONAL_COLUMNS))]


def read_feedback(table: Table, chunk: Chunk, schema: Schema) -> Feedback:
    parser = FeedbackParser(schema)
    variable, answer, correct = feedback_columns(table)[: len(COLUMNS)]
    chance, weight = map(table.find, OPTIONAL_COLUMNS)
    variables = chunk.parse(variable, parser.variable)
    of_row = iter(variables)
    answers = chunk.parse(answer, lambda cell: parser.answer(next(of_row), cell))
    chances = chunk.parse_written(chance, parse_chance) if chance else [1.0] * len(variables)
    weights = chunk.parse_written(weight, parse_weight) if weight else [None] * len(variables)
    return Feedback(
        variables,
        np.array(answers),
        np.array(chunk.parse(correct, parse_correct)),
        np.array(chances),
        np.array([1.0 if each is None else each for each in weights]),
    )
