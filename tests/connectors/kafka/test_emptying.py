"""By default a truncation, and the start of a reload, are a delete for each row."""

import io
import itertools
import json

import fastavro
import pytest
from confluent_kafka.admin import AdminClient

from tests.databases import eventually
from tests.peers.schema_registry import schema_registry
from wakeline.connectors.core.errors import FencedError, TableError, TransientError
from wakeline.connectors.core.schema import Column, Kind
from wakeline.connectors.kafka.client import Cluster
from wakeline.connectors.kafka.sink import emptying, sender
from wakeline.testing.samples import KEYLESS, T, delete, insert, table_of, update


def truncate(driver, table, *earlier):
    with driver.sink.transaction() as transaction:
        transaction.apply(table, driver.prepare(table, *earlier))
        transaction.truncate(table, driver.advance())
        transaction.save(table, b"truncated")


def histories(kafka, parse=json.loads):
    """The operations of each id with their `v`. A tombstone is `-`. All of an id must be in one partition."""
    found, partitions = {}, {}
    for message in kafka.read(f"{kafka.unique}.public.t"):
        event = message.value() and parse(message.value())
        row = event and (event["after"] or event["before"])
        key = (parse(message.key()) if message.key() else row)["id"]
        assert partitions.setdefault(key, message.partition()) == message.partition()
        found[key] = found.get(key, "") + (f"{event['op']}{row['v'] or ''}" if event else "-")
    return found


@pytest.mark.parametrize("form", ["json", "schemas", "avro"])
def test_a_reload_deletes_each_row_with_its_last_values_in_its_own_schema(kafka, start, form):
    def parse(data):
        if form == "avro":
            return fastavro.schemaless_reader(io.BytesIO(data[5:]), registry.schemas[int.from_bytes(data[1:5])])
        return json.loads(data)["payload"] if form == "schemas" else json.loads(data)

    priced = table_of(*T.columns, Column("price", Kind.DECIMAL, "", precision=40, scale=2))
    with schema_registry() as registry:
        avro = {"format": "debezium-avro", "schema_registry": registry.url}
        driver = start(kafka, partitions="3", **{"json": {}, "schemas": {"schemas": "true"}, "avro": avro}[form])
        driver.load(priced, [(n, n, "é", "9" * 38 + ".10") for n in (1, 2, 3)])
        driver.apply(priced, update(2, 7, "", None), delete(3))
        driver.load(T, [(2, 8, "")], replace=True)
    assert histories(kafka, parse) == {1: "r1d1-", 2: "r2u7d7-r8", 3: "r3d-"}
    loaded, deleted = (
        parse(m.value()) for m in kafka.read(f"{kafka.unique}.public.t") if m.value() and parse(m.key())["id"] == 1
    )
    assert (deleted["before"], deleted["source"]["snapshot"]) == (loaded["after"], "false")


@pytest.mark.parametrize("held", [0, 1 << 20], ids=["sent", "held"])
@pytest.mark.parametrize("table", [T, KEYLESS], ids=["keyed", "keyless"])
def test_a_truncation_takes_in_the_changes_of_its_own_commit(kafka, start, monkeypatch, table, held):
    monkeypatch.setattr(sender, "_MAX_HELD", held)
    driver = start(kafka, partitions="3", tombstones="false")
    driver.load(table, [(n, n, "") for n in (1, 2, 3)])
    truncate(driver, table, update(2, 7, "", before=(2, 2, "")), delete(3, 3, ""), insert(4, 4, ""))
    truncate(driver, table, insert(1, 5, ""))
    assert histories(kafka) == {1: "r1d1c5d5", 2: "r2u7d7", 3: "r3d3", 4: "c4d4"}


def test_many_deletes_are_committed_ahead_and_none_is_repeated_after_a_crash(kafka, start, monkeypatch):
    monkeypatch.setattr(emptying, "_COMMIT_BYTES", 1)
    driver = start(kafka, tombstones="false")
    driver.load(T, [(n, n, "") for n in (1, 2, 3)])
    with pytest.raises(ZeroDivisionError), driver.sink.transaction() as transaction:
        transaction.apply(T, driver.prepare(T, update(2, 7, "")))
        transaction.truncate(T, driver.advance())
        raise ZeroDivisionError
    assert histories(kafka) == {1: "r1d1", 2: "r2", 3: "r3d3"}
    driver.start(pipeline=kafka.unique, generation=2)
    truncate(driver, T, update(2, 7, ""))
    assert histories(kafka) == {1: "r1d1", 2: "r2u7d7", 3: "r3d3"}


def test_earlier_truncations_other_messages_and_new_partitions_leave_no_wrong_delete(kafka, start):
    topic, driver = f"{kafka.unique}.public.t", start(kafka, truncates="true", tombstones="false")
    truncate(driver, T, insert(100, 0, ""))
    driver.apply(T, *(insert(n, 1, "") for n in range(20)))
    for junk in b"\xff", b"[]", b'{"op":"c","after":1}':
        kafka.send(topic, junk, b"other")
    kafka.add_partitions(topic, 4)
    driver = start(kafka, tombstones="false")
    driver.apply(T, *(update(n, 2, "") for n in range(10)), *(delete(n) for n in range(10, 19)))
    earlier = {(message.partition(), message.offset()) for message in kafka.read(topic)}
    truncate(driver, T)
    rows = [json.loads(m.value())["before"] for m in kafka.read(topic) if (m.partition(), m.offset()) not in earlier]
    assert sorted((row["id"], row["v"]) for row in rows) == [*((n, 2) for n in range(10)), (19, 1)]


def test_a_key_keeps_its_partition_when_the_topic_gets_more(kafka, start, caplog):
    topic, ids = f"{kafka.unique}.public.t", range(20)
    start(kafka, partitions="2", tombstones="false").load(T, [(n, 1, "") for n in ids])
    kafka.add_partitions(topic, 5)
    driver = start(kafka, partitions="5", tombstones="false")
    driver.apply(T, *(update(n, 2, "") for n in ids))
    driver.load(T, [(n, 3, "") for n in ids], replace=True)
    assert histories(kafka) == dict.fromkeys(ids, "r1u2d2r3")
    assert driver.sink.audit() == driver.sink.audit() == {}
    assert caplog.text.count("Its rows stay in the first 2") == 1


@pytest.mark.parametrize("partitions", [2, 5])
def test_a_topic_that_is_made_anew_has_all_its_partitions_used(kafka, start, partitions):
    topic, rows = f"{kafka.unique}.public.t", [(n, 1, "") for n in range(40)]
    (driver := start(kafka, partitions="3")).load(T, rows)
    kafka.delete(topic)
    kafka.create(topic, partitions)
    driver = start(kafka)
    driver.apply(T, *(update(n, 2, "") for n in range(40)))
    assert "made anew" in driver.sink.audit()[T.id]
    driver.load(T, rows, replace=True)
    assert {m.partition() for m in kafka.read(topic) if m.value() and json.loads(m.value())["op"] == "r"} == set(
        range(partitions)
    )


def test_keys_keep_their_partitions_if_the_producer_has_not_heard_of_a_new_topic(kafka, start, monkeypatch):
    def partitions(cluster, client, topic):
        return known(cluster, client, topic) if isinstance(client, AdminClient) else 0

    known, ids = Cluster.partitions, range(20)
    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "partitions", partitions)
        start(kafka, partitions="3").load(T, [(n, 1, "") for n in ids])
    start(kafka).apply(T, *(update(n, 2, "") for n in ids))
    assert histories(kafka) == dict.fromkeys(ids, "r1u2")


def test_canal_gets_deletes_too(kafka, start):
    truncate(start(kafka, format="canal-json"), T, insert(1, 2, "a"), update(1, 3, "a", before=(1, 2, "a")))
    events = [json.loads(message.value()) for message in kafka.read(f"{kafka.unique}.public.t")]
    assert [(event["type"], event["data"][0]["v"]) for event in events] == [
        ("INSERT", "2"),
        ("UPDATE", "3"),
        ("DELETE", "3"),
    ]


def test_a_new_topic_keeps_the_last_event_of_each_row(kafka, start):
    topic, week, driver = f"{kafka.unique}.public.t", "604800000", start(kafka)
    driver.load(T)
    kept = {"cleanup.policy": "compact", "min.compaction.lag.ms": week, "delete.retention.ms": week}
    assert kept.items() <= kafka.settings(topic).items()


def with_an_expired_row(kafka, driver):
    driver.load(KEYLESS, [(1, 1, "")])
    kafka.trim(f"{kafka.unique}.public.t")
    driver.apply(KEYLESS, insert(2, 2, ""), progress=b"before")
    return driver


def test_a_row_whose_events_have_expired_fails_a_truncation_and_a_reload_until_the_topic_is_deleted(kafka, start):
    driver = with_an_expired_row(kafka, start(kafka))
    with pytest.raises(TableError, match="Retention has removed events"):
        truncate(driver, KEYLESS)
    with pytest.raises(TableError, match="Retention has removed events"):
        driver.load(KEYLESS, [(3, 3, "")], replace=True)
    assert histories(kafka) == {2: "c2"} and driver.sink.stored()[KEYLESS.id].progress == b"before"
    kafka.delete(f"{kafka.unique}.public.t")
    driver.load(KEYLESS, [(3, 3, "")], replace=True)
    truncate(driver, KEYLESS)
    assert histories(kafka) == {3: "r3d3"}


def test_rows_whose_events_have_expired_are_left_on_request(kafka, start):
    truncate(with_an_expired_row(kafka, start(kafka, check_retention="false")), KEYLESS)
    assert histories(kafka) == {2: "c2d2"}


def test_events_that_expire_while_the_topic_is_read_back_are_not_passed_over(kafka, start, monkeypatch):
    (driver := start(kafka)).load(KEYLESS, [(1, 1, "")])
    records = emptying.read_records
    monkeypatch.setattr(emptying, "read_records", lambda *given: kafka.trim(given[2]) or records(*given))
    with pytest.raises(TransientError):
        truncate(driver, KEYLESS)
    with pytest.raises(TableError, match="Retention has removed events"):
        truncate(driver, KEYLESS)


def test_events_that_expired_before_the_load_or_while_the_table_was_empty_need_no_delete(kafka, start):
    kafka.create(topic := f"{kafka.unique}.public.t")
    kafka.send(topic, b"of an earlier pipeline")
    kafka.trim(topic)
    (driver := start(kafka)).load(KEYLESS, [(1, 1, "")])
    truncate(driver, KEYLESS)
    assert histories(kafka) == {1: "r1d1"}
    kafka.trim(topic)
    driver.load(KEYLESS, [(2, 2, "")], replace=True)
    truncate(driver, KEYLESS)
    assert histories(kafka) == {2: "r2d2"}
    kafka.trim(topic)
    truncate(driver, KEYLESS)
    assert histories(kafka) == {}


@pytest.mark.parametrize("expire", ["before", "after"])
def test_the_deletes_of_the_last_truncation_may_expire_before_or_after_the_next_row(kafka, start, expire):
    topic, driver = f"{kafka.unique}.public.t", start(kafka)
    driver.load(KEYLESS, [(1, 1, "")])
    truncate(driver, KEYLESS)
    end = kafka.read(topic)[-1].offset() + 1
    if expire == "before":
        kafka.trim(topic)
    driver.apply(KEYLESS, insert(2, 2, ""))
    kafka.trim(topic, before=end)
    truncate(driver, KEYLESS)
    assert histories(kafka) == {2: "c2d2"}


def test_a_user_who_may_not_read_the_topic_is_told_before_and_fails_only_that_table(kafka, start):
    user = kafka.add_sink_user()
    driver = start(kafka, user=user)
    driver.load(T, [(1, 1, "")])
    assert driver.sink.check([T]) == []
    kafka.allow(user, "topic", f"{user}.public.t", ["READ"], "DENY")
    [warning] = driver.sink.check([T])
    assert "may not read" in warning.problem and not warning.fatal
    with pytest.raises(TableError, match="may not read"):
        truncate(driver, T)
    assert histories(kafka) == {1: "r1"}


@pytest.mark.soak
def test_progress_and_rows_are_found_in_topics_that_the_broker_has_compacted(kafka, start):
    def write_until_compacted():
        driver.apply(T, update(0, next(values), ""), progress=b"latest")
        return (
            kafka.read(topics[0])[0].offset() and next(m for m in kafka.read(topics[1]) if m.partition()).offset() > 3
        )

    driver, values = start(kafka), itertools.count(1)
    topics = f"{kafka.unique}.public.t", f"_wakeline-{kafka.unique}"
    driver.load(T, [(n, 0, "") for n in range(4)])
    driver.apply(T, delete(3))
    for generation in 2, 3:
        driver.start(pipeline=kafka.unique, generation=generation)
    at_once = {
        "segment.ms": 100,
        "min.compaction.lag.ms": 0,
        "delete.retention.ms": 0,
        "min.cleanable.dirty.ratio": 0.0,
    }
    for topic in topics:
        kafka.configure(topic, {name: str(value) for name, value in at_once.items()})
    eventually(write_until_compacted, "compaction")
    for topic in topics:
        kafka.configure(topic, {"segment.ms": "600000", "min.compaction.lag.ms": "600000"})
    assert driver.start(pipeline=kafka.unique, generation=4)[T.id].progress == b"latest"
    truncate(driver, T)
    found, last = histories(kafka), next(values) - 1
    assert (found[1], found[2], found.get(3, "-")) == ("rd-", "rd-", "-") and found[0].endswith(f"u{last}d{last}-")
    with pytest.raises(FencedError):
        driver.start(pipeline=kafka.unique, generation=3)
