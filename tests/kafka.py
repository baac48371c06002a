"""A test's own clients of a Kafka cluster, which the fixture `kafka` gives."""

import contextlib
import secrets
from functools import cached_property
from urllib.parse import urlencode

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, TopicPartition, admin

from tests.databases import eventually
from wakeline._demo.servers import HOST
from wakeline.connectors.core.address import Address
from wakeline.connectors.kafka.client import Cluster

PASSWORD = "hunter22"


def _done(futures):
    return [future.result() for future in futures.values()]


class Kafka:
    """`close` deletes all topics. That takes the broker a moment, so tests put `unique` in the names of theirs."""

    def __init__(self, brokers):
        self.brokers, self.url, self.unique = brokers, brokers.url, f"t{secrets.token_hex(4)}"
        self.cluster = Cluster(Address.parse(self.url))
        self.admin = self.cluster.admin()

    @cached_property
    def _producer(self):
        return self.cluster.producer({"linger.ms": 0, "retry.backoff.ms": 10})

    @cached_property
    def _consumer(self):
        return self.cluster.consumer({"fetch.wait.max.ms": 5, "fetch.queue.backoff.ms": 10})

    @cached_property
    def _uncommitted(self):
        return self.cluster.consumer({"isolation.level": "read_uncommitted"})

    def address(self, topic="", **parameters):
        return Address.parse(self.url_of(topic, **parameters))

    def url_of(self, topic="", user="", password=PASSWORD, listener="", **parameters):
        """With a `user` it leads to a listener that asks for a login, by default the one without TLS."""
        listener = listener or ("SASL" if user else "PLAINTEXT")
        first, *others = (f"{HOST}:{ports[listener]}" for ports in self.brokers.ports.values())
        given = {"brokers": ",".join(others)} if others else {}
        given |= {"sasl.mechanism": "SCRAM-SHA-512"} if user else {}
        given |= {"security.protocol": "SASL_PLAINTEXT"} if listener == "SASL" else {}
        return f"kafka://{f'{user}:{password}@' if user else ''}{first}/{topic}?{urlencode(given | parameters)}"

    def create(self, topic, partitions=1, config=None, replicas=-1):
        wanted = admin.NewTopic(topic, partitions, replicas, config=config or {})
        eventually(lambda: self._try_to_create(wanted), "the name to be free")
        self._await_leaders(topic, partitions)

    def add_partitions(self, topic, total):
        _done(self.admin.create_partitions([admin.NewPartitions(topic, total)]))
        self._await_leaders(topic, total)
        vars(self).pop("_producer", None)

    def delete(self, topic):
        _done(self.admin.delete_topics([topic]))
        eventually(lambda: topic not in self.topics(), "the topic to go")
        vars(self).pop("_producer", None)
        self._close_consumers()

    def configure(self, topic, settings):
        setting = admin.AlterConfigOpType.SET
        entries = [admin.ConfigEntry(*pair, incremental_operation=setting) for pair in settings.items()]
        _done(self.admin.incremental_alter_configs([admin.ConfigResource("topic", topic, incremental_configs=entries)]))
        eventually(lambda: settings.items() <= self.settings(topic).items(), "the settings")

    def settings(self, topic):
        [found] = _done(self.admin.describe_configs([admin.ConfigResource("topic", topic)]))
        return {name: entry.value for name, entry in found.items()}

    def trim(self, topic, partition=0, before=OFFSET_END):
        """Deletes the partition's records, by default all, as retention would."""
        _done(self.admin.delete_records([TopicPartition(topic, partition, before)]))
        self._close_consumers()

    def add_user(self, name):
        scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        user = admin.UserScramCredentialUpsertion(name, scram, PASSWORD.encode())
        _done(self.admin.alter_user_scram_credentials([user]))
        eventually(lambda: name in self.admin.describe_user_scram_credentials().result(), "the user")
        return name

    def allow(self, user, kind, name, operations, permission="ALLOW"):
        """Adds access rules. A `name` that ends with `*` is a prefix."""
        pattern = admin.ResourcePatternType["PREFIXED" if name.endswith("*") else "LITERAL"]
        subject = kind, name.removesuffix("*"), pattern, f"User:{user}", "*"
        rules = [admin.AclBinding(*subject, operation, permission) for operation in operations]
        _done(self.admin.create_acls(rules))
        made = admin.AclBindingFilter(*subject, "ANY", permission)
        eventually(lambda: set(rules) <= set(self.admin.describe_acls(made).result()), "the rules")

    def add_sink_user(self, sees_claims=True):
        """Adds a user with exactly the access that the manual names, for the pipeline and the prefix `unique`."""
        user, writing = self.add_user(self.unique), ["DESCRIBE", "DESCRIBE_CONFIGS", "CREATE", "READ", "WRITE"]
        self.allow(user, "topic", f"{user}*", writing)
        self.allow(user, "topic", f"_wakeline-{user}", [*writing, "DELETE"])
        if sees_claims:
            self.allow(user, "topic", "_wakeline-*", ["DESCRIBE", "READ"])
        self.allow(user, "transactional_id", f"wakeline-{user}-*", ["DESCRIBE", "WRITE"])
        self.allow(user, "group", "wakeline", ["DESCRIBE"])
        return user

    def topics(self):
        return sorted(name for name in self.cluster.metadata(self.admin).topics if not name.startswith("__"))

    def partitions(self, topic):
        return self.cluster.partitions(self.admin, topic)

    def leader(self, topic, partition=0):
        return self.cluster.metadata(self.admin, topic).topics[topic].partitions[partition].leader

    def replicas_in_sync(self, topic, partition=0):
        return self.cluster.metadata(self.admin, topic).topics[topic].partitions[partition].isrs

    def is_replicated(self):
        topics = self.cluster.metadata(self.admin).topics.values()
        return all(len(each.isrs) == len(each.replicas) for topic in topics for each in topic.partitions.values())

    def send(self, topic, value, key=None, partition=0, headers=None):
        failures = []
        self.cluster.metadata(self._producer, topic)  # else the client may take a second to ask for it
        self._producer.produce(topic, value, key, partition, lambda error, _: failures.append(error), headers=headers)
        assert self._producer.flush(60) == 0 and failures == [None]

    def end(self, topic, partition=0):
        """The partition's last offset and one, counting what is not committed."""
        return self.cluster.offsets(self._uncommitted, topic, partition)[1]

    def read(self, topic):
        """All that is committed, partition after partition. It waits for the transactions that are under way."""
        return sorted(self.messages(topic), key=lambda message: (message.partition(), message.offset()))

    def messages(self, topic):
        count = self.cluster.partitions(self._consumer, topic)
        ends = {partition: self.end(topic, partition) for partition in range(count)}
        unread = {partition for partition, end in ends.items() if end}
        self._consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        while unread:
            message = self._consumer.poll(60)
            assert message is not None, f"gave up reading {topic}"
            if not message.error():
                yield message
            elif message.error().code() == KafkaError._PARTITION_EOF and message.offset() >= ends[message.partition()]:
                unread.discard(message.partition())
        self._consumer.unassign()

    def close(self):
        self._close_consumers()
        if topics := self.topics():
            with contextlib.suppress(KafkaException):  # one was on its way out already
                _done(self.admin.delete_topics(topics))
            eventually(lambda: not self.topics(), "the topics to go")
        self.admin = self._producer = None

    def _close_consumers(self):
        """They remember where a partition began."""
        for name in {"_consumer", "_uncommitted"} & vars(self).keys():
            vars(self).pop(name).close()

    def _try_to_create(self, wanted):
        """Under ZooKeeper, a deleted topic keeps its name for a while after it has left the metadata."""
        try:
            _done(self.admin.create_topics([wanted]))
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS or wanted.topic in self.topics():
                raise
            return False
        return True

    def _await_leaders(self, topic, count):
        eventually(lambda: self.partitions(topic) == count, "the partitions")
        for partition in range(count):
            self.end(topic, partition)
