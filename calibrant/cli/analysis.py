"""Commands that put a bundle, or its scores, to work on files."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calibrant.cli.options import Backend, BundlePath, NewTable, PolicyPath, Reading, TablePath, reads_tables
from calibrant_models.errors import UserError


@reads_tables
def score(
    read: Reading,
    bundle: BundlePath,
    table: TablePath,
    out: NewTable,
    policy: PolicyPath = None,
    raw: Annotated[bool, Option("--raw", help="Add the uncalibrated v_prob, for audit.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add v_evidence, a sentence copied from the narrative.")] = False,
    backend: Backend = "auto",
) -> None:
    """Score a table. Both it and --out may be s3:// paths. If it is interrupted, the same command resumes.

    Example: calibrant score bundle reports.csv --out scored.parquet
    """
    from calibrant.analysis.scoring import score_file
    from calibrant.reports import terminal
    from calibrant.tables.remote import local_copies, shown
    from calibrant_models.scoring.model import load_model

    with local_copies([out], [bundle, table, policy]) as copies, terminal.progress_bar() as progress:
        model, target = load_model(bundle, policy, backend), copies.output(out)
        summary = score_file(model, read(copies.input(table)), target, raw=raw, explain=explain, progress=progress)
    terminal.show_notes(summary.notes)
    statuses = ", ".join(f"{count:,} {status}" for status, count in summary.statuses.items())
    resumed = f" {summary.resumed:,} were scored before the interruption." if summary.resumed else ""
    terminal.say(f"Wrote {summary.rows:,} rows to {shown(out)}: {statuses}; {summary.truncated:,} truncated.{resumed}")


@reads_tables
def evaluate(
    read: Reading,
    bundle: BundlePath,
    table: TablePath,
    policy: PolicyPath = None,
    json: Annotated[Path | None, Option(help="Write every figure here; - is stdout.")] = None,
    html: Annotated[Path | None, Option(help="Write a self-contained report here.")] = None,
    by: Annotated[str | None, Option(help="Show calibration by month, year, or this column's groups.")] = None,
    recall: Annotated[float, Option(min=0, max=1, help="Find the threshold for this recall.")] = 0.9,
    precision: Annotated[float, Option(min=0, max=1, help="And those that reach this precision.")] = 0.9,
    write_policy: Annotated[
        Path | None, Option(metavar="FILE", help="Write the thresholds for --precision as a policy.")
    ] = None,
    backend: Backend = "auto",
) -> None:
    """Measure a bundle on labelled reports that it was not trained on.

    Example: calibrant evaluate bundle labelled.csv --html report.html
    """
    from calibrant import api
    from calibrant.analysis.policy_file import check_replaceable_policy, write_policy_file
    from calibrant.reports import summaries, terminal, words
    from calibrant_models.files import refuse_overwriting

    refuse_overwriting([json, html, write_policy], [bundle, table, policy])
    if write_policy:
        check_replaceable_policy(write_policy)
    with terminal.progress_bar() as progress:
        evaluation = api.evaluate(
            bundle,
            read(table),
            policy=policy,
            by=by,
            recall=recall,
            precision=precision,
            html=html,
            backend=backend,
            progress=progress,
        )
    if not _write_json(json, evaluation):
        summaries.show_evaluation(evaluation)
        summaries.show_auto_coding(evaluation)
        summaries.show_decisions(evaluation)
        summaries.show_groups(evaluation)
    if write_policy:
        left = write_policy_file(write_policy, evaluation)
        terminal.show_notes([f"No threshold reaches that precision for {', '.join(left)}."] if left else [])
        doubtful = [n for n, v in evaluation.variables.items() if v.verdict in words.NO_AUTO_CODING and n not in left]
        if doubtful:
            terminal.show_notes([f"Auto-coding is not advised for {', '.join(doubtful)}. Consider taking those out."])
        terminal.say(f"Wrote the thresholds to {write_policy}.")


@reads_tables
def compare(
    read: Reading,
    old: Annotated[Path, Argument(metavar="OLD", help="The bundle in use.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The one that may take its place.")],
    table: TablePath,
    policy: PolicyPath = None,
    json: Annotated[Path | None, Option(help="Write every figure here; - is stdout.")] = None,
    backend: Backend = "auto",
) -> None:
    """Tell whether one bundle is better than another, on labelled reports that are new to both.

    Example: calibrant compare bundle bundle2 labelled.csv
    """
    from calibrant.reports import summaries, terminal
    from calibrant_models.evaluation.comparison import compare_bundles
    from calibrant_models.files import refuse_overwriting
    from calibrant_models.scoring.model import load_model

    refuse_overwriting([json], [old, new, table, policy])
    with terminal.progress_bar() as progress:
        comparison = compare_bundles(
            load_model(old, None, backend), load_model(new, policy, backend), read(table), progress
        )
    if not _write_json(json, comparison):
        summaries.show_comparison(comparison)


def info(bundle: BundlePath) -> None:
    """Show when, how and from what a bundle was made.

    Example: calibrant info bundle
    """
    from calibrant.reports import summaries
    from calibrant_models.bundle import load_bundle

    summaries.show_bundle(load_bundle(bundle))


@reads_tables
def aggregate(
    read: Reading,
    scored: Annotated[
        Path, Argument(metavar="SCORED", help="A file that score wrote, or the sink's folder. It may be in S3.")
    ],
    out: NewTable,
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN…", help="Kept columns, month or year.")] = None,
    amount: Annotated[
        str | None, Option("--sum", metavar="COLUMN", help="A kept amount to total, such as a claim's cost.")
    ] = None,
    labels: Annotated[Path | None, Option(help="A random labelled sample, to correct the groups.")] = None,
    plot: Annotated[Path | None, Option(help="Write a trend plot: .svg, .png or .html.")] = None,
    weight: Annotated[str | None, Option(help="The column of sampling weights, in place of the bundle's.")] = None,
    unweighted: Annotated[bool, Option("--unweighted", help="Count every report equally.")] = False,
    bundle: Annotated[list[Path] | None, Option(help="The bundle behind a file that is not Parquet.")] = None,
    time_zone: Annotated[str, Option(help="Where months and years begin, such as Asia/Shanghai.")] = "UTC",
) -> None:
    """Add scores up into expected counts, rates and amounts, with 90% intervals.

    Example: calibrant aggregate scored.parquet --by site year --out rates.csv
    """
    from calibrant.analysis.aggregation import aggregate as aggregation
    from calibrant.reports import terminal, trend
    from calibrant.tables.remote import local_copies, shown
    from calibrant.tables.writer import check_writable, write_table
    from calibrant_models.bundle import load_bundle

    if more and not by:
        raise UserError(f"Give one scored file or folder, not also {more[0]}.")
    if weight and unweighted:
        raise UserError("--weight and --unweighted contradict each other. Choose one.")
    keys = [*(by or []), *(more or [])]
    check_writable(out)
    if plot:
        trend.check_plottable(plot)
    with local_copies([out, plot], [scored, labels, *(bundle or [])]) as copies:
        target, picture = copies.output(out), plot and copies.output(plot)
        cards = [load_bundle(path).card() for path in bundle or []]
        source, sample = read(copies.input(scored)), read(copies.input(labels)) if labels else None
        result = aggregation.aggregate(source, keys, sample, "" if unweighted else weight, cards, time_zone, amount)
        if picture:
            trend.write_trend(picture, result, keys)
        write_table(target, result.table.schema, [result.table])
    terminal.show_notes(result.notes)
    terminal.say(f"Wrote {len(result.table):,} rows to {shown(out)}.")


@reads_tables
def drift(
    read: Reading,
    bundle: BundlePath,
    table: TablePath,
    out: Annotated[Path, Option(help="The alerts to write, as JSON Lines.")],
    policy: PolicyPath = None,
    config: Annotated[Path | None, Option(help="A service config, for its [monitor] settings.")] = None,
    backend: Backend = "auto",
) -> None:
    """Run the monitor's logic over a table, in row order.

    Example: calibrant drift bundle recent.csv --out alerts.jsonl
    """
    import orjson

    from calibrant.reports import terminal
    from calibrant_models.drift import replay
    from calibrant_models.drift.settings import MonitorSettings
    from calibrant_models.files import refuse_overwriting, write_atomically
    from calibrant_models.scoring.model import load_model
    from calibrant_stream.config import read_config

    refuse_overwriting([out], [bundle, table, policy, config])
    settings = read_config(config).monitor if config else MonitorSettings()
    with terminal.progress_bar() as progress:
        alerts, notes = replay.drift(load_model(bundle, policy, backend), read(table), settings, progress)
    write_atomically(out, b"".join(alert + b"\n" for alert in alerts))
    terminal.show_notes(notes)
    for alert in map(orjson.loads, alerts):
        terminal.say(f"By row {alert['records']:,}: {alert['message']}")
    terminal.say(f"Wrote {len(alerts)} alert{'s' * (len(alerts) != 1)} to {out}.")


def _write_json(path: Path | None, figures: object) -> bool:
    """Whether they went to stdout, which then has no room for anything else."""
    from calibrant_models.files import write_atomically
    from calibrant_models.stored import readable_json

    if path == Path("-"):
        sys.stdout.buffer.write(readable_json(figures))
    elif path:
        write_atomically(path, readable_json(figures))
    return path == Path("-")
