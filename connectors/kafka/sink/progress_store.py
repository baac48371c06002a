"""Stores progress and fences old writers, in a compacted topic of the pipeline's own.

Partition 0 is written outside transactions. It names the generations and the writers that have begun, and the topics
that the pipeline owns.
Partition 1 has each table's progress and reports, written in the transaction that sends its events.

A writer registers, takes its transactional id, and then looks for a later generation. A start claims its generation,
and then takes the id of every registered writer, by which the broker aborts and shuts out its holder. So either the
writer sees the claim, or the start fences the writer.
"""

from __future__ import annotations

from functools import cached_property

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from msgspec import Struct

from wakeline.connectors.core.errors import RESYNC, FencedError, PipelineError, SetupError, TableError, TransientError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.kafka.client import PROGRESS_TOPIC_PREFIX, Cluster
from wakeline.connectors.kafka.sink.topics import Topics

CLAIMS, PROGRESS = 0, 1
_COMPACTED = {"cleanup.policy": "compact"}
# Serverless clusters refuse these two settings.
_COMPACTED_OFTEN = _COMPACTED | {"segment.ms": "600000", "min.cleanable.dirty.ratio": "0.1"}
_SETTLING_SECONDS = 5


class Partitioning(Struct):
    """The number of partitions that a table's keys are hashed over.

    It stays when the topic gets more. A key that moved would have events in two partitions, which consumers read in
    any order.
    """

    topic: tuple[str, str]  # as in `TableRecord.written`
    count: int


class TableRecord(Struct):
    progress: bytes = b""
    topic: str = ""
    landing: str = ""
    load: str | None = None
    filled: bool | None = None  # whether rows were sent since the last truncation; None before the first load
    reports: dict[str, bytes] = {}  # by split. Each is stored as a record of its own
    written: tuple[str, str] | None = None  # the name and id of the topic that has its events; the id may be empty
    emptied: tuple[str, list[int]] | None = None  # a topic's id, and offsets before which it has no row of the table
    partitioning: Partitioning | None = None


Records = list[tuple[bytes, bytes | None]]


def records(table: str, old: TableRecord, new: TableRecord) -> Records:
    """Returns the records that must be written to turn a table's old entry into the new one."""
    splits = old.reports.keys() | new.reports.keys()
    changed = sorted(split for split in splits if old.reports.get(split) != new.reports.get(split))
    head = f"table/{table}".encode(), msgspec.msgpack.encode(msgspec.structs.replace(new, reports={}))
    return [*((f"report/{split}/{table}".encode(), new.reports.get(split)) for split in changed), head]


class ProgressStore:
    def __init__(self, cluster: Cluster, topics: Topics, pipeline: str, generation: int) -> None:
        self.topic = PROGRESS_TOPIC_PREFIX + pipeline
        self._cluster, self._topics, self.pipeline, self._generation = cluster, topics, pipeline, generation
        self._claims: dict[bytes, bytes] = {}
        self._claims_end = -1
        self._others: dict[str, ProgressStore] = {}  # by the id of the topic

    @cached_property
    def _uncommitted_reader(self) -> Consumer:
        return self._cluster.consumer({"isolation.level": "read_uncommitted", "fetch.wait.max.ms": 10})

    @cached_property
    def _producer(self) -> Producer:
        producer = self._cluster.producer({"linger.ms": 0, "message.timeout.ms": int(self._cluster.timeout * 1000)})
        self._cluster.metadata(producer, self.topic)
        return producer

    def other_pipelines(self) -> list[ProgressStore]:
        """Returns the progress stores of the other pipelines that this user can see."""
        topics = [
            topic
            for topic, count in self._topics.all().items()
            if topic.startswith(PROGRESS_TOPIC_PREFIX) and count > PROGRESS and topic != self.topic
        ]
        # A store caches claims until its topic's end moves. A new topic of the same name can have the same end.
        ids = self._topics.ids(topics)
        others = [self._others.get(ids.get(topic, "")) or self._store_in(topic) for topic in topics]
        self._others = {ids[other.topic]: other for other in others if other.topic in ids}
        return others

    def exists(self) -> bool:
        return bool(self._topics.partitions(self.topic))

    def claims_on(self, topic: str) -> list[str]:
        self._read_claims()
        prefix = f"owner/{topic}/".encode()
        return [key[len(prefix) :].decode() for key in self._claims if key.startswith(prefix)]

    def set_claim(self, topic: str, claim: str, is_held: bool) -> None:
        self._write(CLAIMS, [(f"owner/{topic}/{claim}".encode(), b"claimed" if is_held else None)])

    @cached_property
    def unclaimed_topics(self) -> set[str]:
        """The topics that the pipeline has loaded, if its progress was stored without any claims."""
        if any(key.startswith(b"owner/") for key in self._claims):
            return set()
        return {entry.topic for entry in self.entries(exact=False).values()}

    def check(self) -> bool:
        """Returns whether the topic exists. Raises SetupError if it could lose progress."""
        if not (partitions := self._topics.partitions(self.topic)):
            return False
        if partitions <= PROGRESS or self._topics.settings(self.topic).get("cleanup.policy", "compact") != "compact":
            cause = f"Topic {self.topic} cannot keep the progress of this pipeline"
            raise SetupError(cause, "Give it two partitions and cleanup.policy=compact.")
        return True

    def replica_warnings(self) -> list[Finding]:
        if not self._topics.lacks_replicas(self.topic):
            return []
        problem = f"Topic {self.topic} has one replica, so the pipeline's progress would be lost with one broker"
        return [Finding(problem, "Give it three replicas with kafka-reassign-partitions.", fatal=False)]

    def take_over(self) -> None:
        """Claims this generation, and fences the writers of earlier ones."""
        self._provide()
        self.check_generation()
        self._write(CLAIMS, [(b"generation/%d" % self._generation, b"claimed")])
        self.check_generation()
        self._fence_writers()
        self._write(
            CLAIMS, [(b"generation/%d" % n, None) for n in self._numbers(b"generation/") if n < self._generation]
        )

    def register_writer(self, writer: int, properties: dict[str, object]) -> Producer:
        """Registers a writer, and returns the producer that holds its transactional id."""
        self._provide()
        self.check_generation()  # avoids fencing a later generation's writer, unless that begins just now
        self._write(CLAIMS, [(b"writer/%d" % writer, b"registered")])
        producer = self._take_id(writer, properties)
        self.check_generation()
        return producer

    def check_generation(self) -> None:
        """Raises FencedError if a later generation has begun. It takes one request unless the claims have changed."""
        self._read_claims()
        if any(generation > self._generation for generation in self._numbers(b"generation/")):
            cause = f"A later start of pipeline {self.pipeline} has taken over {self._cluster.address}"
            raise FencedError(cause, "Let that one run.")

    def entries(self, exact: bool) -> dict[str, TableRecord]:
        """Reads each table's record. Unless `exact`, it waits only briefly for a dead writer's open transaction."""
        if not self.exists():
            return {}
        found = self._progress(exact)
        try:
            heads = {key[6:].decode(): value for key, value in found.items() if key.startswith(b"table/")}
            entries = {table: msgspec.msgpack.decode(value, type=TableRecord) for table, value in heads.items()}
            for key in (key for key in found if key.startswith(b"report/")):
                _, split, table = key.decode().split("/", 2)
                entries[table].reports[split] = found[key]
        except (msgspec.DecodeError, ValueError, KeyError):
            raise PipelineError(
                f"The progress in topic {self.topic} is damaged", f"Delete that topic. {RESYNC}"
            ) from None
        return entries

    def drop(self) -> None:
        if self.exists():
            end = self._cluster.offsets(self._uncommitted_reader, self.topic, CLAIMS)[1]
            self._claims, self._claims_end = self._read(self._uncommitted_reader, CLAIMS, end, exact=True), -1
            self._fence_writers()
            self._write(PROGRESS, [(key, None) for key in sorted(self._progress(exact=True))])  # reports first
            self._write(CLAIMS, [(key, None) for key in self._claims])
            self._topics.delete(self.topic)
            vars(self).pop("_producer", None)

    def close(self) -> None:
        vars(self).pop("_producer", None)
        self._others = {}  # they share the reader
        if "_uncommitted_reader" in vars(self):
            vars(self).pop("_uncommitted_reader").close()

    def _store_in(self, topic: str) -> ProgressStore:
        other = ProgressStore(self._cluster, self._topics, topic.removeprefix(PROGRESS_TOPIC_PREFIX), 0)
        other._uncommitted_reader = self._uncommitted_reader
        return other

    def _read_claims(self) -> None:
        end = self._cluster.offsets(self._uncommitted_reader, self.topic, CLAIMS)[1]
        if end != self._claims_end:
            self._claims, self._claims_end = self._read(self._uncommitted_reader, CLAIMS, end, exact=True), end

    def _provide(self) -> None:
        if not self.check():
            try:
                self._topics.create(self.topic, 2, [_COMPACTED_OFTEN, _COMPACTED], is_vital=True)
            except TableError as error:
                raise SetupError(error.cause, error.remedy) from None

    def _numbers(self, prefix: bytes) -> list[int]:
        return [int(n) for key in self._claims if key.startswith(prefix) and (n := key[len(prefix) :]).isdigit()]

    def _fence_writers(self) -> None:
        for writer in self._numbers(b"writer/"):
            self._take_id(writer, {})

    def _take_id(self, writer: int, properties: dict[str, object]) -> Producer:
        name, timeout_ms = f"wakeline-{self.pipeline}-{writer}", int(self._cluster.timeout * 1000)
        defaults = {"transaction.timeout.ms": 900_000, "compression.type": "lz4", "linger.ms": 20}
        producer = self._cluster.producer(
            {"transactional.id": name, "message.timeout.ms": timeout_ms, **properties}, defaults
        )
        self._cluster.metadata(producer, self.topic)  # without a connection, the next call would first idle
        with self._cluster.explained(f"the transactional id {name}"):
            producer.init_transactions(self._cluster.timeout)
        return producer

    def _write(self, partition: int, written: Records) -> None:
        if not written:
            return
        producer = self._producer
        outcomes: list[KafkaError | None] = []
        with self._cluster.explained(f"topic {self.topic}"):
            for key, value in written:
                producer.produce(self.topic, value, key, partition, lambda error, _: outcomes.append(error))
            if producer.flush(self._cluster.timeout + 5):
                outcomes.append(KafkaError(KafkaError._TIMED_OUT))
        for error in filter(None, outcomes):
            del self._producer
            raise self._cluster.explain(error, f"topic {self.topic}")

    def _progress(self, exact: bool) -> dict[bytes, bytes]:
        # The true end: a commit that has been confirmed takes a moment to become readable.
        end = self._cluster.offsets(self._uncommitted_reader, self.topic, PROGRESS)[1]
        reader = self._cluster.consumer({"fetch.wait.max.ms": 10})
        try:
            return self._read(reader, PROGRESS, end, exact)
        finally:
            reader.close()

    def _read(self, reader: Consumer, partition: int, end: int, exact: bool) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        if not end:
            return found
        self._cluster.metadata(reader, self.topic)
        reached, is_drained = 0, False
        with self._cluster.explained(f"topic {self.topic}"):
            reader.assign([TopicPartition(self.topic, partition, OFFSET_BEGINNING)])
            while reached < end:
                may_stop = is_drained and not exact
                if (message := reader.poll(_SETTLING_SECONDS if may_stop else self._cluster.timeout)) is None:
                    if may_stop:
                        break
                    raise TransientError(f"Cannot read topic {self.topic} to its end", "Check that the brokers are up.")
                if message.topic() not in (None, self.topic):
                    continue  # a late error from a failed read of another pipeline's topic
                if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                    raise self._cluster.explain(error, f"topic {self.topic}")
                is_drained = bool(error)
                reached = message.offset() + (not is_drained)
                if not is_drained and message.value() is None:
                    found.pop(message.key(), None)
                elif not is_drained and message.key():
                    found[message.key()] = message.value()
            reader.unassign()
        return found
