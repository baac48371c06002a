"""A truncation of rows whose events have expired, and the remedy that its error gives."""

import json
from collections import Counter

import pytest

from tests.end_to_end.harness import PATIENCE
from wakeline import WakelineError

pytestmark = pytest.mark.soak


def live_rows(kafka, topic):
    rows = Counter()
    for event in (json.loads(message.value()) for message in kafka.read(topic) if message.value()):
        rows.subtract([event["before"]["v"]] if event["before"] else [])
        rows.update([event["after"]["v"]] if event["after"] else [])
    return {value: count for value, count in rows.items() if count}


@pytest.mark.parametrize("remedy", ["a new topic", "a new topic, while stopped", "check_retention"])
def test_the_table_fails_alone_and_goes_on_after_the_remedy(kafka, database, setup, remedy):
    source, topic = database("postgres"), f"{kafka.unique}.public.t"
    source.sql("CREATE TABLE t (v int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    source.sql("CREATE TABLE u (id int PRIMARY KEY, v int)")
    pipeline = setup(source, kafka.url, pipeline={"name": kafka.unique})
    (job := pipeline.start()).wait(PATIENCE)
    kafka.trim(topic)
    source.sql("INSERT INTO t VALUES (2)")
    job.wait(PATIENCE)
    source.sql("TRUNCATE t; INSERT INTO t VALUES (3); INSERT INTO u VALUES (1, 4)")
    with pytest.raises(WakelineError, match="Retention has removed events"):
        job.wait(PATIENCE)
    assert [table.phase for table in job.status().tables.values()] == ["failed", "streaming"]
    assert (live_rows(kafka, topic), live_rows(kafka, f"{kafka.unique}.public.u")) == ({2: 1}, {4: 1})
    if remedy == "a new topic":
        kafka.delete(topic)
        job.resume("public.t")
    else:
        job.stop()
        if remedy == "check_retention":
            pipeline.edit(sink={"options": {"check_retention": False}})
        else:
            kafka.delete(topic)
        job = pipeline.start()
    source.sql("INSERT INTO t VALUES (5)")
    job.wait(PATIENCE)
    assert live_rows(kafka, topic) == {3: 1, 5: 1}
