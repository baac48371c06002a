"""Prints statuses and the results of `verify` on a terminal."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich import filesize
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from wakeline._config.printable import printable
from wakeline._control.dead_letter_counts import describe_dead_letters
from wakeline._control.wait_notices import describe_outage, describe_wait
from wakeline._operations.comparison import Comparison, Values
from wakeline._operations.grouping import grouped_lines
from wakeline.actors.state.status import Status, TableStatus, percent

_COLOURS = {
    **dict.fromkeys(["running", "streaming"], "green"),
    **dict.fromkeys(["paused", "retrying"], "yellow"),
    "failed": "red",
    "loading": "cyan",
}
_MOST_CHANGES = 5
_MOST_DIFFERENCES = 20


def report(status: Status) -> None:
    console = Console(highlight=False)
    for part in parts(status):
        console.print(part, soft_wrap=isinstance(part, Text))


def keep_reporting(read: Callable[[], Status]) -> None:
    from rich.live import Live

    last, read_at = read(), time.monotonic()
    with Live(Group(*parts(last)), auto_refresh=False) as live, contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)
            status, now = read(), time.monotonic()
            rates = [
                max(new - old, 0) / (now - read_at) for new, old in zip(_totals(status), _totals(last), strict=True)
            ]
            speed = Text(f"{rates[0]:,.0f} rows and {rates[1]:,.0f} changes a second", "dim")
            live.update(Group(*parts(status, most=live.console.height - 6), speed), refresh=True)
            last, read_at = status, now


def report_list(statuses: Sequence[Status]) -> None:
    table = Table("pipeline", "state", "lag", "tables", "", box=None, pad_edge=False, header_style="dim")
    for status in statuses:
        phases = Counter(shown.phase.replace("_", " ") for shown in status.tables.values())
        lag = "" if status.lag_seconds is None else f"{status.lag_seconds:.1f} s"
        tables = ", ".join(f"{count} {phase}" for phase, count in phases.items())
        trouble = next(iter(_outage_lines(status) + status.failures + dead_letter_lines(status)), "")
        table.add_row(Text(printable(status.name)), _state(status), lag, tables, Text(printable(trouble[:200]), "red"))
    Console(highlight=False).print(table if statuses else "No pipeline was found.")


def _totals(status: Status) -> tuple[int, int]:
    tables = status.tables.values()
    return sum(table.rows_loaded for table in tables), sum(table.changes_applied for table in tables)


def parts(status: Status, most: int | None = None) -> Iterator[Text | Table]:
    yield Text.assemble((status.name, "bold"), f" {verb_of(status)} ", _state(status))
    if facts := facts_of(status):
        yield Text(printable(facts))
    if status.tables:
        table = Table("table", "phase", box=None, pad_edge=False, header_style="dim")
        for heading in "splits", "rows loaded", "changes":
            table.add_column(heading, justify="right")
        table.add_column()
        for name in status.tables if most is None else status.most_urgent(max(most, 1)):
            shown = status.tables[name]
            counts = f"{shown.splits_done}/{shown.splits_total}", f"{shown.rows_loaded:,}", f"{shown.changes_applied:,}"
            table.add_row(Text(printable(name)), _word(phase_of(shown)), *counts, _progress(shown))
        yield table
    for name, shown in status.tables.items():
        if shown.waiting_for:
            yield Text(printable(f"{name} waits for open transactions: {', '.join(shown.waiting_for)}"))
        elif shown.waiting_for_spark:
            yield Text(printable(f"{name} waits for Spark: {shown.waiting_for_spark}"))
    yield from (Text(printable(describe_wait(wait)), "yellow") for wait in status.waiting)
    ended = [(name, t.snapshot_counts) for name, t in status.tables.items() if t.snapshot_counts and not t.snapshot]
    ended.sort(key=lambda pair: -pair[1].written - pair[1].deleted)
    yield from (Text(printable(f"{name}: its last snapshot {did}."), "dim") for name, did in ended[:_MOST_CHANGES])
    changed = [(name, shown) for name, shown in status.tables.items() if shown.schema_change]
    changed.sort(key=lambda pair: pair[1].phase == "streaming" and not pair[1].snapshot)  # those at work first
    yield from (Text(printable(f"{name}: {shown.schema_change}"), "dim") for name, shown in changed[:_MOST_CHANGES])
    yield from (Text(printable(f"Building {label}")) for label in status.building)
    yield from (Text(printable(line), "yellow") for line in dead_letter_lines(status))
    yield from (Text(printable(line), "yellow") for line in _outage_lines(status))
    if status.verify:
        yield Text(printable(status.verify.describe()), "dim" if status.verify.equal else "red")
    yield from (Text(printable(failure), "red") for failure in grouped_lines(status.failures, status.tables))


def _state(status: Status) -> Text:
    if not (trouble := status.trouble):
        return _word(status.state)
    return Text(f"{status.state} ({trouble.summary})", "yellow" if trouble.is_passing else "red")


def _outage_lines(status: Status) -> list[str]:
    ends = ("source", status.source_error), ("sink", status.sink_error)
    lines = [describe_outage(end, error) for end, error in ends if error]
    if retry := status.retrying:
        lines.append(f"Attempt {retry.attempt}: {'it keeps trying.' if lines else retry.error}")
    return lines


def _progress(table: TableStatus) -> str:
    if not table.is_being_read:
        return ""
    if table.rows_left is not None and table.rows_expected:
        return f"{percent(table.rows_read, table.rows_left)}% of {table.rows_expected:,}"
    return f"{table.rows_read:,} read" if table.phase == "streaming" else ""


def dead_letter_lines(status: Status) -> list[str]:
    counts = {name: table.dead_letters for name, table in status.tables.items() if table.dead_letters}
    return [describe_dead_letters(counts)] if counts else []


def report_comparison(comparison: Comparison) -> None:
    console = Console(highlight=False)

    def values(row: Values) -> str:
        return ", ".join(f"{name}={'NULL' if value is None else value[:60]}" for name, value in row.items())

    for name, table in comparison.tables.items():
        found = f"{'' if table.complete else 'more than '}{len(table.differences):,} of its rows differ"
        verdict = table.error or (found if table.differences else "equal")
        # Each end is counted at its own moment, so under writes the counts of equal tables differ.
        in_sink = f", {table.sink_rows:,} in the sink" if table.differences else ""
        counts = "" if table.error else f" ({table.source_rows:,} rows in the source{in_sink})"
        line = Text.assemble(
            printable(f"{name}: "), (printable(verdict), "green" if verdict == "equal" else "red"), counts
        )
        console.print(line, soft_wrap=True)
        for row in table.differences[:_MOST_DIFFERENCES]:
            detail = f": source has {values(row.source)}; sink has {values(row.sink)}" if row.source else ""
            console.print(Text(printable(f"  {row.kind} {values(row.key)}{detail}")), soft_wrap=True)
        if len(table.differences) > _MOST_DIFFERENCES:
            console.print("  --json lists more.")
        if table.undecided:
            console.print(f"  {table.undecided:,} rows changed too often to be compared.")
    for name in comparison.skipped:
        console.print(Text(printable(f"{name}: a changelog, not compared")), soft_wrap=True)
    equal = "Both sides are equal." if comparison.is_conclusively_equal else "The rows that were compared are equal."
    console.print(f"[bold green]{equal}" if comparison.equal else "[bold red]The two sides differ.")


def verb_of(status: Status) -> str:
    return "has" if status.state == "failed" else "is"


def _word(word: str) -> Text:
    return Text(word, _COLOURS.get(word, ""))


def phase_of(table: TableStatus) -> str:
    phase = "retrying" if table.is_retrying else table.phase.replace("_", " ")
    return phase + (f", snapshot {table.snapshot}" if table.snapshot else "")


def facts_of(status: Status) -> str:
    loaded = status.percent_loaded
    facts = [
        loaded is not None and f"{loaded}% loaded",
        status.lag_seconds is not None and f"lag {status.lag_seconds:.1f} s",
        status.applied and f"applied {status.applied}",
        status.checkpoint and f"checkpoint {status.checkpoint.id}",
        status.spool_bytes and f"spool {filesize.decimal(status.spool_bytes)}",
        status.log_retained_bytes is not None and f"log kept {filesize.decimal(status.log_retained_bytes)}",
    ]
    return ", ".join(str(fact) for fact in facts if fact)
