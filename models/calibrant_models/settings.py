"""TOML files checked by pydantic: schemas, policies and service configs."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from calibrant_models.errors import UserError

T = TypeVar("T")
MAY_BE_SECRET = ("password", "webhook", "registry", "token_url", "routing_key")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def read_settings(path: Path, build: Callable[[dict[str, Any]], T]) -> T:
    try:
        return check_settings(path, tomllib.loads(path.read_text(encoding="utf-8-sig")), build)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"{path} is not valid UTF-8 TOML: {error}.") from None


def check_settings(place: object, content: Any, build: Callable[[dict[str, Any]], T]) -> T:
    try:
        return build(content)
    except ValidationError as error:
        raise UserError(f"{place}: {'; '.join(_explain(problem) for problem in error.errors())}.") from None


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a known key"  # without its value, which may be a misplaced secret
    if problem["type"] == "missing":
        return f"{key} is required"
    message = str(problem["msg"]).removeprefix("Value error, ")
    if isinstance(problem["input"], dict) or any(word in key for word in MAY_BE_SECRET):
        return f"{key}: {message}" if key else message
    return f"{key} = {problem['input']!r}: {message}"
