"""The demo from start to finish."""

import asyncio
import uuid
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import orjson
import pyarrow.parquet as pq

from calibrant.demo import stage
from calibrant.demo.stream import Seen, Stalled, stream
from calibrant.reports import terminal
from calibrant.reports.numbers import figure
from calibrant.service import role_command
from calibrant_models.bundle import load_bundle
from calibrant_models.card import CALIBRATED
from calibrant_models.drift.overview import overview
from calibrant_models.drift.store import Store
from calibrant_models.errors import UserError
from calibrant_models.reports.labelled import label_columns
from calibrant_models.reports.narrative import join_text
from calibrant_models.reports.reports import ReportTable
from calibrant_models.reports.source import TableSource
from calibrant_models.schema import Schema
from calibrant_stream.config import Config, read_config
from calibrant_stream.local.broker import local_broker
from calibrant_stream.publish import Keyed, label_records, narrative_records
from calibrant_stream.runtime.processes import supervised

VARIABLES_SAMPLED = 5


def run_demo(out: Path, bootstrap: str | None, prefix: str | None, real: tuple[Path, TableSource] | None) -> None:
    """`real` is a bundle and a table. Without them it makes its own, with a drift."""
    stage.clear_stage(out, [real[0], real[1].path] if real else [])
    with ExitStack() as stack:
        if bootstrap is None:
            terminal.say("Starting Apache Kafka on loopback.")
        address = bootstrap or stack.enter_context(local_broker()).bootstrap
        if real is None:
            terminal.say(f"Training a frozen bundle on {stage.TRAINING_ROWS:,} synthetic crash reports. None is real.")
        bundle_path, source = real or stage.train_on_synthetic_reports(out)
        bundle = load_bundle(bundle_path)
        narratives = list(narrative_records(source, bundle.schema, bundle.kept))
        if not narratives:
            raise UserError(f"{source.path} has a header and no rows.")
        labelled = label_columns(ReportTable(source, bundle.schema.columns, {}), bundle.schema)
        labels = list(label_records(source, bundle.schema)) if labelled else []
        prefix = prefix or (f"calibrant-demo-{uuid.uuid4().hex[:8]}" if bootstrap else "calibrant")
        config_path = stage.write_config(out, bundle_path, address, prefix, own_cluster=bootstrap is not None)
        config = read_config(config_path)
        terminal.say(f"Streaming {len(narratives):,} reports through {prefix}.narratives, and their labels after them.")
        if real is None:
            terminal.say(f"After {stage.HEALTHY_ROWS:,} comes a drift: black ice, which the reports do not mention.")
        log = stack.enter_context((out / stage.LOG).open("wb"))
        roles = stack.enter_context(supervised(role_command(config_path), stderr=log))
        try:
            seen = asyncio.run(stream(config, roles, narratives, labels))
        except ConnectionError as error:
            raise UserError(f"The demo {error}. Check --bootstrap, or leave it out for a local broker.") from None
        except Stalled as error:
            raise SystemExit(f"{error} See {out / stage.LOG}.") from None
    _show_samples(bundle.schema, seen, narratives)
    _show_results(config, seen, Counter(key.decode() for key, _ in narratives))


def _show_samples(schema: Schema, seen: Seen, narratives: list[Keyed]) -> None:
    by_id = dict(narratives)
    for record in seen.samples:
        sent = orjson.loads(by_id[record["id"].encode()])
        text = join_text([sent.get(name) for name in schema.columns.text], schema.columns.text_width)
        scores = []
        for name, variable in list(schema.variables.items())[:VARIABLES_SAMPLED]:
            p, answer = record[name + CALIBRATED], record.get(f"{name}_answer")
            scores.append(f"{name} {p:.2f}" if variable.binary else f"{name}={answer} {p[answer]:.2f}")
        print(f"\n{text[:300]}\n  → {', '.join(scores)}")
    print()


def _show_results(config: Config, seen: Seen, sent: Counter[str]) -> None:
    with closing(Store(config.monitor.state, read_only=True)) as state:
        variables = overview(state, config.monitor).variables
    rows = [
        [
            t.variable,
            variable.health,
            f"{t.figures.window:,}",
            f"{t.figures.ece:.4f}",
            figure(t.figures.ece_noise_floor),
        ]
        for variable in variables
        if (t := variable.measured)
    ]
    terminal.show_table(
        ["variable", "state", "labels", "ECE", "noise floor"], rows, "The monitor's latest window", words=2
    )
    stored = Counter(pq.read_table(config.sink.path, columns=["id"])["id"].to_pylist())
    if not sent == seen.ids == stored:
        raise SystemExit(
            f"{sent.total():,} reports went in; the topic has {seen.records:,}, and Parquet {stored.total():,}."
        )
    print(f"All {sent.total():,} reports are in {config.kafka.topic('calibrated')} and in Parquet, exactly once.")
    print(f"The Parquet is in {config.sink.path}")
