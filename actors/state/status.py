"""A pipeline's status, as `wakeline status` shows it and `status.json` stores it."""

from __future__ import annotations

import time
from typing import Literal

import msgspec
from msgspec import Struct, structs

from wakeline.actors.protocol.snapshot_counts import SnapshotCounts
from wakeline.actors.state.lease import describe_silence, live_holder, silent_holder
from wakeline.actors.state.store import Store
from wakeline.actors.state.verification import VerifyResult, read_result

FILE = "status.json"
State = Literal["new", "starting", "running", "paused", "stopped", "failed"]
LIVE = ("starting", "running", "paused")
WAITING_SECONDS = 12  # after which a wait is shown; more than any sink's usual commit interval
_PHASES_BY_URGENCY = "failed", "loading", "catching_up", "pending", "streaming"


class TableStatus(Struct, frozen=True):
    phase: Literal["pending", "loading", "catching_up", "streaming", "failed"]
    splits_done: int = 0
    splits_total: int = 0  # an estimate until the table is loaded
    rows_loaded: int = 0
    rows_expected: int = 0  # an estimate while the table is loaded or read again
    changes_applied: int = 0
    snapshot: Literal["running", "paused"] | None = None
    waiting_for: tuple[str, ...] = ()  # open transactions of the source that hold up its scan
    error: str | None = None
    writer: str = ""
    resolved: str | None = None
    applied: str | None = None
    dead_letters: int = 0  # rows that the sink refused, and that no later load or snapshot has brought in
    waiting_for_spark: str | None = None  # why Spark cannot scan it yet
    schema_change: str | None = None  # the last one in the source, and what was done about it
    compared: bool = False  # it has no changes in the log, and is loaded again when it differs
    checksum: str | None = None  # of such a table's last load
    has_estimate: bool = True  # if not, `rows_expected` says nothing of the rows that are still to come
    snapshot_counts: SnapshotCounts | None = None  # of the snapshot that is under way, or else of the last
    failed_attempts: int = 0  # in a row. Without an `error`, it is being tried again

    @property
    def is_retrying(self) -> bool:
        return bool(self.failed_attempts) and not self.error

    @property
    def is_being_read(self) -> bool:
        """Whether a load or a snapshot has rows of it to read."""
        return self.phase in ("pending", "loading") or (self.phase == "streaming" and bool(self.snapshot))

    @property
    def rows_read(self) -> int:
        """By the load or the snapshot that is under way, or else by the last load."""
        if self.phase == "streaming" and self.snapshot:
            return self.snapshot_counts.read if self.snapshot_counts else 0
        return self.rows_loaded

    @property
    def rows_left(self) -> int | None:
        """That its load or snapshot has yet to read, or None if that is unknown."""
        if not self.is_being_read:
            return 0
        return max(self.rows_expected - self.rows_read, 0) if self.has_estimate else None

    def has_failed_since(self, before: TableStatus | None) -> bool:
        now = self.error, self.failed_attempts
        return bool(self.error) and (not before or (before.error, before.failed_attempts) != now)

    def snapshot_ended_since(self, before: TableStatus) -> SnapshotCounts | None:
        """Returns what a snapshot did, if it has ended. A short one may never have been seen under way."""
        has_news = before.snapshot or before.snapshot_counts != self.snapshot_counts
        return self.snapshot_counts if has_news and not self.snapshot else None

    @property
    def urgency(self) -> tuple[int, bool, bool, bool]:
        """Sorts the tables that most need attention first."""
        rank = 0 if self.failed_attempts else _PHASES_BY_URGENCY.index(self.phase)
        return rank, not self.snapshot, not self.dead_letters, not self.schema_change


class WriterPositions(Struct, frozen=True):
    resolved: str
    applied: str


class CheckpointStatus(Struct, frozen=True):
    id: int
    time: float
    age_seconds: float = 0


class Retry(Struct, frozen=True):
    attempt: int
    error: str


class Waiting(Struct, frozen=True):
    what: str  # completes "waiting for"
    since: float
    hint: str = ""  # what to look for, or the reason that a connector gives
    blocked: bool = False  # a connector has said that it cannot go on, so a pause or a stop does not wait for it

    @staticmethod
    def is_overdue(since: float) -> bool:
        return time.time() - since > WAITING_SECONDS


class Trouble(Struct, frozen=True):
    summary: str  # a few words
    kind: Literal["failure", "retry", "wait"]

    @property
    def is_passing(self) -> bool:
        """Whether it may end without anyone's help."""
        return self.kind != "failure"


class Status(Struct, frozen=True):
    name: str
    state: State = "new"
    lag_seconds: float | None = None
    error: str | None = None
    retrying: Retry | None = None
    restarts: int = 0
    resolved: str | None = None  # all up to here has arrived
    applied: str | None = None  # all up to here is in the sink
    checkpoint: CheckpointStatus | None = None
    rows_on_spark: int = 0
    rows_in_actors: int = 0
    bytes_applied: int = 0  # of changes, in Arrow's form
    source: str | None = None  # the scheme of its URL
    verify: VerifyResult | None = None  # the last one
    log_retained_bytes: int | None = None
    spool_bytes: int = 0
    tables: dict[str, TableStatus] = {}
    writers: dict[str, WriterPositions] = {}
    building: tuple[str, ...] = ()  # the indexes and constraints that the sink is at work on
    source_error: str | None = None  # why the source does not answer
    sink_error: str | None = None
    waiting: tuple[Waiting, ...] = ()  # what has held the pipeline up for some seconds

    @property
    def trouble(self) -> Trouble | None:
        """The worst thing that is wrong with a pipeline that lives."""
        if self.state not in LIVE:
            return None
        if down := [end for end, error in (("source", self.source_error), ("sink", self.sink_error)) if error]:
            return Trouble(f"{' and '.join(down)} down", "failure")
        if failed := sum(bool(table.error) for table in self.tables.values()):
            return Trouble(f"{failed:,} table{'s' * (failed > 1)} failed", "failure")
        if self.retrying:
            return Trouble("retrying", "retry")
        if again := sum(table.is_retrying for table in self.tables.values()):
            return Trouble(f"retrying {again:,} table{'s' * (again > 1)}", "retry")
        if differing := len(self.verify.differing) if self.verify else 0:
            return Trouble(f"{differing:,} tables differ" if differing > 1 else "1 table differs", "failure")
        if self.has_dead_letters:
            return Trouble("rows refused", "failure")
        return Trouble("held up", "wait") if self.is_held_up else None

    @property
    def is_held_up(self) -> bool:
        """Whether it waits for something that an operator could look into. Work that merely takes long has no hint."""
        return any(wait.hint for wait in self.waiting)

    @property
    def is_loading(self) -> bool:
        return any(table.phase in ("pending", "loading") for table in self.tables.values())

    @property
    def rows_left(self) -> int | None:
        """That all loads have yet to read, or None if that is unknown for any table."""
        left = [table.rows_left for table in self.tables.values() if table.phase in ("pending", "loading")]
        return None if None in left else sum(filter(None, left))

    @property
    def percent_loaded(self) -> int | None:
        """Of the rows of all tables, while any has yet to be loaded and that can be told."""
        if not self.is_loading or (left := self.rows_left) is None:
            return None
        return percent(sum(table.rows_loaded for table in self.tables.values()), left)

    @property
    def failures(self) -> list[str]:
        failed = [f"{name}: {table.error}" for name, table in self.tables.items() if table.error]
        return [self.error, *failed] if self.error else failed

    @property
    def has_dead_letters(self) -> bool:
        return any(table.dead_letters for table in self.tables.values())

    @property
    def needs_attention(self) -> bool:
        differs = self.verify and not self.verify.equal
        in_trouble = (trouble := self.trouble) and trouble.kind != "wait"
        return bool(self.failures or self.retrying or in_trouble or self.has_dead_letters or differs)

    def most_urgent(self, count: int) -> list[str]:
        """Returns the names of the tables that most need attention: failed ones first, streaming ones last."""
        return sorted(self.tables, key=lambda name: self.tables[name].urgency)[:count]

    def without_measurements(self) -> Status:
        """Returns it without what only holds while a run keeps it up to date."""
        unknown = dict.fromkeys(["lag_seconds", "retrying", "log_retained_bytes", "source_error", "sink_error"])
        return structs.replace(self, waiting=(), **unknown)


def percent(done: int, left: int) -> int:
    """Of work that is not finished, so at most 99."""
    return min(100 * done // max(done + left, 1), 99)


def without_positions(status: Status) -> Status:
    """Returns the status without what moves while only tables outside the pipeline change."""
    tables = {name: structs.replace(table, resolved=None, applied=None) for name, table in status.tables.items()}
    if status.state == "paused":  # its lag only follows the clock
        status = structs.replace(status, lag_seconds=None)
    return structs.replace(status, resolved=None, applied=None, log_retained_bytes=None, tables=tables, writers={})


def write_status(store: Store, status: Status) -> None:
    store.put(FILE, msgspec.json.encode(status), durable=False)


def read_status(store: Store, name: str) -> Status:
    is_held = live_holder(store) is not None  # first: a run writes its last status before it lets go
    try:
        status = Status(name) if (data := store.get(FILE)) is None else msgspec.json.decode(data, type=Status)
    except msgspec.DecodeError:  # a loss of power may leave it empty, so a run has begun and did not end
        status = Status(name, "starting")
    if status.state in LIVE and not is_held and not live_holder(store):
        error = "The run was killed, or lost its state store. `wakeline run` goes on from the last checkpoint."
        if (holder := silent_holder(store)) and holder.is_local:
            error = describe_silence(holder)
        status = structs.replace(status, state="failed", error=error)
    if status.state not in LIVE:
        status = status.without_measurements()
    if not is_held:  # otherwise the run is told of each
        status = structs.replace(status, verify=read_result(store))
    if status.checkpoint:
        age = round(max(time.time() - status.checkpoint.time, 0), 1)
        status = structs.replace(status, checkpoint=structs.replace(status.checkpoint, age_seconds=age))
    return status
