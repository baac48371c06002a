"""A shard's topic can have events from a pipeline that was dropped, among those of other shards."""

import json

import pytest

from tests.peers.schema_registry import schema_registry
from wakeline.connectors.core.errors import TableError
from wakeline.testing.routes import shard_of
from wakeline.testing.samples import insert

A, B, C = map(shard_of, "abc")


def events(kafka):
    values = (json.loads(message.value()) for message in kafka.read(f"{kafka.unique}.public.t") if message.value())
    return [f"{each['op']} {row['_shard']}{row['id']}" for each in values for row in [each["after"] or each["before"]]]


def after_a_drop(kafka, start, **options):
    """Returns a new pipeline, on a topic in which an earlier one has left a row of A and one of B."""
    earlier = start(kafka, f"earlier-{kafka.unique}", topic_prefix=kafka.unique, **options)
    earlier.load(A, [("a", 1, 1, "")])
    earlier.load(B, [("b", 1, 1, "")])
    earlier.sink.drop()
    return start(kafka, **options)


@pytest.mark.parametrize("form", ["debezium-json", "debezium-avro", "canal-json"])
def test_a_shard_that_already_has_events_is_refused_and_another_is_not(kafka, start, form):
    with schema_registry() as registry:
        options = {"format": form} | ({"schema_registry": registry.url} if form == "debezium-avro" else {})
        driver = after_a_drop(kafka, start, **options)
        assert [driver.sink.has_rows(shard) for shard in (A, B, C)] == [True, True, False]
        with pytest.raises(TableError, match=r"already has events of source\.a"):
            driver.load(A)
        driver.load(C, [("c", 1, 1, "")])


def test_replace_deletes_the_earlier_rows_of_its_own_shard(kafka, start):
    after_a_drop(kafka, start).load(A, [("a", 2, 2, "")], replace=True)
    assert events(kafka) == ["r a1", "r b1", "d a1", "r a2"]


def test_a_shard_that_began_without_a_load_is_emptied_by_its_first(kafka, start):
    (driver := start(kafka)).load(B)
    driver.apply(A, insert("a", 1, 1, ""))
    driver.load(A, [("a", 2, 2, "")], replace=True)
    assert events(kafka) == ["c a1", "d a1", "r a2"]


def test_deleting_the_topic_frees_its_shards(kafka, start):
    driver = after_a_drop(kafka, start)
    assert driver.sink.has_rows(A)
    kafka.delete(f"{kafka.unique}.public.t")
    driver.load(A, [("a", 2, 2, "")])
    driver.load(B, [("b", 2, 2, "")])
    assert events(kafka) == ["r a2", "r b2"]
