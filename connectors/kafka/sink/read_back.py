"""Reads back the events that a table's topic already has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress

from confluent_kafka import Consumer, KafkaError, TopicPartition

from wakeline.connectors.core.errors import TableError, TransientError
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.core.schema import Table
from wakeline.connectors.kafka.client import Cluster
from wakeline.connectors.kafka.sink.live_rows import Record
from wakeline.connectors.kafka.sink.messages import TableEncoder
from wakeline.connectors.kafka.sink.progress_store import TableRecord
from wakeline.connectors.kafka.sink.sent_events import CanalJson, DebeziumAvro, DebeziumJson
from wakeline.connectors.kafka.sink.session import Session


def has_rows(session: Session, table: Table, entry: TableRecord) -> bool:
    """Whether consumers may hold rows of the table. Where its progress does not say, any event of it counts."""
    encoder = session.encoder(table)
    topic, shard, earlier = encoder.topic, table.shard, session.earlier_shards
    if entry.filled is not None and entry.topic == topic:
        return entry.filled
    if shard and entry.filled and entry.written and entry.written[0] == topic:  # it began without a load
        return True
    if shard and (topic, shard.column) in earlier and shard.value not in earlier[topic, shard.column]:
        return False
    partitions = session.topics.partitions(topic)
    offsets = session.topics.offsets(topic, partitions) if partitions else []
    has_events = any(first < end for first, end in offsets)
    if not shard:
        return has_events
    # Reading the topic for each of its shards would take quadratic time.
    if not has_events or (topic, shard.column) not in earlier:
        earlier[topic, shard.column] = _shards(session, encoder, shard.column, offsets) if has_events else set()
    return shard.value in earlier[topic, shard.column]


def _shards(session: Session, encoder: TableEncoder, column: str, offsets: list[tuple[int, int]]) -> set[str]:
    """Returns the values that the shard column has in the events between these offsets."""
    events, found = event_format(session, encoder, Cursor(b"", "")), set()
    field, (firsts, ends) = events.field(column), map(list, zip(*offsets, strict=True))
    with closing(session.cluster.consumer({"auto.offset.reset": "earliest", "fetch.wait.max.ms": 10})) as reader:
        for record in read_records(session.cluster, reader, encoder.topic, firsts, ends):
            with suppress(ValueError):  # a message of another format is no row to the consumers of this one
                for change in events.changes(events.read(*events.split(record.value))) if record.value else ():
                    if isinstance(value := (change.after or change.before or {}).get(field), str):
                        found.add(value)
    return found


def event_format(session: Session, encoder: TableEncoder, cursor: Cursor) -> DebeziumJson:
    if session.registry:
        return DebeziumAvro(encoder, cursor, session.registry)
    return (CanalJson if session.options.format == "canal-json" else DebeziumJson)(encoder, cursor)


def read_records(
    cluster: Cluster, reader: Consumer, topic: str, starts: list[int], ends: list[int]
) -> Iterator[Record]:
    unread = {partition for partition, end in enumerate(ends) if starts[partition] < end}
    with cluster.explained(f"topic {topic}"):
        reader.assign([TopicPartition(topic, partition, starts[partition]) for partition in unread])
        while unread:
            if (message := reader.poll(cluster.timeout)) is None:
                raise TransientError(f"Cannot read topic {topic} to its end", "Check that the brokers are up.")
            if (error := message.error()) and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                cause = f"This user may not read topic {topic}, to find the rows that need a delete"
                raise TableError(cause, "Grant it Read on the topic, or set truncates.")
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise cluster.explain(error, f"topic {topic}")
            if message.offset() >= ends[partition := message.partition()]:
                unread.discard(partition)
            elif not error:
                yield Record(message.key(), message.value(), partition, message.timestamp()[1])
