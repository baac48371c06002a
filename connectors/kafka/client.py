"""Makes librdkafka's clients from a kafka:// URL, and translates their errors into ours."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient
from msgspec import Meta

from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import SetupError, TransientError, WakelineError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.core.options import ConnectorOptions
from wakeline.connectors.core.transport import is_local, transport_warnings

PROGRESS_TOPIC_PREFIX = "_wakeline-"  # with the pipeline's name, it names the progress topic
# The properties that a user may set. None decides what is delivered, loads a library or runs a command.
_PROPERTY = re.compile(
    r"(?!ssl\.engine\.|ssl\.providers|sasl\.kerberos\.kinit)"
    r"(security\.protocol|(ssl|sasl|socket|compression|batch)\..+|client\.(id|rack)|linger\.ms"
    r"|broker\.address\.family|enable\.ssl\.certificate\.verification|transaction\.timeout\.ms)"
)
_PRODUCERS_ONLY = ("compression.", "batch.", "linger.", "transaction.")
_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_DENIED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}
_REJECTED = {KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED, KafkaError.UNSUPPORTED_SASL_MECHANISM}
# librdkafka reports any failure during a login as _AUTHENTICATION, and only its text tells a lost connection.
_INTERRUPTED = re.compile(r"Local: (Broker transport failure|Timed out|SSL error|Broker handle destroyed)|Disconnected")
_TOKEN_SECONDS = 60  # how long a token is said to hold. The brokers go by its true expiry
# A partition that is new or has just moved is in the metadata before its leader answers for it.
_LEADERLESS = {KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE, KafkaError.OFFSET_NOT_AVAILABLE}
_MISCONFIGURED = {KafkaError._INVALID_ARG, KafkaError.INVALID_TRANSACTION_TIMEOUT, KafkaError._UNSUPPORTED_FEATURE}


class DeniedError(SetupError):
    """The cluster's access rules forbid a request."""


def is_topic_name(name: str) -> bool:
    return bool(_TOPIC.fullmatch(name))


def _is_rejection(error: KafkaError) -> bool:
    """Whether a broker has refused the login, or we its certificate."""
    is_refused = error.code() in _REJECTED and not _INTERRUPTED.search(error.str())
    return is_refused or "certificate verify failed" in error.str()


class _ClusterOptions(ConnectorOptions, frozen=True):
    brokers: str = ""  # more bootstrap servers, joined by commas
    timeout: Annotated[float, Meta(ge=1, le=900)] = 30
    check_topic_ids: bool = True


class _Tokens:
    """Gives librdkafka the password as an OAuth token, and reads it anew from its file or command as it ages."""

    def __init__(self, address: Address, first: str) -> None:
        self._address, self._token, self._read_at = address, first, time.monotonic()

    def __call__(self, _: object) -> tuple[str, float, str]:
        if time.monotonic() - self._read_at > _TOKEN_SECONDS / 2:
            # The last token may still hold. If it does not, the brokers refuse it, and the next start says why.
            with suppress(WakelineError):
                self._token, self._read_at = self._address.for_login().password, time.monotonic()
        return self._token, time.time() + _TOKEN_SECONDS, self._address.user


class Cluster:
    """Makes the clients of one Kafka cluster, and translates their errors. It opens no connection itself.

    `options` add to the URL's parameters. Those about the connection are named in `option_names`, and the others are
    left in `rest` for the caller.
    """

    def __init__(self, address: Address, options: Mapping[str, str] | None = None) -> None:
        if not address.host:
            raise SetupError("The kafka:// URL names no broker", "Write it as kafka://HOST:PORT.")
        given, login_source, address = {**address.parameters, **(options or {})}, address, address.for_login()
        self.address = Address(address.scheme, address.host, address.port, address.user, address.password)
        self._secrets = Address(address.scheme, user=address.user, password=address.password, parameters=given)
        own = _ClusterOptions.parse(address, options, strict=False)
        self.option_names = (*own.names(), *filter(_PROPERTY.fullmatch, given))
        self.rest = {name: value for name, value in given.items() if name not in self.option_names}
        self.timeout, self._needs_topic_ids = own.timeout, own.check_topic_ids
        host = f"[{address.host}]" if ":" in address.host else address.host
        self._properties: dict[str, Any] = {
            "bootstrap.servers": ",".join(filter(None, [f"{host}:{address.port or 9092}", own.brokers])),
            "client.id": "wakeline",
            "log_level": 0,  # failures come through `error_cb`
            "enable.metrics.push": False,
            "socket.nagle.disable": True,
        }
        if address.user:
            login = {"sasl.username": address.user, "sasl.password": address.password}
            self._properties |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "PLAIN", **login}
        elif any(name.startswith("ssl.") for name in given):
            self._properties["security.protocol"] = "SSL"
        for name in filter(_PROPERTY.fullmatch, given):
            self._properties["sasl.mechanism" if name == "sasl.mechanisms" else name] = given[name]
        if address.user and str(self._properties["sasl.mechanism"]).upper() == "OAUTHBEARER":
            self._properties["oauth_cb"] = _Tokens(login_source, address.password)
        self._connection_error: KafkaError | None = None  # the call itself only times out

    def config(self, producing: bool = False) -> dict[str, Any]:
        chosen = {n: value for n, value in self._properties.items() if producing or not n.startswith(_PRODUCERS_ONLY)}
        return {**chosen, "error_cb": self._record_error}

    def admin(self) -> AdminClient:
        with self.explained():
            return AdminClient({**self.config(), "allow.auto.create.topics": False})

    def producer(self, required: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Producer:
        """Makes an idempotent producer. The user's properties override `defaults`, but not `required`."""
        always = {"enable.idempotence": True, "allow.auto.create.topics": False}
        with self.explained():
            return Producer({**(defaults or {}), **self.config(producing=True), **always, **required})

    def consumer(self, more: Mapping[str, Any] | None = None) -> Consumer:
        """Makes a consumer for `assign`. It joins no group, stores no offset, and reports each partition's end."""
        reading = {
            "group.id": "wakeline",
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 100,
        }
        with self.explained():
            return Consumer({**self.config(), **reading, **(more or {})})

    def metadata(self, client: Any, topic: str | None = None) -> Any:
        """Fetches metadata, and gives up at once if the login is refused."""
        deadline, timeout = time.monotonic() + self.timeout, 0.5
        with self.explained():
            while True:
                try:
                    found = client.list_topics(topic, timeout=min(timeout, self.timeout))
                except KafkaException:
                    if not isinstance(client, Consumer):  # whose poll would take a message
                        client.poll(0)
                    if time.monotonic() >= deadline or self._is_refused():
                        raise
                    timeout = min(timeout * 2, 8)
                else:
                    self._connection_error = None
                    return found

    def partitions(self, client: Any, topic: str) -> int:
        """Returns the number of a topic's partitions, or 0 if it does not exist yet."""
        found = self.metadata(client, topic).topics[topic]
        if found.error and found.error.code() not in (
            KafkaError.UNKNOWN_TOPIC_OR_PART,
            KafkaError.LEADER_NOT_AVAILABLE,
        ):
            raise self.explain(found.error, f"topic {topic}")
        return len(found.partitions)

    def describe(self, admin: AdminClient, topics: Collection[str], **options: bool) -> dict[str, Any]:
        """Returns the descriptions of those topics that exist."""
        found = {}
        asked = TopicCollection(list(topics))
        answers = admin.describe_topics(asked, request_timeout=self.timeout, **options) if topics else {}
        for topic, answer in answers.items():
            try:
                found[topic] = answer.result()
            except KafkaException as failure:
                if failure.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise self.explain(failure.args[0], f"topic {topic}") from None
        return found

    def topic_ids(self, admin: AdminClient, topics: Collection[str]) -> dict[str, str]:
        """Returns the ids of the topics that exist. Raises SetupError if one has none, unless the URL allows that."""
        ids = {}
        for topic, description in self.describe(admin, topics).items():
            if (found := description.topic_id).get_most_significant_bits() or found.get_least_significant_bits():
                ids[topic] = str(found)
            elif self._needs_topic_ids:
                raise SetupError(
                    f"The brokers at {self.address} give topic {topic} no id, so records would be lost unnoticed "
                    "if it were deleted and created again",
                    "Use Kafka 2.8 or later. If no one will recreate a topic, give the kafka:// URL itself "
                    "the parameter check_topic_ids=false.",
                )
        return ids

    def name(self, client: Any) -> str:
        """Returns the cluster's id as the brokers give it, for a `Location`."""
        return f"kafka {self.metadata(client).cluster_id or self.address}"

    def transport_warnings(self) -> list[Finding]:
        given = {name: str(value).strip().lower() for name, value in self._properties.items()}
        is_verified = (
            given.get("enable.ssl.certificate.verification", "true") in ("true", "t", "1")
            and given.get("ssl.endpoint.identification.algorithm") != "none"
        )
        hosts = (re.sub(r"^\w+://|:\d+$", "", server.strip()) for server in given["bootstrap.servers"].split(","))
        return transport_warnings(
            "Kafka",
            next((host for host in hosts if not is_local(host)), ""),
            is_encrypted=given.get("security.protocol", "").endswith("ssl"),
            is_verified=is_verified,
            remedy="Set security.protocol to SSL or SASL_SSL, and leave the checks of certificate and host name on.",
        )

    def offsets(self, consumer: Consumer, topic: str, partition: int) -> tuple[int, int]:
        """Returns a partition's first offset, and its end as far as this consumer may read."""
        deadline = time.monotonic() + self.timeout
        with self.explained(f"topic {topic}"):
            while True:
                try:
                    found = consumer.get_watermark_offsets(TopicPartition(topic, partition), timeout=self.timeout)
                    break
                except KafkaException as failure:
                    if failure.args[0].code() not in _LEADERLESS or time.monotonic() >= deadline:
                        raise
                time.sleep(0.02)
                self.metadata(consumer, topic)
        if found is None:
            raise self.explain(KafkaError(KafkaError._TIMED_OUT), f"topic {topic}")
        return int(found[0]), int(found[1])

    @contextmanager
    def explained(self, subject: str = "") -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            raise self.explain(failure.args[0], subject) from None

    def explain(self, error: KafkaError, subject: str = "") -> WakelineError:
        where = f"{subject} at {self.address}" if subject else str(self.address)
        detail = f" ({self._connection_error.str()})" if self._connection_error else ""
        cause = self._secrets.scrub(f"Cannot use {where}: {error.str()}{detail}")
        if error.code() in _DENIED:
            return DeniedError(cause, "Grant this user the access that the Kafka page of the manual lists.")
        if _is_rejection(error) or self._is_refused():
            return SetupError(cause, "Check the login, security.protocol, sasl.mechanism and ssl.ca.location.")
        if error.code() in _MISCONFIGURED:
            return SetupError(cause, "Correct that parameter of the kafka:// URL.")
        return TransientError(cause, "Check that the brokers are up, and security.protocol.")

    def _is_refused(self) -> bool:
        error = self._connection_error
        return error is not None and _is_rejection(error)

    def _record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._connection_error = error
