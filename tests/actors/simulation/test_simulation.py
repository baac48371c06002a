"""A failing seed replays exactly: `World(SEED).run()`."""

import functools
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.actors.simulation.cascades import CascadingWorld
from tests.actors.simulation.failures import FailingWorld, FullSpoolWorld
from tests.actors.simulation.large_values import LargeWorld
from tests.actors.simulation.overtaking import OvertakingWorld
from tests.actors.simulation.real_handlers import RealWorld
from tests.actors.simulation.unlogged import UnloggedWorld
from tests.actors.simulation.world import World
from tests.validators import Violation
from wakeline.actors.protocol.writer.spool_tracker import SpoolTracker


def run_seeds(seeds, world=World):
    """Returns the interleavings that each seed met."""
    events, met = 0, []
    for seed in seeds:
        try:
            ended = world(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
        events += sum(len(table.received) for table in ended.sink.tables.values())
        met.append(ended.met)
    assert events > 10 * len(seeds), "the sinks received too little to prove anything"
    return met


def test_the_guarantees_hold_for_2_000_seeds():
    run_seeds(range(2000))


@pytest.mark.soak
def test_the_guarantees_hold_for_200_000_seeds():
    # At the lowest priority, or the cluster test that runs alongside finds no CPU to start on.
    with ProcessPoolExecutor(os.cpu_count(), get_context("fork"), initializer=os.nice, initargs=(19,)) as pool:
        list(pool.map(run_seeds, [range(first, first + 1000) for first in range(0, 200_000, 1000)]))


@pytest.mark.parametrize("seeds", [500, pytest.param(30_000, marks=pytest.mark.soak)])
def test_the_guarantees_hold_when_tables_fail(seeds):
    run_seeds(range(seeds), FailingWorld)


def test_a_snapshot_that_starts_over_within_a_generation_ends():
    run_seeds([142983])


def test_a_table_that_is_altered_while_it_joins_the_stream_is_not_overtaken():
    run_seeds([21378], FailingWorld)


@pytest.mark.parametrize("seeds", [300, pytest.param(20_000, marks=pytest.mark.soak)])
def test_the_guarantees_hold_when_the_spool_is_full(seeds):
    met = run_seeds(range(seeds), FullSpoolWorld)
    assert all(sum(event in each for each in met) > seeds / 200 for event in ("X16", "a snapshot gives way"))


@pytest.mark.parametrize("seeds", [80, pytest.param(3000, marks=pytest.mark.soak)])
def test_the_guarantees_hold_with_the_real_effect_handlers(seeds):
    met = set().union(*run_seeds(range(seeds), RealWorld))
    assert {"deletes: soft", "deletes: ignore", "a pause"} <= met


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("begin_work", lambda begin: lambda self, name, files: begin(self, name, ())),
        ("checkpoint_stored", lambda stored: lambda self, checkpoint: stored(self, checkpoint + 1)),
    ],
    ids=["by open work", "by a checkpoint"],
)
def test_deleting_a_file_that_is_still_needed_is_caught(monkeypatch, method, fault):
    monkeypatch.setattr(SpoolTracker, method, fault(getattr(SpoolTracker, method)))
    with pytest.raises(Violation, match="were deleted while they were needed"):
        for seed in range(5000):
            World(seed).run()


@pytest.mark.parametrize("seeds", [400, pytest.param(30_000, marks=pytest.mark.soak)])
def test_transactions_stay_whole_while_tables_overtake_one_that_waits_for_spark(seeds):
    assert sum("overtaken" in met for met in run_seeds(range(seeds), OvertakingWorld)) > seeds / 20


def test_news_from_the_catalog_after_a_restart_does_not_block_a_table_that_is_ahead():
    run_seeds([29108], OvertakingWorld)


def test_overtaking_a_shared_transaction_is_caught():
    with pytest.raises(Violation, match="G4"):
        for seed in range(1000):
            OvertakingWorld(seed, without=["sharing"]).run()


def test_a_seed_replays_exactly():
    first, second = (World(7).run() for _ in range(2))
    assert first.now == second.now
    assert [table.received for table in first.sink.tables.values()] == [t.received for t in second.sink.tables.values()]


@pytest.mark.parametrize("part", ["backfill", "filter", "fencing", "recording", "settling"])
def test_taking_out_a_part_of_the_protocol_is_caught(part):
    with pytest.raises(Violation):
        for seed in range(5000):
            World(seed, without=[part]).run()


@functools.cache
def interleavings_of(seed):
    return World(seed).run().met


@pytest.mark.parametrize(
    "interleaving",
    [
        "X1-a_load_begins_while_a_logged_transaction_is_invisible",
        "X3-held_changes_are_spooled_and_their_log_is_released",
        "X4-a_split_is_scanned_twice",
        "X5-a_table_is_truncated_or_altered_between_splits",
        "X6-a_scan_sees_a_later_transaction_and_not_an_earlier_one",
        "X7-a_snapshot_is_asked_for_while_an_applied_transaction_is_invisible",
        "X9-a_restart_finds_splits_that_the_checkpoint_does_not_know",
        "X10-the_sink_has_keys_that_the_source_lacks",
        "X12-a_table_without_a_key_is_written_between_its_watermarks",
        "X14-two_transactions_touch_one_key_between_the_watermarks",
        "X15-every_spark_slot_is_taken",
        "X17-a_message_overtakes_another",
        "a pause",
        "a chunk in pieces",
    ],
)
def test_the_guarantees_hold_when(interleaving):
    """Runs seeds, validators and all, until five have met the interleaving."""
    meeting = (seed for seed in range(20_000) if interleaving.split("-")[0] in interleavings_of(seed))
    assert len([seed for seed, _ in zip(meeting, range(5), strict=False)]) == 5


@pytest.mark.parametrize("seeds", [300, pytest.param(10_000, marks=pytest.mark.soak)])
def test_x8_a_row_that_moves_keeps_a_value_that_the_log_leaves_out(seeds):
    assert sum("X8" in met for met in run_seeds(range(seeds), LargeWorld)) > seeds / 20


def test_x8_is_caught_if_the_value_is_not_read_again():
    with pytest.raises(Violation):
        for seed in range(100):
            LargeWorld(seed, without=["rereading"]).run()


@pytest.mark.parametrize("seeds", [200, pytest.param(10_000, marks=pytest.mark.soak)])
def test_the_guarantees_hold_for_cascades_that_the_log_leaves_out(seeds):
    met = run_seeds(range(seeds), CascadingWorld)
    assert sum("a cascade" in each for each in met) > seeds / 2
    assert sum("a missed cascade" in each for each in met) > seeds / 50


@pytest.mark.parametrize("part", ["cascades", "reloading"])
def test_taking_out_a_part_of_the_cascades_is_caught(part):
    with pytest.raises(Violation):
        for seed in range(1000):
            CascadingWorld(seed, without=[part]).run()


@pytest.mark.parametrize("seeds", [300, pytest.param(20_000, marks=pytest.mark.soak)])
def test_tables_end_equal_when_ddl_changes_rows_without_logging_them(seeds):
    met = run_seeds(range(seeds), UnloggedWorld)
    assert all(sum(event in each for each in met) > seeds / 100 for event in ("a removal", "a required snapshot"))


def test_taking_out_the_mending_after_ddl_is_caught():
    with pytest.raises(Violation):
        for seed in range(300):
            UnloggedWorld(seed, without=["mending"]).run()
