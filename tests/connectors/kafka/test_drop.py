"""What a pipeline and the others of its cluster see while it is dropped, and afterwards."""

from concurrent.futures import Future

import pytest
from confluent_kafka import TopicPartition

from wakeline.connectors.core.errors import TableError, TransientError
from wakeline.connectors.kafka import client
from wakeline.connectors.kafka.sink import progress_store
from wakeline.testing.samples import OTHER, T, integer, table_of

THIRD = table_of(integer("id", nullable=False), name="third")


class LaggingAdmin:
    """Confirms a deletion at once, as the controller does, and lists the topic once more, as a busy broker does."""

    def __init__(self, kafka):
        self._kafka, self._deleted = kafka, []

    def __getattr__(self, name):
        return getattr(self._kafka.admin, name)

    def delete_topics(self, topics, **_):
        self._deleted += topics
        (confirmed := Future()).set_result(None)
        return dict.fromkeys(topics, confirmed)

    def list_topics(self, *arguments, **options):
        found = self._kafka.admin.list_topics(*arguments, **options)
        while self._deleted:
            self._kafka.delete(self._deleted.pop())
        return found


@pytest.fixture
def start_as(kafka, start):
    """Starts pipelines that have different names and the same topics."""
    return lambda name: start(kafka, f"{kafka.unique}-{name}", topic_prefix=kafka.unique)


def test_drop_returns_when_the_broker_no_longer_has_the_progress(kafka, start, monkeypatch):
    driver = start(kafka)
    driver.load(T)
    monkeypatch.setattr(driver.sink._session.topics, "_admin", LaggingAdmin(kafka))
    driver.sink.drop()
    assert kafka.topics() == [f"{kafka.unique}.public.t"]
    assert driver.sink.stored() == {}


@pytest.mark.parametrize("reader", [client, progress_store], ids=["before its end is known", "before the fetch"])
def test_a_pipeline_that_is_dropped_while_its_claims_are_read_has_none(kafka, start_as, monkeypatch, reader):
    def partition_of(topic, *rest):
        if topic.endswith("-old") and topic in kafka.topics():
            kafka.delete(topic)
        return TopicPartition(topic, *rest)

    start_as("old").load(T)
    new = start_as("new")
    monkeypatch.setattr(reader, "TopicPartition", partition_of)
    assert new.sink.check([T]) == []
    new.load(T)
    assert set(new.sink.stored()) == {T.id}


def test_claims_that_cannot_be_read_for_the_moment_are_not_passed_over(start_as, monkeypatch):
    def fail(store, topic):
        raise TransientError("The leader is down", "Wait.")

    start_as("old").load(T)
    new = start_as("new")
    monkeypatch.setattr(progress_store.ProgressStore, "claims_on", fail)
    with pytest.raises(TransientError, match="The leader is down"):
        new.load(T)


def test_a_pipeline_that_is_dropped_and_started_anew_has_only_its_new_claims(start_as):
    first, second = start_as("first"), start_as("second")
    first.load(T)
    second.load(THIRD)  # which reads the claims of the first
    first.sink.drop()
    start_as("first").load(OTHER)  # its new topic has as many claims as the old one had
    with pytest.raises(TableError, match="belongs to the pipeline"):
        second.load(OTHER)
    second.load(T)
    assert set(second.sink.stored()) == {THIRD.id, T.id}
