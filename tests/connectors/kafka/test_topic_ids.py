"""Brokers before Kafka 2.8 give topics no ids, so a recreated topic looks like the old one."""

import contextlib

import pytest

from tests.connectors.kafka.test_emptying import histories, truncate
from tests.connectors.kafka.test_source import send_row
from tests.jars.brokers import OldBroker
from tests.kafka import Kafka
from tests.messages import Mirror
from wakeline.connectors.core.errors import PipelineError, SetupError
from wakeline.testing.samples import KEYLESS, T, insert

REFUSAL = r"no id.*check_topic_ids=false"


@pytest.fixture(scope="module")
def old_broker():
    with OldBroker() as started:
        yield started


@pytest.fixture
def old(old_broker):
    with contextlib.closing(Kafka(old_broker)) as clients:
        yield clients


def test_the_source_refuses_them(old):
    old.create(topic := old.unique)
    send_row(old, topic, 1)
    with pytest.raises(SetupError, match=REFUSAL):
        Mirror(old.address(topic))
    mirror = Mirror(old.address(topic, check_topic_ids="false"))
    assert mirror.finish() == [("1",)]
    with pytest.raises(SetupError, match=REFUSAL):
        mirror.restart(address=old.address(topic)).catch_up()


def test_a_source_that_accepts_them_still_notices_other_records_at_its_offset(old):
    old.create(topic := old.unique)
    send_row(old, topic, 1)
    mirror = Mirror(old.address(topic, check_topic_ids="false"))
    mirror.finish()
    old.delete(topic)
    old.create(topic)
    for number in 7, 8:
        send_row(old, topic, number)
    with pytest.raises(PipelineError, match=f"Topic {topic} was made anew"):
        mirror.restart()
    assert mirror.rows() == [("1",)]


def test_a_sink_that_accepts_them_knows_which_expired_events_need_no_delete(old, start):
    (driver := start(old, check_topic_ids="false")).load(KEYLESS, [(1, 1, "")])
    truncate(driver, KEYLESS)
    old.trim(f"{old.unique}.public.t")
    driver.apply(KEYLESS, insert(2, 2, ""))
    truncate(driver, KEYLESS)
    assert histories(old) == {2: "c2d2"}


def test_the_sink_refuses_them(old, start):
    with pytest.raises(SetupError, match=REFUSAL):
        start(old)
    driver = start(old, check_topic_ids="false", tombstones="false")
    assert driver.sink.check([T]) == []
    driver.load(T, [(1, 1, "")])
    driver.apply(T, insert(2, 2, ""))
    driver.load(T, replace=True)
    assert len(old.read(f"{old.unique}.public.t")) == 4
    [finding] = driver.build(address=old.address()).check([T])
    assert "no id" in finding.problem and finding.fatal
