"""Commands that work with Kafka."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from calibrant.cli.options import Backend, BundlePath, ConfigPath, PolicyPath, Reading, TablePath, reads_tables
from calibrant_models.errors import UserError


@reads_tables
def demo(
    read: Reading,
    out: Annotated[Path, Option(help="The folder for the Parquet, the bundle and the logs.")] = Path("calibrant-demo"),
    bootstrap: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Your own Kafka, in place of a local one.")
    ] = None,
    prefix: Annotated[str | None, Option(help="Of its topics. On your own Kafka, a new one by default.")] = None,
    bundle: Annotated[Path | None, Option(help="With --data: stream a real table through this bundle.")] = None,
    data: Annotated[Path | None, Option(help="With --bundle: the table.")] = None,
) -> None:
    """Run the whole pipeline once, on synthetic reports or your own.

    Example: calibrant demo
    """
    from calibrant.demo.show import run_demo

    if (bundle is None) != (data is None):
        raise UserError("--bundle and --data go together. Give both, or neither for synthetic reports.")
    run_demo(out, bootstrap, prefix, (bundle, read(data)) if bundle and data else None)


def run(
    config: ConfigPath,
    role: Annotated[Literal["scorer", "sink", "monitor"] | None, Option(help="Just this one; all by default.")] = None,
    tethered: Annotated[bool, Option("--tethered", hidden=True)] = False,
) -> None:
    """Run the service until SIGTERM or Ctrl-C.

    Example: calibrant run calibrant.toml
    """
    from calibrant import service

    if role is None:
        raise Exit(service.run_all(config))
    service.run_role(config, role, tethered=tethered)


def serve(
    bundle: BundlePath,
    policy: PolicyPath = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 9313,
    host: Annotated[str, Option(help="Any but loopback needs a token in CALIBRANT_SERVE_TOKEN.")] = "127.0.0.1",
    backend: Backend = "auto",
) -> None:
    """Answer POST /score with calibrated records, until SIGTERM or Ctrl-C.

    Example: calibrant serve bundle --port 9313
    """
    from calibrant import service
    from calibrant_stream.runtime.serving import Served

    service.run_server(Served(bundle, policy, backend), host, port)


def redrive(config: ConfigPath) -> None:
    """Send the dead letters back to the narratives topic, once their cause is fixed.

    Example: calibrant redrive calibrant.toml
    """
    from calibrant.reports import terminal
    from calibrant_stream import redrive as redriving
    from calibrant_stream.config import read_config

    done = redriving.redrive(settings := read_config(config))
    if done.superseded:
        terminal.show_notes([f"{done.superseded:,} were left, as a later version of their report has come since."])
    if done.deleted:
        terminal.show_notes([f"{done.deleted:,} were left, as their report has since been deleted."])
    if done.incomplete:
        terminal.show_notes([f"{done.incomplete:,} were left, as they were cut to fit or are not from this input."])
    terminal.say(f"Sent {done.sent:,} dead letters back to {settings.kafka.topic('narratives')}.")


def compact(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="The sink's folder. It may be in S3.")],
    purge: Annotated[bool, Option("--purge", help="Also erase the rows of deleted reports, for good.")] = False,
) -> None:
    """Merge each finished day's Parquet files into few. Sinks may go on running.

    Example: calibrant compact parquet
    """
    from calibrant.reports import terminal
    from calibrant.tables.remote import location
    from calibrant_stream.s3 import without_waiting
    from calibrant_stream.sink import upkeep

    with without_waiting(), terminal.progress_bar() as progress:
        done = upkeep.compact(location(folder), erase=purge, progress=progress)
    days = f"{done.days:,} day{'s' * (done.days != 1)}"
    merged = f"Merged the {done.files_before:,} files of {days} into {done.files_after:,}."
    terminal.say(merged if done.days else "No finished day is left to merge. A day ends at midnight UTC.")
    if purge:
        terminal.say(f"Erased the rows of {done.erased_reports:,} deleted reports.")
    if left := done.unerased_files:
        terminal.show_notes([f"Deleted reports remain in {len(left):,} files that no sink wrote, such as {left[0]}."])


def broker(
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any free one.")] = 9092,
    data: Annotated[Path | None, Option(help="Keep its records here. By default they vanish when it stops.")] = None,
) -> None:
    """Run a local Apache Kafka, for trials.

    Example: calibrant broker --data kafka-data
    """
    from calibrant import service

    raise Exit(service.run_broker(port, data))


@reads_tables
def publish(
    read: Reading,
    config: ConfigPath,
    table: TablePath,
    labels: Annotated[bool, Option("--labels", help="Send its labels or feedback, not its narratives.")] = False,
    rate: Annotated[float | None, Option(min=0.001, help="At most this many records a second.")] = None,
) -> None:
    """Put a table onto the narratives topic, or the labels topic.

    Example: calibrant publish calibrant.toml reports.csv
    """
    from calibrant.reports import terminal
    from calibrant_stream.config import read_config
    from calibrant_stream.publish import publish_table

    sent, topic, notes = publish_table(read_config(config), read(table), labels=labels, rate=rate)
    terminal.show_notes(notes)
    terminal.say(f"Published {sent:,} records to {topic}.")


def doctor(
    bundle: Annotated[
        Path | None, Argument(metavar="[BUNDLE]", help="By default the config's, or the default encoder.")
    ] = None,
    config: Annotated[Path | None, Option(help="Also check this service's access to Kafka.")] = None,
) -> None:
    """Check and time each backend on this machine.

    Example: calibrant doctor bundle --config calibrant.toml
    """
    from calibrant.doctor import examine
    from calibrant.reports import terminal

    checks = examine(bundle, config)
    terminal.show_table(["check", "result", "detail"], [[c.subject, c.result, c.detail] for c in checks], words=3)
    raise Exit(int(any(check.result == "failed" for check in checks)))
