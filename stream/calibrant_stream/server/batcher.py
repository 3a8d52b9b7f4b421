"""Scoring concurrent calls together and in turns, and knowing when there are too many."""

import asyncio
import time
from bisect import bisect
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import pyarrow as pa

from calibrant_models.progress import IN_FLIGHT
from calibrant_models.reports.parser import Reports
from calibrant_models.scoring.model import CLOCK, Model
from calibrant_stream.codecs.arrow import json_rows

# Work is counted in usual reports.
BATCH_WORK = 256
LEAST_TURN, TURN_S = 32, 0.1
MOST_WAIT_S = 2.0
ALWAYS_ROOM_FOR = 64  # as the first estimates of speed are rough
USUAL_CHARACTERS, USUAL_SENTENCES = 1000, 8
MEMORY = 0.9  # of the estimate of speed, from one batch to the next


class Overloaded(Exception):
    """The call would wait too long for the others."""


@dataclass(eq=False)
class _Call:
    model: Model
    reports: Reports
    explain: bool
    work: list[int]  # of its first 0, 1, 2, … reports
    reply: asyncio.Future[list[bytes]]
    scored_at_us: int  # of its first report, so that a later one in a list is the later version
    work_left: int
    taken: int = 0
    rows: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class _Turn:
    call: _Call
    rows: range

    @property
    def work(self) -> int:
        return self.call.work[self.rows.stop] - self.call.work[self.rows.start]

    @property
    def fields(self) -> pa.Table:
        every = self.call.reports.fields
        return every if len(self.rows) == len(every) else every.slice(self.rows.start, len(self.rows))


class Batcher:
    """No call waits for company: a batch is whatever has come while the cores were busy.

    A large call is scored a turn at a time, and goes to the back of the queue after each. So it delays a small one by a
    turn, and takes no further turn once its caller has gone.
    """

    def __init__(self) -> None:
        self._queue: deque[_Call] = deque()
        self._unanswered: set[_Call] = set()
        self._arrived = asyncio.Event()
        self._seconds, self._done = 0.0, 1e-9

    def check_room(self, work: int = 1) -> None:
        """Taking turns, no other call gets more done than this one before this one ends; but each gets a turn."""
        most = max(work, self._turn)
        ahead = sum([other.work_left if other.work_left < most else most for other in self._unanswered])
        if ahead > ALWAYS_ROOM_FOR and ahead * self._seconds_each / IN_FLIGHT > MOST_WAIT_S:
            raise Overloaded

    async def score(self, model: Model, reports: Reports, *, explain: bool) -> list[bytes]:
        """Each report's record, as JSON. Raises Overloaded."""
        each = USUAL_SENTENCES if explain else 1  # explaining a report scores it again for each sentence
        work = [0, *accumulate(each * (1 + len(text or "") // USUAL_CHARACTERS) for text in reports.texts)]
        self.check_room(work[-1])
        call = _Call(model, reports, explain, work, asyncio.Future(), CLOCK.reserve(len(reports.texts)), work[-1])
        self._unanswered.add(call)
        self._queue.append(call)
        self._arrived.set()
        try:
            return await call.reply
        finally:
            self._unanswered.remove(call)

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_scoring() for _ in range(IN_FLIGHT)))

    @property
    def _seconds_each(self) -> float:
        return self._seconds / self._done or MOST_WAIT_S

    @property
    def _turn(self) -> int:
        return int(min(max(TURN_S / self._seconds_each, LEAST_TURN), BATCH_WORK))

    async def _keep_scoring(self) -> None:
        while await self._arrived.wait():
            if batch := self._take():
                await self._answer(batch)
            else:
                self._arrived.clear()

    def _take(self) -> list[_Turn]:
        batch: list[_Turn] = []
        work, turn = 0, self._turn
        for _ in range(len(self._queue)):
            call = self._queue[0]
            if batch and (
                work >= BATCH_WORK or (call.model, call.explain) != (batch[0].call.model, batch[0].call.explain)
            ):
                break
            if self._queue.popleft().reply.done():  # its caller has gone, or it has failed
                continue
            end = max(bisect(call.work, call.work[call.taken] + turn) - 1, call.taken + 1)
            batch.append(_Turn(call, range(call.taken, end)))
            call.taken, work = end, work + batch[-1].work
            if end < len(call.reports.texts):
                self._queue.append(call)
        return batch

    async def _answer(self, batch: list[_Turn]) -> None:
        began = time.monotonic()
        try:
            rows = iter(await asyncio.to_thread(_score, batch))
        except Exception as error:
            if len(batch) > 1:  # so that one caller's report fails no other's
                for turn in batch:
                    await self._answer([turn])
            elif not batch[0].call.reply.done():
                batch[0].call.reply.set_exception(error)
            return
        self._seconds = MEMORY * self._seconds + time.monotonic() - began
        self._done = MEMORY * self._done + sum(turn.work for turn in batch)
        for turn in batch:
            (call := turn.call).rows.update(zip(turn.rows, rows, strict=False))
            call.work_left -= turn.work
            if not call.work_left and not call.reply.done():
                call.reply.set_result([call.rows[row] for row in range(len(call.rows))])


def _score(batch: list[_Turn]) -> list[bytes]:
    texts = [turn.call.reports.texts[row] for turn in batch for row in turn.rows]
    fields = pa.concat_tables(turn.fields for turn in batch)
    times = [turn.call.scored_at_us + row for turn in batch for row in turn.rows]
    table = batch[0].call.model.score_reports(Reports(texts, fields), 0, explain=batch[0].call.explain)[0]
    at = table.column_names.index("scored_at")
    return json_rows(table.set_column(at, table.field(at), pa.array(times, table.field(at).type)))
