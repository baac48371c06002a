"""Builds one table's share of a commit: the actions for the sink, and the progress that is stored with them.

No function here changes the table's state.
"""

from __future__ import annotations

from functools import partial
from itertools import groupby, takewhile

from msgspec import structs

from wakeline.actors.protocol import evolution
from wakeline.actors.protocol.config import ProtocolConfig
from wakeline.actors.protocol.messages import SplitResult
from wakeline.actors.protocol.progress import FORMAT, BacklogEntry, Progress, Segment, SnapshotSignal
from wakeline.actors.protocol.snapshot_counts import SnapshotCounts, sweep_id
from wakeline.actors.protocol.splits import gaps, joined
from wakeline.actors.protocol.writer import commits, schema_changes
from wakeline.actors.protocol.writer.commits import Action, TableCommit
from wakeline.actors.protocol.writer.incremental_snapshot import IncrementalSnapshot
from wakeline.actors.protocol.writer.phases import CatchingUp
from wakeline.actors.protocol.writer.table_state import TableState
from wakeline.connectors.core.comparing import total
from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.schema import Alteration, Table
from wakeline.connectors.core.sink import Load, Receipt
from wakeline.connectors.core.source import Altered, Captured, Dropped

_REMEMBERED_SIGNALS = 100


def table_event(state: TableState, config: ProtocolConfig, entry: BacklogEntry, load_id: str) -> TableCommit | None:
    """Returns None if the sink need not hear of the event. Raises TableError if the settings forbid it."""
    event, progress, was_refused = entry.item, state.progress, state.refused_entry == entry.number
    assert not isinstance(event, Segment)
    moved: dict[str, object] = {"position": event.position, "consumed": entry.number}
    if not config.can_scan:
        moved["cursor"] = entry.cut  # the log must not come to this event again, by whatever way
    if isinstance(event, Dropped):
        if not progress:
            return None
        # Ending the load gives the sink's table its key and its unique indexes back.
        load = progress.load and structs.replace(progress.load, is_abandoned=True)
        ending = (commits.EndLoad(load),) if load and not was_refused else ()
        return _commit(state, ending, **moved, dropped=True, load=None, signals=(), covered=())
    if not (progress and isinstance(event, Altered) and state.is_streaming):
        return begin_load(state, config, load_id, entry)
    if not (plan := schema_changes.in_place(config, progress, event, f"ddl-{load_id}", was_refused)):
        return begin_load(state, config, load_id, entry)
    moved |= {"covered": (), "swept": False} if plan.restarts_snapshots else {}
    moved |= {"schema_change": plan.note or progress.schema_change, "signals": plan.signals}
    commit = _commit(state, plan.actions, **moved, table=event.alteration.new, shape=plan.shape)
    return structs.replace(commit, voids_scan=True, notice=plan.note)


def rename(old: TableState, new: TableState) -> list[TableCommit]:
    """Hands the sink's table from one table to another. The first entry of each is its event for this."""
    progress, drop, capture = _progress(old), old.entries[0], new.entries[0]
    note = f"The table was {old.name} before. Wakeline renamed the sink's table, and reads no row."
    event = capture.item
    assert isinstance(event, Captured)
    shape = structs.replace(progress.shape, schema=event.table.schema, name=event.table.name)
    successor = structs.replace(
        progress,
        table=event.table,
        shape=shape,
        position=event.position,
        version=new.progress.version + 1 if new.progress else 1,
        consumed=capture.number,
        signals=tuple(structs.replace(signal, table=new.name) for signal in progress.signals),
        schema_change=note,
    )
    ending = {"position": event.position, "consumed": drop.number, "dropped": True, "signals": (), "covered": ()}
    return [
        _commit(old, (commits.Rename(shape),), **ending),
        TableCommit((commits.TakeOver(),), successor, notice=note),
    ]


def begin_load(
    state: TableState, config: ProtocolConfig, load_id: str, entry: BacklogEntry | None = None
) -> TableCommit:
    """Starts the table over, after the event in `entry` or else where it is. Raises TableError if it cannot be."""
    old = state.progress
    if old and not config.can_scan:
        cause = f"{state.name} needs a new load, and this source cannot read again what it has sent"
        raise TableError(cause, "Exclude it, or start over with `wakeline drop SPEC --yes`.")
    table = _schema_after(state, entry)
    shape, merge = evolution.first_shape(config, table), config.existing == "merge"
    if old:
        shape, merge = _reloaded_shape(config, old, table, shape)
    may_merge = bool(table.key) or (bool(old) and table.mode == "changelog")  # which has a key of its own
    load = Load(shape, load_id, merge and may_merge and not config.keeps_history)
    if entry:
        assert not isinstance(entry.item, Segment)
        position, cursor, consumed = entry.item.position, entry.cut, entry.number
    else:
        assert old
        position, cursor, consumed = old.position, old.cursor, old.consumed
    version, seen, applied = (old.version, old.seen, old.changes_applied) if old else (0, (), 0)
    progress = Progress(table, shape, position, cursor, FORMAT, version + 1, consumed, load, seen=seen)
    begin = commits.BeginLoad(load, replace=(bool(old) or config.existing == "replace") and not load.merge)
    note = schema_changes.reload_note(old.table, table, entry and entry.item) if old and not old.dropped else ""
    progress = structs.replace(
        progress, changes_applied=applied, schema_change=note or (old.schema_change if old else "")
    )
    return TableCommit((begin,), progress, notice=note)


def add_splits(state: TableState, receipts: tuple[Receipt, ...]) -> TableCommit:
    progress = _progress(state)
    assert progress.load
    rows, done = progress.rows_loaded + sum(each.rows for each in receipts), progress.splits_done + len(receipts)
    return _commit(state, (commits.AddSplits(progress.load, receipts),), rows_loaded=rows, splits_done=done)


def end_load(state: TableState, config: ProtocolConfig) -> TableCommit:
    """The table streams once this has landed. A load that merged is followed by a sweep for vanished rows."""
    progress = _progress(state)
    load = progress.load
    assert load
    needs_sweep = load.merge and config.can_scan and progress.table.key
    sweep = (SnapshotSignal(f"sweep-{load.id}", state.name, "sweep"),) if needs_sweep else ()
    splits = state.phase.splits if isinstance(state.phase, CatchingUp) and progress.table.is_compared else ()
    checksum = total(split.high.checksum for split in splits) if splits else None
    return _commit(state, (commits.EndLoad(load),), load=None, signals=progress.signals + sweep, checksum=checksum)


def apply_changes(state: TableState, config: ProtocolConfig, target: Position) -> TableCommit:
    """Applies the rows and truncates up to a cut. While a table catches up, its splits' watermarks filter them."""
    entries = list(takewhile(lambda entry: entry.cut.position <= target and entry.is_data, state.entries))
    progress, phase = _progress(state), state.phase
    splits = phase.splits if isinstance(phase, CatchingUp) and (config.exactly_once or not progress.table.key) else ()
    actions: list[Action] = []
    signals, rows = progress.signals, 0
    for are_changes, run in groupby(entries, lambda entry: isinstance(entry.item, Segment)):
        if are_changes:
            segments = tuple(structs.replace(entry.item) for entry in run if isinstance(entry.item, Segment))
            actions.append(commits.Apply(segments, splits))
            rows += sum(segment.rows for segment in segments)
        elif config.deletes == "apply":
            actions += [commits.Truncate(entry.cut) for entry in run]
        elif config.deletes == "soft" and signals == progress.signals:
            signals += (SnapshotSignal(f"sweep-{entries[-1].number}", state.name, "sweep"),)
    cut = entries[-1].cut
    commit = _commit(
        state,
        tuple(actions),
        position=max(cut.position, progress.position),
        cursor=cut,
        consumed=entries[-1].number,
        changes_applied=progress.changes_applied + rows,
        signals=signals,
    )
    return structs.replace(commit, voids_scan=not all(isinstance(entry.item, Segment) for entry in entries))


def accept_signals(state: TableState, wall_time: float) -> TableCommit:
    """Moves signals from the backlog into the progress, where stop, pause and resume act on those before them."""
    progress = _progress(state)
    queue, covered, paused, seen = progress.signals, progress.covered, progress.paused, progress.seen
    for signal in state.signals[:_REMEMBERED_SIGNALS]:
        seen = (*seen, signal.id)[-_REMEMBERED_SIGNALS:]
        if signal.action == "stop":
            queue, covered, paused = tuple(queued for queued in queue if queued.must_finish), (), False
        elif signal.action in ("pause", "resume"):
            paused = signal.action == "pause" and not all(queued.must_finish for queued in queue)
        else:
            queue += (structs.replace(signal, accepted=wall_time),)
    counts = progress.snapshot_counts if queue or not progress.signals else None  # one that is stopped has no result
    return _commit(state, (), signals=queue, covered=covered, paused=paused, seen=seen, snapshot_counts=counts)


def apply_chunk(
    state: TableState, config: ProtocolConfig, snapshot: IncrementalSnapshot, chunk: SplitResult, in_pieces: bool
) -> TableCommit:
    """Writes a chunk, or only its first file if `in_pieces`. Its range counts as done with its last file."""
    window, start = snapshot.unseen_by(chunk)
    puts_rows_back = chunk.job.is_repair and chunk.vanished and chunk.files  # which its own deletes may take away
    if in_pieces and len(chunk.spool_files) > 1 and not puts_rows_back:
        piece = structs.replace(chunk, vanished=chunk.vanished[:1], files=() if chunk.vanished else chunk.files[:1])
        return _commit(state, (commits.ApplySnapshotChunk(piece, window, start, is_partial=True),))
    actions, progress = (commits.ApplySnapshotChunk(chunk, window, start),), _progress(state)
    signal, rest = _without_current_signal(state)
    commit = partial(_commit, state, actions, snapshot_counts=_with_chunk(counts_so_far(progress, signal), chunk))
    if signal.is_repair:  # the next signal may be an equal one, which must not inherit the finished scan
        return structs.replace(commit(signals=rest), voids_scan=True)
    covered = joined([*progress.covered, chunk.split])
    swept = chunk.is_swept and (progress.swept or not progress.covered)
    if gaps(covered):
        return commit(covered=covered, swept=swept)
    # Which rows a filter once matched cannot be told after they have gone, so only a whole snapshot sweeps.
    if not signal.where and not config.keeps_history and not swept:
        rest = (SnapshotSignal(sweep_id(signal.id), state.name, "sweep"), *rest)
    return structs.replace(commit(covered=(), swept=False, signals=rest), voids_scan=True)


def counts_so_far(progress: Progress, signal: SnapshotSignal) -> SnapshotCounts:
    """What the snapshot of this signal has committed. One that starts over reads its rows anew."""
    counts = progress.snapshot_counts
    if not counts or not counts.includes(signal.id):
        return SnapshotCounts(signal.id)
    return counts if signal.is_repair or progress.covered else structs.replace(counts, read=0)


def _with_chunk(counts: SnapshotCounts, chunk: SplitResult) -> SnapshotCounts:
    read = counts.read + max(chunk.rows, chunk.rows_to_write)
    return SnapshotCounts(counts.id, read, counts.written + chunk.rows_to_write, counts.deleted + chunk.keys_to_delete)


def unchanged(state: TableState) -> TableCommit:
    return _commit(state, ())


def abandon_snapshot(state: TableState) -> TableCommit:
    return _commit(state, (), covered=(), signals=_without_current_signal(state)[1], snapshot_counts=None)


def _schema_after(state: TableState, last: BacklogEntry | None) -> Table:
    for entry in reversed(state.entries):
        if last and entry.number <= last.number and isinstance(entry.item, Captured | Altered):
            return entry.item.table if isinstance(entry.item, Captured) else entry.item.alteration.new
    return _progress(state).table


def _reloaded_shape(config: ProtocolConfig, old: Progress, table: Table, shape: Table) -> tuple[Table, bool]:
    """The sink's columns for another load, and whether it merges, to keep rows that the source no longer has."""
    if not old.dropped:
        by_name = Alteration(old.table, table, {name: name for name in table.names if name in old.table.names})
        alteration = evolution.follow(config, old.shape, by_name)
        shape = alteration.new if alteration else shape if config.schema_change == "evolve" else old.shape
    if old.load and not old.load.merge:  # the sink has only a part of the rows
        return shape, False
    if config.deletes != "apply" and old.shape.key != shape.key:
        cause = f"The key of {table.id} changed, and a new load would erase the deleted rows that it keeps"
        raise TableError(cause, "Copy them, then start over with `wakeline drop SPEC --yes`.")
    return shape, config.deletes != "apply" or (shape.mode != "mirror" and evolution.same_columns(old.shape, shape))


def _without_current_signal(state: TableState) -> tuple[SnapshotSignal, tuple[SnapshotSignal, ...]]:
    signal, queue = state.current_signal, _progress(state).signals
    assert signal
    at = queue.index(signal)
    return signal, queue[:at] + queue[at + 1 :]


def _progress(state: TableState) -> Progress:
    assert state.progress
    return state.progress


def _commit(state: TableState, actions: tuple[Action, ...], **changes: object) -> TableCommit:
    progress = _progress(state)
    return TableCommit(actions, structs.replace(progress, version=progress.version + 1, **changes))
