"""The claims on a topic. A topic has no place for them, so each pipeline keeps its own in its progress topic."""

from __future__ import annotations

from wakeline.connectors.core.errors import SetupError, TransientError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.kafka.client import PROGRESS_TOPIC_PREFIX, DeniedError
from wakeline.connectors.kafka.sink.progress_store import ProgressStore, TableRecord
from wakeline.connectors.kafka.sink.session import Session
from wakeline.connectors.toolkit.table_claims import ClaimRegistry, TableClaim, parse_claims


def require_visible_claims(session: Session) -> None:
    """Raises SetupError unless this user may see the progress topic of any pipeline, present or future."""
    if not session.options.check_owners:
        return
    # A listing just leaves out what is hidden. But only a rule for all these topics covers the bare prefix.
    if not session.topics.may_describe(PROGRESS_TOPIC_PREFIX):
        raise _hidden_claims()
    if session.topics.unreadable([other.topic for other in session.progress_store.other_pipelines()]):
        raise _hidden_claims()


def _hidden_claims() -> SetupError:
    return SetupError(
        f"This user may not read all topics {PROGRESS_TOPIC_PREFIX}*, so it cannot tell whether another pipeline "
        "writes to the same topics",
        "Grant it Describe and Read on that prefix. If no other pipeline may write to them, set check_owners to false.",
    )


class TopicOwners(ClaimRegistry):
    def __init__(self, session: Session, table: Table, topic: str, entry: TableRecord) -> None:
        progress_store, self._must_see_all = session.progress_store, session.options.check_owners
        release = f"delete the topic {PROGRESS_TOPIC_PREFIX}NAME that has its name"
        super().__init__(table, TableClaim.of(progress_store.pipeline, table), f"the topic {topic}", release)
        self._progress_store, self._topic = progress_store, topic
        # The progress of a pipeline without claims does not say which shard it has.
        self._yields_to_progress = entry.topic != topic and not table.shard
        self._is_held = False

    def claims(self) -> list[TableClaim]:
        claims = [self.own] if self._is_held else []
        for other in self._progress_store.other_pipelines():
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
        except DeniedError:
            if self._must_see_all:
                raise _hidden_claims() from None
            return []
        except TransientError:
            if other.exists():
                raise
            return []  # it was dropped after the topics were listed
        return claims
