"""Long work, in steps: two at a time, so that one is tokenized while the other is encoded, and with progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")
IN_FLIGHT = 2
TEXTS_A_STEP = 1024
Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""


def silent(stage: str, done: int, total: int) -> None:
    """The listener of callers who want no progress."""


def overlapped(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> Iterator[Result]:
    """The results in order. Unlike an executor's `map`, it takes a piece only when there is room for it."""
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(IN_FLIGHT, "scoring") as pool:
        for piece in pieces:
            running.append(pool.submit(work, piece))
            if len(running) == IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def in_steps(encode: Callable[[Sequence[Piece]], Result], texts: Sequence[Piece], progress: Progress) -> list[Result]:
    parts = []
    for part in overlapped(encode, (texts[at : at + TEXTS_A_STEP] for at in range(0, len(texts), TEXTS_A_STEP))):
        parts.append(part)
        progress("Encoding", min(len(parts) * TEXTS_A_STEP, len(texts)), len(texts))
    return parts
