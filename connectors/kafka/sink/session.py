"""The clients and caches that a sink shares with its transactions. Each connects when it is first used."""

from __future__ import annotations

from functools import cached_property

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.sink import SinkSettings
from wakeline.connectors.kafka.client import Cluster
from wakeline.connectors.kafka.schema_registry import SchemaRegistry
from wakeline.connectors.kafka.sink.messages import TableEncoder
from wakeline.connectors.kafka.sink.options import Options
from wakeline.connectors.kafka.sink.progress_store import ProgressStore
from wakeline.connectors.kafka.sink.staging import Staging
from wakeline.connectors.kafka.sink.topics import Topics


class Session:
    def __init__(self, settings: SinkSettings) -> None:
        if settings.address.path:
            raise SetupError("The URL of a Kafka sink names no topic", "Use topic_prefix, or a route.")
        self.settings, self.cluster = settings, Cluster(settings.address, settings.options)
        self.options = options = Options.parse(
            settings.address,
            settings.options,
            defaults={"topic_prefix": settings.pipeline},
            others=self.cluster.option_names,
        )
        if options.transaction_metadata and settings.writers > 1:
            cause = "transaction_metadata needs one writer, which sees every table of a transaction"
            raise SetupError(cause, "Set pipeline.writers to 1.")
        url = options.schema_registry
        self.registry = SchemaRegistry(url, options.schema_registry_ca, self.cluster.timeout) if url else None
        self._encoders: dict[str, TableEncoder] = {}
        # By topic and shard column, the shards that had events when the topic was first read.
        self.earlier_shards: dict[tuple[str, str], set[str]] = {}

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.cluster, self.options, self.settings.create_tables, self.settings.pipeline)

    @cached_property
    def progress_store(self) -> ProgressStore:
        return ProgressStore(self.cluster, self.topics, self.settings.pipeline, self.settings.generation)

    @cached_property
    def staging(self) -> Staging:
        if self.settings.shelf is None:
            raise SetupError("A Kafka sink stages its splits in the pipeline's state", "Give its settings a shelf.")
        return Staging(self.settings.shelf, self.settings.generation)

    def encoder(self, table: Table) -> TableEncoder:
        if table.id not in self._encoders or self._encoders[table.id].table != table:
            self._encoders[table.id] = TableEncoder(table, self.options, self.settings.source_database)
        return self._encoders[table.id]

    def close(self) -> None:
        if "progress_store" in vars(self):
            self.progress_store.close()
        if self.registry:
            self.registry.close()
