"""What to read from a report, and what to predict."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from calibrant_models.identity import name_key
from calibrant_models.outcomes import BINARY_CLASSES
from calibrant_models.reports.source import DateOrder, check_time_format
from calibrant_models.settings import Section, read_settings

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
UNKNOWN_NAME = "unknown"

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TimeFormat = Annotated[str, AfterValidator(check_time_format)]


class Columns(Section):
    id: Names = Field(("id",), min_length=1)
    text: Names = Field(("text",), min_length=1)
    text_width: int | None = Field(None, ge=1)  # of cells that cut one narrative into pieces, even inside a word
    time: str | None = None
    time_format: TimeFormat | None = None
    date_order: DateOrder | None = None
    version: str | None = None
    keep: Names = ()
    # For training, in place of a guess. A bundle holds every kept column's type apart from its schema.
    keep_types: dict[str, Literal["text", "integer", "number"]] = Field({}, exclude=True)
    weight: str | None = None
    split: str | None = None

    @model_validator(mode="after")
    def _types_are_of_kept_columns(self) -> Self:
        if strays := sorted(self.keep_types.keys() - set(self.keep)):
            raise ValueError(f"keep_types has {strays[0]!r}, which is not in keep")
        return self


class Text(Section):
    encoder: str = DEFAULT_ENCODER
    max_tokens: int = Field(512, ge=8)
    placeholders: tuple[str, ...] = ()
    replace: dict[Annotated[str, Field(pattern=r"\S")], str] = {}

    def for_encoder(self, encoder: str, positions: int) -> Self:
        """For that encoder, which can read no more tokens than it has positions."""
        return self.model_copy(update={"encoder": encoder, "max_tokens": min(self.max_tokens, positions)})


class Variable(Section):
    kind: Literal["binary", "choice", "ordinal"]
    description: str = ""
    keywords: tuple[str, ...] = ()
    column: str | None = None
    classes: tuple[str, ...] = ()
    class_descriptions: dict[str, str] = {}
    codes: dict[str, str] = {}
    calibrator: Literal["auto", "identity", "temperature", "platt", "vector", "isotonic"] = "auto"
    keep_top_class: bool | Literal["auto"] = "auto"

    @property
    def binary(self) -> bool:
        return self.kind == "binary"

    @property
    def outcomes(self) -> tuple[str, ...]:
        """What a label can be, in the order of its codes."""
        return self.classes or BINARY_CLASSES

    @property
    def width(self) -> int:
        """How many logits, and probabilities, the variable has."""
        return len(self.classes) or 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.binary and (self.classes or self.keep_top_class != "auto"):
            raise ValueError("a binary variable takes neither classes nor keep_top_class")
        if not self.binary and len(self.classes) < 2:
            raise ValueError(f"a {self.kind} variable needs at least two classes")
        if len({name_key(name) for name in self.classes} - {""}) < len(self.classes):
            raise ValueError(f"classes {list(self.classes)} must differ in more than case and spacing")
        if self.calibrator == ("vector" if self.binary else "platt"):
            raise ValueError("platt is for binary variables, and vector for the others")
        if strays := sorted(self.class_descriptions.keys() - set(self.classes)):
            raise ValueError(f"class_descriptions has {strays[0]!r}, which is not one of classes {list(self.classes)}")
        for code, meaning in self.codes.items():
            if meaning not in (*self.outcomes, UNKNOWN_NAME):
                raise ValueError(f"code {code!r} means {meaning!r}; use one of {[*self.outcomes, UNKNOWN_NAME]}")
        return self


class Schema(Section):
    columns: Columns = Columns()
    text: Text = Text()
    variables: dict[Annotated[str, Field(pattern=r"\S")], Variable] = Field(min_length=1)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each variable's columns in a matrix of logits or probabilities."""
        spans, start = {}, 0
        for name, variable in self.variables.items():
            spans[name] = slice(start, start + variable.width)
            start += variable.width
        return spans

    @property
    def width(self) -> int:
        return sum(variable.width for variable in self.variables.values())

    def label_column(self, name: str) -> str:
        return self.variables[name].column or name

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if len({name_key(name) for name in self.variables}) < len(self.variables):
            raise ValueError("variables' names must differ in more than case and spacing")
        return self


def read_schema(path: Path) -> Schema:
    return read_settings(path, Schema.model_validate)
