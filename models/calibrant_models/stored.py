"""Values that are saved as JSON and read back exactly, with no pickle."""

from typing import Annotated

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.errors import UserError

_AS_LIST = PlainSerializer(lambda array: array.tolist())
FloatArray = Annotated[Floats, PlainValidator(lambda value: np.array(value, np.float64, order="C")), _AS_LIST]
IntArray = Annotated[Ints, PlainValidator(lambda value: np.array(value, np.int64, order="C")), _AS_LIST]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


def check_format(what: object, found: object, supported: int) -> None:
    """Every earlier version is read too."""
    if found not in range(1, supported + 1):
        raise UserError(
            f"{what} has format version {found}, and this Calibrant reads up to version {supported}. "
            "Use the release that wrote it, or a later one."
        )


def readable_json(figures: object) -> bytes:
    return orjson.dumps(figures, lambda array: array.tolist(), orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
