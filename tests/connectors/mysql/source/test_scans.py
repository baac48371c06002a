import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.connectors.mysql.source.mirror import Mirror, make_source, read_all, reader_address, run
from tests.databases import eventually
from wakeline.connectors.core.changes import make_rows
from wakeline.connectors.core.errors import SchemaMovedError, TableError, TransientError
from wakeline.connectors.core.positions import KeyRange
from wakeline.connectors.mysql.source import binlog_search, watermarks
from wakeline.connectors.mysql.source.offset import FIRST_OFFSET
from wakeline.connectors.mysql.source.session import Session

both = pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])

KEYS = {
    "bigint unsigned": "0, 1, 9223372036854775808, 18446744073709551615, 10, 2",
    "varchar(8) COLLATE utf8mb4_general_ci": "'a', 'B', 'c', 'D', 'é', 'Z', '_', 'a\\t', '', 'o''k%'",
    "char(4) CHARSET latin1 COLLATE latin1_german2_ci": "'ä', 'ad', 'af', 'ß', 'st', 'Z'",
    "enum('z', 'a', 'm', 'b')": "'z', 'a', 'm', 'b'",
    "set('z', 'a', 'm')": "'z', 'a', 'z,a', 'm', ''",
    "varbinary(4)": "x'00', x'', x'0000', x'ff', x'7f80', 'a'",
    "decimal(30, 2)": "-1.5, 10, 9.99, 1e20, -20",
    "float": "0.1, -0.1, 1234567, 1e20, 2",
    "time(1)": "'-100:00:00', '-02:00:00.5', '00:00:00', '99:00:00', '100:00:00'",
    "datetime(2)": "'2024-01-01', '2024-01-01 00:00:00.5', '1000-01-01', '9999-01-01'",
    "bit(9)": "0, 1, 256, 255",
    "year": "1999, 2155, 0, 1901",
}
MARIADB_KEYS = {
    "uuid": ", ".join(f"'{a}0000000-0000-1000-8000-00000000000{b}'" for a, b in ("1f", "f1", "23", "32", "aa")),
    "inet6": "'::1', '::ffff:1.2.3.4', '10::', '9::', 'f000::'",
}


@both
def test_splits_follow_the_servers_order_for_every_kind_of_key(database, kind):
    db = database(kind)
    for at, (column_type, values) in enumerate((KEYS | MARIADB_KEYS if kind == "mariadb" else KEYS).items()):
        db.sql(f"CREATE TABLE t{at} (k {column_type}, n int, PRIMARY KEY (k, n))")
        db.sql(f"INSERT INTO t{at} VALUES " + ",".join(f"({v}, {n})" for v in values.split(", ") for n in (-1, 2)))
    with contextlib.closing(make_source(db)) as source:
        for table in source.tables():
            bounds = []
            while bound := source.cut(table, KeyRange(bounds[-1] if bounds else None), 3):
                bounds.append(bound)
            ranges = map(KeyRange, [None, *bounds], [*bounds, None])
            splits = [read_all(source, table, within)[1] for within in ranges]
            everything = read_all(source, table)[1]
            assert [row for split in splits for row in split] == everything, table.columns[0].native
            assert {len(split) for split in splits[:-1]} == {3}
            keys = make_rows(table, [tuple(row.values()) for row in everything])
            expected = [at for at, split in enumerate(splits) for _ in split]
            assert source.locate(table, keys, bounds).to_pylist() == expected, table.columns[0].native
            assert source.last_key(table) == tuple(everything[-1].values())
            with source.lookup(table, keys.take([0, 3, 3])) as scan:
                assert [row for rows in scan.rows for row in rows.to_pylist()] == [everything[0], everything[3]]


@both
def test_many_keys_are_placed_among_many_bounds_of_a_prefix_key(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (k text COLLATE utf8mb4_general_ci, PRIMARY KEY (k(6)))")
    with contextlib.closing(make_source(db)) as source:
        [table] = source.tables()
        keys = make_rows(table, [(f"K{n:04} ",) for n in range(1300)])
        bounds = [(f"k{n:04}",) for n in range(0, 1300, 2)]
        assert source.locate(table, keys, bounds).to_pylist() == [(n + 1) // 2 for n in range(1300)]


@both
def test_a_key_is_the_primary_else_the_declared_else_a_unique_one_without_nulls(database, kind):
    db = database(kind)
    db.sql("""
        CREATE TABLE a (x int PRIMARY KEY, y int NOT NULL);
        CREATE TABLE b (x int NOT NULL UNIQUE, y int NOT NULL);
        CREATE TABLE c (x int UNIQUE, y int NOT NULL UNIQUE, z int INVISIBLE);
        CREATE TABLE d (x int UNIQUE, y int, FOREIGN KEY (y) REFERENCES a (x) ON DELETE CASCADE);
        CREATE TABLE e (y int);
        CREATE TABLE f (y int) ENGINE = MyISAM""")
    with contextlib.closing(make_source(db, keys={f"{db.name}.{name}": ("y",) for name in "abe"})) as source:
        keys = {table.name: table.key for table in source.tables()}
        assert keys == {"a": ("x",), "b": ("y",), "c": ("y",), "d": (), "f": ()}
        assert source.tables()[2].names == ["x", "y", "z"]
        nullable, engine = source.check()
    assert "nullable" in nullable.problem and "MyISAM" in engine.problem
    assert (nullable.fatal, engine.fatal) == (True, False)


@both
def test_a_scan_takes_one_expression_as_its_filter_and_notices_a_changed_table(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (id int PRIMARY KEY, s text); INSERT INTO t VALUES (1, 'a%'), (2, ');'), (3, 'c')")
    with contextlib.closing(make_source(db)) as source:
        [table] = source.tables()
        _, rows = read_all(source, table, KeyRange(("1",)), where="s = ');' OR s LIKE 'a%'")
        assert rows == [{"id": "2", "s": ");"}]
        for where in "1) OR (1", "1; SELECT 1", "1 /*! ) OR (1 */", "1 -- x", "", "missing = 1":
            with pytest.raises(TableError, match="filter"):
                read_all(source, table, where=where)
        with pytest.raises(SchemaMovedError):
            read_all(source, table, hook=lambda moment: moment == "before_high" and db.sql("TRUNCATE t"))
        for change in "ALTER TABLE t ADD c int", "DROP TABLE t":
            db.sql(change)
            with pytest.raises(SchemaMovedError):
                read_all(source, table)


@pytest.mark.parametrize("kind", ["mysql", "mysql-stock", "mariadb"])
def test_a_scan_sees_a_commit_that_was_logged_before_it_but_not_yet_visible(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0)")
    if kind == "mariadb":
        db.sql("SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 700")
    delay, value = (
        ("rpl_semi_sync_master_enabled", 1) if kind == "mariadb" else ("binlog_group_commit_sync_delay", 700000)
    )
    with Mirror(db) as mirror, ThreadPoolExecutor() as threads:
        [table], before = mirror.source.tables(), mirror.log.mark()
        db.sql(f"SET GLOBAL {delay} = {value}")
        try:
            threads.submit(db.sql, "UPDATE t SET v = 1")
            eventually(lambda: mirror.log.mark() > before)
            scan, rows = read_all(mirror.source, table)
        finally:
            db.sql(f"SET GLOBAL {delay} = 0")
        assert scan.low == scan.high and rows == [{"id": "1", "v": "1"}]


def test_mariadbs_watermarks_hold_while_xa_transactions_commit(database):
    db, done = database("mariadb"), threading.Event()
    db.sql("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY)")

    def write():
        with db.connect() as connection:
            while not done.is_set():
                run(connection, "XA START 'a'", "INSERT INTO t VALUES ()", "XA END 'a'", "XA PREPARE 'a'")
                run(connection, "XA COMMIT 'a'")

    with Mirror(db) as mirror, ThreadPoolExecutor() as threads:
        [table], writer = mirror.source.tables(), threads.submit(write)
        try:
            scans = [read_all(mirror.source, table) for _ in range(10)]
        finally:
            done.set()
        writer.result()
        mirror.check()
    require_between_watermarks(mirror, scans)


def xa_insert(xid, key):
    return f"XA START {xid}", f"INSERT INTO t VALUES ({key})", f"XA END {xid}", f"XA PREPARE {xid}"


@pytest.mark.parametrize("file", ["kept", "purged", "deleted by hand"])
def test_a_scan_of_mariadb_waits_for_an_xa_commit_that_is_logged_but_not_visible(database, monkeypatch, file):
    db, xid = database("mariadb", private=True, options=["--innodb-flush-log-at-trx-commit=1"]), "x'00ff27', 'b', 7"
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with db.connect() as slow, db.connect() as idle, ThreadPoolExecutor() as threads:
        run(slow, *xa_insert(xid, 1))
        run(idle, *xa_insert("'idle'", 2))
        db.sql("SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 600000")
        db.sql("SET GLOBAL rpl_semi_sync_master_enabled = 1")
        before = db.sql("SHOW MASTER STATUS")
        threads.submit(run, slow, f"XA COMMIT {xid}")
        try:
            eventually(lambda: db.sql("SHOW MASTER STATUS") != before)
        finally:
            db.server.kill()  # which leaves the commit unfinished for as long as the test needs
    db.server.start()
    [(folder,)], [(newest, *_)] = db.sql("SELECT @@datadir"), db.sql("SHOW MASTER STATUS")
    if file == "purged":
        eventually(lambda: db.sql(f"PURGE BINARY LOGS TO '{newest}'") or len(db.sql("SHOW BINARY LOGS")) == 1)
    elif file == "deleted by hand":
        Path(folder, before[0][0]).unlink()
    if file != "kept":
        db.sql("XA ROLLBACK 'idle'")  # nothing would show any more that it has no commit
    monkeypatch.setattr(watermarks, "_TIMEOUT", 0.1)
    with contextlib.closing(make_source(db, address=reader_address(db))) as source:
        [table] = source.tables()
        with pytest.raises(TransientError, match="XA transaction x'00ff27',x'62',7 as prepared, but"):
            read_all(source, table)
        db.sql(f"XA COMMIT {xid}")
        monkeypatch.undo()
        assert read_all(source, table)[1] == [{"id": "1"}]


def test_xa_transactions_that_stay_prepared_on_mariadb_neither_stop_scans_nor_repeat_the_search(database, monkeypatch):
    db, searched, read_from = database("mariadb", private=True), [], binlog_search.read_from
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    monkeypatch.setattr(binlog_search, "read_from", lambda *given: searched.append(given[1]) or read_from(*given))
    with db.connect() as reused, db.connect() as unlogged, contextlib.closing(make_source(db)) as first:
        [table], origin = first.tables(), first.pin()
        run(reused, *xa_insert("'a'", 1), "XA COMMIT 'a'", *xa_insert("'a'", 2))
        run(unlogged, "SET sql_log_bin = 0", *xa_insert("'b'", 3))
        db.sql("FLUSH BINARY LOGS")
        newest = db.sql("SHOW MASTER STATUS")[0][0]
        for _ in range(2):
            searched.clear()
            with contextlib.closing(make_source(db, origin=origin)) as source:
                assert read_all(source, table)[1] == [{"id": "1"}]
        assert searched and all(file == newest and offset > FIRST_OFFSET for file, offset in searched)
        # A source that knows nothing yet searches every file.
        assert read_all(first, table)[1] == [{"id": "1"}] and ("binlog.000001", FIRST_OFFSET) in searched
        # The place that was reached on one server means nothing on another.
        searched.clear()
        db.sql("SET GLOBAL server_id = 4242")
        with contextlib.closing(make_source(db, origin=origin)) as source, pytest.raises(TransientError, match="4242"):
            read_all(source, table)
        assert not searched


@pytest.mark.parametrize("kind", ["mysql", "mysql-stock", "mariadb"])
def test_watermarks_hold_while_some_commit_is_always_under_way(database, kind):
    db, done = database(kind), threading.Event()
    db.sql("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY)")

    def write():
        with db.connect() as connection:
            while not done.is_set():
                run(connection, "INSERT INTO t VALUES ()")

    def scan_often(table):
        with contextlib.closing(make_source(db)) as source:
            return [read_all(source, table) for _ in range(5)]

    with Mirror(db) as mirror, ThreadPoolExecutor(7) as threads:
        db.sql("DO 0" if kind == "mariadb" else "SET GLOBAL binlog_group_commit_sync_delay = 20000")
        try:
            writers = [threads.submit(write) for _ in range(4)]
            scans = [scan for each in threads.map(scan_often, mirror.source.tables() * 3) for scan in each]
        finally:
            done.set()
            db.sql("DO 0" if kind == "mariadb" else "SET GLOBAL binlog_group_commit_sync_delay = 0")
        for writer in writers:
            writer.result()
        mirror.check()
    require_between_watermarks(mirror, scans)


def test_a_binlog_that_cannot_be_listed_for_a_moment_does_not_fail_the_wait_for_commits(database, monkeypatch):
    db = database("mysql-stock")
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with contextlib.closing(make_source(db)) as source:
        [table], counts, listings, rows = source.tables(), [1], [], Session.rows

        def count_after_a_commit(_):
            """As on a busy server, the log has moved on and some commit is under way."""
            if counts:
                db.sql("INSERT INTO t VALUES (1)")
            return counts.pop() if counts else 0

        def list_a_missing_file(session, sql, *parameters):
            """The server refuses that with the same error as a file whose last event is half written."""
            if sql.startswith("SHOW BINLOG EVENTS"):
                listings.append(sql)
                parameters = ("missing.000001",)
            return rows(session, sql, *parameters)

        monkeypatch.setattr(watermarks, "_count_anonymous", count_after_a_commit)
        monkeypatch.setattr(Session, "rows", list_a_missing_file)
        assert read_all(source, table)[1] == [{"id": "1"}] and listings


def require_between_watermarks(mirror, scans):
    changes = [change for batch in mirror.batches[1:] for _, item in batch.items for change in item.to_pylist()]
    for scan, rows in scans:
        low, high = (
            {c["row"]["id"] for c in changes if mark.contains(c["position"], 0)} for mark in (scan.low, scan.high)
        )
        assert low <= {row["id"] for row in rows} <= high
