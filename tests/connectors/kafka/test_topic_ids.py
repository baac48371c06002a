"""Brokers before Kafka 2.8 give topics no ids, so a recreated topic looks like the old one."""

import pytest

from tests.connectors.kafka.test_emptying import histories, truncate
from tests.connectors.kafka.test_source import send_row
from tests.jars.brokers import OldBroker
from tests.messages import Mirror
from wakeline.connectors.core.errors import PipelineError, SetupError
from wakeline.testing.samples import KEYLESS, T, insert

REFUSAL = r"no id.*check_topic_ids=false"


@pytest.fixture(scope="module")
def broker():
    """Gives the fixture `kafka` an old broker, in this module."""
    with OldBroker() as started:
        yield started


def test_the_source_refuses_them(kafka):
    kafka.create(topic := kafka.unique)
    send_row(kafka, topic, 1)
    with pytest.raises(SetupError, match=REFUSAL):
        Mirror(kafka.address(topic))
    mirror = Mirror(kafka.address(topic, check_topic_ids="false"))
    assert mirror.finish() == [("1",)]
    with pytest.raises(SetupError, match=REFUSAL):
        mirror.restart(address=kafka.address(topic)).catch_up()


def test_a_source_that_accepts_them_still_notices_other_records_at_its_offset(kafka):
    kafka.create(topic := kafka.unique)
    send_row(kafka, topic, 1)
    mirror = Mirror(kafka.address(topic, check_topic_ids="false"))
    mirror.finish()
    kafka.delete(topic)
    kafka.create(topic)
    for number in 7, 8:
        send_row(kafka, topic, number)
    with pytest.raises(PipelineError, match=f"Topic {topic} was made anew"):
        mirror.restart()
    assert mirror.rows() == [("1",)]


def test_a_sink_that_accepts_them_knows_which_expired_events_need_no_delete(kafka, start):
    (driver := start(kafka, check_topic_ids="false")).load(KEYLESS, [(1, 1, "")])
    truncate(driver, KEYLESS)
    kafka.trim(f"{kafka.unique}.public.t")
    driver.apply(KEYLESS, insert(2, 2, ""))
    truncate(driver, KEYLESS)
    assert histories(kafka) == {2: "c2d2"}


def test_the_sink_refuses_them(kafka, start):
    with pytest.raises(SetupError, match=REFUSAL):
        start(kafka)
    driver = start(kafka, check_topic_ids="false", tombstones="false")
    assert driver.sink.check([T]) == []
    driver.load(T, [(1, 1, "")])
    driver.apply(T, insert(2, 2, ""))
    driver.load(T, replace=True)
    assert len(kafka.read(f"{kafka.unique}.public.t")) == 4
    [finding] = driver.build(address=kafka.address()).check([T])
    assert "no id" in finding.problem and finding.fatal
