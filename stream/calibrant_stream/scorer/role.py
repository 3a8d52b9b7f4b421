"""The scorer: narratives in, calibrated records out, exactly once.

Three batches are in flight, so that fetching, tokenizing, encoding and committing overlap. While all three
are busy, records gather in the consumer, and so batches grow with the load.
"""

import asyncio
import logging
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiokafka import AIOKafkaConsumer, TopicPartition

from calibrant_models.card import Card
from calibrant_models.errors import UserError
from calibrant_models.reports.feedback import COLUMNS, OPTIONAL_COLUMNS
from calibrant_models.reports.parser import input_names
from calibrant_models.reports.status import STATUS_NAMES
from calibrant_models.scoring.model import CLOCK
from calibrant_stream.codecs.deletions import Echoes
from calibrant_stream.codecs.formats import Decoder, Encoder
from calibrant_stream.codecs.narratives import MOST_REPORTS_A_RECORD
from calibrant_stream.config import TopicKind, read_config
from calibrant_stream.kafka.cards import Refused, announce
from calibrant_stream.kafka.clients import fence, new_consumer, new_producer, running
from calibrant_stream.kafka.cluster import Cluster, Offsets
from calibrant_stream.kafka.membership import Membership
from calibrant_stream.kafka.patches import commit_as_member
from calibrant_stream.kafka.positions import Fetched, locate, record_before
from calibrant_stream.kafka.topics import Topics, partitions_of, progress_topic
from calibrant_stream.runtime.lifecycle import Context, Lifecycle, until_all, until_first
from calibrant_stream.runtime.serving import Served, Serving
from calibrant_stream.scorer.batches import Codecs, Result, fetch_settings, gather, score_batch
from calibrant_stream.scorer.checkpoints import (
    Checkpoint,
    Checkpoints,
    group_checkpoints,
    lasting_checkpoints,
    start_new_group,
)
from calibrant_stream.scorer.outputs import settle_outputs, still_open
from calibrant_stream.scorer.transaction import Committer, Limits, Oversized

log = logging.getLogger(__name__)
IN_FLIGHT = 3
CLOCK_SKEW_S = 60
LABEL_FIELDS = ("id", *COLUMNS, *OPTIONAL_COLUMNS)


@dataclass(frozen=True)
class _Job:
    epoch: int
    began: float
    batch: list[Fetched]
    scored_until_us: int
    result: asyncio.Future[Result]


class Scorer:
    """What outlives a start over."""

    def __init__(self, context: Context, config_path: Path) -> None:
        kafka = context.config.kafka
        self.context, self.pool = context, ThreadPoolExecutor(IN_FLIGHT, "batch")
        self.codecs = Codecs(Decoder(kafka, "narratives"), Encoder(kafka))
        self.source = Serving(context.endpoints, partial(_named_in, config_path), self._announce, self._check)
        self.limits: dict[TopicKind, Limits] = defaultdict(Limits)
        outcomes = (*STATUS_NAMES, "dead_letter", "tombstone")
        self.records = context.endpoints.counter("records", "Input records committed", "outcome", outcomes)
        self.seconds = context.endpoints.histogram("batch_seconds", "From a batch's start to its commit")
        self._lifecycle, self._started = Lifecycle(context), False

    async def run(self) -> None:
        await self._lifecycle.run(self._work)

    def _check(self, new: Card) -> None:
        columns, variables = new.spec.columns, new.spec.variables
        known = {*columns.id, *columns.text, *input_names(columns, new.kept).values(), *LABEL_FIELDS}
        known |= {*variables, *map(new.spec.label_column, variables)}
        if strays := sorted(self.context.config.kafka.fields.keys() - known):
            raise UserError(f"[kafka.fields] names {strays[0]!r}, which bundle {new.bundle} does not read.")

    async def _announce(self, card: Card, refused: Refused | None) -> None:
        await self.context.ask_registry(self.codecs.encoder.prepare, card.columns)
        await announce(self.context.config.kafka, card, refused)

    async def _work(self, cluster: Cluster, topics: Topics) -> None:
        try:
            self._lifecycle.also_watched = {"progress": await progress_topic(cluster)}
        except UserError as lack:
            log.warning("Progress is kept only in the group's offsets, which expire while no scorer runs. %s", lack)
            self._lifecycle.also_watched = {}
        topics = topics | self._lifecycle.also_watched
        await self.context.ask_registry(self.codecs.encoder.prepare, self.source.model.card.columns)
        if not self._started:
            await start_new_group(cluster, topics)
            self._started = True
        consumer = new_consumer(cluster.kafka, "scorer", **fetch_settings(self.context.config.scorer))
        async with AsyncExitStack() as producing, running(consumer):
            session = _Session(self, cluster, topics, consumer, producing)
            await until_first(session.fetch(), session.commit(), self.source.follow())


def _named_in(config_path: Path) -> Served:
    config = read_config(config_path)
    return Served(config.bundle, config.policy, config.scorer.backend)


class _Session:
    """One consumer's time in the group."""

    _committer: Committer

    def __init__(
        self, scorer: Scorer, cluster: Cluster, topics: Topics, consumer: AIOKafkaConsumer, producing: AsyncExitStack
    ) -> None:
        self._scorer, self._context, self._kafka = scorer, scorer.context, cluster.kafka
        self._cluster, self._topics, self._consumer, self._producing = cluster, topics, consumer, producing
        self._member = Membership(consumer, topics["narratives"].name, self._take_over, producing.aclose)
        self._checkpoints: Checkpoints = {}
        self._echoes = Echoes()
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()
        self._slots = asyncio.Semaphore(IN_FLIGHT)

    async def fetch(self) -> None:
        settings = self._context.config.scorer
        while await self._slots.acquire() and not self._context.stop.is_set():
            if not (batch := await gather(self._member, settings)):
                self._slots.release()
                continue
            records = [record for fetched in batch for record in fetched.records]
            epoch, codecs, values = self._member.epoch, self._scorer.codecs, [record.value for record in records]
            follows = self._echoes.before_tombstones(records)
            if not codecs.decoder.is_prepared(values):
                await self._context.ask_registry(codecs.decoder.prepare, values)
            model, began_us = self._scorer.source.model, CLOCK.reserve(most := MOST_REPORTS_A_RECORD * len(records))
            work = self._scorer.pool.submit(score_batch, model, settings, codecs, records, follows, began_us)
            result = asyncio.wrap_future(work)
            self._jobs.put_nowait(_Job(epoch, time.monotonic(), batch, began_us + most, result))
        await self._jobs.join()

    async def commit(self) -> None:
        member = self._member
        while True:
            job = await self._jobs.get()
            await self._topics["narratives"].confirm(self._cluster)
            result = await job.result
            async with member.lock:
                written = await self._commit(job, result) if job.epoch == member.epoch else {}
            self._slots.release()
            self._jobs.task_done()
            if written and await still_open(self._cluster, written) and job.epoch == member.epoch:
                member.resume_again()

    async def _commit(self, job: _Job, result: Result) -> Offsets:
        reached: Checkpoints = {}
        for fetched in job.batch:
            before = reached.get(fetched.partition) or self._checkpoints[fetched.partition]
            reached[fetched.partition] = before.past(fetched).model_copy(update={"clock_us": job.scored_until_us})
        try:
            written = await self._committer.commit(result, reached)
        except Oversized as refusal:
            log.warning("Sending less at a time, as %s", refusal.args[0])
            self._member.resume_again()
            return {}
        self._checkpoints |= reached
        self._scorer.seconds.observe(time.monotonic() - job.began)
        for outcome, count in result.outcomes.items():
            self._scorer.records.labels(outcome).inc(count)
        return written

    async def _take_over(self, partitions: set[TopicPartition]) -> Offsets:
        """Where each partition resumes.

        A scorer commits under the transactional id of its first partition. Fencing each of its partitions' ids ends
        whatever a dead scorer left open there, which would hold up readers until it timed out.
        """
        kafka, endpoints = self._kafka, self._context.endpoints
        endpoints.working, self._checkpoints = False, {}
        await announce(kafka, self._scorer.source.model.card, self._scorer.source.refused)
        if ids := [kafka.transactional_id(each.partition) for each in sorted(partitions)]:
            await until_all(*(fence(kafka, id_) for id_ in ids))
            self._checkpoints = await self._recover(partitions)
            producer = await self._producing.enter_async_context(running(new_producer(kafka, ids[0])))
            commit_as_member(producer, self._consumer)
            self._committer = Committer(kafka, producer, ids[0], self._topics, self._scorer.limits)
            await self._committer.commit(Result(), self._checkpoints)
        endpoints.working = True
        return {partition: checkpoint.offset for partition, checkpoint in self._checkpoints.items()}

    async def _recover(self, partitions: set[TopicPartition]) -> Checkpoints:
        found = await group_checkpoints(self._cluster, partitions)
        # Other scorers' too: once this one has written, what they lost could no longer be seen.
        everyone = await self._cluster.committed(self._kafka.group("scorer"), partitions_of(self._topics["narratives"]))
        lost_outputs = await settle_outputs(self._cluster, self._topics, map(Checkpoint.of_group, everyone.values()))
        self._context.report(lost_outputs)
        if partitions - found.keys():
            found = await lasting_checkpoints(self._kafka, self._topics) | found
        CLOCK.move_past(latest_us := max((each.clock_us for each in found.values()), default=0))
        if (ahead_s := latest_us / 1e6 - time.time()) > CLOCK_SKEW_S:
            log.warning("An earlier scorer's clock was %.0f s ahead. scored_at stays ahead, to keep its order", ahead_s)
        located = {}
        for number, at in enumerate(sorted(partitions)):
            if at not in found:
                log.warning("There is no checkpoint for %s, partition %d, so it is read from its start", *at)
            checkpoint = found.get(at, Checkpoint()).noting(lost_outputs[number :: len(partitions)])
            located[at], gaps = await locate(self._cluster, self._topics["narratives"], at.partition, checkpoint)
            self._context.report(gaps)
            self._echoes.recall(at.partition, *await record_before(self._cluster, at, located[at]))
        return located
