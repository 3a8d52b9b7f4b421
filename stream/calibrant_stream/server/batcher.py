"""Scoring concurrent calls together, and knowing when there are too many."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

import pyarrow as pa

from calibrant_models.progress import IN_FLIGHT
from calibrant_models.reports.parser import Reports
from calibrant_models.scoring.model import CLOCK, Model
from calibrant_stream.codecs.arrow import json_rows

BATCH_REPORTS = 256
MOST_WAIT_S = 2.0
MOST_CHARACTERS = 32 * 2**20  # of the narratives that wait
ALWAYS_ROOM_FOR = 64  # reports, as the first estimates of speed are rough
MEMORY = 0.9  # of the estimate of speed, from one batch to the next


@dataclass(frozen=True)
class _Call:
    model: Model
    reports: Reports
    explain: bool
    reply: asyncio.Future[list[bytes]]


class Batcher:
    """No call waits for company: a batch is whatever has come while the cores were busy."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque()
        self._arrived = asyncio.Event()
        self._work, self._characters = 0, 0  # of the calls that have no reply yet
        self._seconds, self._done = 0.0, 1e-9

    @property
    def full(self) -> bool:
        wait_s = self._work * (self._seconds / self._done or MOST_WAIT_S) / IN_FLIGHT
        return self._characters > MOST_CHARACTERS or (self._work > ALWAYS_ROOM_FOR and wait_s > MOST_WAIT_S)

    async def score(self, model: Model, reports: Reports, *, explain: bool) -> list[bytes]:
        """Each report's record, as JSON."""
        call = _Call(model, reports, explain, asyncio.get_running_loop().create_future())
        work, characters = _work(call), sum(len(text or "") for text in reports.texts)
        self._work, self._characters = self._work + work, self._characters + characters
        self._calls.append(call)
        self._arrived.set()
        try:
            return await call.reply
        finally:
            self._work, self._characters = self._work - work, self._characters - characters

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_scoring() for _ in range(IN_FLIGHT)))

    async def _keep_scoring(self) -> None:
        while await self._arrived.wait():
            if batch := self._take():
                await self._answer(batch)
            else:
                self._arrived.clear()

    def _take(self) -> list[_Call]:
        batch: list[_Call] = []
        work = 0
        while self._calls and work < BATCH_REPORTS:
            if batch and (self._calls[0].model, self._calls[0].explain) != (batch[0].model, batch[0].explain):
                break
            if not (call := self._calls.popleft()).reply.done():  # or its caller has gone
                batch.append(call)
                work += _work(call)
        return batch

    async def _answer(self, batch: list[_Call]) -> None:
        began, start = time.monotonic(), 0
        try:
            rows = await asyncio.to_thread(_score, batch)
        except Exception as error:
            if len(batch) > 1:  # so that one caller's report fails no other's
                for call in batch:
                    await self._answer([call])
            elif not batch[0].reply.done():
                batch[0].reply.set_exception(error)
            return
        self._seconds = MEMORY * self._seconds + time.monotonic() - began
        self._done = MEMORY * self._done + sum(map(_work, batch))
        for call in batch:
            own, start = rows[start : start + len(call.reports.texts)], start + len(call.reports.texts)
            if not call.reply.done():
                call.reply.set_result(own)


def _work(call: _Call) -> int:
    """In reports. Explaining one scores it again for each sentence, of which there are about eight."""
    return len(call.reports.texts) * (8 if call.explain else 1)


def _score(batch: list[_Call]) -> list[bytes]:
    texts = [text for call in batch for text in call.reports.texts]
    reports = Reports(texts, pa.concat_tables(call.reports.fields for call in batch))
    return json_rows(batch[0].model.score_reports(reports, CLOCK.reserve(len(texts)), explain=batch[0].explain)[0])
