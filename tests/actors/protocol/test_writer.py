"""The writer's limits. The simulation covers the rest of it."""

import msgspec
import pytest
from msgspec import structs

from tests.actors.simulation.model import cursor, position, table
from wakeline.actors.protocol.config import ProtocolConfig
from wakeline.actors.protocol.machine import Send, Start, Tick
from wakeline.actors.protocol.messages import (
    ChangeBatch,
    Checkpointed,
    Credit,
    Deliver,
    EarlyChanges,
    Flush,
    Flushed,
    Notice,
    SplitResult,
    StartScan,
    WriterReport,
)
from wakeline.actors.protocol.progress import FORMAT, Backlog, Progress, Segment, SnapshotSignal, WriterState
from wakeline.actors.protocol.recovery import TableStart, WriterStart
from wakeline.actors.protocol.splits import Split, SplitWatermarks
from wakeline.actors.protocol.writer import planning
from wakeline.actors.protocol.writer.commits import (
    AddSplits,
    Apply,
    ApplySnapshotChunk,
    BeginLoad,
    Commit,
    Committed,
    Discard,
    EndLoad,
    Refused,
    Remove,
    Rename,
    Resolve,
    Spill,
    Spilled,
    TakeOver,
)
from wakeline.actors.protocol.writer.machine import Writer
from wakeline.connectors.core.errors import PipelineError
from wakeline.connectors.core.positions import KeyRange, Watermark
from wakeline.connectors.core.schema import Alteration, ValueRange
from wakeline.connectors.core.sink import Receipt
from wakeline.connectors.core.source import Altered, Broken, Captured, Dropped, Truncated, UnloggedChanges


def segment(at):
    return Segment(position(at), position(at), 0, 0, 1, 10, ("rows",))


class Bench:
    """A writer with the streaming tables a and b. Its sink refuses those in `refusing`."""

    def __init__(self, refusing=(), ahead=None, inline_size=0, keyed=True, undelivered=(), **settings):
        progress = {name: Progress(*[table(name, keyed=keyed)] * 2, b"", cursor(0), FORMAT) for name in "ab"}
        tables = {
            f"s.{name}": TableStart(progress[name], Backlog(ahead=ahead), [], name in undelivered) for name in "ab"
        }
        protocol = ProtocolConfig(spool_limit=100, memory_limit=20, credit=8, inline_size=inline_size, **settings)
        self.steps, self.marks, self.jobs, self.notices = [], [], [], []
        self.checkpoints, self.is_stalled, self.flushed = 0, bool(undelivered), []
        self.writer = Writer("writer_0", protocol, 1, WriterStart(cursor(0), tables))
        self.refusing, self.files, self.tables, self.credit, self.now = refusing, set(), {}, 0, 0
        self.feed(Start())

    def feed(self, *events):
        for event in events:
            self.now += 1
            self.feed(*self.results(self.writer.step(event, self.now)))

    def results(self, effects):
        for effect in effects:
            match effect:
                case Commit(steps):
                    self.steps += steps
                    bad = [step.progress.table.id for step in steps if step.progress.table.id in self.refusing]
                    if not self.is_stalled:
                        yield Refused(bad[0], "No.") if bad else Committed()
                case Resolve(tables, at):
                    self.marks.append(([table.id for table in tables], at))
                case Spill(file):
                    self.files.add(file)
                    yield Spilled(file)
                case Discard(files):
                    self.files -= set(files)
                case Send(_, Credit(size=size)):
                    self.credit += size
                case Send(_, Flushed(number)):
                    self.flushed.append(number)
                case Send(_, Notice(text)):
                    self.notices.append(text)
                case Send(_, StartScan(job)):
                    self.jobs.append(job)
                case Send(_, WriterReport(tables=tables)):
                    self.tables |= tables

    def log(self, at, name, finished=True):
        self.feed(ChangeBatch([(name, segment(at))], cursor(at) if finished else None))

    def save(self):
        self.checkpoints += 1
        state, effects = self.writer.save(self.checkpoints)
        self.feed(*self.results(effects))
        return state

    def checkpoint(self):
        state = self.save()
        self.feed(Checkpointed(self.checkpoints, cursor(0)), Tick())
        return state


@pytest.mark.parametrize(("inline_size", "files", "parts"), [(10, 1, ()), (11, 0, ("rows",))])
def test_a_checkpoint_holds_small_segments_itself(inline_size, files, parts):
    bench = Bench(refusing={"s.a"}, inline_size=inline_size)
    bench.log(1, "s.a")
    [entry] = msgspec.msgpack.decode(bench.checkpoint(), type=WriterState).tables["s.a"].entries
    assert (len(bench.files), entry.item.parts) == (files, parts)


@pytest.mark.parametrize(("many", "taken"), [(3, 1), (2, 2)])
def test_a_commit_to_many_tables_takes_more_changes(monkeypatch, many, taken):
    monkeypatch.setattr(planning, "_TABLES_PER_COMMIT_SIZE", many)
    bench = Bench(commit_size=10)
    bench.is_stalled = True
    for at, name in enumerate(["s.a", "s.a", "s.b"], 1):
        bench.log(at, name)
        bench.save()  # which gives each its own cut
    bench.feed(Committed())
    assert len(bench.steps) == 1 + taken


def test_x16_a_failed_table_that_fills_the_spool_gives_its_part_up():
    bench = Bench(refusing={"s.a"})
    for at in range(1, 11):
        bench.log(at, "s.a")
        if at == 5:
            bench.checkpoint()
    assert bench.files and bench.credit < 100, "the files stay until a checkpoint is without them"
    state = msgspec.msgpack.decode(bench.checkpoint(), type=WriterState)
    assert [type(entry.item) for entry in state.tables["s.a"].entries] == [Broken]
    assert (bench.files, bench.credit) == (set(), 100)
    bench.log(11, "s.b")
    assert "--table s.a" in bench.tables["s.a"].error and bench.tables["s.b"].changes_applied == 1


def test_a_transaction_beyond_the_spool_limit_stops_the_pipeline():
    bench = Bench()
    with pytest.raises(PipelineError, match="spool_limit"):
        for _ in range(10):
            bench.log(1, "s.a", finished=False)


def test_a_checkpoint_does_not_grow_with_time():
    bench, sizes = Bench(), []
    for at in range(1, 2001):
        bench.log(at, "s.a")
        if at in (1000, 2000):
            sizes.append(len(bench.checkpoint()))
    assert sizes[0] == sizes[1] and bench.tables["s.a"].changes_applied == 2000


def test_a_table_event_at_the_cut_of_waiting_rows_follows_them():
    bench = Bench(commit_interval=100)
    bench.log(1, "s.a")
    bench.feed(ChangeBatch([("s.a", Dropped(position(1)))], cursor(1)))
    assert bench.tables["s.a"] is None and [len(step.actions) for step in bench.steps] == [1, 0]


def test_a_failed_table_keeps_its_changes_when_the_source_drops_it():
    bench = Bench(refusing={"s.a"})
    bench.log(1, "s.a")
    bench.feed(ChangeBatch([("s.a", Dropped(position(2)))], cursor(2)))
    state = msgspec.msgpack.decode(bench.checkpoint(), type=WriterState)
    assert (bench.tables["s.a"].error, len(state.tables["s.a"].entries)) == ("No.", 2)


def test_truncates_under_soft_deletes_make_one_sweep_that_no_signal_stops():
    bench = Bench(deletes="soft")
    bench.feed(
        ChangeBatch([("s.a", Truncated(position(1))), ("s.a", segment(1)), ("s.a", Truncated(position(1)))], cursor(1))
    )
    bench.feed(SnapshotSignal("1", "s.a"), SnapshotSignal("2", "s.a", "pause"), SnapshotSignal("3", "s.a", "stop"))
    assert [signal.action for signal in bench.steps[-1].progress.signals] == ["sweep"]


def test_a_reload_with_other_columns_keeps_the_rows_that_were_deleted():
    bench = Bench(deletes="ignore")
    bench.feed(ChangeBatch([("s.a", Captured(table("a", version=2), position(1)))], cursor(1)))
    [begin] = bench.steps[-1].actions
    assert (begin.load.merge, begin.replace) == (True, False)


def test_changes_that_are_ahead_of_the_log_are_applied_before_later_news_from_the_catalog():
    bench = Bench()
    bench.is_stalled = True
    bench.log(1, "s.b")
    bench.feed(EarlyChanges([("s.a", segment(9))], cursor(9)))
    bench.feed(ChangeBatch([("s.a", Captured(table("a"), position(12)))], cursor(2)))
    bench.is_stalled = False
    bench.feed(Committed())
    steps = [step for step in bench.steps if step.progress.table.id == "s.a"]
    assert [type(action) for step in steps for action in step.actions] == [Apply, BeginLoad]


def test_a_checkpoint_remembers_a_table_that_is_ahead_of_the_log():
    bench = Bench(ahead=cursor(9))
    for at, expected in (5, cursor(9)), (9, None):
        bench.feed(ChangeBatch([], cursor(at)))
        assert msgspec.msgpack.decode(bench.checkpoint(), type=WriterState).tables["s.a"].ahead == expected


def test_without_scans_no_event_voids_rows_and_nothing_is_swept():
    bench = Bench(can_scan=False, existing="merge")
    old, new = table("c"), table("c", version=2)
    altered = Altered(Alteration(old, new, {name: name for name in old.names if name in new.names}), position(3))
    items = [Captured(old, position(1)), segment(2), altered, segment(4)]
    batches = [ChangeBatch([("s.c", item)], cursor(at)) for at, item in enumerate(items, 1)]
    effects = [effect for batch in batches for effect in bench.writer.step(batch, 1)]  # all before the first commit
    bench.feed(*bench.results(effects))
    actions = [type(action).__name__ for step in bench.steps for action in step.actions]
    assert actions == ["BeginLoad", "EndLoad", "Apply", "Alter", "Apply"]
    assert not any(step.progress.signals for step in bench.steps) and bench.steps[3].progress.cursor == cursor(3)


def test_without_scans_a_table_never_starts_over():
    bench = Bench(can_scan=False)
    bench.feed(ChangeBatch([("s.a", Captured(table("a", version=2), position(1)))], cursor(1)))
    assert not bench.steps and "cannot read again" in bench.tables["s.a"].error


def test_a_resolved_mark_leaves_out_a_table_that_has_failed():
    bench = Bench(refusing={"s.a"}, resolves=True)
    bench.log(1, "s.b")
    assert bench.marks == [(["s.a", "s.b"], cursor(0)), (["s.a", "s.b"], cursor(1))]
    bench.log(2, "s.a")
    bench.log(3, "s.b")
    assert bench.marks[-1] == (["s.b"], cursor(3))
    assert all(at.position < position(2) for tables, at in bench.marks if "s.a" in tables)


def test_tables_are_spread_over_writers_by_their_load():
    protocol = ProtocolConfig(writers=2).balanced({"hot": 100, "warm": 60, "mild": 30, "cold": 0})
    assert [protocol.writer_of(name)[-1] for name in ("hot", "warm", "mild", "cold")] == list("0111")


def held(bench, name):
    """The cut and the number of rows of each entry that waits."""
    entries = msgspec.msgpack.decode(bench.checkpoint(), type=WriterState).tables[name].entries
    return [(int(entry.cut.label), entry.item.rows) for entry in entries]


def test_held_changes_are_joined_without_parting_a_transaction():
    bench = Bench(refusing={"s.a"}, segment_size=15)
    bench.feed(ChangeBatch([("s.a", segment(1)) for _ in range(3)], cursor(1)))
    bench.log(2, "s.a")
    bench.log(3, "s.a")
    assert held(bench, "s.a") == [(1, 2), (1, 1), (3, 2)]


def test_a_table_that_fails_during_its_commit_keeps_the_changes_that_come_meanwhile():
    bench = Bench()
    bench.feed(SnapshotSignal("1", "s.a", "sweep"))
    [job] = bench.jobs
    effects = bench.writer.step(ChangeBatch([("s.a", segment(1))], cursor(1)), bench.now)
    assert any(isinstance(effect, Commit) for effect in effects)
    bench.feed(Deliver(SplitResult(job, Split(KeyRange(), ()), error="No.")))
    bench.log(2, "s.a")
    bench.checkpoint()
    bench.feed(Committed())
    assert held(bench, "s.a") == [(2, 1)]


def chunk(job, number, at, floor=None):
    """A scanned part of a snapshot, between two watermarks at this position."""
    split, mark = Split(KeyRange((str(number),), (str(number + 1),)), (number,)), Watermark(position(at))
    result = SplitResult(job, split, SplitWatermarks(split, mark, mark), files=(f"chunk {number}",))
    return Deliver(result, floor and Watermark(position(floor)))


def whole_table(job, **fields):
    split, mark = Split(KeyRange(), (0,)), Watermark(position(1))
    return Deliver(SplitResult(job, split, SplitWatermarks(split, mark, mark), **fields))


def written_files(bench):
    actions = [action for step in bench.steps for action in step.actions]
    return [action.result.vanished + action.result.files for action in actions if type(action) is ApplySnapshotChunk]


@pytest.mark.parametrize(
    ("settings", "rest", "commits"),
    [({}, 0, 3), ({}, 9, 1), ({"keeps_history": True}, 0, 1), ({"commit_interval": 0.5}, 0, 1)],
)
def test_a_chunk_is_committed_in_pieces_only_beside_a_busy_stream_into_a_mirror(settings, rest, commits):
    bench = Bench(**settings)
    bench.feed(SnapshotSignal("1", "s.a"))
    bench.log(1, "s.b")
    bench.now += rest
    bench.feed(whole_table(bench.jobs[0], files=("b", "c"), vanished=("a",), is_swept=True))
    assert written_files(bench) == ([("a",), ("b",), ("c",)] if commits == 3 else [("a", "b", "c")])
    assert [bool(step.progress.signals) for step in bench.steps[-commits:]] == [True] * (commits - 1) + [False]


def test_a_chunk_whose_piece_is_refused_is_tried_whole_before_its_table_fails():
    bench = Bench()
    bench.feed(SnapshotSignal("1", "s.a"))
    bench.log(1, "s.b")
    bench.refusing = {"s.a"}
    bench.feed(whole_table(bench.jobs[0], files=("a", "b")), Tick())
    assert (written_files(bench), bench.tables["s.a"].error) == ([("a",), ("a", "b")], "No.")


def test_a_sweep_gets_a_scan_of_its_own_after_one_with_the_same_id():
    bench = Bench(deletes="soft")
    bench.feed(SnapshotSignal("1", "s.a"), ChangeBatch([("s.a", Truncated(position(1)))], cursor(1)))
    for _ in "the snapshot", "its sweep":
        bench.feed(whole_table(bench.jobs[-1]))
    first, second = bench.jobs[-2:]
    assert first.signal == second.signal and first.id != second.id
    bench.feed(whole_table(second))
    assert bench.steps[-1].progress.signals == ()


@pytest.mark.parametrize("swept", [(True, True), (True, False), (False, True)])
def test_a_sweep_follows_a_snapshot_unless_every_chunk_swept_its_range(swept):
    bench = Bench()
    bench.feed(SnapshotSignal("1", "s.a"))
    mark = Watermark(position(0))
    for number, within in enumerate([KeyRange(None, ("5",)), KeyRange(("5",))]):
        marks = SplitWatermarks(Split(within, (number,)), mark, mark)
        bench.feed(Deliver(SplitResult(bench.jobs[0], marks.split, marks, is_swept=swept[number])))
    assert [signal.action for signal in bench.steps[-1].progress.signals] == ([] if all(swept) else ["sweep"])


def test_a_snapshots_commit_keeps_the_files_of_its_window():
    bench = Bench()
    bench.feed(SnapshotSignal("1", "s.a"))
    for at in range(1, 4):
        bench.log(at, "s.a")
    bench.is_stalled = True
    bench.feed(chunk(bench.jobs[0], 1, at=1))
    needed = {segment.file for segment in bench.steps[-1].actions[0].window if not segment.parts}
    bench.feed(chunk(bench.jobs[0], 2, at=3, floor=3))
    bench.checkpoint()
    assert needed and needed <= bench.files
    bench.is_stalled = False
    bench.feed(Committed())
    bench.checkpoint()
    assert bench.files == set()


def test_a_checkpoint_keeps_its_files_when_the_next_marker_overtakes_the_news_of_it():
    bench = Bench(refusing={"s.a"})
    bench.log(1, "s.a")
    [entry] = msgspec.msgpack.decode(bench.save(), type=WriterState).tables["s.a"].entries
    bench.feed(ChangeBatch([("s.a", Captured(table("a"), position(2)))], cursor(2)))
    bench.save()
    bench.feed(Checkpointed(1, cursor(0)))
    assert bench.files == {entry.item.file}
    bench.feed(Checkpointed(2, cursor(0)))
    assert bench.files == set()


@pytest.mark.parametrize(("action", "jobs", "left"), [("snapshot", 1, []), ("sweep", 2, ["sweep"])])
def test_a_window_that_fills_the_spool_costs_the_snapshot_and_not_the_table(action, jobs, left):
    """A sweep mends the sink, so it starts over once the stream has caught up."""
    bench = Bench()
    bench.feed(SnapshotSignal("1", "s.a", action))
    bench.feed(chunk(bench.jobs[0], 1, at=99))
    for at in range(1, 12):
        bench.log(at, "s.a")
        bench.checkpoint()
    assert (bench.tables["s.a"].error, bench.tables["s.a"].changes_applied, len(bench.jobs)) == (None, 11, 1)
    bench.feed(ChangeBatch([], cursor(99)))
    assert (len(bench.jobs), [signal.action for signal in bench.steps[-1].progress.signals]) == (jobs, left)
    assert ["spool_limit" in notice for notice in bench.notices] == [True]


def test_a_snapshot_that_the_settings_forbid_is_given_up():
    bench = Bench(keyed=False, deletes="ignore")
    bench.feed(SnapshotSignal("1", "s.a"))
    bench.log(1, "s.a")
    assert bench.notices[0].startswith("Gave up a snapshot of s.a: s.a has no key")
    assert (bench.tables["s.a"].changes_applied, bench.steps[-1].progress.signals) == (1, ())


def test_a_table_that_is_dropped_while_it_loads_ends_its_load():
    bench = Bench()
    bench.feed(ChangeBatch([("s.c", Captured(table("c"), position(1)))], cursor(1)))
    [begin] = bench.steps[-1].actions
    bench.feed(ChangeBatch([("s.c", Dropped(position(2)))], cursor(2)))
    abandoned = structs.replace(begin.load, is_abandoned=True)
    assert bench.steps[-1].actions == (EndLoad(abandoned),) and bench.steps[-1].progress.dropped


def test_a_dropped_table_goes_even_if_the_sink_cannot_end_its_load():
    bench = Bench()
    bench.feed(ChangeBatch([("s.c", Captured(table("c"), position(1)))], cursor(1)))
    bench.is_stalled = True
    bench.feed(ChangeBatch([("s.c", Dropped(position(2)))], cursor(2)))
    bench.is_stalled = False
    bench.feed(Refused("s.c", "Two rows have one value."))
    assert (bench.tables["s.c"], bench.steps[-1].actions) == (None, ())
    assert bench.notices == ["Left the sink's s.c as it is: Two rows have one value."]


def test_a_scan_that_fails_while_its_table_is_being_dropped_leaves_no_failed_table():
    bench = Bench()
    bench.feed(ChangeBatch([("s.c", Captured(table("c"), position(1)))], cursor(1)))
    bench.is_stalled = True
    bench.feed(ChangeBatch([("s.c", Dropped(position(2)))], cursor(2)))
    bench.feed(Deliver(SplitResult(bench.jobs[0], Split(KeyRange(), ()), error="It is gone.")), Committed())
    assert bench.tables["s.c"] is None


def test_what_a_sink_has_written_ahead_is_delivered_first_and_holds_up_a_wait():
    bench = Bench(undelivered="a")
    bench.feed(Flush(1, False), Tick())
    assert [(step.progress.table.id, step.actions) for step in bench.steps] == [("s.a", ())] and not bench.flushed
    bench.feed(Committed(), Tick())
    assert (len(bench.steps), bench.flushed) == (1, [1])


def test_a_table_that_fails_in_its_delivery_keeps_the_commit_and_so_do_the_others():
    bench = Bench()
    bench.is_stalled = True
    bench.feed(ChangeBatch([("s.a", segment(1)), ("s.b", segment(1))], cursor(1)))
    bench.is_stalled = False
    bench.feed(Committed(2, {"s.a": "No."}), Tick())
    reports = [(report.phase, report.error, report.changes_applied) for report in bench.tables.values()]
    assert (len(bench.steps), reports) == (2, [("failed", "No.", 1), ("streaming", None, 1)])


GONE = UnloggedChanges("a partition was dropped", (ValueRange("id", "0", "5"),))
IN_PLACE = frozenset({"remove", "rename"})


def unlogged(bench, changes, keyed=True):
    """Returns the kinds of the first commit's actions, and the signals that it leaves."""
    same = Alteration(*[table("a", keyed=keyed)] * 2, {"id": "id", "v": "v"})
    bench.feed(ChangeBatch([("s.a", Altered(same, position(1), changes))], cursor(1)))
    step = bench.steps[-1]
    return list(map(type, step.actions)), [(each.action, each.where) for each in step.progress.signals]


@pytest.mark.parametrize(
    ("changes", "settings", "outcome"),
    [
        (GONE, {"in_place": IN_PLACE}, ([Remove], [])),
        (GONE, {}, ([], [("sweep", None)])),
        (GONE, {"in_place": IN_PLACE, "deletes": "soft"}, ([], [("sweep", None)])),
        (GONE, {"in_place": IN_PLACE, "deletes": "ignore"}, ([], [])),
        (GONE, {"keeps_history": True}, ([BeginLoad], [])),
        (UnloggedChanges("attached", changed="id > 4"), {}, ([], [("snapshot", "id > 4")])),
        (UnloggedChanges("rewritten", changed=""), {"has_checksums": True}, ([], [("snapshot", None)])),
        (UnloggedChanges("rewritten", changed=""), {}, ([BeginLoad], [])),
    ],
)
def test_rows_that_ddl_has_changed_are_mended_in_the_cheapest_way(changes, settings, outcome):
    assert unlogged(Bench(**settings), changes) == outcome


def test_a_table_without_a_key_is_loaded_again_unless_a_range_can_be_removed():
    assert unlogged(Bench(keyed=False, in_place=IN_PLACE), GONE, keyed=False) == ([Remove], [])
    assert unlogged(Bench(keyed=False), GONE, keyed=False) == ([BeginLoad], [])


def test_no_signal_stops_the_snapshot_of_an_attached_partition():
    unlogged(bench := Bench(), UnloggedChanges("attached", changed="id > 4"))
    bench.feed(SnapshotSignal("1", "s.a", "pause"), SnapshotSignal("2", "s.a", "stop"))
    progress = bench.steps[-1].progress
    assert [each.where for each in progress.signals] == ["id > 4"] and not progress.paused


def rename_between_changes(bench):
    bench.is_stalled = True
    bench.log(1, "s.b")
    bench.log(2, "s.a")
    events = [("s.a", Dropped(position(3))), ("s.c", Captured(table("c"), position(3), former_id="s.a"))]
    bench.feed(ChangeBatch(events, cursor(3)), ChangeBatch([("s.b", segment(4)), ("s.c", segment(4))], cursor(4)))
    bench.is_stalled = False


def test_a_renamed_table_streams_on_in_order_and_in_whole_transactions():
    rename_between_changes(bench := Bench(in_place=IN_PLACE))
    bench.feed(Committed(), Tick())
    done = [(step.progress.table.id, type(step.actions[0]).__name__) for step in bench.steps[1:]]
    assert done[:3] == [("s.a", "Apply"), ("s.a", Rename.__name__), ("s.c", TakeOver.__name__)]
    assert sorted(done[3:]) == [("s.b", "Apply"), ("s.c", "Apply")] and not bench.jobs


def test_a_table_that_the_sink_cannot_rename_is_loaded_under_its_new_name():
    rename_between_changes(bench := Bench(in_place=IN_PLACE))
    bench.is_stalled = True
    bench.feed(Committed(), Committed())
    bench.is_stalled = False
    bench.feed(Refused("s.a", "It has one of that name."), Tick())
    assert [job.table.id for job in bench.jobs] == ["s.c"] and bench.tables["s.a"] is None


@pytest.mark.parametrize(("size", "counts"), [(0, [1, 5]), (20 << 20, [1, 2, 2, 1]), (90 << 20, [1] * 6)])
def test_a_commit_takes_only_as_many_splits_as_fill_it(size, counts):
    bench, mark = Bench(), Watermark(position(1))
    bench.feed(ChangeBatch([("s.c", Captured(table("c"), position(1)))], cursor(1)))
    bench.is_stalled = True
    for number in range(6):
        split = Split(KeyRange((str(number),), (str(number + 1),)), (number,))
        marks = SplitWatermarks(split, mark, mark)
        receipt = Receipt(str(number), msgspec.msgpack.encode(marks), 1, size=size)
        bench.feed(Deliver(SplitResult(bench.jobs[0], split, marks, receipt)))
    bench.is_stalled = False
    bench.feed(Committed())
    actions = [action for step in bench.steps for action in step.actions]
    assert [len(action.receipts) for action in actions if type(action) is AddSplits] == counts
