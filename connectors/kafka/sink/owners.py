"""The claims on a topic. A topic has no place for them, so each pipeline keeps its own in its progress topic."""

from __future__ import annotations

from contextlib import suppress

from wakeline.connectors.core.errors import SetupError, TransientError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.kafka.client import PROGRESS_TOPIC_PREFIX
from wakeline.connectors.kafka.sink.progress_store import ProgressStore, TableRecord
from wakeline.connectors.toolkit.table_claims import ClaimRegistry, TableClaim, parse_claims


class TopicOwners(ClaimRegistry):
    def __init__(self, progress_store: ProgressStore, table: Table, topic: str, entry: TableRecord) -> None:
        release = f"delete the topic {PROGRESS_TOPIC_PREFIX}NAME that has its name"
        super().__init__(table, TableClaim.of(progress_store.pipeline, table), f"the topic {topic}", release)
        self._progress_store, self._topic = progress_store, topic
        # The progress of a pipeline without claims does not say which shard it has.
        self._yields_to_progress = entry.topic != topic and not table.shard
        self._is_held = False

    def claims(self) -> list[TableClaim]:
        claims = [self.own] if self._is_held else []
        for other in self._progress_store.other_pipelines():
            with suppress(SetupError):  # this user may not read it
                claims += self._claims_of(other)
        return claims

    def add(self) -> None:
        self._progress_store.set_claim(self._topic, str(self.own), is_held=True)
        self._is_held = True

    def remove(self) -> None:
        self._progress_store.set_claim(self._topic, str(self.own), is_held=False)
        self._is_held = False

    def _claims_of(self, other: ProgressStore) -> list[TableClaim]:
        try:
            claims = parse_claims(other.claims_on(self._topic))
            if self._yields_to_progress and self._topic in other.unclaimed_topics:
                claims.append(TableClaim(other.pipeline))
        except TransientError:
            if other.exists():
                raise
            return []  # it was dropped after the topics were listed
        return claims
