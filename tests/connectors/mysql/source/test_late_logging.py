"""Writers of MariaDB that make a row of a table without snapshots visible before they log it."""

import contextlib

import pytest

from tests.connectors.mysql.source.mirror import make_source, read_all, reader_address, run
from tests.databases import Database, eventually
from wakeline.connectors.core.errors import TableError
from wakeline.connectors.mysql.source import unversioned


@pytest.fixture
def replicated(database):
    """A database, and its copy on a replica that logs what it applies."""
    primary = database("mariadb", private=True)
    server = database("mariadb", private=True, options=["--log-slave-updates"]).server
    [(file, offset, *_)] = primary.sql("SHOW MASTER STATUS")
    server.sql(
        f"CREATE DATABASE {primary.name}; CHANGE MASTER TO MASTER_HOST = '{primary.address.host}',"
        f" MASTER_PORT = {primary.address.port}, MASTER_USER = 'admin', MASTER_PASSWORD = '{primary.server.password}',"
        f" MASTER_LOG_FILE = '{file}', MASTER_LOG_POS = {offset}; START SLAVE"
    )
    return primary, Database(server, primary.name)


@contextlib.contextmanager
def logging_held_back(db):
    """Makes each commit wait for others before it is logged, until the block ends."""
    db.sql("SET GLOBAL binlog_commit_wait_count = 100, GLOBAL binlog_commit_wait_usec = 100000000")
    try:
        yield
    finally:
        db.sql("SET GLOBAL binlog_commit_wait_count = 1")
        db.sql("CREATE TABLE other (n int); INSERT INTO other VALUES (1)")  # only another commit wakes those that wait


@pytest.mark.parametrize("may_lock", [True, False])
def test_a_scan_of_a_replica_holds_no_row_that_is_not_logged(replicated, monkeypatch, may_lock):
    primary, replica = replicated
    primary.sql("CREATE TABLE t (n int) ENGINE = MyISAM")
    eventually(lambda: replica.sql("SHOW TABLES"))
    address = reader_address(replica)
    replica.sql(f"GRANT LOCK TABLES ON {replica.name}.* TO {address.user}" if may_lock else "DO 0")
    with contextlib.closing(make_source(replica, address=address)) as source:
        with pytest.raises(TableError, match="SLAVE MONITOR"):
            read_all(source, *source.tables())
        [finding] = [finding for finding in source.check() if "replica" in finding.problem]
    replica.sql(finding.sql[0])
    with contextlib.closing(make_source(replica, address=address)) as source:
        [table] = source.tables()
        with logging_held_back(replica), monkeypatch.context() as patch:
            primary.sql("INSERT INTO t VALUES (1)")
            eventually(lambda: replica.sql("SELECT * FROM t"))
            patch.setattr(unversioned, "_TIMEOUT", 0.2)
            with pytest.raises(TableError, match="no moment was found"):
                read_all(source, table)
        assert read_all(source, table)[1] == [{"n": "1"}]


def test_a_replica_has_not_caught_up_while_one_gtid_domain_is_behind(replicated, monkeypatch):
    primary, replica = replicated
    primary.sql("CREATE TABLE t (n int) ENGINE = MyISAM; CREATE TABLE u (n int PRIMARY KEY); INSERT INTO u VALUES (0)")
    eventually(lambda: len(replica.sql("SHOW TABLES")) == 2 and replica.sql("SELECT * FROM u"))
    replica.sql("STOP SLAVE; SET GLOBAL slave_parallel_threads = 4; CHANGE MASTER TO MASTER_USE_GTID = slave_pos")
    replica.sql("START SLAVE")
    with contextlib.closing(make_source(replica)) as source:
        with replica.connect() as blocker, monkeypatch.context() as patch:
            run(blocker, "BEGIN", "SELECT * FROM u WHERE n = 0 FOR UPDATE")
            primary.sql("DELETE FROM u WHERE n = 0; SET gtid_domain_id = 1; INSERT INTO t VALUES (1)")
            eventually(lambda: replica.sql("SELECT 1 FROM mysql.gtid_slave_pos WHERE domain_id = 1"))
            patch.setattr(unversioned, "_TIMEOUT", 0.5)
            with pytest.raises(TableError, match="let a replica catch up"):
                read_all(source, source.tables()[0])
        assert read_all(source, source.tables()[0])[1] == [{"n": "1"}]


@pytest.mark.parametrize("may_lock", [True, False])
def test_a_scan_holds_no_delayed_insert_that_is_not_logged(database, monkeypatch, may_lock):
    db = database("mariadb", private=True)
    db.sql("CREATE TABLE t (n int) ENGINE = MEMORY; CREATE TABLE u (n int) ENGINE = MEMORY")
    with contextlib.closing(make_source(db, address=db.address if may_lock else reader_address(db))) as source:
        table, other = source.tables()
        with logging_held_back(db), monkeypatch.context() as patch:
            db.sql("INSERT DELAYED INTO t VALUES (1)")
            eventually(lambda: db.sql("SELECT * FROM t"))
            patch.setattr(unversioned, "_TIMEOUT", 0.2)
            with pytest.raises(TableError, match="max_delayed_threads = 0" if may_lock else "LOCK TABLES"):
                read_all(source, table)
            assert not may_lock or read_all(source, other)[1] == []
        db.sql("SET GLOBAL max_delayed_threads = 0; FLUSH TABLES")
        assert read_all(source, table)[1] == [{"n": "1"}]
