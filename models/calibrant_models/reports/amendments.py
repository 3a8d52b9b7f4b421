"""Which of the rows that share an id counts. `aggregate` and the monitor apply the same order in their own stores."""

from collections.abc import Sequence

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints


def current_rows(ids: Sequence[object], versions: Floats, placeholders: Bools) -> Ints:
    """For each row, the one that stands for its id: the last of the highest version that is not just a placeholder."""
    order = np.lexsort((np.nan_to_num(versions, nan=-np.inf), ~placeholders)).tolist()
    last = {ids[row]: row for row in order}
    return np.array([last[id_] for id_ in ids], np.int64)
