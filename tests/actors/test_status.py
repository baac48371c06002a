"""The lag, the counts and the waits that a status shows."""

import time

from wakeline.actors.host.status import StatusAggregator
from wakeline.actors.protocol.config import ProtocolConfig
from wakeline.actors.protocol.recovery import Checkpoint, recover
from wakeline.actors.state.status import CheckpointStatus, Status, TableStatus, Trouble, Waiting
from wakeline.connectors.core.positions import Cursor


def lag(checkpoint_age):
    protocol, board = ProtocolConfig(checkpoint_interval=5), StatusAggregator(Status("shop", "running"))
    board.reset(protocol, recover(protocol, Checkpoint.first(Cursor(b"1", "1")), {}, lambda cursor: cursor))
    board.set(checkpoint=CheckpointStatus(1, time.time() - checkpoint_age))
    return board.status().lag_seconds


def test_an_idle_source_gives_no_lag_but_silent_actors_do():
    assert lag(checkpoint_age=0) < 60 < 900 < lag(checkpoint_age=1000)


def test_rows_that_were_counted_after_the_last_checkpoint_still_count_after_a_crash():
    protocol, board = ProtocolConfig(writers=2), StatusAggregator(Status("shop", rows_on_spark=7, rows_in_actors=3))
    board.reset(protocol, recovery := recover(protocol, Checkpoint.first(Cursor(b"1", "1")), {}, lambda same: same))
    assert (board.status().rows_on_spark, board.status().rows_in_actors) == (7, 3)
    assert sum(writer.rows_on_spark for writer in recovery.writers.values()) == 7


def test_the_share_loaded_counts_tables_that_have_not_begun_and_is_never_made_up():
    tables = {"a": TableStatus("loading", rows_loaded=66, rows_expected=100), "b": TableStatus("pending", 0, 1, 0, 500)}
    assert Status("shop", tables=tables).percent_loaded == 11
    assert Status("shop", tables=tables | {"c": TableStatus("pending", has_estimate=False)}).percent_loaded is None


def test_a_wait_for_a_lock_is_trouble_but_no_failure_and_long_work_is_neither():
    locked = Status("shop", "running", waiting=(Waiting("the sink to commit shop.t", 0, "Look for a lock there."),))
    assert locked.trouble == Trouble("held up", "wait") and locked.trouble.is_passing and not locked.needs_attention
    assert Status("shop", "running", waiting=(Waiting("a split of shop.t to be copied", 0),)).trouble is None
    down = Status("shop", "running", sink_error="No.", waiting=locked.waiting)
    assert down.trouble == Trouble("sink down", "failure") and not down.trouble.is_passing and down.needs_attention


def test_lag_goes_on_growing_through_a_pause_and_a_start_that_fails():
    board = StatusAggregator(Status("shop", "running", lag_seconds=1000))
    for state in "paused", "starting":
        board.set(state=state)
        assert board.status().lag_seconds >= 1000
