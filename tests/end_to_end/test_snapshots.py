"""Snapshots on demand, signals, `reload` and `verify`."""

import json

import pytest

from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE, assert_mirrored, fill, landed, rows
from tests.end_to_end.workload import Workload
from wakeline import SetupError

pytestmark = pytest.mark.usefixtures("shared_ray")


def test_snapshots_mend_what_they_cover(database, setup):
    source, sink = database("postgres"), database("mysql")
    fill(source, "t", 6)
    source.sql("CREATE TABLE signals (id text PRIMARY KEY, type text, data text)")
    job = setup(source, sink, source={"split_rows": 2, "signal_table": "public.signals"}).start()
    job.wait(PATIENCE)
    sink.sql("UPDATE t SET v = 0; DELETE FROM t WHERE id = 6; INSERT INTO t VALUES (9, 9)")

    for wrong in "nonsense = 1", "true); DELETE FROM t; --":
        with pytest.raises(SetupError):
            job.snapshot("public.t", where=wrong)
    job.snapshot("public.t", where="id = 1 OR id = 6")
    job.wait(PATIENCE)
    assert rows(sink, "t") == [(1, 1), (2, 0), (3, 0), (4, 0), (5, 0), (6, 6), (9, 9)]

    data = json.dumps({"data-collections": ["public.t"]})
    source.sql(f"INSERT INTO signals VALUES ('1', 'execute-snapshot', '{{'), ('2', 'execute-snapshot', '{data}')")
    assert list(job.wait(PATIENCE).tables) == ["public.t"]
    assert_mirrored(source, sink, "t")


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_snapshot_between_servers_of_one_engine_mends_each_kind_of_damage_under_writes(database, setup, kind):
    source, sink = database(kind), database(kind)
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v int, note text)")
    source.sql("INSERT INTO t VALUES " + ", ".join(f"({2 * n}, {n}, repeat('x', 2000))" for n in range(1200)))
    workload, copy = Workload(source), landed(source, sink, "t")
    workload.add_table()
    job = setup(source, sink, source={"split_rows": 500}).start()
    job.wait(PATIENCE)
    strays = ", ".join(f"({key}, 0, '')" for key in range(3000, 14_000))
    with workload:
        for damage in (
            f"UPDATE {copy} SET v = -1 WHERE id = 2; DELETE FROM {copy} WHERE id = 1200",
            f"INSERT INTO {copy} VALUES (-1, 0, ''), (1001, 0, ''), (9999, 0, '')",
            f"UPDATE {copy} SET v = -1",
            f"UPDATE {copy} SET v = -1; INSERT INTO {copy} VALUES (3, 0, '')",
            f"INSERT INTO {copy} VALUES {strays}",
        ):
            sink.sql(damage)
            job.snapshot(f"{source.schema}.t")
            job.wait(PATIENCE)
            assert_mirrored(source, sink, "t")


@pytest.mark.soak
def test_a_topic_signal_acts_once_even_if_sent_while_the_pipeline_is_stopped(database, setup, kafka):
    source, sink = database("postgres"), database("postgres")
    fill(source, "t", 4)
    kafka.create("signals")
    pipeline = setup(source, sink, source={"signal_topic": f"{kafka.url}/signals"})

    def ask_for(row, key=pipeline.name):
        data = {"data-collections": ["public.t"], "additional-condition": f"id = {row}"}
        kafka.send("signals", json.dumps({"type": "execute-snapshot", "data": data}), key)

    def rows_once_mended(row):
        eventually(lambda: (row, row) in rows(sink, "t"), f"the snapshot of row {row}")
        job.wait(PATIENCE)
        return rows(sink, "t")

    job = pipeline.start()
    job.wait(PATIENCE)
    sink.sql("UPDATE t SET v = 0")
    ask_for(4, key="another pipeline")
    kafka.send("signals", "{", pipeline.name)
    ask_for(1)
    assert rows_once_mended(1) == [(1, 1), (2, 0), (3, 0), (4, 0)]

    job.stop()
    sink.sql("UPDATE t SET v = 0")
    ask_for(2)
    job = pipeline.start()
    assert rows_once_mended(2) == [(1, 0), (2, 2), (3, 0), (4, 0)]


def test_reload_adds_and_removes_tables_or_changes_nothing(database, setup):
    source, sink = database("mysql"), database("postgres")
    for table in "first", "second":
        fill(source, table, 2)
    pipeline = setup(source, sink, source={"tables": ["*.first"]})
    job = pipeline.start()
    job.wait(PATIENCE)
    pipeline.edit(source={"tables": ["*.none"]})
    with pytest.raises(SetupError, match="No table"):
        job.reload()
    pipeline.edit(source={"tables": ["*.second"]})
    job.reload()
    source.sql("DELETE FROM first; UPDATE second SET v = 9")
    assert list(job.wait(PATIENCE).tables) == [f"{source.name}.second"]
    assert_mirrored(source, sink, "second")
    assert rows(sink, landed(source, sink, "first")) == [(1, 1), (2, 2)]


def test_verify_under_writes_finds_just_the_damage_and_repairs_it(database, setup):
    source, sink = database("mysql"), database("postgres")
    fill(source, "quiet", 50)
    source.sql("CREATE TABLE bag (v decimal(5, 2), f float); INSERT INTO bag VALUES (1.5, 0.1), (1.5, 0.1), (NULL, 2)")
    workload, quiet, bag = Workload(source), landed(source, sink, "quiet"), landed(source, sink, "bag")
    workload.add_table()
    job = setup(source, sink).start()
    with workload:
        assert job.verify().equal
        sink.sql(f"UPDATE {quiet} SET v = 0 WHERE id = 7; UPDATE {quiet} SET id = 99 WHERE id = 8")
        sink.sql(f"DELETE FROM {bag} WHERE ctid = (SELECT min(ctid) FROM {bag} WHERE v = 1.5)")
        found = job.verify(repair=True).tables
    assert sorted((row.kind, row.key, row.source, row.sink) for row in found[quiet].differences) == [
        ("different", {"id": "7"}, {"v": "7"}, {"v": "0"}),
        ("extra", {"id": "99"}, {}, {}),
        ("missing", {"id": "8"}, {}, {}),
    ]
    assert [(row.kind, row.key["v"]) for row in found[bag].differences] == [("missing", "1.50")]
    assert job.verify().equal
    assert_mirrored(source, sink, "quiet", "t0")
