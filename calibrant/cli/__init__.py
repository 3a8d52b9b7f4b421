"""The command line. Commands import what they need when they run, so that --help is quick."""

import io
import logging
import os
import sys

import typer

from calibrant.cli import analysis, service, training
from calibrant.extras import install_advice
from calibrant_models.errors import NEEDS_POSIX, UserError

app = typer.Typer(
    help="Calibrated probabilities from incident narratives, over Kafka or files.\n\nStart with: calibrant demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, which hold narratives
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    service.demo,
    training.init,
    training.ask,
    training.train,
    analysis.score,
    analysis.evaluate,
    analysis.compare,
    analysis.info,
    analysis.aggregate,
    analysis.drift,
    training.review,
    training.recalibrate,
    training.learn,
    service.run,
    service.serve,
    service.broker,
    service.publish,
    service.redrive,
    service.compact,
    service.doctor,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as every output is, whatever the locale
    logging.basicConfig(format="%(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    for package in ("calibrant_models", "calibrant_stream"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        if not hasattr(os, "register_at_fork"):
            raise UserError(NEEDS_POSIX)
        with install_advice():
            app(prog_name="calibrant")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        print(f"Error: cannot use {error.filename}: {error.strerror or error}. Check the path.", file=sys.stderr)
        sys.exit(2)
