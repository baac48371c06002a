from concurrent.futures import Future
from threading import Thread

import psutil
import pytest

from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE, family, signal_all
from wakeline import Pipeline, WakelineError
from wakeline._control import status_publisher
from wakeline.actors.state.lease import Lease, live_holder
from wakeline.actors.state.store import open_store
from wakeline.connectors.core.errors import TransientError


def test_a_standby_takes_over_from_a_frozen_run_which_then_cannot_write(database, setup):
    """It is frozen inside a commit, with the sink's locks and the slot in hand. Without a key, a repeat would show."""
    source, sink = database("postgres"), database("postgres")
    source.sql("CREATE TABLE t (v int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    pipeline = setup(source, sink)
    pipeline.spawn().wait(PATIENCE)
    first, hit = pipeline.process, pipeline.failpoints / "stream.before_commit.hit"
    job = pipeline.spawn("--standby")
    eventually(lambda: f"Standing by for process {first.pid}" in pipeline.log_file.read_text(), "the standby")
    hit.with_suffix("").touch()
    source.sql("INSERT INTO t VALUES (2)")
    eventually(hit.exists, "the commit to begin")
    sleepers = family(first)
    signal_all(sleepers, psutil.Process.suspend)
    hit.unlink()
    store = open_store(str(pipeline.state))
    eventually(lambda: (holder := live_holder(store)) and holder.pid == pipeline.process.pid, "the takeover")
    job.wait(PATIENCE)
    signal_all(sleepers, psutil.Process.resume)
    assert first.wait(PATIENCE) == 1
    assert "taken over" in pipeline.log_file.read_text()
    source.sql("INSERT INTO t VALUES (3)")
    assert job.wait(PATIENCE).state == "running"
    assert sink.sql("SELECT v FROM t ORDER BY v") == [(1,), (2,), (3,)]
    job.stop()


def test_a_command_that_comes_as_the_run_takes_its_lease_is_answered(database, setup, monkeypatch):
    source = database("postgres")
    source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline, take, answer = setup(source, database("postgres")), Lease.take, Future()

    def take_and_get_a_command(lease):
        predecessor = take(lease)
        Thread(target=lambda: answer.set_result(pipeline.pipeline.attach().wait(PATIENCE)), daemon=True).start()
        eventually(lambda: list(pipeline.state.glob("commands/*/[0-9]*")), "the command to be sent")
        return predecessor

    monkeypatch.setattr(Lease, "take", take_and_get_a_command)
    pipeline.start()
    assert answer.result(PATIENCE).tables["public.t"].phase == "streaming"


def test_no_command_is_answered_from_a_stale_status_or_another_spec(database, setup, monkeypatch):
    source = database("postgres")
    source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline, write, refusals = setup(source, database("postgres")), status_publisher.write_status, [1, 2, 3]
    pipeline.start().wait(PATIENCE)

    def write_once_there_is_room(store, status):
        if status.state == "paused" and refusals and refusals.pop():
            raise TransientError("No space left on device")
        write(store, status)

    monkeypatch.setattr(status_publisher, "write_status", write_once_there_is_room)
    assert pipeline.pipeline.attach().pause().state == "paused" and not refusals

    copy = pipeline.file.with_suffix(".yml")
    copy.write_text(pipeline.file.read_text() + "transform: [{source_table: public.t, drop: [v]}]")
    with pytest.raises(WakelineError, match="differs from the file that was given"):
        Pipeline.from_yaml(copy).attach().reload()
