import subprocess
import sys
import threading

import pytest

from tests.stores.azure import signature
from wakeline.actors.state.lease import EXPIRY_SECONDS
from wakeline.actors.state.store import open_store
from wakeline.connectors.core.errors import SetupError, TransientError
from wakeline.sdk import open_object_store


@pytest.fixture(params=["folder", "s3", "gs", pytest.param("az", marks=pytest.mark.soak)])
def location(request, tmp_path, bucket_url):
    return str(tmp_path / "store") if request.param == "folder" else bucket_url(request.param)


def test_a_folder_and_a_bucket_behave_alike(location):
    store = open_object_store(location)
    store.require_conditional_writes()
    assert (store.get("a b/2"), store.list("a b")) == (None, [])
    assert store.create("a b/2", b"first") and not store.create("a b/2", b"second")
    for name in "a b/1", "a b/1", "c/d/3", "c/skipped/4":
        store.put(name, name.encode())
    assert (store.list("a b"), store.folders("c")) == (["1", "2"], ["d", "skipped"])
    assert store.sizes(lambda part: part != "skipped") == {"a b/1": 5, "a b/2": 5, "c/d/3": 5}
    assert open_object_store(f"{location}/a b/2").sizes(bool) == {"": 5}
    with store.open("a b/2") as whole, store.below("a b").stream("2") as part:
        part.seek(2)
        assert (whole.read(), part.read()) == (b"first", b"rst")
    with store.open("a b/2", size=5) as ranges:
        assert (ranges.read_at(2, 1), ranges.read_at(9, 3)) == (b"ir", b"st")
    for _ in range(2):
        store.delete("a b/1")
        store.delete_tree("c")
    assert store.sizes(bool) == {"a b/2": 5}
    with pytest.raises(FileNotFoundError):
        store.open("a b/1")


def test_a_refusal_by_s3_names_its_code_and_not_the_key(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown-key")
    store = open_object_store(f"s3://{s3}")
    for request in store.get, store.list:
        with pytest.raises(PermissionError, match="InvalidAccessKeyId") as refusal:
            request("a")
        assert "unknown-key" not in str(refusal.value)


@pytest.mark.soak
def test_a_refusal_by_azure_does_not_show_the_signature(bucket_url, monkeypatch):
    url = bucket_url("az")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", wrong := signature("d3Jvbmc="))
    with pytest.raises(PermissionError, match="Authoriz") as refusal:
        open_object_store(url).list("a")
    assert wrong.rpartition("sig=")[2][:12] not in str(refusal.value)


def test_an_aws_profile_gives_the_keys(s3, aws_profile, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", aws_profile)
    open_object_store(f"s3://{s3}").put("a", b"by profile")
    assert open_object_store(f"s3://{s3}").get("a") == b"by profile"
    monkeypatch.setenv("AWS_PROFILE", "missing")
    with pytest.raises(SetupError, match="AWS profile missing"):
        open_object_store(f"s3://{s3}")


def test_a_busy_store_is_asked_again_and_connections_are_used_again(s3, s3_proxy):
    refusals = [503] * 5
    s3_proxy.interfere = lambda handler: refusals and refusals.pop()
    for number in range(40):
        open_store(f"s3://{s3}").put(str(number), b"")
    assert len(s3_proxy.requests) == 45
    # A connection returns to the pool a moment after its answer, so the next request may open another.
    assert s3_proxy.connections < 10


@pytest.mark.parametrize(("method", "names"), [("delete", "a/1"), ("delete_all", ["a/1"]), ("delete_tree", "a")])
def test_a_deletion_outlasts_a_connection_that_the_store_resets(s3, s3_proxy, method, names):
    store, resets = open_object_store(f"s3://{s3}"), [1]
    store.put("a/1", b"x")
    s3_proxy.interfere = lambda handler: handler.command != "GET" and resets and resets.pop() and handler.reset()
    getattr(store, method)(names)
    assert (store.sizes(bool), resets) == ({}, [])


def test_an_urgent_request_that_hangs_is_given_up_while_the_store_still_hangs(s3, s3_proxy):
    released = threading.Event()
    s3_proxy.interfere = lambda handler: released.wait(EXPIRY_SECONDS) and None
    with pytest.raises(TransientError, match="Cannot use the state"):
        open_store(f"s3://{s3}").urgent().put("lease-heartbeat/a", b"1")
    assert not s3_proxy.requests
    released.set()


def test_the_location_of_a_state_is_a_url(s3):
    open_store(f"s3://{s3}/a%20b/").put("status.json", b"{}")
    assert open_object_store(f"s3://{s3}").sizes(bool) == {"a b/status.json": 2}


def test_a_local_state_is_read_without_importing_arrow_or_obstore(tmp_path):
    code = (
        "import sys; from wakeline.actors.state.store import open_store; open_store('.').get('a'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "wakeline.actors.state.store" in modules and not {"pyarrow", "obstore"} & set(modules)
