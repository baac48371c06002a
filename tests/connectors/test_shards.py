"""Several source tables in one table of a database, and the open versions that a history asks for."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from msgspec.structs import replace

from wakeline.connectors.core.errors import TableError, TransientError
from wakeline.connectors.core.schema import Column, Kind, Route, Shard, Table
from wakeline.testing import Driver
from wakeline.testing.samples import ABSENT, TWO_ROWS, T, delete, insert, integer, table_of, text, update

BIG_ID = Column("id", Kind.INTEGER, "bigint", nullable=False, length=64)


@pytest.fixture(params=["postgres", "mysql", pytest.param("mariadb", marks=pytest.mark.soak)])
def place(request, database):
    return database(request.param)


@pytest.fixture
def driver(place):
    with contextlib.closing(Driver(place.address)) as driver:
        driver.start()
        yield driver


def shard(value, columns=T.columns, key=("id",)):
    route = Route(f"{value}.t", (value, "t"), Shard("origin", value))
    origin = Column("origin", Kind.TEXT, "", nullable=False)
    return Table("public", "merged", "postgresql", (origin, *columns), key and ("origin", *key), route=route)


def own(table, rows):
    return [(table.shard.value, *row) for row in rows]


def varchar(name, length):
    return Column(name, Kind.TEXT, f"character varying({length})", length=length)


@pytest.mark.parametrize("key", [("id",), ()], ids=["key", "keyless"])
def test_shards_with_equal_rows_leave_each_other_alone(driver, key):
    one, two, three = tables = [shard(value, key=key) for value in ("it's \\ %s", "IT'S \\ %S", "it's \\ %s ")]
    assert not [finding for finding in driver.sink.check(tables) if finding.fatal]
    for table in tables:
        assert not driver.sink.has_rows(table)
        driver.load(table, own(table, TWO_ROWS))
        assert driver.sink.has_rows(table)
    first, second = own(one, TWO_ROWS)
    driver.apply(one, delete(*first), update(*second[:2], 21, "b", before=second), progress=b"one")
    driver.commit(two, lambda transaction: transaction.truncate(two, driver.advance()), b"two")
    driver.assert_holds(one, own(one, [(2, 21, "b")]))
    driver.assert_holds(two, [])
    with pytest.raises(TableError, match=r"sink\.existing"):
        driver.begin(one)
    driver.load(one, own(one, [(3, 30, "c")]), replace=True)
    driver.assert_holds(one, own(one, [(3, 30, "c")]))
    driver.assert_holds(three, own(three, TWO_ROWS))
    assert driver.sink.stored().keys() == {table.id for table in tables}
    assert driver.sink.stored()[two.id].progress == b"two"


def test_pipelines_create_and_fill_one_table_at_once(place):
    ready = threading.Barrier(3, timeout=60)

    def fill(name):
        table = shard(name, (*T.columns, integer(f"only_{name}", nullable=False)))
        with contextlib.closing(Driver(place.address)) as driver:
            driver.start(pipeline=name)
            ready.wait()
            rows = [(name, number, 0, "", 1) for number in range(50)]
            try:
                driver.load(table, rows)
            except TransientError:  # MySQL may find a deadlock between two of them, and a pipeline then starts again
                driver.start(pipeline=name)
                driver.load(table, rows)
            driver.apply(table, *(delete(name, number) for number in range(10)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fill, "abc"))
    counts = place.sql("SELECT origin, count(*), count(only_a) FROM merged GROUP BY 1 ORDER BY 1")
    assert list(counts) == [("a", 40, 40), ("b", 40, 0), ("c", 40, 0)]


@pytest.mark.parametrize("wide_first", [False, True])
def test_a_load_widens_the_table_under_a_running_shard(driver, wide_first):
    price = Column("v", Kind.DECIMAL, "numeric(6,2)", precision=6, scale=2)
    narrow = shard("narrow", (T.columns[0], integer("v", nullable=False), varchar("s", 2)))
    wide = shard("wide", (BIG_ID, price, varchar("s", 9), text("more")))
    rows = {narrow.id: ("narrow", 1, 2**31 - 1, "ab"), wide.id: ("wide", 2**40, "0.25", "123456789", "x")}
    running = driver.sink
    for table in (wide, narrow) if wide_first else (narrow, wide):
        driver.load(table)
        driver.apply(table, insert(*rows[table.id]))
        driver.start()
    driver.sink = running
    driver.apply(narrow, update("narrow", 1, ABSENT, "cd"))
    driver.assert_holds(narrow, [("narrow", 1, "2147483647.00", "cd")])
    driver.load(narrow, replace=True)
    driver.assert_holds(wide, [rows[wide.id]])


def test_a_keyless_shard_finds_its_rows_after_another_has_widened_them(driver):
    price = Column("v", Kind.DECIMAL, "numeric(6,2)", precision=6, scale=2)
    whole, fine = shard("whole", [integer("v")], ()), shard("fine", [price], ())
    driver.load(whole, own(whole, [(1,), (1,), (2,)]))
    driver.apply(whole, delete("whole", 2))
    running = driver.sink
    driver.start(pipeline="second")
    driver.load(fine, [("fine", "1.00")])
    driver.sink = running
    driver.apply(whole, delete("whole", 1))
    driver.assert_holds(whole, [("whole", "1.00")])
    driver.assert_holds(fine, [("fine", "1.00")])


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (shard("b", (T.columns[0], Column("v", Kind.DATE, "date"))), "column v is date"),
        (shard("b", (T.columns[0], integer("v", nullable=False)), ("id", "v")), "key"),
        (shard("b", key=()), "key"),
    ],
    ids=["type", "key", "keyless"],
)
def test_a_shard_that_disagrees_is_refused(driver, other, complaint):
    first = shard("a")
    driver.load(first, own(first, TWO_ROWS))
    with pytest.raises(TableError, match=f"{complaint}.*Make the shards agree"):
        driver.load(other, replace=True)
    driver.assert_holds(first, own(first, TWO_ROWS))


@pytest.mark.parametrize("rival", [replace(T, name="merged"), shard("a")], ids=["whole", "same value"])
def test_only_different_shards_may_share_a_table(driver, rival):
    rival = replace(rival, route=Route("rival.t", ("rival", "t"), rival.shard))
    findings = driver.sink.check([shard("a"), shard("b"), rival])
    assert ["would both land" in finding.problem for finding in findings if finding.fatal] == [True]


def test_a_routed_table_lands_under_its_name_and_keeps_progress_under_its_id(driver, place):
    first = replace(T, name="first", route=Route("shop.t", ("shop", "t")))
    second = replace(first, name="second", columns=T.columns[:2])
    driver.load(first, TWO_ROWS)
    driver.load(second, [(3, 30)], replace=True)
    assert set(driver.sink.stored()) == {"shop.t"}
    assert list(place.sql("SELECT * FROM first ORDER BY id")) == TWO_ROWS
    assert list(place.sql("SELECT * FROM second")) == [(3, 30)]


def test_open_versions_shows_the_transaction_its_own_rows(driver):
    columns = (T.columns[0], integer("since", nullable=False), integer("until"), text("s"))
    whole = table_of(*columns, key=("id", "since"))
    mine, theirs = (shard(value, columns, ("id", "since")) for value in "ab")
    rows = [(1, 1, 2, "closed"), (1, 2, None, "one"), (2, 1, None, "two"), (3, 1, None, "three")]
    driver.load(whole, rows)
    for table in mine, theirs:
        driver.load(table, own(table, rows))
    for table, head in (whole, ()), (mine, ("a",)):
        with driver.sink.transaction() as transaction:

            def found(ids, table=table, head=head):
                leading = [[value] * len(ids or ()) for value in head]
                keys = None if ids is None else pa.table([*leading, ids], names=list(table.key[:-1]))
                pieces = transaction.open_versions(table, keys, "until")
                return sorted(value for piece in pieces for value in piece["s"].to_pylist())

            changes = update(*head, 2, 1, 5, "two"), insert(*head, 2, 5, None, "new")
            transaction.apply(table, driver.prepare(table, *changes))
            assert found(["2", "1", "2", "9"]) == ["new", "one"]
            assert found([]) == []
            assert found(None) == ["new", "one", "three"]
            transaction.apply(table, driver.prepare(table, delete(*head, 3, 1)))
            transaction.save(table, b"progress")
