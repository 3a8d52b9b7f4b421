"""Batches of similar length, so that little work goes to padding."""

from collections.abc import Sequence

import numpy as np

from calibrant_kernels.arrays import Ints


def by_length(lengths: Ints, token_budget: int, max_rows: int) -> list[Ints]:
    """Row numbers in batches of at most `token_budget` padded tokens, the longest first.

    A row longer than the budget goes alone. A batch also ends where a row would be under 3/4 of its width.
    """
    order = np.argsort(-lengths, kind="stable")
    descending = -lengths[order]
    batches: list[Ints] = []
    start = 0
    while start < len(order):
        width = -int(descending[start])
        fit = start + min(max(token_budget // width, 1), max_rows)
        end = min(fit, int(np.searchsorted(descending, -0.75 * width, side="right")))
        batches.append(order[start:end])
        start = end
    return batches


def rounded_up(lengths: Ints, step: int, positions: int) -> Ints:
    """Widths in few sizes, because libraries compile and keep code for each shape that they meet."""
    return np.minimum(-(-lengths // step) * step, positions)


def pad(rows: Sequence[Ints], width: int) -> tuple[Ints, Ints]:
    """Token ids and their mask, as int32 matrices."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int32)
