import pytest
from msgspec import structs

from tests.simulation.model import cursor
from wakeline.actors.protocol.recovery import Checkpoint
from wakeline.actors.state.checkpoints import load_checkpoint, store_checkpoint
from wakeline.actors.state.lease import Holder, Lease, live_holder
from wakeline.actors.state.spool import Spool
from wakeline.actors.state.status import Status, read_status, write_status
from wakeline.actors.state.store import open_store
from wakeline.connectors.errors import FencedError, PipelineError, SetupError


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(f"s3://{request.getfixturevalue('s3')}" if request.param == "s3" else str(tmp_path / "state"))


def test_one_holder_has_the_lease_and_each_start_a_higher_generation(store):
    first, second = Lease(store, Holder.this_process()), Lease(store, Holder.this_process())
    first.take()
    generation = first.next_generation()
    with pytest.raises(SetupError, match="already running"):
        second.take()
    first.release()
    second.take()
    assert second.next_generation() > generation and live_holder(store) == second.holder
    with pytest.raises(FencedError):
        first.next_generation()


def test_a_run_whose_process_is_gone_shows_as_failed(store):
    Lease(store, structs.replace(Holder.this_process(), started=0)).take()
    write_status(store, Status("shop", "running"))
    assert read_status(store, "shop").state == "failed"
    Lease(store, Holder.this_process()).take()


def test_the_newest_generations_checkpoint_counts(store):
    newer, late = Checkpoint.first(cursor(1)), structs.replace(Checkpoint.first(cursor(2)), id=9)
    store_checkpoint(store, 2, newer)
    store_checkpoint(store, 1, late)
    assert load_checkpoint(store) == newer
    store_checkpoint(store, 3, late)
    [name] = store.list("checkpoints")
    store.put(name, store.get(name)[:-5])
    with pytest.raises(PipelineError, match=f"{name} is damaged"):
        load_checkpoint(store)


def test_the_spool_keeps_what_is_named_and_notices_damage(store):
    spool = Spool(store, 2)
    for file in "1-kept", "1-left", "2-new":
        spool.write(file, [b"rows"])
    spool.keep_only(["1-kept"])
    assert store.list("spool") == ["spool/1-kept", "spool/2-new"] and spool.read("1-kept") == [b"rows"]
    store.put("spool/1-kept", store.get("spool/1-kept").replace(b"rows", b"rose"))
    for file, fault in ("1-kept", "damaged"), ("1-left", "missing"):
        with pytest.raises(PipelineError, match=fault):
            spool.read(file)
    store.clear("spool")
    assert store.list("spool") == []
