"""What ClickHouse's own client finds in the sink's tables, and what the sink makes of tables that others touch."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from wakeline.connectors.clickhouse.connection import Connection
from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import TableError, TransientError
from wakeline.connectors.core.schema import Alteration, Column, Kind, Route
from wakeline.connectors.core.sink import Load
from wakeline.testing.routes import shard_of
from wakeline.testing.samples import ABSENT, OTHER, TWO_ROWS, T, delete, insert, integer, table_of, text, update

soak = pytest.mark.soak
OWN = "_wakeline_version UInt64, _wakeline_deleted UInt8"
COLUMNS = f"id Int64, v Nullable(Int64), s LowCardinality(Nullable(String)), {OWN}"
ENGINE = "ENGINE = ReplacingMergeTree(_wakeline_version, _wakeline_deleted)"
SYNCED = "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
DAYS = table_of(T.columns[0], Column("day", Kind.DATE, "date"), integer("v"), text("s"))


def laid_out(table, **route):
    return replace(table, route=Route(table.id, (table.schema, table.name), **route))


def about(clickhouse, column):
    return clickhouse.sql(
        f"SELECT {column} FROM system.tables WHERE database = currentDatabase() AND name = 't__versions'"
    )[0][0]


def problems(driver, *tables, **settings):
    return " ".join(f"{each.problem}. {each.remedy}" for each in driver.build(**settings).check(tables) if each.fatal)


def test_a_plain_query_shows_the_current_rows_before_any_merge(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    clickhouse.sql("SYSTEM STOP MERGES t__versions")
    driver.apply(T, update(1, 11, ABSENT), delete(2), insert(3, 20, "b"))
    assert sorted(clickhouse.sql("SELECT * FROM t")) == [(1, 11, "a"), (3, 20, "b")]
    assert clickhouse.sql("SELECT * FROM t WHERE v = 10 OR id = 2") == []
    versions = clickhouse.sql("SELECT id, v, _wakeline_deleted FROM t__versions ORDER BY id, _wakeline_version")
    assert versions == [(1, 10, 0), (1, 11, 0), (2, 20, 0), (2, None, 1), (3, 20, 0)]
    assert clickhouse.sql("SELECT uniqExact(_part) FROM t__versions") == [(2,)]


def test_a_row_leaves_its_old_place_in_the_order_and_the_partitions(driver, clickhouse):
    table = laid_out(DAYS, order_by=("v",), partition_by=("month(day)",))
    driver.load(table, [(n, "2024-01-31", n, "old") for n in range(1, 5)])
    assert about(clickhouse, "(sorting_key, partition_key)")[0] == "v, id"
    with driver.sink.transaction() as transaction:
        transaction.apply(table, driver.prepare(table, update(1, "2024-02-01", 1, ABSENT), update(2, None, 9, "new")))
        transaction.apply(table, driver.prepare(table, delete(3), update(2, ABSENT, None, ABSENT)))
        transaction.save(table, b"progress")
    expected = [(1, "2024-02-01", 1, "old"), (2, None, None, "new"), (4, "2024-01-31", 4, "old")]
    driver.assert_holds(table, expected)
    clickhouse.sql("OPTIMIZE TABLE t__versions FINAL")
    driver.assert_holds(table, expected)
    assert clickhouse.sql("SELECT id FROM t WHERE day < '2024-02-01'") == [(4,)]
    driver.load(table, [(4, "2025-01-01", 0, "merged")], merge=True)
    assert clickhouse.sql("SELECT s FROM t WHERE id = 4") == [("merged",)]


@soak
def test_another_order_takes_effect_with_the_next_load(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    driver.load(table := laid_out(T, order_by=("s", "id")), TWO_ROWS[:1], replace=True)
    assert about(clickhouse, "sorting_key") == "s, id"
    driver.load(T, TWO_ROWS[1:], merge=True)
    assert "s" not in about(clickhouse, "sorting_key")
    driver.assert_holds(table, TWO_ROWS)


def test_check_refuses_what_cannot_land(driver, clickhouse):
    assert "has no column x" in problems(driver, laid_out(T, order_by=("x",)))
    assert "cannot have day(v) in partition_by" in problems(driver, laid_out(T, partition_by=("day(v)",)))
    assert "would land on the versions of public.t" in problems(driver, T, replace(T, name="t__versions"))
    assert "a name for Wakeline's own" in problems(driver, table_of(T.columns[0], text("_wakeline_row")))
    assert "would both land" in problems(driver, T, replace(T, schema="second"))
    assert not problems(driver, T, replace(T, name="T"))
    clickhouse.sql(f"CREATE TABLE other__versions ({COLUMNS}) ENGINE = MergeTree ORDER BY id")
    assert "does not keep versions" in problems(driver, OTHER)


def test_check_explains_a_wrong_address(driver):
    assert "8123" in problems(driver, T, address=Address.parse("clickhouse://127.0.0.1:9000/a"))
    for wrong in {"password": "not-the-password"}, {"path": "missing"}:
        found = problems(driver, T, address=dataclasses.replace(driver.address, **wrong))
        assert "Check the URL" in found and "not-the-password" not in found and driver.address.password not in found


def test_a_table_with_the_name_of_the_view_is_left_alone(driver, clickhouse):
    clickhouse.sql("CREATE TABLE t ENGINE = Memory AS SELECT 7")
    assert "where Wakeline would put a view" in problems(driver, T)
    with pytest.raises(TableError, match="where Wakeline would put a view"):
        driver.begin(T, replace=True)
    assert clickhouse.sql("SELECT * FROM t") == [(7,)]


@soak
@pytest.mark.parametrize("order", ["v", "(v, id % 2)", "tuple()", "(id, extra)", "id PARTITION BY _wakeline_deleted"])
def test_an_order_under_which_rows_would_merge_or_stay_is_refused(driver, clickhouse, order):
    settings = f"{SYNCED}, allow_nullable_key = 1"
    clickhouse.sql(f"CREATE TABLE t__versions ({COLUMNS}, extra Int8) {ENGINE} ORDER BY {order} {settings}")
    for mode in {}, {"replace": True}, {"merge": True}:
        with pytest.raises(TableError, match=r"has the key|id in its ORDER BY"):
            driver.begin(T, **mode)


@pytest.mark.parametrize("settings", ["", "SETTINGS fsync_after_insert = 1, fsync_part_directory = 0"])
def test_a_table_that_a_power_cut_could_lose_rows_of_is_refused_with_the_remedy(driver, clickhouse, settings):
    clickhouse.sql(f"CREATE TABLE t__versions ({COLUMNS}) {ENGINE} ORDER BY id {settings}")
    assert "power cut" in problems(driver, T)
    with pytest.raises(TableError, match="power cut") as refusal:
        driver.load(T, TWO_ROWS)
    clickhouse.sql(refusal.value.remedy.removeprefix("Run: "))
    driver.load(T, TWO_ROWS)
    driver.assert_holds(T, TWO_ROWS)


def test_a_table_that_stops_syncing_takes_no_changes_and_needs_no_new_load(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    clickhouse.sql("ALTER TABLE t__versions RESET SETTING fsync_after_insert")
    with pytest.raises(TableError, match="power cut"):
        driver.apply(T, delete(1))
    assert driver.sink.audit() == {}
    driver.assert_holds(T, TWO_ROWS)


@soak
def test_a_replicated_engine_passes_the_check(driver, clickhouse):
    """chdb can make such a table, and cannot write to it."""
    engine = f"ReplicatedReplacingMergeTree('/{clickhouse.name}/t', 'one', _wakeline_version, _wakeline_deleted)"
    clickhouse.sql(f"CREATE TABLE t__versions ({COLUMNS}) ENGINE = {engine} ORDER BY id {SYNCED}")
    assert driver.sink.check([T]) == []


@soak
def test_a_table_of_the_user_stays_theirs(driver, clickhouse):
    clickhouse.sql(f"CREATE TABLE t__versions ({COLUMNS}, theirs Int8 DEFAULT 7) {ENGINE} ORDER BY id {SYNCED}")
    made = about(clickhouse, "uuid")
    driver.load(T, TWO_ROWS)
    driver.apply(T, update(1, 11, ABSENT))
    driver.load(T, [(2, 21, "b"), (3, 30, "c")], replace=True)
    wider = table_of(*T.columns, text("added"))
    driver.alter(Alteration(T, wider, {name: name for name in T.names}, {"added": "x"}))
    assert sorted(clickhouse.sql("SELECT * FROM t")) == [(2, 21, "b", 7, "x"), (3, 30, "c", 7, "x")]
    assert about(clickhouse, "uuid") == made


@soak
def test_a_reload_keeps_the_indexes_of_the_user(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    clickhouse.sql("ALTER TABLE t__versions ADD INDEX theirs v TYPE minmax")
    for rows in TWO_ROWS[:1], []:
        driver.load(T, rows, replace=True)
        assert "INDEX theirs" in about(clickhouse, "create_table_query") and clickhouse.sql("SELECT * FROM t") == rows
        assert driver.sink.audit() == {}


@soak
def test_a_new_pipeline_writes_above_the_versions_of_an_old_one(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    for _ in range(3):
        driver.apply(T, delete(1), delete(2))
    driver.sink.drop()
    assert clickhouse.tables() == ["t", "t__versions"]
    driver.start(pipeline="second")
    driver.load(T, TWO_ROWS)
    driver.assert_holds(T, TWO_ROWS)


@soak
def test_a_table_is_refused_to_another_pipeline(driver):
    driver.load(T)
    driver.start(pipeline="second")
    assert "belongs to the pipeline shop" in problems(driver, T, pipeline="second")
    with pytest.raises(TableError, match="belongs to the pipeline shop"):
        driver.begin(T, replace=True)


@soak
def test_the_audit_tells_the_deletes_of_others_from_our_own(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    driver.apply(T, delete(1), delete(2))
    assert driver.sink.audit() == {}
    clickhouse.sql("TRUNCATE TABLE t__versions")
    driver.apply(T, insert(3, 30, "c"))
    assert driver.sink.audit() == {T.id: "was emptied"}
    driver.load(T, TWO_ROWS, replace=True)
    assert driver.sink.audit() == {}
    clickhouse.sql("DROP TABLE t__versions")
    with pytest.raises(TransientError, match="was dropped"):
        driver.apply(T, insert(3, 30, "c"))
    driver.start(generation=2)
    assert driver.sink.audit() == {T.id: "was dropped or renamed"}
    driver.load(T, TWO_ROWS, replace=True)
    assert sorted(clickhouse.sql("SELECT * FROM t")) == TWO_ROWS


@soak
def test_a_view_that_was_dropped_comes_back_at_the_next_start(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    clickhouse.sql("DROP VIEW t")
    driver.start(generation=2)
    assert sorted(clickhouse.sql("SELECT * FROM t")) == TWO_ROWS


def test_too_many_parts_are_waited_out(driver, clickhouse, monkeypatch):
    driver.load(T, TWO_ROWS)
    clickhouse.sql("ALTER TABLE t__versions MODIFY SETTING parts_to_throw_insert = 1")
    attempts, run = [], Connection.run

    def counted(connection, statement):
        attempts.extend([statement] * statement.startswith("INSERT INTO `t__versions`"))
        if len(attempts) == 3:
            clickhouse.sql("ALTER TABLE t__versions RESET SETTING parts_to_throw_insert")
        return run(connection, statement)

    monkeypatch.setattr(Connection, "run", counted)
    driver.apply(T, delete(1))
    assert len(attempts) == 3 and clickhouse.sql("SELECT * FROM t") == TWO_ROWS[1:]


@soak
@pytest.mark.parametrize(
    ("obstacle", "removal", "error"),
    [
        ("MODIFY SETTING parts_to_throw_insert = 1", "RESET SETTING parts_to_throw_insert", "TOO_MANY_PARTS"),
        ("ADD CONSTRAINT theirs CHECK id < 3", "DROP CONSTRAINT theirs", "VIOLATED_CONSTRAINT"),
    ],
)
def test_a_commit_that_the_server_refuses_is_kept_until_it_can_show(driver, clickhouse, obstacle, removal, error):
    driver.start(options={"retry_seconds": "0"})
    driver.load(T, TWO_ROWS)
    clickhouse.sql(f"ALTER TABLE t__versions {obstacle}")
    with pytest.raises(TransientError, match=error):
        driver.apply(T, insert(3, 30, "c"), progress=b"kept")
    with pytest.raises(TransientError, match="has not ended"):
        driver.apply(T, delete(1))
    with pytest.raises(TransientError, match=error):
        driver.start(generation=2, options={"retry_seconds": "0"})
    clickhouse.sql(f"ALTER TABLE t__versions {removal}")
    assert driver.start(generation=3)[T.id].progress == b"kept"
    driver.assert_holds(T, [*TWO_ROWS, (3, 30, "c")])


@soak
def test_shards_add_and_widen_columns(driver, clickhouse):
    one, other = shard_of("a"), shard_of("b")
    wide = Column("v", Kind.DECIMAL, "numeric(5,2)", precision=5, scale=2)
    other = replace(other, columns=(*other.columns[:2], wide, integer("more", nullable=False)))
    driver.load(one, [("a", 1, 2**31 - 1, "x")])
    driver.load(other, [("b", 1, "1.5", 4)])
    driver.apply(one, update("a", 1, ABSENT, "y"), insert("a", 2, 2, "z"))
    found = clickhouse.sql("SELECT _shard, toString(v), s, more FROM t ORDER BY _shard, id")
    assert found == [("a", "2147483647", "y", None), ("a", "2", "z", None), ("b", "1.5", None, 4)]
    driver.assert_holds(one, [("a", 1, 2**31 - 1, "y"), ("a", 2, 2, "z")])


@soak
def test_a_key_widens_and_a_cast_that_would_change_a_value_is_refused(driver, clickhouse):
    driver.load(T, [(1, 10, "12"), (2, 20, "3000000000")])
    wide = table_of(Column("id", Kind.INTEGER, "bigint", False, 64), T.columns[1], integer("s"))
    alteration = Alteration(T, wide, {name: name for name in T.names})
    with pytest.raises(TableError, match="would change"):
        driver.alter(alteration)
    driver.apply(T, delete(2))
    driver.alter(alteration)
    driver.apply(wide, insert(2**40, 1, 1))
    assert sorted(clickhouse.sql("SELECT * FROM t")) == [(1, 10, 12), (2**40, 1, 1)]


@soak
def test_writers_begin_the_shards_of_a_new_table_at_once(driver, clickhouse):
    shards, ready = [shard_of(str(number)) for number in range(6)], threading.Barrier(6, timeout=60)

    def begin(table):
        with driver.build().transaction() as transaction:
            ready.wait()
            transaction.begin_load(Load(table, "one"), False)
            transaction.save(table, b"progress")

    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(begin, shards))
    assert len(driver.sink.stored()) == len(shards) and clickhouse.sql("SELECT count() FROM t") == [(0,)]


@soak
def test_a_table_that_was_made_anew_with_another_engine_fails_alone(driver, clickhouse):
    driver.load(T, TWO_ROWS)
    clickhouse.sql(f"CREATE OR REPLACE TABLE t__versions ({COLUMNS}) ENGINE = MergeTree ORDER BY id")
    driver.start(generation=2)
    assert "was made anew" in driver.sink.audit()[T.id]
    with pytest.raises(TableError, match="does not keep versions"):
        driver.begin(T, replace=True)
