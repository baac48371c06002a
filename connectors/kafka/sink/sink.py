"""The Kafka sink. It writes Debezium's topics and events, exactly once for read_committed consumers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import ClassVar

import pyarrow as pa

from wakeline.connectors.core.changes import Op, as_changes
from wakeline.connectors.core.errors import RowError, SetupError, TableError, TransientError, WakelineError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.core.ownership import Location
from wakeline.connectors.core.positions import Cursor
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.sink import Load, Receipt, SinkSettings, Stored
from wakeline.connectors.formats.binary import pieces
from wakeline.connectors.formats.rows import as_reads
from wakeline.connectors.kafka.sink.owners import TopicOwners, require_visible_claims
from wakeline.connectors.kafka.sink.progress_store import TableRecord
from wakeline.connectors.kafka.sink.read_back import has_rows
from wakeline.connectors.kafka.sink.sender import Sender
from wakeline.connectors.kafka.sink.session import Session
from wakeline.connectors.kafka.sink.transaction import KafkaTransaction, clash
from wakeline.connectors.toolkit.http.transport import url_warnings

_NEW_PARTITIONS = (
    "Topic %s has got more partitions. Its rows stay in the first %d, so that the events of each key stay in order. "
    "To use more, set the sink's option partitions and delete the topic, and its table is loaded again"
)


class KafkaSink:
    keeps_history: ClassVar[bool] = True
    commit_interval: ClassVar[float] = 0.1

    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._sender: Sender | None = None
        self._warned_of: set[str] = set()

    @cached_property
    def _session(self) -> Session:
        return Session(self._settings)

    def check(self, tables: Sequence[Table]) -> list[Finding]:
        findings: list[Finding] = []
        seen: dict[str, tuple[str, str]] = {}
        present: set[str] = set()
        try:
            session = self._session
            findings += session.cluster.transport_warnings()
            if session.registry:
                findings += url_warnings("the schema registry", session.options.schema_registry)
            self._require_checks()
            exists, others = session.progress_store.check(), session.progress_store.other_pipelines()
            entries = session.progress_store.entries(exact=False) if exists and others else {}
            if exists and not session.options.replication_factor:
                findings += session.progress_store.replica_warnings()
            if session.registry:
                session.registry.check()
            for table in tables:
                try:
                    place = session.encoder(table).topic, table.landing
                    if error := clash(*place, *seen.setdefault(place[0].replace(".", "_"), place)):
                        raise error
                    if session.topics.check(place[0], null_keys=not table.key or session.options.resolved):
                        present.add(place[0])
                    if others and not (entry := entries.get(table.id, TableRecord())).written:
                        TopicOwners(session, table, place[0], entry).require_free()
                except TableError as refusal:
                    findings.append(Finding(refusal.cause, refusal.remedy))
            if session.options.truncates is None and (topics := session.topics.unreadable(present)):
                problem = (
                    f"This user may not read topic {min(topics)}, so a truncation or a reload would fail its table"
                )
                findings.append(Finding(problem, "Grant it Read on all its topics, or set truncates.", fatal=False))
        except WakelineError as failure:
            findings.append(Finding(failure.cause, failure.remedy))
        return findings

    def has_rows(self, table: Table) -> bool:
        session = self._session
        if not table.shard and not has_rows(session, table, TableRecord()):  # saves a read of the progress
            return False
        return has_rows(session, table, session.progress_store.entries(exact=False).get(table.id, TableRecord()))

    def stored(self) -> dict[str, Stored]:
        return _stored(self._session.progress_store.entries(exact=False))

    def open(self) -> dict[str, Stored]:
        self._close_sender()
        self._session.progress_store.take_over()
        self._require_checks()
        self._session.staging.clear_earlier()
        return _stored(self._session.progress_store.entries(exact=True))

    def audit(self) -> dict[str, str]:
        topics, entries = self._session.topics, self._session.progress_store.entries(exact=False)
        written = {table: entry.written for table, entry in entries.items() if entry.written}
        present = topics.all()
        ids = topics.ids({topic for topic, _ in written.values() if topic in present})
        found = {}
        for table, (topic, known) in written.items():
            if topic not in present and not topics.partitions(topic):  # which raises if it is only hidden
                found[table] = f"has lost its topic {topic}"
            elif known and ids.get(topic, known) != known:
                found[table] = f"has the topic {topic}, which was made anew"
            elif (used := entries[table].partitioning) and used.count < present.get(topic, 0):
                self._warn_of_new_partitions(topic, used.count)
        return found

    def locations(self, tables: Sequence[Table]) -> list[Location]:
        cluster, encoder = self._session.topics.cluster_name, self._session.encoder
        found = []
        for table in tables:
            topic = ""
            with suppress(TableError):  # it can have no topic, and its load says so
                topic = encoder(table).topic
            found.append(Location(f"{cluster} {topic}", table.schema, table.name))
        return found

    def stage(self, load: Load, split: str, rows: Iterable[pa.Table], report: bytes, cursor: Cursor) -> Receipt:
        table, encoder, counts = load.table, self._session.encoder(load.table), []
        sizes = []

        def messages() -> Iterator[pa.RecordBatch]:
            for piece in filter(len, rows):
                counts.append(len(piece))
                for batch in encoder.messages(as_changes(table, piece, Op.READ, cursor.position), snapshot="true"):
                    sizes.append(batch.nbytes + len(batch) * encoder.framing_bytes)
                    yield batch

        files = self._session.staging.put(table.id, load.id, messages())
        return Receipt(split, report, sum(counts), " ".join(files).encode(), sum(sizes))

    def prepare(self, table: Table, changes: pa.Table) -> list[pa.RecordBatch]:
        if not len(changes):
            return []
        if self._session.options.transaction_metadata:  # only the writer can count across tables
            return list(pieces(changes))
        return list(self._session.encoder(table).messages(changes))

    @contextmanager
    def transaction(self) -> Iterator[KafkaTransaction]:
        session = self._session
        if not self._sender:
            writer, largest = self._settings.writer or 0, session.options.max_message_bytes
            self._sender = Sender(session.cluster, session.progress_store, writer, largest)
        sender = self._sender
        try:
            yield (transaction := KafkaTransaction(session, sender))
            transaction.commit()
        except BaseException as error:
            sender.forget()
            if sender.is_open or not isinstance(error, TableError):
                self._close_sender()
            if isinstance(error, TableError | TransientError):
                session.progress_store.check_generation()  # a later start may be the cause
            raise

    @property
    def wants_resolved(self) -> bool:
        return self._session.options.resolved

    def resolve(self, tables: Sequence[Table], cursor: Cursor, time: int) -> None:
        try:
            with self.transaction() as transaction:
                for table in tables:
                    if not table.shard:  # it cannot speak for the other shards of its topic
                        transaction.resolve(table, cursor, time)
        except TableError as error:
            raise SetupError(error.cause, error.remedy) from None

    def objection(self, table: Table, rows: pa.Table) -> str | None:
        try:
            for _ in self._session.encoder(table).messages(as_reads(table, rows)):
                pass
        except RowError as error:
            return str(error)
        return None

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[pa.Table]:
        raise SetupError(f"Kafka holds the history of {table.id}, not its rows", "Compare a sink that mirrors them.")

    def drop(self) -> None:
        self._close_sender()
        self._session.progress_store.drop()
        self._session.staging.clear()

    def close(self) -> None:
        self._close_sender()
        if "_session" in vars(self):
            vars(self).pop("_session").close()

    def _require_checks(self) -> None:
        """Raises SetupError if the cluster would hide a recreated topic, or another pipeline's claim."""
        topics = self._session.topics
        topics.ids(sorted(topics.all())[:1])  # any topic shows whether the brokers give ids
        require_visible_claims(self._session)

    def _warn_of_new_partitions(self, topic: str, used: int) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            logging.getLogger(__name__).warning(_NEW_PARTITIONS, topic, used)

    def _close_sender(self) -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.close()


def _stored(entries: dict[str, TableRecord]) -> dict[str, Stored]:
    return {table: Stored(entry.progress, list(entry.reports.values())) for table, entry in entries.items()}
