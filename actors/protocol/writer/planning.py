"""Decides a writer's next commit, and what gives way when the spool is full.

These functions are pure: they take tables and positions, and change neither.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import accumulate, islice, takewhile

from msgspec import Struct

from wakeline.actors.protocol.config import ProtocolConfig
from wakeline.actors.protocol.progress import BacklogEntry, Segment
from wakeline.actors.protocol.writer import phases, table_commits
from wakeline.actors.protocol.writer.commits import TableCommit
from wakeline.actors.protocol.writer.incremental_snapshot import IncrementalSnapshot
from wakeline.actors.protocol.writer.phases import CatchingUp, Loading, Pending
from wakeline.actors.protocol.writer.positions import LogPositions
from wakeline.actors.protocol.writer.split_tracker import SplitTracker
from wakeline.actors.protocol.writer.table_state import TableState
from wakeline.connectors.core.errors import PipelineError, TableError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.source import Captured, Dropped

_TABLES_PER_DDL = 50  # PostgreSQL holds a lock for each until the commit
_TABLES_PER_COMMIT_SIZE = 1000  # each table of a commit has a fixed cost, so one of very many takes more changes


class Purpose(Enum):
    """What a commit is for. Each has one purpose, since most sinks cannot mix DDL and rows in a transaction."""

    STREAM = auto()
    JOIN_STREAM = auto()
    TABLE_EVENTS = auto()
    SPLITS = auto()
    CATCH_UP = auto()
    SNAPSHOT = auto()
    DELIVERY = auto()


class Situation(Struct, frozen=True):
    """What planning must know besides the tables."""

    config: ProtocolConfig
    positions: LogPositions
    last_purpose: Purpose | None
    is_stream_due: bool  # its commit interval has passed, or enough changes wait
    are_splits_due: bool
    is_stream_busy: bool  # it has had a commit lately
    generation: int
    serial: int  # new loads are numbered from here
    wall_time: float


class CommitPlan(Struct, frozen=True):
    """The tables' shares of the next commit, and what planning it has found out. There may be only the latter."""

    purpose: Purpose
    steps: list[TableCommit]
    errors: dict[str, str] = {}  # of tables that fail instead
    unknown_to_sink: dict[str, int] = {}  # tables that were dropped before their load began, with that entry's number
    notice: str | None = None


def plan_commit(tables: Sequence[TableState], situation: Situation) -> CommitPlan | None:
    """The stream and all other work take turns, so that neither starves the other."""
    others = _table_events, _splits, _catch_up, _snapshot
    turns = (*others, _stream) if situation.last_purpose == Purpose.STREAM else (_stream, *others)
    plans = (planner(tables, situation) for planner in (_delivery, _join_stream, *turns))
    return next((plan for plan in plans if plan.steps or plan.errors or plan.unknown_to_sink), None)


def can_join_stream(state: TableState, positions: LogPositions) -> bool:
    """Whether a table that catches up could be brought exactly to where the streaming ones stand.

    That must be past all its watermarks, and past all that the sink's streaming tables got before a restart.
    """
    if not state.progress or not isinstance(state.phase, CatchingUp) or state.next_table_event():
        return False
    return positions.applied.position >= max(state.phase.end, state.progress.cursor.position, positions.sink_high_water)


def _delivery(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Has the sink deliver what an earlier generation has written ahead, before it is given any more."""
    return CommitPlan(Purpose.DELIVERY, [table_commits.unchanged(state) for state in tables if state.is_undelivered])


def _join_stream(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Ends the loads of the tables that have caught up exactly to the applied position."""
    applied = situation.positions.applied.position
    level = (state for state in tables if not state.entries or state.entries[0].cut.position > applied)
    ready = islice((state for state in level if can_join_stream(state, situation.positions)), _TABLES_PER_DDL)
    return CommitPlan(Purpose.JOIN_STREAM, [table_commits.end_load(state, situation.config) for state in ready])


def _stream(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Takes all streaming tables to one cut, short of any table event, so that transactions stay whole."""
    holds_others_up = not situation.positions.is_level and any(map(_needs_stream, tables))
    if not situation.is_stream_due and not holds_others_up:
        return CommitPlan(Purpose.STREAM, [])
    waiting = [state for state in tables if state.is_streaming and state.entries]
    entries = [entry for state in waiting for entry in state.entries]
    if limit := min(filter(None, map(_first_table_event, waiting)), default=None):
        entries = [entry for entry in entries if (entry.cut.position, False) < limit]
    if any(isinstance(state.phase, CatchingUp) for state in tables):  # it can join only where all streaming ones stand
        entries = [entry for entry in entries if entry.cut.position <= situation.positions.received.position]
    if not entries:
        return CommitPlan(Purpose.STREAM, [])
    target = _furthest_cut(entries, situation.config.commit_size * (1 + len(waiting) // _TABLES_PER_COMMIT_SIZE))
    chosen = (state for state in waiting if state.entries[0].cut.position <= target)
    return CommitPlan(Purpose.STREAM, [table_commits.apply_changes(s, situation.config, target) for s in chosen])


def _table_events(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Begins loads, alters tables and records drops. One commit has only one kind of these."""
    config, plan = situation.config, CommitPlan(Purpose.TABLE_EVENTS, [])
    renames = _renames(tables, config)
    for old, new in renames:
        if isinstance(old.entries[0].item, Dropped):
            return CommitPlan(Purpose.TABLE_EVENTS, table_commits.rename(old, new))
    successors = {new.name for _, new in renames}  # which wait until all that came under the old name is applied
    for state in (state for state in tables if not state.has_failed and state.name not in successors):
        load_id = f"{situation.generation}-{situation.serial + len(plan.steps)}"
        try:
            if entry := state.next_table_event(config.can_scan):
                if not (step := table_commits.table_event(state, config, entry, load_id)):
                    plan.unknown_to_sink[state.name] = entry.number
                    continue
            elif isinstance(state.phase, Loading) and not config.can_scan:
                step = table_commits.end_load(state, config)
            elif isinstance(state.phase, Loading) and state.phase.must_restart:
                step = table_commits.begin_load(state, config, load_id)
            else:
                continue
        except TableError as error:
            plan.errors[state.name] = str(error)
            continue
        if not plan.steps or list(map(type, step.actions)) == list(map(type, plan.steps[0].actions)):
            plan.steps.append(step)
        if len(plan.steps) == _TABLES_PER_DDL:
            break
    return plan


def _renames(tables: Sequence[TableState], config: ProtocolConfig) -> list[tuple[TableState, TableState]]:
    """Returns the pairs of an old and a new name whose table the sink can rename."""
    pairs = []
    for new in tables if "rename" in config.in_place else ():
        event = new.entries[0].item if new.entries and isinstance(new.phase, Pending | phases.Dropped) else None
        if not isinstance(event, Captured) or not event.former_id or event.table.route:
            continue
        for old in (state for state in tables if state.name == event.former_id and state.is_streaming):
            drop = next((entry for entry in old.entries if isinstance(entry.item, Captured | Dropped)), None)
            is_whole = drop and drop.item == Dropped(event.position) and old.refused_entry != drop.number
            if is_whole and old.progress and not old.progress.shape.route:
                pairs.append((old, new))
    return pairs


def _splits(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Adds staged splits, until they fill a commit. The last ones of a load do not wait for the commit interval."""
    steps, budget = [], situation.config.commit_size
    for state in tables:
        if not isinstance(scan := state.scan, SplitTracker) or not scan.staged or budget <= 0:
            continue
        if situation.are_splits_due or (scan.estimate and not scan.estimate.splits_left):
            earlier = list(accumulate((receipt.size for receipt in scan.staged), initial=0))
            count = min(bisect_left(earlier, budget), len(scan.staged))
            steps.append(table_commits.add_splits(state, tuple(scan.staged[:count])))
            budget -= earlier[count]
    return CommitPlan(Purpose.SPLITS, steps)


def _catch_up(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Replays the changes that were held during loads, but never past the streaming tables."""
    steps, budget, applied = [], situation.config.commit_size, situation.positions.applied.position
    for state in tables:
        is_ready = isinstance(state.phase, CatchingUp) and not state.next_table_event() and budget > 0
        if is_ready and (entries := list(takewhile(lambda entry: entry.cut.position <= applied, state.entries))):
            target = _furthest_cut(entries, budget)
            steps.append(table_commits.apply_changes(state, situation.config, target))
            budget -= sum(_size(entry) for entry in entries if entry.cut.position <= target)
    return CommitPlan(Purpose.CATCH_UP, steps)


def _snapshot(tables: Sequence[TableState], situation: Situation) -> CommitPlan:
    """Takes one step for one table: accepts its signals, writes a chunk, or gives its snapshot up."""
    for state in tables:
        try:
            if step := _snapshot_step(state, situation):
                return CommitPlan(Purpose.SNAPSHOT, [step])
        except TableError as error:
            notice = f"Gave up a snapshot of {state.name}: {error}"
            return CommitPlan(Purpose.SNAPSHOT, [table_commits.abandon_snapshot(state)], notice=notice)
    return CommitPlan(Purpose.SNAPSHOT, [])


def _snapshot_step(state: TableState, situation: Situation) -> TableCommit | None:
    """Raises TableError if the table's snapshot cannot go on."""
    if not state.progress or state.has_failed or state.awaits_capture:
        return None
    if state.signals:
        return table_commits.accept_signals(state, situation.wall_time)
    if (signal := state.current_signal) and signal.needs_load(state.progress.table):
        if signal.where:
            raise TableError("a table without a key or a replica identity can only be read again whole")
        return table_commits.begin_load(state, situation.config, f"{situation.generation}-{situation.serial}")
    if isinstance(snapshot := state.scan, IncrementalSnapshot):
        if snapshot.error:
            raise TableError(snapshot.error)
        if chunk := snapshot.ready_chunk(situation.positions.applied.position):
            in_pieces = situation.config.divides_chunks and situation.is_stream_busy and not snapshot.needs_whole_chunks
            return table_commits.apply_chunk(state, situation.config, snapshot, chunk, in_pieces)
    return None


def largest_spool_user(tables: Sequence[TableState], reached: Position, is_in_transaction: bool) -> TableState | None:
    """The table that must give up what it keeps, now that a full spool has stopped the log. Failed ones go first.

    Returns None if room will come by itself. What a streaming table keeps here is the window of its snapshot.
    """
    kept = {state.name: sum(segment.size for segment in state.kept_segments()) for state in tables}
    users = [state for state in tables if kept[state.name]]
    failed = [state for state in users if state.has_failed]
    will_drain = any(state.is_streaming and state.entries for state in tables)
    will_load = any(state.scan for state in users) and not any(state.waits_for_log(reached) for state in tables)
    if not failed and (will_drain or will_load):
        return None
    if is_in_transaction and not users:
        cause = "One transaction of the source is larger than pipeline.spool_limit"
        raise PipelineError(cause, "Raise the limit and run again; nothing is lost.")
    return max(failed or users, key=lambda state: kept[state.name], default=None)


def require_reachable(tables: Iterable[TableState], end: Position, positions: LogPositions) -> None:
    """Raises if a run cannot end at the point that it was given: no sink can go back, and a scan shows the present."""
    remedy = "Run on without --until, or until a later point. Nothing is lost."
    if positions.sink_high_water > end:
        raise PipelineError("The sink is already past the point at which the run was to end", remedy)
    for state in tables:
        if state.waits_for_log(end):
            raise PipelineError(f"{state.name} had to be read after the point at which the run was to end", remedy)


def _needs_stream(state: TableState) -> bool:
    """Whether the table has a step that waits until the streaming tables have been applied further."""
    has_table_event = bool(state.entries) and not isinstance(state.entries[-1].item, Segment)
    return isinstance(state.phase, CatchingUp) or bool(state.scan and state.scan.spooled) or has_table_event


def _first_table_event(state: TableState) -> tuple[Position, bool] | None:
    """Its cut, and whether rows of that cut come before it, as they may before news from the catalog.

    After a restart, such news can even follow rows of a later cut, and then it counts as being at theirs.
    """
    previous = None
    for entry in state.entries:
        if not entry.is_data:
            if previous is not None and previous >= entry.cut.position:
                return previous, True
            return entry.cut.position, False
        previous = entry.cut.position
    return None


def _furthest_cut(entries: Sequence[BacklogEntry], budget: int) -> Position:
    """The last cut up to which the entries fit the budget. The first is taken even if it does not."""
    sizes: Counter[Position] = Counter()
    for entry in entries:
        sizes[entry.cut.position] += _size(entry)
    target, *later = sorted(sizes)
    budget -= sizes[target]
    for cut in later:
        budget -= sizes[cut]
        if budget < 0:
            break
        target = cut
    return target


def _size(entry: BacklogEntry) -> int:
    return entry.item.size if isinstance(entry.item, Segment) else 0
