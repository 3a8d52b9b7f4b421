"""Commands that make schemas, sheets and bundles."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from calibrant.cli.options import Backend, BundlePath, NewBundle, NewTable, Reading, Seed, TablePath, reads_tables
from calibrant_models.errors import UserError

SchemaPath = Annotated[Path, Argument(metavar="SCHEMA", help="A TOML file; init drafts one.")]
AnswersPath = Annotated[Path | None, Option(help="A teacher's probabilities, as ask writes them.")]


@reads_tables
def init(
    read: Reading,
    table: Annotated[Path | None, Argument(metavar="[TABLE]", help="A table of reports and their labels.")] = None,
    out: Annotated[Path | None, Option(help="The schema to write. By default it is printed.")] = None,
    template: Annotated[str | None, Option(help="Ready-made variables: road-crash.")] = None,
    label: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Draft just this as a variable. Repeat it for more.")
    ] = None,
) -> None:
    """Draft a schema from a table, or from a template.

    Example: calibrant init reports.csv --out schema.toml
    """
    from calibrant.analysis.drafting import draft
    from calibrant.reports import terminal
    from calibrant_models.files import refuse_overwriting, write_atomically

    refuse_overwriting([out], [table])
    if label and (template or not table):
        raise UserError("--label names a column of a table. Give a table, and no --template.")
    if table:
        schema, notes = draft.draft_schema(read(table), template, label or ())
        terminal.show_notes(notes)
    elif template:
        schema = draft.template(template)
    else:
        raise UserError("Give a table to draft from, or --template road-crash.")
    if out:
        if out.is_file() and out.read_bytes() not in (b"", schema.encode()):
            raise UserError(f"{out} exists, and may hold your edits. Choose another --out, or remove it.")
        write_atomically(out, schema.encode())
        terminal.say(f"Wrote {out}. Read it through before training.")
    else:
        print(schema, end="")


@reads_tables
def ask(
    read: Reading,
    schema: SchemaPath,
    table: TablePath,
    out: NewTable,
    teacher: Annotated[
        str | None,
        Option(
            metavar="NAME|URL", help="An entailment model, or an OpenAI-compatible endpoint. By default a local one."
        ),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Have this many reports read, not all.")] = None,
    model: Annotated[str | None, Option(help="Of an endpoint that serves several.")] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests to an endpoint at a time.")] = 4,
    timeout: Annotated[float, Option(min=0.01, help="Seconds to wait for an endpoint's reply.")] = 120,
    seed: Seed = 0,
    backend: Backend = "auto",
) -> None:
    """Have a large model answer each variable from its description. The same command resumes.

    Example: calibrant ask schema.toml reports.csv --limit 2000 --out answers.parquet
    """
    from calibrant.analysis import asking
    from calibrant.reports import terminal
    from calibrant_models.files import refuse_overwriting
    from calibrant_models.schema import read_schema

    refuse_overwriting([out], [schema, table])
    choice = asking.TeacherChoice(teacher, model, concurrency, timeout)
    with terminal.progress_bar() as progress:
        asked = asking.ask(read_schema(schema), read(table), out, choice, limit, seed, backend, progress)
    terminal.show_notes(asked.notes)
    terminal.say(
        f"Wrote {asked.rows:,} reports to {out}, model-labelled by {asked.teacher}. They are not calibrated, so do not "
        f"add them up. Next: calibrant review {schema} {table} --answers {out} --budget 300 --out sheet.xlsx"
    )


@reads_tables
def train(
    read: Reading,
    schema: SchemaPath,
    out: NewBundle,
    tables: Annotated[
        list[Path] | None, Argument(metavar="TABLE…", help="Reports that people have labelled, such as review sheets.")
    ] = None,
    answers: AnswersPath = None,
    frozen: Annotated[bool, Option("--frozen", help="Fit heads on the pretrained encoder. Needs no torch.")] = False,
    fast: Annotated[bool, Option("--fast", help="Train a small convolutional encoder, for CPUs.")] = False,
    encoder: Annotated[str | None, Option(help="A hub name or a folder, in place of the schema's.")] = None,
    loss: Annotated[Literal["log", "brier"], Option(help="The training loss.")] = "log",
    split_by_time: Annotated[bool, Option("--split-by-time", help="Hold out the latest rows.")] = False,
    distil_from: Annotated[
        Path | None, Option(metavar="BUNDLE", help="With --fast: learn from this bundle too.")
    ] = None,
    unlabelled: Annotated[
        Path | None, Option(help="With --fast: more reports to distil on. Trains a teacher if needed.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Train, calibrate and test a bundle.

    Example: calibrant train schema.toml reports.csv --out bundle
    """
    from calibrant import api
    from calibrant.reports import summaries, terminal
    from calibrant_models.bundle import REPORT

    with terminal.progress_bar() as progress:
        evaluation = api.train(
            schema,
            list(map(read, tables or [])),
            out,
            answers=answers and read(answers),
            frozen=frozen,
            fast=fast,
            encoder=encoder,
            loss=loss,
            split_by_time=split_by_time,
            distil_from=distil_from,
            unlabelled=unlabelled and read(unlabelled),
            seed=seed,
            progress=progress,
        )
    terminal.show_notes(evaluation.notes)
    summaries.show_verdicts(evaluation, summaries.SCREEN_ROWS)
    terminal.say(f"Wrote bundle {evaluation.bundle} to {out}. Its report is {out / REPORT}.")


@reads_tables
def review(
    read: Reading,
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle or, before there is one, a schema.")],
    table: TablePath,
    budget: Annotated[int, Option(min=1, help="How many reports can be labelled.")],
    out: Annotated[Path, Option(help="The sheet to write: .xlsx or .csv.")],
    more: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    audit: Annotated[
        float | None, Option(min=0, max=1, help="The share that is drawn at random: 0.25, or 0.75 with --answers.")
    ] = None,
    labelled: Annotated[
        list[Path] | None, Option(metavar="TABLE…", help="Tables whose reports need no more labels.")
    ] = None,
    answers: AnswersPath = None,
    suggest: Annotated[
        bool, Option("--suggest", help="Show the three likeliest classes, but not on audit rows.")
    ] = False,
    seed: Seed = 0,
    backend: Backend = "auto",
) -> None:
    """Pick the reports that are most worth labelling.

    Example: calibrant review bundle unlabelled.csv --budget 500 --out sheet.xlsx
    """
    from calibrant.analysis.review.sheet import Request, review_sheet
    from calibrant.reports import terminal
    from calibrant.tables.writer import check_writable, write_table
    from calibrant_models.bundle import load_bundle
    from calibrant_models.files import refuse_overwriting
    from calibrant_models.schema import read_schema

    if more and not labelled:
        raise UserError(f"Give one table to choose from, not also {more[0]}.")
    labelled = [*(labelled or []), *(more or [])]
    refuse_overwriting([out], [bundle, table, answers, *labelled])
    check_writable(out, budget)
    if out.exists():
        raise UserError(f"{out} exists, and may hold someone's labels. Choose another --out, or remove it.")
    start = read_schema(bundle) if bundle.is_file() else load_bundle(bundle)
    if audit is None:
        audit = 0.75 if answers else 0.25  # with a teacher, labels are needed mostly to calibrate
    request = Request(budget, audit, list(map(read, labelled)), seed, read(answers) if answers else None, suggest)
    with terminal.progress_bar() as progress:
        sheet = review_sheet(start, read(table), request, backend, progress)
    write_table(out, sheet.schema, [sheet], for_people=True)
    terminal.say(f"Wrote {len(sheet):,} reports to {out}. Fill in the empty columns, and leave the others as they are.")


@reads_tables
def recalibrate(
    read: Reading,
    bundle: BundlePath,
    tables: Annotated[list[Path], Argument(metavar="TABLE…", help="Labelled reports, or the monitor's state (.db).")],
    out: NewBundle,
    since: Annotated[str | None, Option(help="With the monitor's state: an alert's id, or start.")] = None,
    backend: Backend = "auto",
) -> None:
    """Fit new calibrators on fresh labels, keeping the encoder.

    Example: calibrant recalibrate bundle fresh.csv --out bundle2

    From the labels since each variable's open alert: calibrant recalibrate bundle monitor.db --out bundle2
    """
    from calibrant import api
    from calibrant.reports import summaries, terminal
    from calibrant_models.bundle import REPORT

    with terminal.progress_bar() as progress:
        update = api.recalibrate(bundle, list(map(read, tables)), out, since=since, backend=backend, progress=progress)
    summaries.show_update(update)
    unchanged = "" if update.better else ", with the old calibrators"
    terminal.say(f"Wrote bundle {update.bundle.id} to {out}{unchanged}. Its report is {out / REPORT}.")


@reads_tables
def learn(
    read: Reading,
    bundle: BundlePath,
    feedback: Annotated[
        Path, Argument(metavar="FEEDBACK", help="A table: id, text, variable, answer, correct, chance.")
    ],
    out: NewBundle,
    texts: Annotated[Path | None, Option(help="Reports to join by id, if the feedback has no text.")] = None,
    method: Annotated[Literal["likelihood", "rlcd"], Option(help="rlcd needs sampled answers.")] = "likelihood",
    seed: Seed = 0,
    backend: Backend = "auto",
) -> None:
    """Update a bundle's head from right/wrong feedback.

    Example: calibrant learn bundle feedback.csv --out bundle2
    """
    from calibrant.reports import summaries, terminal
    from calibrant.reports.pages import update_page
    from calibrant_models.bundle import REPORT, check_replaceable
    from calibrant_models.files import refuse_overwriting
    from calibrant_models.scoring.model import load_model
    from calibrant_models.training import learn as learning

    refuse_overwriting([out], [bundle, feedback, texts])
    check_replaceable(out)
    with terminal.progress_bar() as progress:
        model = load_model(bundle, backend=backend)
        update = learning.learn(model, read(feedback), read(texts) if texts else None, method, seed, progress)
    summaries.show_update(update)
    if update.better:
        update.bundle.save(out, update_page(update))
        terminal.say(f"Wrote bundle {update.bundle.id} to {out}. Its report is {out / REPORT}.")
    else:
        terminal.say("The update is no better on held-out feedback, so nothing was written.")
