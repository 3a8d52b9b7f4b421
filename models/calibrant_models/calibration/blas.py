"""Small fits run on one BLAS thread. More only wait for each other, and on a busy machine for very long."""

from functools import cache
from typing import Any

import scipy.optimize  # noqa: F401  (loads the BLAS that the controller must find)
from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)


def one_blas_thread() -> Any:
    return _controller().limit(limits=1, user_api="blas")
