"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, **options: Any) -> F:
    """Compile on first use, cache on disk, and release the GIL while running."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function))


def summing_kernel(function: F) -> F:
    """A kernel whose sums may be taken in any order, and so in vector registers."""
    return kernel(function, fastmath={"reassoc", "contract"})
