"""Tables whose storage engine has no snapshots."""

import contextlib
import itertools
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.connectors.mysql.source.mirror import Mirror, make_source, read_all, reader_address, run
from tests.databases import eventually
from wakeline.connectors.core.changes import Op, make_rows
from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.positions import KeyRange
from wakeline.connectors.mysql.connection import Connection
from wakeline.connectors.mysql.source import unversioned
from wakeline.connectors.mysql.source.session import Session

ENGINES = [("mysql-stock", "MyISAM"), ("mysql-stock", "MEMORY"), ("mariadb", "MyISAM"), ("mariadb", "Aria")]


@contextlib.contextmanager
def writing(db, statements):
    """Two sessions run the statements, whose `{}` is a new number each time."""
    done, numbers = threading.Event(), itertools.count(1)

    def write():
        with db.connect() as connection:
            while not done.wait(0.002):
                run(connection, *(statement.format(next(numbers)) for statement in statements))

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    for writer in writers:
        writer.result()


def inserted_within(mirror, name, watermark):
    changes = (
        change
        for batch in mirror.batches
        for table, item in batch.items
        if table.endswith(f".{name}") and hasattr(item, "num_rows")
        for change in item.to_pylist()
    )
    return Counter(c["row"]["n"] for c in changes if c["op"] == Op.INSERT and watermark.contains(c["position"], 0))


@pytest.mark.parametrize("may_lock", [True, False])
@pytest.mark.parametrize(("kind", "engine"), ENGINES)
def test_a_scan_under_writes_sees_what_its_watermarks_say(database, monkeypatch, kind, engine, may_lock):
    db = database(kind)
    db.sql(f"CREATE TABLE keyed (n int PRIMARY KEY) ENGINE = {engine}; CREATE TABLE keyless (n int) ENGINE = {engine}")
    monkeypatch.setattr(unversioned, "_LOCK_SECONDS", 120)  # a scan that gives up on its lock need not be exact
    with Mirror(db, address=db.address if may_lock else reader_address(db)) as mirror:
        keyed, keyless = mirror.source.tables()
        # A rollback undoes nothing in such a table.
        statements = ["INSERT INTO keyed VALUES ({})", "BEGIN", "INSERT INTO keyless VALUES ({} % 3)", "ROLLBACK"]
        scans = []
        with writing(db, statements):
            eventually(lambda: db.sql("SELECT 1 FROM keyless"))
            scans += [(keyed, *read_all(mirror.source, keyed)) for _ in range(10)]
            with monkeypatch.context() as patch, contextlib.suppress(*[TableError] * (not may_lock)):
                if not may_lock:  # then a table without a key needs a gap between two writes, and may find none
                    patch.setattr(unversioned, "_TIMEOUT", 2)
                for _ in range(10):
                    scans.append((keyless, *read_all(mirror.source, keyless)))
        scans.append((keyless, *read_all(mirror.source, keyless)))
        mirror.check()
    for table, scan, rows in scans:
        low, high = (inserted_within(mirror, table.name, mark) for mark in (scan.low, scan.high))
        assert low <= Counter(row["n"] for row in rows) <= high
        assert low == high or (table.key and not may_lock)


@pytest.mark.parametrize("may_lock", [True, False])
@pytest.mark.parametrize(("kind", "engine"), ENGINES)
def test_a_write_after_the_watermarks_is_not_seen(database, kind, engine, may_lock):
    db = database(kind)
    db.sql(f"CREATE TABLE t (n int PRIMARY KEY) ENGINE = {engine}; INSERT INTO t VALUES (0)")
    with contextlib.closing(make_source(db, address=db.address if may_lock else reader_address(db))) as source:
        [table] = source.tables()
        with source.scan(table, KeyRange()) as scan:
            db.sql("INSERT INTO t VALUES (1)")
            assert [row["n"] for rows in scan.rows for row in rows.to_pylist()] == ["0"]
        with source.lookup(table, make_rows(table, [(str(n),) for n in range(1500)])) as scan:  # two queries
            db.sql("INSERT INTO t VALUES (2), (1400)")
            assert [row["n"] for rows in scan.rows for row in rows.to_pylist()] == ["0", "1"]


@pytest.mark.parametrize("may_lock", [True, False])
@pytest.mark.parametrize("engine", ["Aria", "MyISAM"])
def test_a_later_write_does_not_prove_an_insert_visible_on_mariadb(database, monkeypatch, engine, may_lock):
    db = database("mariadb")
    db.sql(f"CREATE TABLE t (n int PRIMARY KEY) ENGINE = {engine}; INSERT INTO t VALUES (0)")
    monkeypatch.setattr(unversioned, "_TIMEOUT", 0.2)
    monkeypatch.setattr(unversioned, "_LOCK_SECONDS", 0)
    address = db.address if may_lock else reader_address(db)
    with contextlib.closing(make_source(db, address=address)) as source, db.connect() as writer:
        [table], numbers, log_end = source.tables(), itertools.count(2), Session.log_end
        run(writer, "LOCK TABLES t WRITE CONCURRENT", "INSERT INTO t VALUES (1)")

        def log_end_and_then_a_write(session):
            end, insert = log_end(session), f"INSERT INTO t VALUES ({next(numbers)})"
            db.sql(insert) if engine == "Aria" else run(writer, insert)  # only Aria admits a second writer
            return end

        with monkeypatch.context() as patch:
            patch.setattr(Session, "log_end", log_end_and_then_a_write)
            with pytest.raises(TableError, match="Pause its writers" if may_lock else "Grant the user LOCK TABLES"):
                read_all(source, table)
        run(writer, "UNLOCK TABLES")
        assert [row["n"] for row in read_all(source, table)[1]] == [str(n) for n in range(next(numbers))]


@pytest.mark.parametrize("engine", ["Aria", "MyISAM"])
def test_an_old_data_file_does_not_prove_an_insert_visible(database, monkeypatch, engine):
    db = database("mariadb")
    db.sql(f"CREATE TABLE t (n int) ENGINE = {engine}; INSERT INTO t VALUES (0)")
    monkeypatch.setattr(unversioned, "_TIMEOUT", 0.2)
    with contextlib.closing(make_source(db, address=reader_address(db))) as source, db.connect() as writer:
        run(writer, "LOCK TABLES t WRITE CONCURRENT", "INSERT INTO t VALUES (1)")
        [data_file] = Path(db.sql("SELECT @@datadir")[0][0], db.name).glob("t.M?D")
        os.utime(data_file, (1e9, 1e9))  # Aria's may be old in any case, since its writes wait in the page cache
        with pytest.raises(TableError, match="Grant the user LOCK TABLES"):
            read_all(source, *source.tables())


def test_a_later_write_proves_an_insert_visible_on_mysql(database):
    db = database("mysql-stock")
    db.sql("CREATE TABLE t (n int PRIMARY KEY) ENGINE = MyISAM; INSERT INTO t VALUES (0)")
    with contextlib.closing(make_source(db, address=reader_address(db))) as source, db.connect() as reader:
        run(reader, "LOCK TABLES t READ LOCAL")  # which keeps the table in use, and lets inserts pass
        with writing(db, ["INSERT INTO t VALUES ({})"]):
            assert {"n": "0"} in read_all(source, *source.tables())[1]


@pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])
def test_a_write_far_into_the_watermarks_repeats_a_scan_without_a_key(database, monkeypatch, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (n int) ENGINE = MyISAM; CREATE TABLE u (n int)")
    writes, query = ["INSERT INTO u VALUES (0);" * 600 + "INSERT INTO t VALUES (1)"], Connection.query

    def query_after_the_writes(connection, sql, **options):
        if "HIGH_PRIORITY" in str(sql) and writes:
            db.sql(writes.pop())
        return query(connection, sql, **options)

    with contextlib.closing(make_source(db, address=reader_address(db))) as source:
        monkeypatch.setattr(Connection, "query", query_after_the_writes)
        scan, rows = read_all(source, source.tables()[0])
    assert rows == [{"n": "1"}] and scan.low == scan.high


@pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])
def test_a_write_to_another_table_does_not_repeat_a_scan_without_a_key(database, monkeypatch, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (n int) ENGINE = MyISAM; INSERT INTO t VALUES (1); CREATE TABLE u (n int) ENGINE = MyISAM")
    db.sql("CREATE TABLE v (n int)")
    scans, query = [], Connection.query
    writes = "DO 0" if kind == "mariadb" else "SET binlog_transaction_compression = ON"
    writes += "; XA START 'a'; INSERT INTO v VALUES (0); XA END 'a'; XA PREPARE 'a'; XA COMMIT 'a'"
    writes += "; INSERT INTO u VALUES (0); UPDATE v SET n = n + 1" * 300

    def query_after_writes(connection, sql, **options):
        if "HIGH_PRIORITY" in str(sql):
            scans.append(sql)
            db.sql(writes)
        return query(connection, sql, **options)

    with contextlib.closing(make_source(db, address=reader_address(db))) as source:
        monkeypatch.setattr(Connection, "query", query_after_writes)
        scan, rows = read_all(source, source.tables()[0])
    assert rows == [{"n": "1"}] and scan.low == scan.high and len(scans) == 1


@pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])
def test_scans_that_may_not_lock_a_table_take_turns(database, monkeypatch, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (n int PRIMARY KEY, s longtext) ENGINE = MyISAM")
    db.sql(";".join(f"INSERT INTO t VALUES ({n}, REPEAT('x', 1000000))" for n in range(40)))  # more than sockets hold
    monkeypatch.setattr(unversioned, "_TIMEOUT", 0)
    address = reader_address(db)
    with (
        contextlib.closing(make_source(db, address=address)) as first,
        contextlib.closing(make_source(db, address=address)) as second,
        ThreadPoolExecutor() as threads,
    ):
        [table] = first.tables()
        with first.scan(table, KeyRange(upper=("38",))):
            waiting = threads.submit(read_all, second, table, KeyRange(("38",)))
            states = f"SELECT state FROM information_schema.processlist WHERE user = '{address.user}'"
            eventually(lambda: waiting.done() or ("User lock",) in db.sql(states))
            monkeypatch.undo()  # the server needs a moment to notice that the first scan has been given up
        assert [row["n"] for row in waiting.result()[1]] == ["39"]


@pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])
def test_a_table_that_is_always_in_use_needs_the_privilege_that_check_prints(database, kind, monkeypatch):
    db = database(kind)
    db.sql("CREATE TABLE t (n int PRIMARY KEY) ENGINE = MyISAM; INSERT INTO t VALUES (1)")
    monkeypatch.setattr(unversioned, "_TIMEOUT", 0.2)
    address = reader_address(db)
    with db.connect() as reader:
        run(reader, "LOCK TABLES t READ")
        with contextlib.closing(make_source(db, address=address)) as source:
            with pytest.raises(TableError, match="Grant the user LOCK TABLES"):
                read_all(source, *source.tables())
            [finding] = [finding for finding in source.check() if "MyISAM" in finding.problem]
        db.sql(finding.sql[0])
        with contextlib.closing(make_source(db, address=address)) as source:
            assert read_all(source, *source.tables())[1] == [{"n": "1"}]


@pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])
def test_a_user_who_may_select_from_one_table_alone_may_lock_it(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (n int) ENGINE = MyISAM; INSERT INTO t VALUES (1)")
    address = reader_address(db)
    db.sql(f"REVOKE SELECT ON {db.name}.* FROM {address.user}; GRANT SELECT ON t TO {address.user}")
    with contextlib.closing(make_source(db, address=address)) as source:
        [finding] = [finding for finding in source.check() if "MyISAM" in finding.problem]
    assert finding.sql[0].startswith("GRANT LOCK TABLES")
    db.sql(finding.sql[0])
    with contextlib.closing(make_source(db, address=address)) as source, db.connect() as reader:
        run(reader, "LOCK TABLES t READ")
        assert read_all(source, *source.tables())[1] == [{"n": "1"}]


@pytest.mark.soak
def test_a_later_write_proves_nothing_about_another_partition(database, monkeypatch):
    db = database("mysql-stock@5.7")
    db.sql("CREATE TABLE t (n int PRIMARY KEY) ENGINE = MyISAM PARTITION BY HASH (n) PARTITIONS 2")
    monkeypatch.setattr(unversioned, "_TIMEOUT", 0.5)
    with contextlib.closing(make_source(db, address=reader_address(db))) as source, db.connect() as reader:
        db.sql("INSERT INTO t VALUES (-1), (0)")
        run(reader, "LOCK TABLES t READ LOCAL")  # the scan cannot tell this from an insert that has not unlocked
        with writing(db, ["INSERT INTO t VALUES ({})"]), pytest.raises(TableError, match="Grant the user LOCK TABLES"):
            read_all(source, *source.tables())


def test_a_table_whose_writers_cannot_be_seen_needs_the_privilege_that_check_prints(database):
    db = database("mysql-stock")
    db.sql("CREATE TABLE t (n int) ENGINE = ARCHIVE; INSERT INTO t VALUES (1)")
    address = reader_address(db)
    with contextlib.closing(make_source(db, address=address)) as source:
        with pytest.raises(TableError, match="LOCK TABLES"):
            read_all(source, *source.tables())
        [finding] = [finding for finding in source.check() if "ARCHIVE" in finding.problem]
    db.sql(finding.sql[0])
    with contextlib.closing(make_source(db, address=address)) as source:
        assert read_all(source, *source.tables())[1] == [{"n": "1"}]


@pytest.mark.parametrize(
    ("kind", "definition", "words"),
    [
        ("mysql-stock", "(n int) ENGINE = MERGE", "stored elsewhere"),
        ("mariadb", "(n year(2) PRIMARY KEY)", "index order"),
    ],
)
def test_a_table_that_would_be_copied_wrongly_is_refused(database, kind, definition, words):
    db = database(kind)
    db.sql(f"CREATE TABLE t {definition}")
    with contextlib.closing(make_source(db)) as source:
        assert source.tables() == [] and [(words in f.problem, f.fatal) for f in source.check()] == [(True, True)]
