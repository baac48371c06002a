"""Reads the partitions of some topics, each as a feed."""

from __future__ import annotations

import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition
from msgspec import Meta

from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import PipelineError, SetupError
from wakeline.connectors.core.options import ConnectorOptions
from wakeline.connectors.formats.decoding.events import FeedRecord, RecordRun, Resume
from wakeline.connectors.kafka.client import PROGRESS_TOPIC_PREFIX, Cluster, is_topic_name
from wakeline.connectors.kafka.source.identity import Proof, TopicIdentities

_POLL_BYTES = 8 << 20
_POLL_RECORDS = 10_000
_AT_A_TIME = 300  # Python collects garbage once 700 more objects are alive, and each message is one
_PARTITIONS_PER_READER, _CORES_PER_READER, _MOST_READERS = 8, 4, 4  # unless the URL has `readers`
_GONE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


class ReaderOptions(ConnectorOptions, frozen=True):
    readers: Annotated[int, Meta(ge=1, le=32)] | None = None  # the processes that share the partitions


class Share(NamedTuple):
    """One of `total` parts of all partitions. Those of one topic are dealt out in turn."""

    number: int
    total: int

    def has(self, topic: str, partition: int) -> bool:
        return (zlib.crc32(topic.encode()) + partition) % self.total == self.number


def topic_patterns(address: Address) -> list[str]:
    patterns = address.path.rstrip("/").split(",")
    if not all(is_topic_name(pattern.replace("*", "x")) for pattern in patterns):
        remedy = "Write it as kafka://HOST/TOPIC. Join several topics by commas, and use * for any characters."
        raise SetupError(f"{address} does not name a topic", remedy)
    return patterns


def is_selected(topic: str, patterns: Collection[str]) -> bool:
    is_internal = topic.startswith(("__", PROGRESS_TOPIC_PREFIX))
    return topic in patterns or (not is_internal and any(fnmatchcase(topic, pattern) for pattern in patterns))


class _Places(NamedTuple):
    """Where some records of one partition are."""

    topic: str
    feed: str
    is_ordered: bool
    proof: Proof  # before the first
    offsets: list[int]
    times: list[int]  # only where the topic has no id

    def proof_after(self, place: int) -> Proof:
        return [self.offsets[place], self.times[place]] if self.times and place >= 0 else self.proof

    def locate(self, place: int) -> FeedRecord:
        feed, offset = self.feed, self.offsets[place]
        start, end = [offset, self.proof_after(place - 1)], [offset + 1, self.proof_after(place)]
        origin, remedy = f"Partition {feed}, offset", f"To pass over this record, add skip={feed}/{offset} there."
        return FeedRecord(None, None, self.topic, feed, start, end, origin, offset, self.is_ordered, remedy)


class TopicReader:
    """Reads feeds named `topic/partition`. Each resumes at an offset, with a `Proof` that the topic is the same."""

    def __init__(
        self, address: Address, skip: Collection[str] = (), accepts_gaps: bool = False, share: Share | None = None
    ) -> None:
        """`skip` names the records to skip, as `topic/partition/offset`."""
        self._address, self._share = address, share or Share(0, 1)
        self._readers = ReaderOptions.parse(address, strict=False).readers
        self._cluster, self._patterns, self._skip = Cluster(address), topic_patterns(address), set(skip) - {""}
        self._accepts_gaps, self._identities = accepts_gaps, TopicIdentities(self._cluster)
        self._next: dict[str, int] = {}
        self._proofs: dict[str, Proof] = {}
        self._unproved: set[str] = set()  # feeds whose stored resume has no proof yet
        self._openings: list[FeedRecord] = []
        self._may_be_trimmed = True  # whether a feed without a resume point may start past offset 0
        self._assigned: dict[str, tuple[str, int]] = {}
        self._stopped: set[str] = set()
        self._partition_counts: Counter[str] = Counter()

    @cached_property
    def _consumer(self) -> Any:
        return self._cluster.consumer({"queued.max.messages.kbytes": 32 << 10, "fetch.queue.backoff.ms": 10})

    def shares(self) -> list[Callable[[], TopicReader]]:
        total = self._readers or min((os.cpu_count() or 1) // _CORES_PER_READER, _MOST_READERS)
        if total > 1 and not self._readers:
            total = min(total, len(self.partitions()) // _PARTITIONS_PER_READER)
        make = partial(type(self), self._address, self._skip, self._accepts_gaps)
        return [partial(make, Share(number, total or 1)) for number in range(total or 1)]

    def seek(self, resumes: Mapping[str, Resume]) -> None:
        for feed in self._assigned:
            self.stop(feed)
        self._next, self._assigned, self._stopped = {feed: resume[0] for feed, resume in resumes.items()}, {}, set()
        self._proofs = {feed: resume[1] for feed, resume in resumes.items() if len(resume) > 1}
        self._unproved = resumes.keys() - self._proofs.keys()
        self._openings, self._may_be_trimmed = [], not self._proofs

    def discover(self) -> list[str]:
        found = self.partitions()
        self._partition_counts = Counter(topic for topic, _ in found.values())
        found = {feed: place for feed, place in found.items() if self._share.has(*place)}
        self._require_same_topics(found)
        if new := {feed: place for feed, place in found.items() if feed not in self._assigned}:
            starts = [TopicPartition(*place, self._start_of(feed, *place)) for feed, place in new.items()]
            with self._cluster.explained():
                self._consumer.incremental_assign(starts)
            self._assigned |= new
        for feed in self._assigned.keys() - found.keys():  # if it comes back, its offsets are checked
            self.stop(feed)
            self._stopped.remove(feed)
            del self._assigned[feed]
        self._may_be_trimmed = False
        return list(found)

    def _require_same_topics(self, feeds: Mapping[str, tuple[str, int]]) -> None:
        self._identities.refresh(topic for topic, _ in feeds.values())
        for feed, (topic, _) in feeds.items():
            if self._next.get(feed):
                self._identities.require_id(topic, self._proofs.get(feed))
            if topic_id := self._identities.ids.get(topic):
                is_proved = feed in self._assigned or not isinstance(self._proofs.get(feed), list)
                self._proofs[feed] = topic_id if is_proved else self._proofs[feed]

    def _start_of(self, feed: str, topic: str, partition: int) -> int:
        """Returns the offset to read from. Any but 0 goes into the cursor, so a feed that it lacks starts at 0."""
        if feed in self._next:
            self._identities.require_record(topic, partition, self._proofs.get(feed))
            return self._next[feed]
        if self._may_be_trimmed or self._accepts_gaps:
            if first := self._cluster.offsets(self._consumer, topic, partition)[0]:
                resume = [first, self._proofs.get(feed)]
                self._openings.append(FeedRecord(None, None, topic, feed, resume, resume))
                self._next[feed] = first
            return first
        return 0

    def partitions(self) -> dict[str, tuple[str, int]]:
        topics = [pattern for pattern in self._patterns if "*" not in pattern]
        counts = {topic: self._cluster.partitions(self._consumer, topic) for topic in topics}
        if len(topics) < len(self._patterns):
            for topic, found in self._cluster.metadata(self._consumer).topics.items():
                if is_selected(topic, self._patterns):
                    counts[topic] = len(found.partitions)
        return {f"{topic}/{number}": (topic, number) for topic in sorted(counts) for number in range(counts[topic])}

    def offsets(self) -> dict[str, tuple[int, int]]:
        """Returns each feed's first offset and its end, and refreshes the ids of the topics that they belong to."""
        places = self.partitions()
        self._identities.refresh(topic for topic, _ in places.values())
        return {feed: self._cluster.offsets(self._consumer, *place) for feed, place in places.items()}

    def poll(self, timeout: float) -> list[RecordRun]:
        """The records that say where feeds begin come in a poll of their own."""
        runs = [RecordRun.of(record) for record in self._openings if record.feed not in self._stopped]
        self._openings, count, size = [], 0, 0
        if runs:
            return runs
        with self._cluster.explained():
            messages = self._consumer.consume(1, timeout)
            while messages:
                self._gather(messages, runs)
                count, size = count + len(messages), size + sum(map(len, messages))  # of their values
                is_full = size >= _POLL_BYTES or count >= _POLL_RECORDS
                messages = [] if is_full else self._consumer.consume(_AT_A_TIME, 0)
        if runs and self._identities.is_stale():  # the client would go on in a new topic at the old offset
            self._require_same_topics(self._assigned)
        return runs

    def stop(self, feed: str) -> None:
        if feed in self._assigned and feed not in self._stopped:
            self._stopped.add(feed)
            with self._cluster.explained():
                self._consumer.incremental_unassign([TopicPartition(*self._assigned[feed])])

    def horizon(self) -> Callable[[], bool]:
        self.discover()
        ends = {}
        for feed, place in self._assigned.items():
            first, end = self._cluster.offsets(self._consumer, *place)
            if not first <= self._next.get(feed, 0) <= end:
                raise self._lost(feed)
            if first < end:
                ends[feed] = end

        def is_read() -> bool:
            unread = [feed for feed, end in ends.items() if self._next.get(feed, 0) < end]
            unread += (record.feed for record in self._openings)
            return all(feed in self._stopped or feed not in self._assigned for feed in unread)

        return is_read

    def ends(self) -> dict[str, Resume]:
        offsets, ids = self.offsets(), self._identities.ids
        return {feed: [end, ids.get(feed.partition("/")[0])] for feed, (_, end) in offsets.items()}

    def close(self) -> None:
        if (consumer := self.__dict__.pop("_consumer", None)) is not None:
            consumer.close()

    def _is_read(self, feed: str) -> bool:
        return feed in self._assigned and feed not in self._stopped

    def _end_of_partition(self, message: Any) -> FeedRecord | None:
        """Handles a message with an error. An end may lie past transaction markers, which retention takes too."""
        topic, offset, error = message.topic(), message.offset(), message.error()
        feed = f"{topic}/{message.partition()}"
        if error.code() != KafkaError._PARTITION_EOF:
            raise self._lost(feed) if error.code() in _GONE else self._cluster.explain(error, f"topic {topic}")
        if not self._is_read(feed):
            return None
        proof, start, self._next[feed] = self._proofs.get(feed), self._next.get(feed, 0), offset
        has_advanced = offset > start or (offset and proof and feed in self._unproved)
        self._unproved.discard(feed)
        return FeedRecord(None, None, topic, feed, [start, proof], [offset, proof]) if has_advanced else None

    def _gather(self, messages: list[Any], runs: list[RecordRun]) -> None:
        errors, start = map(bool, map(Message.error, messages)), 0
        places = zip(map(Message.topic, messages), map(Message.partition, messages), errors, strict=True)
        for (topic, partition, has_error), alike in itertools.groupby(places):
            some = messages[start : (start := start + len(list(alike)))]
            if has_error:
                runs += map(RecordRun.of, filter(None, map(self._end_of_partition, some)))
            elif self._is_read(feed := f"{topic}/{partition}"):
                runs.append(self._run(feed, some))

    def _run(self, feed: str, messages: list[Any]) -> RecordRun:
        topic, proof = self._assigned[feed][0], self._proofs.get(feed)
        values, keys = list(map(Message.value, messages)), list(map(Message.key, messages))
        offsets = list[Any](map(Message.offset, messages))
        for place, offset in enumerate(offsets) if self._skip else ():
            if f"{feed}/{offset}" in self._skip:
                values[place] = keys[place] = None
        times = [] if isinstance(proof, str) else [message.timestamp()[1] for message in messages]
        places = _Places(topic, feed, self._partition_counts[topic] == 1, proof, offsets, times)
        self._next[feed], self._proofs[feed] = offsets[-1] + 1, places.proof_after(len(offsets) - 1)
        return RecordRun(feed, topic, values, keys, places.locate)

    def _lost(self, feed: str) -> PipelineError:
        if not self._next.get(feed):
            remedy = "If the sink has their rows or needs none, add gaps=accept to source.url."
            return PipelineError(f"The first records of {feed} were deleted before they were read", remedy)
        cause = f"Partition {feed} no longer has offset {self._next.get(feed, 0)}, where the pipeline was to go on"
        remedy = "Its retention has passed, or the topic was made anew. Start over with `wakeline drop SPEC --yes`."
        return PipelineError(cause, remedy)
