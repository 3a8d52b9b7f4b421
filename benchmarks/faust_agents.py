"""Plain Faust agents, as baselines. Usage: python -m benchmarks.faust_agents parse|score CONFIG RECORDS

Each prints the wall and CPU seconds that it took a record, after its first thousand.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import faust
import orjson

from benchmarks.no_encoder import model_without_encoder
from calibrant_stream.codecs.arrow import json_rows
from calibrant_stream.codecs.calibrated import record_headers
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.config import Scorer, read_config

WARM_UP = 1024


async def main(job, config, records):
    kafka, marks, count = config.kafka, [], 0
    app = faust.App(
        f"{kafka.prefix}.faust-{job}",
        broker=f"kafka://{kafka.bootstrap}",
        web_enabled=False,
        value_serializer="raw",
        topic_disable_leader=True,
        topic_allow_declare=False,
        producer_compression_type="snappy",
        datadir=config.sink.path.parent / "faust",
    )

    def counted(more):
        nonlocal count
        count += more
        if count >= (records if marks else WARM_UP):
            marks.append((time.perf_counter(), time.process_time(), count))
        if len(marks) == 2:
            wall, cpu, done = (last - first for first, last in zip(*marks, strict=True))
            print(wall / done, cpu / done, flush=True)
            os._exit(0)

    async def parse(stream):
        async for value in stream:
            orjson.loads(value)
            counted(1)

    async def score(stream):
        """Calibrant's own batch arithmetic, so that only the plumbing differs."""
        model, out = model_without_encoder(config.bundle), app.topic(kafka.topic("calibrated"))
        reader, decoder = NarrativeReader(model.card, Scorer()), Decoder(kafka, "narratives")
        async for values in stream.take(config.scorer.batch_size, within=config.scorer.deadline_ms / 1000):
            reports, *_ = reader.read(values, decoder)
            table, encoded = model.score_reports(reports, time.time_ns() // 1000)
            for id_, value, headers in zip(
                reports.ids, json_rows(table), record_headers(model.card, encoded.logits), strict=True
            ):
                await out.send(key=id_.encode(), value=value, headers=headers)
            counted(len(values))

    topics = ("calibrated", "labels") if job == "parse" else ("narratives",)
    app.agent(app.topic(*map(kafka.topic, topics)))(parse if job == "parse" else score)
    app.finalize()
    await app.start()
    await asyncio.sleep(900)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], read_config(Path(sys.argv[2])), int(sys.argv[3])))
