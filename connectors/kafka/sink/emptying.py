"""Empties a table in its topic, with a delete for each row.

Every consumer knows a delete, and it is in order with the other events of its key. Neither holds for a truncation.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from confluent_kafka import murmur2

from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.kafka.sink.live_rows import Delete, LiveRows, Record
from wakeline.connectors.kafka.sink.messages import Framing, TableEncoder, batch_of
from wakeline.connectors.kafka.sink.read_back import event_format, read_records
from wakeline.connectors.kafka.sink.sender import Sender, TopicBatch
from wakeline.connectors.kafka.sink.session import Session

_COMMIT_BYTES = 8 << 20


def send_deletes(
    session: Session, sender: Sender, encoder: TableEncoder, cursor: Cursor, since: list[int], partition_count: int
) -> list[int]:
    """Deletes the rows that the topic has from the offsets `since`. Returns the offsets to go on from next time.

    Many deletes would outlast a transaction, so they are committed ahead of the present one. That is safe for rows
    which it has not touched: the source has deleted them, and a repeat after a crash finds their deletes in the topic.
    """
    topic, count = encoder.topic, len(since)
    key_frame, tombstones = encoder.frame("key", session.registry), session.options.has_tombstones

    def batches(deletes: list[Delete]) -> Iterator[TopicBatch]:
        groups: dict[tuple[Framing, Framing, int], list[tuple[bytes | None, bytes | None]]] = defaultdict(list)
        for key, old_frame, value, frame in deletes:
            # It goes where the row would go now, so that it comes before the row's next event.
            partition = murmur2(key_frame.prefix + key + key_frame.suffix if key else b"", min(partition_count, count))
            groups[old_frame, frame, partition] += [(key, value), (key, None)] if key and tombstones else [(key, value)]
        for (old_frame, frame, partition), messages in groups.items():
            yield TopicBatch(topic, batch_of(messages), old_frame, frame, [partition])

    try:
        with closing(LiveRows(event_format(session, encoder, cursor), encoder.table.shard)) as rows:
            unsent = sender.unsent(topic)
            ends = _replay_topic(session, topic, since, rows, sender.is_open)
            for key, value in unsent:
                rows.replay(Record(key, value))
            is_large = False
            for deletes, is_full in _portions(rows.deletes(unsent=False)):
                is_large |= is_full
                sender.add_all(batches(deletes), ahead=is_large)
            for deletes, _ in _portions(rows.deletes(unsent=True)):
                sender.add_all(batches(deletes))
    except sqlite3.OperationalError as error:
        cause = f"Cannot collect the rows of topic {topic} in a temporary file: {error}"
        raise TableError(cause, "Make room in the folder TMPDIR, or set truncates.") from None
    return ends


def _portions(deletes: Iterable[Delete]) -> Iterator[tuple[list[Delete], bool]]:
    """Yields lists of about `_COMMIT_BYTES`, and whether each is full."""
    portion, size = [], 0
    for delete in deletes:
        portion.append(delete)
        if (size := size + len(delete.value) + len(delete.value_frame.prefix)) >= _COMMIT_BYTES:
            yield portion, True
            portion, size = [], 0
    yield portion, False


def _replay_topic(session: Session, topic: str, since: list[int], rows: LiveRows, is_open: bool) -> list[int]:
    """Replays what is committed. If this writer's transaction `is_open`, that follows, from the last stable offsets."""
    cluster, needs_all = session.cluster, session.options.check_retention
    # If events expire during the replay, it fails, and the next attempt says why.
    settings = {"auto.offset.reset": "error" if needs_all else "earliest", "fetch.wait.max.ms": 10}
    with (
        closing(cluster.consumer(settings)) as committed,
        closing(cluster.consumer(settings | {"isolation.level": "read_uncommitted"})) as uncommitted,
    ):
        for reader in committed, uncommitted:
            cluster.metadata(reader, topic)
        firsts, committed_ends = zip(*(cluster.offsets(committed, topic, n) for n in range(len(since))), strict=True)
        ends = [cluster.offsets(uncommitted, topic, n)[1] for n in range(len(since))]
        stable = list(committed_ends) if is_open else ends
        if needs_all and any(first > start for first, start in zip(firsts, since, strict=True)):
            raise TableError(
                f"Retention has removed events from topic {topic}, so their rows cannot be deleted from its consumers",
                "To leave those rows with the consumers, set the sink's option check_retention to false. "
                "If the source is a database, you can instead delete the topic, empty the consumers' copies, "
                "and resume the table, which loads it again.",
            )
        for record in chain(
            read_records(cluster, committed, topic, list(map(max, firsts, since)), stable),
            read_records(cluster, uncommitted, topic, list(map(max, stable, since)), ends),
        ):
            rows.replay(record)
    return ends
