"""Finds and creates topics, and reads the settings that decide whether they will take our messages."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cached_property
from itertools import product
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AclOperation, ConfigResource, NewTopic

from wakeline.connectors.core.errors import TableError, TransientError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.kafka.client import PROGRESS_TOPIC_PREFIX, Cluster, DeniedError
from wakeline.connectors.kafka.sink.options import Options

_DELETED_BY_AGE = {"cleanup.policy": "delete"}
_SAFE_REPLICAS = 3
_REFUSALS = {
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
}


class Topics:
    def __init__(self, cluster: Cluster, options: Options, may_create: bool, pipeline: str) -> None:
        self._cluster, self._options, self._may_create = cluster, options, may_create
        self._admin, self._progress_topic = cluster.admin(), PROGRESS_TOPIC_PREFIX + pipeline
        self._ready: set[tuple[str, bool]] = set()

    @cached_property
    def cluster_name(self) -> str:
        return self._cluster.name(self._admin)

    def all(self) -> dict[str, int]:
        """Returns the number of partitions of every topic, by its name."""
        return {name: len(topic.partitions) for name, topic in self._cluster.metadata(self._admin).topics.items()}

    def ids(self, topics: Collection[str]) -> dict[str, str]:
        return self._cluster.topic_ids(self._admin, topics)

    def forget(self, topic: str) -> None:
        """Makes the next `provide` check the topic again."""
        self._ready -= {(topic, False), (topic, True)}

    def partitions(self, topic: str) -> int:
        return self._cluster.partitions(self._admin, topic)

    def require_partitions(self, topic: str) -> int:
        if not (count := self.partitions(topic)):
            raise TransientError(f"Topic {topic} has gone", "Check whether it was deleted.")
        return count

    def offsets(self, topic: str, partitions: int) -> list[tuple[int, int]]:
        """Returns each partition's first offset, and the end of what is committed."""
        with closing(self._cluster.consumer()) as reader:
            self._cluster.metadata(reader, topic)
            return [self._cluster.offsets(reader, topic, partition) for partition in range(partitions)]

    def lacks_replicas(self, topic: str) -> bool:
        """Whether the topic has one replica, in a cluster of several brokers."""
        found = self._cluster.metadata(self._admin, topic)
        return len(found.brokers) > 1 and any(len(p.replicas) == 1 for p in found.topics[topic].partitions.values())

    def may_describe(self, topic: str) -> bool:
        """Whether this user could see the topic, which need not exist."""
        try:
            self._cluster.describe(self._admin, [topic])
        except DeniedError:
            return False
        return True

    def unreadable(self, topics: Collection[str]) -> list[str]:
        """Returns those of these topics that exist, and that the cluster says this user may not read."""
        described = self._cluster.describe(self._admin, topics, include_authorized_operations=True)
        allowed = {topic: description.authorized_operations for topic, description in described.items()}
        return [topic for topic, operations in allowed.items() if operations and AclOperation.READ not in operations]

    def settings(self, topic: str) -> dict[str, str]:
        with self._cluster.explained(f"the settings of topic {topic}"):
            [answer] = self._admin.describe_configs([ConfigResource("topic", topic)], **self._timeout()).values()
            return {name: entry.value for name, entry in answer.result().items()}

    def check(self, topic: str, null_keys: bool) -> bool:
        """Returns whether the topic exists. Raises TableError if it cannot take our messages."""
        if not self.partitions(topic):
            if not self._may_create:
                raise TableError(f"There is no topic {topic}", "Create it, or set sink.create to tables.")
            return False
        settings, wanted = self.settings(topic), self._options.max_message_bytes
        if (limit := int(settings.get("max.message.bytes") or wanted)) < wanted:
            cause = f"Topic {topic} takes messages of only {limit} bytes"
            raise TableError(cause, f"Set max_message_bytes to that, or its max.message.bytes to {wanted}.")
        if null_keys and "compact" in (settings.get("cleanup.policy") or ""):
            cause = f"Topic {topic} is compacted, so it takes no truncation, resolved mark or row without a key"
            raise TableError(cause, "Set its cleanup.policy to delete, or remove the options truncates and resolved.")
        return True

    def provide(
        self, topic: str, null_keys: bool = False, partitions: int | None = None, compact: bool = False
    ) -> None:
        """Checks the topic once, and creates it if it is missing."""
        if (topic, null_keys) not in self._ready:
            if not self.check(topic, null_keys):
                choices = [*(self._compaction() if compact else ()), _DELETED_BY_AGE]
                self.create(topic, partitions or self._options.partitions or -1, choices)
            self._ready.add((topic, null_keys))

    def provide_for(self, table: Table, topic: str) -> None:
        """Provides a table's topic. It is compacted if a truncation will need the last event of each row."""
        null_keys = not table.key or self._options.resolved
        self.provide(
            topic, null_keys, compact=not null_keys and self._options.truncates is None and self._options.has_tombstones
        )

    def create(self, topic: str, partitions: int, choices: Sequence[dict[str, str]], is_vital: bool = False) -> None:
        """Creates a topic with the first settings that the cluster takes. A vital one gets up to three replicas."""
        replicas = [self._options.replication_factor or -1]
        if is_vital and not self._options.replication_factor:
            replicas.insert(0, min(len(self._cluster.metadata(self._admin).brokers), _SAFE_REPLICAS))
        largest = self._options.max_message_bytes
        size = {"max.message.bytes": str(largest)} if largest > 1_000_000 else {}
        for factor, settings in product(replicas, choices):
            if not (refusal := self._try_to_create(NewTopic(topic, partitions, factor, config=settings | size))):
                break
        else:
            cause = f"Kafka will not create topic {topic}: {refusal}"
            raise TableError(cause, "Change partitions, replication_factor or max_message_bytes, or create it.")
        if not self._wait_for_broker(topic, exists=True):
            raise TransientError(f"The new topic {topic} has not appeared", "Check that the brokers are up.")

    def delete(self, topic: str) -> None:
        with self._cluster.explained(f"topic {topic}"):
            self._admin.delete_topics([topic], **self._timeout())[topic].result()
        self._wait_for_broker(topic, exists=False)  # a timeout is no failure: another client may have made it anew

    def _wait_for_broker(self, topic: str, exists: bool) -> bool:
        """Waits until a broker shows what the controller has confirmed. Returns False if the time runs out."""
        deadline = time.monotonic() + self._cluster.timeout
        while bool(self.partitions(topic)) != exists:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _try_to_create(self, wanted: NewTopic) -> str | None:
        """Returns the cluster's reason, if it refuses."""
        try:
            self._admin.create_topics([wanted], **self._timeout())[wanted.topic].result()
        except KafkaException as failure:
            if (error := failure.args[0]).code() in _REFUSALS:
                return str(error.str() or error.name())
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise self._cluster.explain(error, f"topic {wanted.topic}") from None
        return None

    def _compaction(self) -> list[dict[str, str]]:
        """Returns settings that keep every event as long as the cluster would, and after that the last of each key.

        There are none for a cluster that keeps events for ever, or that limits a topic's size.
        """
        defaults = self.settings(self._progress_topic)  # it inherits them, and the broker's own need more access
        age = defaults.get("retention.ms") or "-1"
        if int(age) <= 0 or int(defaults.get("retention.bytes") or -1) >= 0:
            return []
        return [{"cleanup.policy": "compact", "min.compaction.lag.ms": age, "delete.retention.ms": age}]

    def _timeout(self) -> dict[str, Any]:
        return {"request_timeout": self._cluster.timeout}
