"""A status for people: as a report, as progress bars, or as log lines."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column, Table
from rich.text import Text

from wakeline._comparison import Comparison, Values
from wakeline.actors.state.status import Status, TableStatus

_COLOURS = {"running": "green", "streaming": "green", "failed": "red", "paused": "yellow", "loading": "cyan"}
_MOST_BARS = 12
_MOST_DIFFERENCES = 20
_SUMMARY_SECONDS = 30
log = logging.getLogger("wakeline")


def plain(text: str) -> str:
    """Names and errors come from outside, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def report(status: Status) -> None:
    console = Console(highlight=False)
    console.print(Text.assemble((status.name, "bold"), f" {_verb(status)} ", _word(status.state)))
    if facts := _facts(status):
        console.print(Text(facts))
    if status.tables:
        table = Table("table", "phase", box=None, pad_edge=False, header_style="dim")
        for heading in "splits", "rows loaded", "changes":
            table.add_column(heading, justify="right")
        for name, shown in status.tables.items():
            counts = f"{shown.splits_done}/{shown.splits_total}", f"{shown.rows_loaded:,}", f"{shown.changes_applied:,}"
            table.add_row(Text(plain(name)), _word(_phase(shown)), *counts)
        console.print(table)
    for name, shown in status.tables.items():
        if shown.waiting_for:
            console.print(Text(plain(f"{name} waits for open transactions: {', '.join(shown.waiting_for)}")))
    if status.retrying:
        console.print(Text(plain(f"Attempt {status.retrying.attempt}: {status.retrying.error}"), "yellow"))
    for failure in status.failures:
        console.print(Text(plain(failure), "red"), soft_wrap=True)


def report_comparison(comparison: Comparison) -> None:
    console = Console(highlight=False)

    def values(row: Values) -> str:
        return ", ".join(f"{name}={'NULL' if value is None else value[:60]}" for name, value in row.items())

    for name, table in comparison.tables.items():
        found = f"{'' if table.complete else 'more than '}{len(table.differences):,} of its rows differ"
        verdict = table.error or (found if table.differences else "equal")
        counts = "" if table.error else f" ({table.source_rows:,} rows in the source, {table.sink_rows:,} in the sink)"
        line = Text.assemble(plain(f"{name}: "), (plain(verdict), "green" if verdict == "equal" else "red"), counts)
        console.print(line, soft_wrap=True)
        for row in table.differences[:_MOST_DIFFERENCES]:
            detail = f": source has {values(row.source)}; sink has {values(row.sink)}" if row.source else ""
            console.print(Text(plain(f"  {row.kind} {values(row.key)}{detail}")), soft_wrap=True)
        if len(table.differences) > _MOST_DIFFERENCES:
            console.print("  --json lists more.")
        if table.undecided:
            console.print(f"  {table.undecided:,} rows changed too often to be compared.")
    console.print("[bold green]Both sides are equal." if comparison.equal else "[bold red]The two sides differ.")


@contextlib.contextmanager
def watching(debug: bool = False) -> Iterator[Callable[[Status], None]]:
    """Gives a function to call with each new status. All goes to standard error, as `stdout://` has the other."""
    console = Console(stderr=True, highlight=False)
    handler = _Lines(console)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        if sys.stderr.isatty():
            with _Bars(console) as bars:
                yield bars.show
        else:
            yield _Narrator().show
    finally:
        log.removeHandler(handler)


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        stamp = time.strftime("%H:%M:%S " if self._console.is_terminal else "%Y-%m-%d %H:%M:%S ")
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._console.print(Text.assemble((stamp, "dim"), (plain(self.format(record)), style)), soft_wrap=True)


class _Narrator:
    def __init__(self, routine: bool = True) -> None:
        self._last, self._summarised_at, self._routine = Status(""), time.monotonic(), routine

    def show(self, status: Status) -> None:
        last, self._last = self._last, status
        if status.state != last.state:
            log.info("%s %s %s", status.name, _verb(status), status.state)
        for name, table in status.tables.items() if status is not last and status.state != "starting" else ():
            before = last.tables.get(name) if last.state != "starting" else None
            if table.error and table.error != (before and before.error):
                log.warning("%s has failed: %s", name, table.error)
            elif table.waiting_for and not (before and before.waiting_for):
                log.info("%s waits for open transactions: %s", name, ", ".join(table.waiting_for))
            elif self._routine and not table.error and _phase(table) != (before and _phase(before)):
                log.info("%s: %s, %s rows loaded", name, _phase(table), f"{table.rows_loaded:,}")
        if self._routine and status.state == "running" and time.monotonic() - self._summarised_at > _SUMMARY_SECONDS:
            self._summarised_at = time.monotonic()
            log.info("%s", _facts(status))


class _Bars(Progress):
    def __init__(self, console: Console) -> None:
        self._narrator, self._facts = _Narrator(routine=False), ""
        self._bars: dict[str, TaskID] = {}
        super().__init__(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=30)),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,
        )

    def get_renderables(self) -> Iterator[Table | Text]:
        yield self.make_tasks_table(self.tasks)
        yield Text(self._facts, "dim")

    def show(self, status: Status) -> None:
        self._narrator.show(status)
        urgency = ["failed", "loading", "catching_up", "pending", "streaming"]
        names = sorted(status.tables, key=lambda name: urgency.index(status.tables[name].phase))[:_MOST_BARS]
        for name in set(self._bars) - set(names):
            self.remove_task(self._bars.pop(name))
        for name in names:
            table = status.tables[name]
            if name not in self._bars:
                self._bars[name] = self.add_task(plain(name), completed=table.rows_loaded, detail="")
            loaded = table.phase in ("catching_up", "streaming")
            total = max(table.rows_loaded, 1) if loaded else max(table.rows_expected, table.rows_loaded + 1)
            self.update(self._bars[name], total=total, completed=total if loaded else table.rows_loaded)
            self.update(self._bars[name], detail=self._detail(self._bars[name], table))
        more = len(status.tables) - len(names)
        self._facts = (f"and {more} more tables; " if more else "") + _facts(status)

    def _detail(self, bar: TaskID, table: TableStatus) -> str:
        detail = f"{_phase(table):<10} {table.rows_loaded:,} rows"
        if table.phase != "loading":
            return f"{detail}, {table.changes_applied:,} changes"
        task = next(task for task in self.tasks if task.id == bar)
        return f"{detail}, {task.speed:,.0f}/s, {task.time_remaining or 0:.0f} s left" if task.speed else detail


def _verb(status: Status) -> str:
    return "has" if status.state == "failed" else "is"


def _word(word: str) -> Text:
    return Text(word, _COLOURS.get(word, ""))


def _phase(table: TableStatus) -> str:
    return table.phase.replace("_", " ") + (f", snapshot {table.snapshot}" if table.snapshot else "")


def _facts(status: Status) -> str:
    facts = [
        status.lag_seconds is not None and f"lag {status.lag_seconds:.1f} s",
        status.applied and f"applied {status.applied}",
        status.checkpoint and f"checkpoint {status.checkpoint.id}",
        status.spool_bytes and f"spool {filesize.decimal(status.spool_bytes)}",
        status.log_retained_bytes is not None and f"log kept {filesize.decimal(status.log_retained_bytes)}",
    ]
    return ", ".join(str(fact) for fact in facts if fact)
