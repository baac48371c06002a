"""A commit, which writes the events of any tables and their progress in one Kafka transaction."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
from msgspec.structs import replace as changed

from wakeline.connectors.core.errors import SchemaMovedError, TableError, TransientError
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.core.schema import Alteration, Table
from wakeline.connectors.core.sink import Load, Receipt
from wakeline.connectors.kafka.sink import metadata_events, progress_store
from wakeline.connectors.kafka.sink.emptying import send_deletes
from wakeline.connectors.kafka.sink.messages import TopicEncoder
from wakeline.connectors.kafka.sink.owners import TopicOwners
from wakeline.connectors.kafka.sink.progress_store import Partitioning, TableRecord
from wakeline.connectors.kafka.sink.read_back import has_rows
from wakeline.connectors.kafka.sink.sender import Sender, TopicBatch
from wakeline.connectors.kafka.sink.session import Session


def clash(topic: str, landing: str, other_topic: str, other_landing: str) -> TableError | None:
    """Returns an error if two tables would share a topic. Kafka treats a dot and an underscore as the same."""
    if landing == other_landing or topic.replace(".", "_") != other_topic.replace(".", "_"):
        return None
    return TableError(f"{landing} and {other_landing} would share the topic {topic}", "Rename one with a route.")


class KafkaTransaction:
    def __init__(self, session: Session, sender: Sender) -> None:
        self._session, self._sender, self._options = session, sender, session.options
        self._entries: dict[str, TableRecord] = {}
        self._sent_files: list[str] = []
        self._counts = metadata_events.TransactionCounts()
        self._bounds: TopicEncoder | None = None

    def begin_load(self, load: Load, replace: bool) -> None:
        table, encoder, entry = load.table, self._session.encoder(load.table), self._entry(load.table)
        for other in (self._sender.entries | self._entries).values():
            if other is not entry and (error := clash(encoder.topic, table.landing, other.topic, other.landing)):
                raise error
        owners = self._owners(table)
        owners.require_free()
        occupied = has_rows(self._session, table, entry)
        if occupied and not (replace or load.merge):
            cause = f"Topic {encoder.topic} already has events of {table.id}"
            raise TableError(cause, "Set sink.existing to replace or merge, or choose another topic_prefix.")
        is_new = self._provide_anew(table)
        entry.filled, entry.written = occupied, None
        self._claim(table)
        if occupied and not load.merge:
            self.truncate(table, Cursor(b"", ""))
        elif not occupied and not is_new:
            self._pass_over_events(table)
        if entry.load != load.id:
            self._announce("ALTER" if entry.topic else "CREATE", table)
        entry.topic, entry.landing, entry.load, entry.reports = encoder.topic, table.landing, load.id, {}

    def add_splits(self, load: Load, receipts: Sequence[Receipt]) -> None:
        entry = self._entry(load.table)
        if entry.load != load.id:
            raise SchemaMovedError(f"This load of {load.table.id} has ended, or another has begun")
        for receipt in receipts:
            if receipt.split not in entry.reports:
                entry.reports[receipt.split] = receipt.report
                for name in receipt.files.decode().split():
                    self._sent_files.append(name)
                    for messages in self._session.staging.read(name):
                        self._send_rows(load.table, messages)

    def end_load(self, load: Load) -> None:
        if (entry := self._entry(load.table)).load == load.id:
            entry.load, entry.reports = None, {}

    def apply(self, table: Table, prepared: Sequence[pa.RecordBatch]) -> None:
        for batch in prepared:
            if not self._options.transaction_metadata:
                self._send_rows(table, batch)
                continue
            # A table that catches up after its load is behind the others, so its transactions would not be whole.
            changes = pa.Table.from_batches([batch])
            numbers = None if self._entry(table).load else self._number(table, changes)
            for messages in self._session.encoder(table).messages(changes, transactions=numbers):
                self._send_rows(table, messages)

    def truncate(self, table: Table, cursor: Cursor) -> None:
        if self._options.truncates is None:
            self._delete_rows(table, cursor)
        elif self._options.truncates:
            if table.shard:
                cause = f"A truncation of {table.id} would also empty the other shards of {table.landing}"
                raise TableError(cause, "Remove the option truncates, and it is sent as deletes.")
            encoder = self._session.encoder(table)
            self._session.topics.provide(encoder.topic, null_keys=True)
            self._claim(table)
            self._broadcast(encoder, encoder.truncation(cursor))
            self._entry(table).filled = False

    def alter(self, alteration: Alteration) -> None:
        self._announce("ALTER", alteration.new)

    def save(self, table: Table, progress: bytes) -> None:
        entry = self._entry(table)
        if not entry.written and (entry.topic or entry.filled):  # its progress was stored without a claim
            with suppress(TableError):
                self._claim(table)
        entry.progress = progress

    def resolve(self, table: Table, cursor: Cursor, time: int) -> None:
        encoder = self._session.encoder(table)
        self._broadcast(encoder, encoder.mark(cursor, time))

    def commit(self) -> None:
        if self._bounds:
            for messages in self._counts.bounds(self._bounds):
                self._sender.add(self._topic_batch(self._bounds, messages))
        before = {table: self._sender.entries.get(table, TableRecord()) for table in self._entries}
        self._sender.commit(
            [r for name, new in self._entries.items() for r in progress_store.records(name, before[name], new)]
        )
        self._sender.entries |= self._entries
        with suppress(TransientError):  # the next start clears away what is left
            if self._sent_files:
                self._session.staging.discard(self._sent_files)
            for table, old in before.items():
                if old.load and old.load != self._entries[table].load:
                    self._session.staging.clear_load(table, old.load)

    def _entry(self, table: Table) -> TableRecord:
        if table.id not in self._entries:
            stored = self._sender.entries.get(table.id, TableRecord())
            self._entries[table.id] = changed(stored, reports=dict(stored.reports))
        return self._entries[table.id]

    def _delete_rows(self, table: Table, cursor: Cursor) -> None:
        encoder, entry = self._session.encoder(table), self._entry(table)
        self._provide_anew(table)
        self._claim(table)
        if entry.filled is False:
            self._pass_over_events(table)
        topic_id, since = self._emptied(table)
        ends = send_deletes(self._session, self._sender, encoder, cursor, since, self._partition_count(table))
        entry.emptied = topic_id, ends
        entry.filled = False

    def _provide_anew(self, table: Table) -> bool:
        """Provides the table's topic, although it may have been deleted meanwhile. Returns whether it was missing."""
        topics, topic = self._session.topics, self._session.encoder(table).topic
        if is_missing := not topics.partitions(topic):
            self._entry(table).emptied = None  # without topic ids, nothing else would show that it is outdated
        topics.forget(topic)
        topics.provide_for(table, topic)
        return is_missing

    def _emptied(self, table: Table) -> tuple[str, list[int]]:
        """Returns the id of the table's topic, and for each partition an offset before which it has no live row."""
        topic, emptied = self._session.encoder(table).topic, self._entry(table).emptied
        topic_id = self._session.topics.ids([topic]).get(topic, "")
        known = emptied[1] if emptied and emptied[0] == topic_id else []
        count = self._session.topics.require_partitions(topic)
        return topic_id, (known + [0] * count)[:count]

    def _pass_over_events(self, table: Table) -> None:
        """Records, for a table without rows, that the topic's events so far need no delete, and so may expire."""
        topic_id, since = self._emptied(table)
        offsets = self._session.topics.offsets(self._session.encoder(table).topic, len(since))
        # An earlier pipeline may have left rows of the same shard, which the next truncation should still find.
        passed = [first if table.shard else end for first, end in offsets]
        self._entry(table).emptied = topic_id, list(map(max, since, passed))

    def _owners(self, table: Table) -> TopicOwners:
        entry, topic = self._entry(table), self._session.encoder(table).topic
        return TopicOwners(self._session, table, topic, entry)

    def _claim(self, table: Table) -> None:
        """Claims the table's topic, and records the topic's id, which stays until the next load."""
        entry, topic = self._entry(table), self._session.encoder(table).topic
        if not entry.written or entry.written[0] != topic:
            self._owners(table).acquire()
            entry.written = topic, self._session.topics.ids([topic]).get(topic, "")

    def _partition_count(self, table: Table) -> int:
        """Returns how many partitions the keys of a claimed table are hashed over."""
        entry = self._entry(table)
        assert entry.written
        if not entry.partitioning or entry.partitioning.topic != entry.written:
            entry.partitioning = Partitioning(entry.written, self._session.topics.require_partitions(entry.written[0]))
        return entry.partitioning.count

    def _number(self, table: Table, changes: pa.Table) -> pa.Array:
        if not self._bounds:  # what may raise TableError cannot wait for the commit
            self._bounds = metadata_events.transactions_encoder(self._options)
            self._session.topics.provide(self._bounds.topic, partitions=1)
            self._topic_batch(self._bounds, self._bounds.of([]))
        return self._counts.number(table, changes)

    def _announce(self, kind: str, table: Table) -> None:
        if self._options.schema_changes:
            encoder, messages = metadata_events.schema_change(kind, self._session.encoder(table), self._options)
            self._session.topics.provide(encoder.topic, partitions=1)
            self._sender.add(self._topic_batch(encoder, messages))

    def _send_rows(self, table: Table, messages: pa.RecordBatch) -> None:
        encoder, entry = self._session.encoder(table), self._entry(table)
        self._session.topics.provide_for(table, encoder.topic)
        self._claim(table)
        if entry.filled is False and (entry.emptied or self._options.resolved):  # else the topic has no events yet
            self._pass_over_events(table)
        self._sender.add(self._topic_batch(encoder, messages)._replace(partition_count=self._partition_count(table)))
        entry.filled = True

    def _broadcast(self, encoder: TopicEncoder, messages: pa.RecordBatch) -> None:
        self._session.topics.provide(encoder.topic, null_keys=True)
        count = self._session.topics.require_partitions(encoder.topic)
        self._sender.add(self._topic_batch(encoder, messages)._replace(partitions=range(count), partition_count=count))

    def _topic_batch(self, encoder: TopicEncoder, messages: pa.RecordBatch) -> TopicBatch:
        registry = self._session.registry
        return TopicBatch(encoder.topic, messages, encoder.frame("key", registry), encoder.frame("value", registry))
