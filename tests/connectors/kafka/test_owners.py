"""A pipeline must see the claims of the others, whatever access its user has."""

import pytest

from wakeline.connectors.core.errors import SetupError, TableError
from wakeline.testing.samples import OTHER, T

REFUSAL = r"may not read all topics _wakeline-\*"


@pytest.fixture
def owner(kafka, start):
    """Another pipeline, which owns the topic of T while that is still empty."""
    (driver := start(kafka, f"other-{kafka.unique}", topic_prefix=kafka.unique)).load(T)
    return driver


def test_the_access_that_the_manual_names_shows_the_owner(kafka, start, owner):
    with pytest.raises(TableError, match="belongs to the pipeline other-"):
        start(kafka, user=kafka.add_sink_user()).load(T)


@pytest.mark.parametrize("granted", [[], ["DESCRIBE"]], ids=["hidden", "unreadable"])
def test_a_user_who_could_miss_a_claim_is_refused(kafka, start, owner, granted):
    user = kafka.add_sink_user(sees_claims=False)
    if granted:
        kafka.allow(user, "topic", "_wakeline-*", granted)
    with pytest.raises(SetupError, match=REFUSAL):
        start(kafka, user=user)
    driver = start(kafka, user=user, check_owners="false")
    driver.load(OTHER)
    [finding] = driver.build(address=kafka.address(user=user), pipeline=kafka.unique).check([OTHER])
    assert "may not read all topics" in finding.problem and finding.fatal


def test_claims_that_become_unreadable_during_a_run_are_not_passed_over(kafka, start, owner):
    driver = start(kafka, user=(user := kafka.add_sink_user()))
    kafka.allow(user, "topic", f"_wakeline-other-{user}", ["READ"], "DENY")
    with pytest.raises(SetupError, match=REFUSAL):
        driver.load(T)
