"""Apache Kafka in KRaft mode, on loopback. `KAFKA_VERSION` in the environment picks another version of it."""

import base64
import contextlib
import datetime
import ipaddress
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.jars.java import SMALL, Java, write_properties
from tests.jars.repository import class_path
from wakeline._demo.servers import HOST, free_port

_PROTOCOLS = {"PLAINTEXT": "PLAINTEXT", "SASL": "SASL_PLAINTEXT", "TLS": "SASL_SSL", "CONTROLLER": "PLAINTEXT"}
_LOGIN_MODULES = {
    "scram-sha-512": "scram.ScramLoginModule required;",
    "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";',
}
_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, protocol in _PROTOCOLS.items()),
    "sasl.enabled.mechanisms": ",".join(_LOGIN_MODULES).upper(),
    **{
        f"listener.name.{listener}.{mechanism}.sasl.jaas.config": f"org.apache.kafka.common.security.{module}"
        for listener in ("sasl", "tls")
        for mechanism, module in _LOGIN_MODULES.items()
    },
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "controller.quorum.append.linger.ms": 0,
    "log.index.size.max.bytes": 1 << 16,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.cleaner.backoff.ms": 500,
    "broker.heartbeat.interval.ms": 500,
}
_OF_ANY_VERSION = ("auto.", "offsets.", "transaction.", "group.", "log.")


class Brokers:
    """A cluster. As a context manager it starts, and at the end leaves nothing.

    Whoever comes by `url` may do anything. The listeners `SASL` and `TLS` ask for a login, by SCRAM-SHA-512 or an
    unsigned OAuth token, and then apply the access rules. `settings` add to the brokers', and `options` are the JVMs'.
    """

    def __init__(self, count=1, settings=None, options=SMALL):
        self.folder, self._options = Path(tempfile.mkdtemp(prefix="wakeline-kafka-")), options
        self.ports = {node: {name: free_port() for name in _PROTOCOLS} for node in range(1, count + 1)}
        self.servers = ",".join(f"{HOST}:{ports['PLAINTEXT']}" for ports in self.ports.values())
        first, _, others = self.servers.partition(",")
        self.url = f"kafka://{first}" + (f"?brokers={others}" if others else "")
        self.certificate, self._running = self.folder / "certificate.pem", {}
        self._settings = {
            **_SETTINGS,
            "controller.quorum.voters": ",".join(f"{n}@{HOST}:{p['CONTROLLER']}" for n, p in self.ports.items()),
            "offsets.topic.replication.factor": count,
            "transaction.state.log.replication.factor": count,
            "transaction.state.log.min.isr": min(count, 2),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "keystore.pem",
            **(settings or {}),
        }

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.__exit__)
            version = [f"kafka.version={os.environ['KAFKA_VERSION']}"] if "KAFKA_VERSION" in os.environ else []
            self.jars = class_path(self.folder, "kafka.xml", version)
            self._make_certificate()
            self._format()
            self.start(*self.ports)
            cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self.kill(*self._running)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, *nodes):
        for node in nodes:
            self._running[node] = self._java(node, "kafka.Kafka", self.folder / f"{node}.properties")
        for node in nodes:
            self._running[node].wait_until(lambda node=node: self._is_serving(node), f"broker {node}")

    def kill(self, *nodes):
        for node in nodes:
            self._running.pop(node).kill()

    def process(self, node=1):
        return self._running[node].process

    def _java(self, node, *arguments):
        return Java(self.folder / f"{node}.log", self.jars, *arguments, options=self._options)

    def _format(self):
        identity = base64.urlsafe_b64encode(b"\1" + secrets.token_bytes(15)).decode().rstrip("=")
        for node, ports in self.ports.items():
            listeners = ",".join(f"{name}://{HOST}:{port}" for name, port in ports.items())
            own = {"node.id": node, "log.dirs": self.folder / str(node)}
            own |= {"listeners": listeners, "advertised.listeners": listeners}
            file = write_properties(self.folder / f"{node}.properties", self._settings | own)
            self._java(node, "kafka.tools.StorageTool", "format", "--cluster-id", identity, "--config", file).finish()

    def _is_serving(self, node):
        port = self.ports[node]["PLAINTEXT"]
        with contextlib.suppress(OSError, KafkaException), socket.create_connection((HOST, port)):
            admin = AdminClient({"bootstrap.servers": f"{HOST}:{port}", "log_level": 0})
            return self._running.keys() <= admin.list_topics(timeout=1).brokers.keys()

    def _make_certificate(self):
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=broker")
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        pem = serialization.Encoding.PEM
        self.certificate.write_bytes(builder.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem))
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (self.folder / "keystore.pem").write_bytes(private + self.certificate.read_bytes())


class OldBroker(Brokers):
    """One broker of Kafka 2.7, the last version without topic ids, and its ZooKeeper. It has only `url`."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.__exit__)
            self.jars, port = class_path(self.folder, "kafka.xml", ["kafka.version=2.7.2"]), free_port()
            keeper = {"clientPort": port, "clientPortAddress": HOST, "dataDir": self.folder / "zookeeper"}
            file = write_properties(self.folder / "zookeeper.properties", keeper | {"admin.enableServer": "false"})
            self._keeper = self._java("zookeeper", "org.apache.zookeeper.server.ZooKeeperServerMain", file)
            own = {name: value for name, value in self._settings.items() if name.startswith(_OF_ANY_VERSION)}
            own |= {"broker.id": 1, "log.dirs": self.folder / "1", "listeners": f"PLAINTEXT://{self.servers}"}
            write_properties(self.folder / "1.properties", own | {"zookeeper.connect": f"{HOST}:{port}"})
            self.start(1)
            cleanup.pop_all()
        return self

    def __exit__(self, *_):
        if keeper := vars(self).pop("_keeper", None):
            keeper.kill()
        super().__exit__()
