"""Debezium and the Kafka sink follow the same table, and their messages are compared field by field.

Each difference that is let pass here is listed in docs/connectors/kafka-events.md.
"""

import base64
import contextlib
import io
import json
from datetime import datetime

import fastavro
import pyarrow as pa
import pytest

from tests.peers import all_types
from tests.peers.debezium import Debezium
from tests.peers.schema_registry import schema_registry
from wakeline.connectors.core.changes import change_schema
from wakeline.testing import Driver, Target
from wakeline.testing.following import Follower

pytestmark = pytest.mark.soak

PARTITIONS = 7
# Debezium drops the leading zeros of a varbit, takes a negative scale for a huge one, and rounds months to days.
OTHERWISE = {"some_bits", "any_bits", "rounded", "span"}
SHARED_SOURCE = ("connector", "name", "db", "schema", "table")


def plain(schema, required=("id", "code")):
    """A schema without the columns that differ, and with only the key required."""
    rows = [field for field in schema["fields"] if field["field"] in ("before", "after")]
    for row in rows:
        row["fields"] = [
            f | {"optional": f["field"] not in required} for f in row["fields"] if f["field"] not in OTHERWISE
        ]
        for field in row["fields"]:
            field.get("items", {}).pop("optional", None)
    return schema


def meaning(name, value):
    """Debezium trims PostgreSQL's bits, and spells two of MySQL's types one way in a snapshot, another in the log."""
    if value and name == "bits":
        return int.from_bytes(base64.b64decode(value) if isinstance(value, str) else value, "little")
    if value and name == "instant6":
        return datetime.fromisoformat(value)
    return json.loads(value) if value and name == "doc" else value


def essence(event):
    if event is None:
        return None
    images = [
        row and {n: meaning(n, v) for n, v in row.items() if n not in OTHERWISE}
        for row in (event["before"], event["after"])
    ]
    source, order = event["source"], event["transaction"] and event["transaction"] | {"id": None}
    when = None if event["op"] == "r" else (source["ts_us"], source.get("txId"))
    return event["op"], images, order, sorted(event), sorted(source), [source.get(n) for n in SHARED_SOURCE], when


def from_avro(schema, data):
    return fastavro.schemaless_reader(io.BytesIO(data), fastavro.parse_schema(schema))


def compare(kafka, database, table, snapshot, changes, records):
    def send(**options):
        prefix = kafka.unique
        topic, settings = f"{prefix}.{table.schema}.t", {"pipeline": f"{prefix}-{len(sent)}"}
        if not sent:
            kafka.create(topic, PARTITIONS)
        earlier = {(m.partition(), m.offset()) for m in kafka.read(topic)}
        address = kafka.address(topic_prefix=prefix, transaction_metadata="true", **options)
        with contextlib.closing(Driver(Target(address))) as driver:
            driver.start(source_database=database, **settings)
            driver.load(table, [row.values() for row in snapshot], merge=True)
            prepared = driver.sink.prepare(table, pa.Table.from_pylist(changes, change_schema(table)))
            driver.commit(table, lambda transaction: transaction.apply(table, prepared))
            driver.sink.drop()  # which releases the topic for the next
        sent.append(options)
        return [m for m in kafka.read(topic) if (m.partition(), m.offset()) not in earlier]

    sent = []
    theirs = [record for record in records if record["topic"] == f"{kafka.unique}.{table.schema}.t"]
    by_partition = sorted(theirs, key=lambda record: record["key"]["hash"] % PARTITIONS)
    for message, record in zip(send(), by_partition, strict=True):
        assert (message.key().decode(), message.partition()) == (
            record["key"]["plain"],
            record["key"]["hash"] % PARTITIONS,
        )
        headers = {name: value for name, value in record["headers"].items() if ".context." not in name}
        assert {name: value.decode() for name, value in message.headers() or ()} == headers
        assert essence(json.loads(message.value() or "null")) == essence(
            record["value"] and json.loads(record["value"]["plain"])
        )

    def paired(messages, key_of, their_key):
        assert len(messages) == len(theirs) and {*map(key_of, messages)} == {*map(their_key, theirs)}
        return zip(sorted(messages, key=key_of), sorted(theirs, key=their_key), strict=True)

    typed = send(schemas="true", as_text="interval")
    for message, record in paired(typed, lambda m: m.key().decode(), lambda r: r["key"]["typed"]):
        if record["value"]:
            ours, other = json.loads(message.value()), json.loads(record["value"]["typed"])
            assert (plain(ours["schema"]), essence(ours["payload"])) == (
                plain(other["schema"]),
                essence(other["payload"]),
            )

    with schema_registry() as registry:
        binary = send(format="debezium-avro", schema_registry=registry.url, as_text="interval")
    for message, record in paired(binary, lambda m: m.key()[5:], lambda r: base64.b64decode(r["key"]["avro"])):
        assert registry.schemas[int.from_bytes(message.key()[1:5])] == json.loads(record["key"]["avro_schema"])
        if record["value"]:
            ours, other = (
                registry.schemas[int.from_bytes(message.value()[1:5])],
                json.loads(record["value"]["avro_schema"]),
            )
            for field in other["fields"][0]["type"][1]["fields"]:
                if field["name"] == "rounded":
                    field["type"] = ["null", "bytes"]
            their_event = from_avro(other, base64.b64decode(record["value"]["avro"]))
            assert essence(from_avro(ours, message.value()[5:])) == essence(their_event)

    def bounds(values):
        """Debezium's id for one PostgreSQL transaction changes from event to event."""
        events = [json.loads(value) for value in values]
        return [(plain(event["schema"]), event["payload"] | {"id": None}) for event in events if "schema" in event]

    expected = bounds(r["value"]["typed"] for r in records if r["topic"].endswith(".transaction"))
    found = bounds(m.value() for m in kafka.read(f"{kafka.unique}.transaction") if m.value().startswith(b"{"))
    for (schema, event), (their_schema, their_event) in zip(
        sorted(found, key=lambda pair: pair[1]["ts_ms"]), expected[: len(found) - 1], strict=False
    ):
        assert (schema, event) == (their_schema, their_event)
    assert len(found) == 8 and len(expected) >= 7  # the peer may be stopped before its last END


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_messages_equal_debeziums(kind, database, kafka, tmp_path):
    source = database(kind, private=True)
    all_types.create(source)
    if source.is_postgres:
        source.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    peer = Debezium(source, tmp_path, kafka.unique, {"provide.transaction.metadata": "true"})
    with contextlib.closing(Follower(source, before_images=True).start()) as follower:
        follower.stop()  # the server would drop a reader that is silent for as long as the peer runs
        snapshot, records = follower.copies[follower.id("t")].all_rows(), peer.capture(3)
        all_types.insert(source, 4)
        for statement in (
            "UPDATE t SET whole = 9 WHERE id = 4",
            "UPDATE t SET id = 9 WHERE id = 5",
            "DELETE FROM t WHERE id = 1",
        ):
            source.sql(statement)
        records += peer.capture(9)
        follower.start()
        compare(kafka, source.name, follower.table(), snapshot, follower.changes, records)
