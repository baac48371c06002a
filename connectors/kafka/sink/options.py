"""The Kafka sink's own options, from the URL or `sink.options`."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from msgspec import Meta

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.options import ConnectorOptions
from wakeline.connectors.core.schema import Kind
from wakeline.connectors.kafka.client import is_topic_name


class Options(ConnectorOptions, frozen=True):
    topic_prefix: str  # the caller gives the pipeline's name as its default
    format: Literal["debezium-json", "debezium-avro", "canal-json"] = "debezium-json"
    schemas: bool = False
    schema_registry: str = ""
    schema_registry_ca: str = ""
    as_text: str = ""
    tombstones: bool = True
    truncates: bool | None = None  # unset, a truncation is sent as deletes
    transaction_metadata: bool = False
    schema_changes: bool = False
    resolved: bool = False
    partitions: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    replication_factor: Annotated[int, Meta(ge=1, le=100)] | None = None
    max_message_bytes: Annotated[int, Meta(ge=10_000, le=900_000_000)] = 1_000_000
    check_owners: bool = True
    check_retention: bool = True

    @property
    def text_kinds(self) -> list[str]:
        return re.findall(r"[^,\s]+", self.as_text.lower())

    @property
    def has_tombstones(self) -> bool:
        return self.tombstones and self.format != "canal-json"

    def __post_init__(self) -> None:
        if not is_topic_name(self.topic_prefix):
            raise SetupError("topic_prefix is no name for a topic", "Use up to 249 letters, digits, dots, - and _.")
        if odd := [kind for kind in self.text_kinds if kind not in set(Kind)]:
            raise SetupError(f"as_text cannot name {odd[0][:40]}", f"Choose from {', '.join(Kind)}.")
        if (self.format == "debezium-avro") != bool(self.schema_registry):
            raise SetupError("format=debezium-avro and schema_registry go together", "Give both, or neither.")
        for name in ("schemas", "transaction_metadata", "schema_changes", "as_text"):
            if self.format == "canal-json" and getattr(self, name):
                raise SetupError(f"canal-json has no place for {name}", "Remove that option, or use a Debezium format.")
