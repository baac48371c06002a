"""The `wakeline` command. Each command imports what it needs, so that `--help` and `status` start at once."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wakeline.connectors.errors import SetupError, WakelineError

if TYPE_CHECKING:
    from wakeline._definition import Definition
    from wakeline._job import Job
    from wakeline.actors.state.status import Status

app = typer.Typer(
    help="Copies database tables without locks, then follows their change log. --debug shows tracebacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The pipeline's YAML file.", show_default=False)]
OptionalSpec = Annotated[
    list[str] | None, typer.Argument(metavar="[SPEC]", help="The pipeline's YAML file.", show_default=False)
]
SourceUrl = Annotated[str | None, typer.Option(metavar="URL", help="With --sink, in place of a spec.")]
SinkUrl = Annotated[str | None, typer.Option(metavar="URL", help="With --source, in place of a spec.")]
Globs = Annotated[list[str] | None, typer.Option(metavar="GLOB...", help="With --source: schema.table patterns.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", help="Confirm.")]

_DEBUG = "--debug" in sys.argv


def main() -> None:
    try:
        app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="wakeline")
    except Exception as error:
        if _DEBUG:
            raise
        from wakeline._display import plain

        known = isinstance(error, WakelineError)
        text = str(error) if known else f"Unexpected {type(error).__name__}. --debug shows more."
        print(f"Error: {plain(text)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SetupError) else 1)


@app.command()
def demo() -> None:
    """Replicate a throwaway MySQL into a throwaway PostgreSQL, under writes."""
    from wakeline._demo.show import show

    show()


@app.command()
def check(spec: OptionalSpec = None, source: SourceUrl = None, sink: SinkUrl = None, tables: Globs = None) -> None:
    """Test settings, privileges, keys and types at both ends. Changes nothing."""
    from wakeline import _preflight
    from wakeline._display import plain

    findings, selected = _preflight.check(_chosen(spec, source, sink, tables).blueprint())
    for finding in findings:
        print(f"{'Problem' if finding.fatal else 'Warning'}: {plain(_preflight.describe(finding))}")
    if any(finding.fatal for finding in findings):
        raise typer.Exit(2)
    print(f"Ready to replicate {len(selected)} table{'s' * (len(selected) != 1)}.")


@app.command()
def run(
    spec: OptionalSpec = None,
    until: Annotated[str | None, typer.Option(metavar="caught-up", help="Exit once the sink has caught up.")] = None,
    source: SourceUrl = None,
    sink: SinkUrl = None,
    tables: Globs = None,
) -> None:
    """Start the pipeline, or go on from its last checkpoint."""
    _run(_chosen(spec, source, sink, tables), until)


@app.command()
def wait(
    spec: SpecFile, timeout: Annotated[float | None, typer.Option(metavar="S", min=0, help="Give up after S s.")] = None
) -> None:
    """Wait until all that the source has committed is in the sink."""
    print(f"Caught up, at {_job(spec).wait(timeout).applied}.")


@app.command()
def status(spec: SpecFile, as_json: AsJson = False) -> None:
    """Show the pipeline's state and each table's progress, running or not."""
    found = _job(spec).status()
    if as_json:
        _print_json(found)
    else:
        from rich.console import Console

        from wakeline._display import report

        report(Console(highlight=False), found)


@app.command()
def pause(spec: SpecFile) -> None:
    """Drain, take a checkpoint, and close all connections."""
    _say_at_rest(_job(spec).pause())


@app.command()
def resume(
    spec: SpecFile, table: Annotated[list[str] | None, typer.Option(help="A failed table to try again.")] = None
) -> None:
    """Go on after a pause."""
    found = _job(spec).resume(*table or ())
    print(f"{found.name} is {found.state}.")


@app.command()
def stop(spec: SpecFile) -> None:
    """End the run with a checkpoint."""
    _say_at_rest(_job(spec).stop())


@app.command()
def snapshot(
    spec: SpecFile,
    tables: Annotated[list[str], typer.Argument(metavar="TABLE...", help="Names or patterns.", show_default=False)],
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Only the rows that match.")] = None,
) -> None:
    """Read tables again while the stream goes on."""
    _job(spec).snapshot(*tables, where=where)
    print("The snapshot is under way. `wakeline wait` returns when it is done.")


@app.command()
def reload(spec: SpecFile) -> None:
    """Apply the edited spec to the running pipeline."""
    print(f"{_job(spec).reload().name} has taken the edited spec.")


@app.command()
def verify(
    spec: SpecFile,
    repair: Annotated[bool, typer.Option("--repair", help="Mend what differs, through the running pipeline.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare every row of the sink with the source, also under writes."""
    from rich.console import Console

    from wakeline._display import report_comparison

    job = _job(spec)
    comparison = job.verify(repair)
    if as_json:
        _print_json(comparison)
    else:
        report_comparison(Console(highlight=False), comparison)
    if not comparison.equal:
        state = job.status().state
        if repair or state != "running":
            note = "The rows that differed were read again." if repair else f"The pipeline is {state}, so it may lag."
            print(note, file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def resync(spec: SpecFile, yes: Yes = False) -> None:
    """After lost log or a restored sink: pin a new position and load all tables again, in place."""
    from wakeline import _maintenance

    definition = _definition(spec)
    _confirm(yes, "This reads every table again, and deletes the sink's rows that the source does not have")
    _maintenance.repin(definition)
    _run(definition.merging(), "caught-up")


@app.command()
def dead_letters(
    spec: SpecFile, replay: Annotated[bool, typer.Option("--replay", help="Read their keys again.")] = False
) -> None:
    """List the rows that were set aside, as lines of JSON."""
    from wakeline import _letters

    if replay:
        mended, left = _letters.replay(_definition(spec))
        print(f"{mended} went in, {left} left.")
        raise typer.Exit(bool(left))
    for line in _letters.lines(_definition(spec)):
        print(line)


@app.command()
def drop(spec: SpecFile, yes: Yes = False) -> None:
    """Remove the slot, publication, state and bookkeeping. The data stays."""
    from wakeline import _maintenance

    definition = _definition(spec)
    _confirm(yes, "After this the pipeline cannot be resumed")
    _maintenance.drop(definition)
    print(f"{definition.name} is dropped. The sink's tables are as they were.")


def _definition(spec: Path) -> "Definition":
    from wakeline._definition import Definition

    return Definition.from_file(spec)


def _job(spec: Path) -> "Job":
    from wakeline._job import Job

    return Job(_definition(spec))


def _chosen(words: list[str] | None, source: str | None, sink: str | None, tables: list[str] | None) -> "Definition":
    from wakeline._definition import Definition
    from wakeline._spec_file import validate

    if words and len(words) == 1 and not (source or sink or tables):
        return _definition(Path(words[0]))
    if not source or not sink or (words and not tables):
        raise SetupError("Name one pipeline", "Give either a spec file, or --source URL and --sink URL.")
    globs = [*(tables or ()), *(words or ())]  # the second and later globs after --tables arrive as arguments
    return Definition.of(validate({"source": {"url": source, "tables": globs}, "sink": {"url": sink}}))


def _run(definition: "Definition", until: str | None) -> None:
    from wakeline import _pipeline
    from wakeline._display import watching

    with watching(_DEBUG) as show:
        _pipeline.run(definition, until, show)


def _confirm(yes: bool, consequence: str) -> None:
    if not yes:
        raise SetupError(consequence, "Add --yes to do it.")


def _print_json(value: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + os.linesep.encode())


def _say_at_rest(found: "Status") -> None:
    if found.state == "new" or not found.checkpoint:
        print(f"{found.name} is {'not running' if found.state == 'new' else found.state}.")
        return
    print(f"{found.name} is {found.state}, at checkpoint {found.checkpoint.id}.")
    print(
        f"To go on it needs the source's log from {found.resolved}. PostgreSQL keeps that, without limit, until"
        " `wakeline drop`; MySQL only until its binlog expires."
    )
