"""The work that a writer asks for, and its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from wakeline.actors.protocol.machine import Work
from wakeline.actors.protocol.messages import SplitResult
from wakeline.actors.protocol.progress import Progress, Segment, SnapshotSignal
from wakeline.actors.protocol.splits import SplitWatermarks
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.core.schema import Alteration, Table, ValueRange
from wakeline.connectors.core.sink import Load, Receipt


class BeginLoad(Struct, frozen=True):
    load: Load
    replace: bool


class AddSplits(Struct, frozen=True):
    load: Load
    receipts: tuple[Receipt, ...]


class EndLoad(Struct, frozen=True):
    load: Load


class Apply(Struct, frozen=True):
    segments: tuple[Segment, ...]
    splits: tuple[SplitWatermarks, ...] = ()  # if any, only the changes that their key's split did not see


class Truncate(Struct, frozen=True):
    cursor: Cursor


class Alter(Struct, frozen=True):
    alteration: Alteration


class Remove(Struct, frozen=True):
    ranges: tuple[ValueRange, ...]


class Rename(Struct, frozen=True):
    """Gives the sink's table to the table `new`, which has a `TakeOver` in the same commit."""

    new: Table


class TakeOver(Struct, frozen=True):
    """Has a table stream without a load, since it gets the rows of one that is renamed."""


class ApplySnapshotChunk(Struct, frozen=True):
    """Writes a split of a streaming table, without the keys that the log has touched since its low watermark."""

    result: SplitResult
    window: tuple[Segment, ...]
    window_start: int  # how many segments of the job's window came before these
    is_partial: bool = False  # the split has more files than `result` names


Action = BeginLoad | AddSplits | EndLoad | Apply | Truncate | Alter | Remove | Rename | TakeOver | ApplySnapshotChunk


class TableCommit(Struct, frozen=True):
    """One table's share of a commit."""

    actions: tuple[Action, ...]
    progress: Progress
    voids_scan: bool = False  # it ends the scan, or truncates or alters the table, so earlier chunks are of no use
    notice: str = ""  # for the log, once it has landed

    @property
    def has_other_way(self) -> bool:
        """Whether rows can be read again instead, if the sink refuses."""
        return any(
            isinstance(action, Remove | Rename) or (isinstance(action, Alter) and action.alteration.relabeled)
            for action in self.actions
        )

    @property
    def has_partial_chunk(self) -> bool:
        return any(isinstance(action, ApplySnapshotChunk) and action.is_partial for action in self.actions)

    @property
    def finished_snapshot(self) -> SnapshotSignal | None:
        """The signal of the snapshot whose last chunk this writes."""
        match self.actions:
            case (ApplySnapshotChunk(result),) if (signal := result.job.signal) and signal.action == "snapshot":
                return None if any(queued.id == signal.id for queued in self.progress.signals) else signal
        return None


class Commit(Work, frozen=True):
    queue: ClassVar[str] = "sink"
    steps: tuple[TableCommit, ...]

    def spool_files(self) -> Iterator[str]:
        for action in (action for step in self.steps for action in step.actions):
            if isinstance(action, Apply):
                yield from _files(action.segments)
            elif isinstance(action, ApplySnapshotChunk):
                yield from (*_files(action.window), *action.result.spool_files)


class Committed(Struct, frozen=True):
    changes: int = 0
    errors: dict[str, str] = {}  # of tables that the sink has committed, and then could not deliver


class Refused(Struct, frozen=True):
    """Nothing was committed, because of this table."""

    table: str
    error: str


class Resolve(Work, frozen=True):
    """Tells the sink that these tables have been given all up to `cursor`."""

    queue: ClassVar[str] = "sink"
    tables: tuple[Table, ...]
    cursor: Cursor
    time: int


class Backfill(Work, frozen=True):
    """Replays the changes between a spooled split's watermarks over its rows, and stages the result."""

    queue: ClassVar[str] = "backfill"
    is_parallel: ClassVar[bool] = True
    result: SplitResult
    segments: tuple[Segment, ...]

    def spool_files(self) -> Iterator[str]:
        yield from (*_files(self.segments), *self.result.spool_files)


class Backfilled(Struct, frozen=True):
    """The result of a backfill. Without a receipt or an error it was impossible, and the load starts over."""

    result: SplitResult
    receipt: Receipt | None = None
    error: str | None = None


class Spill(Work, frozen=True):
    queue: ClassVar[str] = "spool"
    file: str
    parts: tuple[Any, ...]


class Spilled(Struct, frozen=True):
    file: str


class Discard(Work, frozen=True):
    queue: ClassVar[str] = "spool"
    files: tuple[str, ...]


def watermarks_of(receipt: Receipt) -> SplitWatermarks:
    """Reads a split's watermarks from its receipt. If a task ran twice, these go with the rows that the sink kept."""
    return msgspec.msgpack.decode(receipt.report, type=SplitWatermarks)


def _files(segments: Iterable[Segment]) -> Iterator[str]:
    return (segment.file for segment in segments if segment.file)
