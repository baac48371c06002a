import contextlib
import dataclasses

import pytest

from tests.connectors.mysql.source.mirror import Mirror, make_source, run
from tests.databases import Database, eventually
from wakeline.connectors.core.errors import PipelineError, TransientError
from wakeline.connectors.core.positions import KeyRange
from wakeline.connectors.mysql.source import binlog_client, transactions, xa

every_kind = pytest.mark.parametrize("kind", ["mysql", "mysql-stock", "mariadb"])
both = pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])

TABLE = (
    "CREATE TABLE t (id int PRIMARY KEY, v int DEFAULT 7, body longtext); INSERT INTO t VALUES (1, 0, 'a'), (2, 0, 'b')"
)
WRITES = """
    INSERT INTO t VALUES (11, 0, REPEAT('x', 5000)), (12, 0, REPEAT('y', 5000)), (13, 0, NULL);
    BEGIN; UPDATE t SET v = 1 WHERE id IN (1, 11); UPDATE t SET id = 22 WHERE id = 12;
    DELETE FROM t WHERE id = 2; COMMIT;
    INSERT INTO t (id) VALUES (3); INSERT INTO t (id) VALUES (4); DELETE FROM t WHERE id = 4"""


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(transactions, "BATCH_BYTES", 2000)
    monkeypatch.setattr(xa, "_BUFFER_BYTES", 2000)


@contextlib.contextmanager
def setting(db, name, value):
    [(before,)] = db.sql(f"SELECT @@global.{name}")
    db.sql(f"SET GLOBAL {name} = {value}")
    try:
        yield
    finally:
        db.sql(f"SET GLOBAL {name} = {before!r}")


def many_rows(first, count=40):
    return ";".join(f"INSERT INTO t VALUES ({first + n}, 0, REPEAT('x', 300))" for n in range(count))


@pytest.mark.parametrize(
    ("kind", "session"),
    [
        ("mysql", "binlog_transaction_compression = ON"),
        ("mysql", "gtid_next = 'AUTOMATIC:tag', binlog_rows_query_log_events = ON"),
        ("mysql-stock", "binlog_row_image = MINIMAL"),
        ("mysql-stock", "binlog_row_image = NOBLOB"),
        ("mariadb", "binlog_row_image = MINIMAL"),
        ("mariadb", "binlog_row_image = NOBLOB"),
    ],
)
def test_changes_arrive_however_a_session_logs_them(database, kind, session):
    db = database(kind)
    db.sql(TABLE)
    with Mirror(db) as mirror:
        db.sql(f"SET {session}; {WRITES}")
        assert mirror.check() == {}
        assert ("3", "7", None) in mirror.values("t")


def test_compressed_events_of_mariadb_are_read(database):
    db = database("mariadb")
    db.sql(TABLE)
    with Mirror(db) as mirror, setting(db, "log_bin_compress", 1), setting(db, "log_bin_compress_min_len", 10):
        db.sql(f"{WRITES}; ALTER TABLE t ADD added int DEFAULT 5")
        assert mirror.check() == {"t": ["Altered"]}


@pytest.mark.parametrize("image", ["FULL", "MINIMAL"])
def test_edits_of_json_arrive_as_whole_values(database, image):
    db = database("mysql")
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v int, j json)")
    db.sql("INSERT INTO t VALUES (1, 1, JSON_OBJECT('a', 'aaaa', 'b', 'bbbb', 'pad', REPEAT('x', 200)))")
    with Mirror(db) as mirror:
        db.sql(
            f"SET binlog_row_value_options = PARTIAL_JSON, binlog_row_image = {image};"
            "UPDATE t SET j = JSON_SET(j, '$.a', '1', '$.b', '2'); UPDATE t SET v = 2"
        )
        assert mirror.check() == {}


def test_a_table_without_a_key_needs_whole_rows(database):
    db = database("mysql-stock")
    db.sql("CREATE TABLE t (v int, w int DEFAULT 3); INSERT INTO t VALUES (1, 1), (1, 1)")
    with Mirror(db) as mirror:
        db.sql("UPDATE t SET v = 2 LIMIT 1; INSERT INTO t VALUES (1, 1); DELETE FROM t WHERE v = 1 LIMIT 1")
        assert mirror.check() == {}
        db.sql("SET binlog_row_image = MINIMAL; INSERT INTO t (v) VALUES (5)")
        assert mirror.check() == {"t": ["Broken"]}
        assert "binlog_row_image" in mirror.errors[f"{db.name}.t"]


def test_a_table_is_loaded_again_if_what_the_log_lacks_can_no_longer_be_read(database):
    db = database("mysql-stock")
    db.sql(TABLE)
    with Mirror(db) as mirror:
        db.sql("SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (3); ALTER TABLE t DROP v")
        assert mirror.check() == {"t": ["Captured"]}


@every_kind
def test_the_cursor_crosses_files_with_and_without_checksums(database, kind):
    db = database(kind)
    db.sql(TABLE)
    with Mirror(db) as mirror:
        with setting(db, "binlog_checksum", "NONE"):
            db.sql("UPDATE t SET v = 1; FLUSH BINARY LOGS")
            mirror.check()
            mirror.resume()
            db.sql("UPDATE t SET v = 2")
        db.sql("UPDATE t SET v = 3")
        assert mirror.check() == {}
        assert mirror.cursor.label.startswith(db.sql("SHOW BINARY LOGS")[-1][0])
        mirror.log.release(mirror.cursor)
        assert mirror.log.retained_bytes() < 1000


@both
def test_an_event_larger_than_a_packet_arrives(database, kind):
    db = database(kind)
    db.sql(TABLE)
    with setting(db, "max_allowed_packet", 2**26), Mirror(db) as mirror:
        db.sql("INSERT INTO t VALUES (3, 0, REPEAT('x', 17000000)); INSERT INTO t VALUES (4, 0, '')")
        assert mirror.check() == {}


@both
def test_a_large_transaction_comes_in_pieces_of_its_own(database, kind, small_batches):
    db = database(kind)
    db.sql(TABLE)
    with Mirror(db) as mirror:
        db.sql(f"UPDATE t SET v = 1; BEGIN; {many_rows(100)}; COMMIT; UPDATE t SET v = 2 WHERE id = 1")
        mirror.check()
    positions = [{p for _, rows in b.items for p in rows["position"].to_pylist()} for b in mirror.batches[1:]]
    pieces = [at for at, batch in enumerate(mirror.batches[1:]) if batch.cursor is None]
    assert len(pieces) > 3
    assert len(set().union(*positions[pieces[0] : pieces[-1] + 2])) == 1


@both
@pytest.mark.parametrize(("undone", "said"), [(1, {}), (40, {"t": ["Captured"]})])
def test_rows_undone_to_a_savepoint_do_not_stay(database, kind, small_batches, undone, said):
    db = database(kind)
    db.sql(f"{TABLE}; CREATE TABLE plain (id int) ENGINE = MyISAM")
    with Mirror(db) as mirror:
        db.sql(
            f"BEGIN; UPDATE t SET v = 1; SAVEPOINT `a b`; {many_rows(100, undone)}; INSERT INTO plain VALUES (1);"
            "ROLLBACK TO `A B`; INSERT INTO t VALUES (3, 3, ''); COMMIT"
        )
        assert mirror.check() == (said if kind == "mariadb" else {})  # MySQL leaves these rows out by itself


def test_savepoints_are_told_apart_by_names_that_are_not_ascii(database):
    db = database("mariadb")
    db.sql(f"{TABLE}; CREATE TABLE plain (id int) ENGINE = MyISAM")
    with Mirror(db) as mirror:
        db.sql(
            "BEGIN; UPDATE t SET v = 1; SAVEPOINT `Ж`; UPDATE t SET v = 2; SAVEPOINT `Я`; UPDATE t SET v = 3;"
            "INSERT INTO plain VALUES (1); ROLLBACK TO `ж`; COMMIT"
        )
        assert mirror.check() == {} and [row[1] for row in mirror.values("t")] == ["1", "1"]


@every_kind
def test_xa_rows_arrive_at_the_commit_also_across_a_restart(database, kind, small_batches):
    db = database(kind)
    db.sql(TABLE)
    with Mirror(db) as mirror, db.connect() as a, db.connect() as b, db.connect() as c, db.connect() as d:
        for connection, name, first, count in (a, "'a'", 100, 1), (b, "'b', 'é', 7", 200, 1), (c, "'c'", 300, 1):
            run(connection, f"XA START {name}", many_rows(first, count), f"XA END {name}", f"XA PREPARE {name}")
        run(d, "XA START 'd'", many_rows(400), "XA END 'd'", "XA COMMIT 'd' ONE PHASE", "FLUSH BINARY LOGS")
        mirror.check()
        assert len(mirror.values("t")) == 42
        assert len(mirror.source.unsettled(mirror.source.tables()[0])) == 3
        run(a, "XA ROLLBACK 'a'")
        run(c, "XA COMMIT 'c'")
        mirror.check()
        mirror.resume()
        run(b, "XA COMMIT 'b', 'é', 7")
        assert mirror.check() == {}
        assert len(mirror.values("t")) == 44
        assert not mirror.source.unsettled(mirror.source.tables()[0])


@both
def test_a_killed_connection_is_transient_and_nothing_repeats(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (v int)")
    dumps = "SELECT MAX(id) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
    with Mirror(db) as mirror:
        db.sql("INSERT INTO t VALUES (1)")
        mirror.check()
        db.sql(f"KILL {db.sql(dumps)[0][0]}")
        with pytest.raises(TransientError):
            eventually(mirror.catch_up)
        db.sql("INSERT INTO t VALUES (2)")
        mirror.resume()
        assert mirror.check() == {}


@pytest.mark.parametrize("kind", ["mysql-stock", pytest.param("mariadb", marks=pytest.mark.soak)])
def test_a_log_that_was_purged_reset_or_is_another_servers_is_refused(database, kind):
    db = database(kind, private=True)
    reset = "RESET MASTER" if kind == "mariadb" else "RESET BINARY LOGS AND GTIDS"
    db.sql(f"CREATE TABLE t (v int); {reset} TO 999999")
    with Mirror(db) as mirror:
        db.sql("INSERT INTO t VALUES (1); FLUSH BINARY LOGS; INSERT INTO t VALUES (2)")
        mirror.check()
        mirror.stop()
        db.server.stop()
        db.server.start()
        db.sql("INSERT INTO t VALUES (3)")
        before = mirror.cursor
        mirror.resume()
        mirror.check()

    def purge():
        db.sql(f"PURGE BINARY LOGS TO '{db.sql('SHOW BINARY LOGS')[-1][0]}'")
        return len(db.sql("SHOW BINARY LOGS")) == 1

    eventually(purge)
    with contextlib.closing(make_source(db)) as source:
        with pytest.raises(PipelineError, match=r"purged.*wakeline resync"):
            source.relocate(before)
        db.sql(f"{reset} TO 1000001;" + "INSERT INTO t VALUES (3);" * 5)
        with pytest.raises(PipelineError, match="not the one"):
            source.relocate(mirror.cursor)
    other = database(kind)
    other.sql("CREATE TABLE t (v int)")
    with contextlib.closing(make_source(other, origin=before)) as source:
        with pytest.raises(PipelineError, match="server"):
            source.relocate(before)
        with pytest.raises(TransientError, match="server"), source.scan(source.tables()[0], KeyRange()):
            pass


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["mysql", "mariadb"])
def test_after_a_failover_the_log_goes_on_by_gtid(database, kind):
    db = database(kind, private=True)
    other = database(kind, private=True, options=["--log-slave-updates"])
    standby, primary = Database(other.server, db.name), db.server
    if kind == "mariadb":
        other.sql("RESET MASTER")
        change = "MASTER TO MASTER_HOST='{}', MASTER_PORT={}, MASTER_USER='admin', MASTER_PASSWORD='{}'"
        change += ", MASTER_USE_GTID = slave_pos"
    else:
        change = "REPLICATION SOURCE TO SOURCE_HOST='{}', SOURCE_PORT={}, SOURCE_USER='admin', SOURCE_PASSWORD='{}'"
        change += ", SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
    other.sql(f"CHANGE {change.format(db.address.host, primary.port, primary.password)}")
    db.sql("CREATE TABLE t (v int)")
    with Mirror(db) as mirror:
        cursors = []
        db.sql("XA START 'a'; INSERT INTO t VALUES (9); XA END 'a'; XA PREPARE 'a'")
        for tag in ["", "SET gtid_next = 'AUTOMATIC:tag';" * (kind == "mysql")]:
            db.sql(f"{tag} INSERT INTO t VALUES (1)")
            mirror.check()
            cursors.append(mirror.cursor)
        with pytest.raises(PipelineError, match="server"):
            mirror.resume(address=standby.address)
        db.sql("INSERT INTO t VALUES (2); CREATE TABLE last (v int)")
        other.sql("START REPLICA")
        eventually(lambda: other.sql("SELECT 1 FROM information_schema.tables WHERE table_name = 'last'"))
        primary.kill()
        standby.sql("STOP REPLICA; FLUSH BINARY LOGS; XA COMMIT 'a'; INSERT INTO t VALUES (3)")
        mirror.resume()
        assert mirror.check() == {"last": ["Captured"]}
        assert mirror.values("t") == [("1",), ("1",), ("2",), ("3",), ("9",)]
        moved = [mirror.source.relocate(cursor).position for cursor in cursors]
        assert cursors[-1].position < moved[0] < moved[1]


@pytest.mark.parametrize(
    "kind",
    [
        "mysql-stock",
        "mariadb",
        *(pytest.param(f"mysql-stock@{v}", marks=pytest.mark.soak) for v in ("5.7", "8.0", "9")),
    ],
)
def test_the_privileges_that_check_prints_are_enough(database, kind):
    db = database(kind)
    db.sql(f"{TABLE}; CREATE USER {db.name} IDENTIFIED BY 'secret'")
    address = dataclasses.replace(db.address, user=db.name, password="secret")

    def advice():
        with contextlib.closing(make_source(db, address=address)) as source:
            return [statement for finding in source.check() for statement in finding.sql]

    statements = advice()
    assert {"SELECT", "REPLICATION"} <= {statement.split()[1] for statement in statements}
    db.sql(";".join(statements))
    assert not advice()
    with Mirror(db, address=address) as mirror, db.connect() as connection:
        db.sql(f"{WRITES}; ALTER TABLE t ADD c varchar(3) CHARSET utf8 DEFAULT 'x'; CREATE TABLE u (v int)")
        run(connection, "XA START 'a'", "UPDATE t SET v = 8", "XA END 'a'", "XA PREPARE 'a'", "XA COMMIT 'a'")
        assert mirror.check() == {"t": ["Altered"], "u": ["Captured"]}
        mirror.resume()
        assert not mirror.source.unsettled(mirror.source.tables()[0])


def test_an_early_xa_transaction_that_the_user_could_not_see_makes_tables_reload(database):
    db = database("mysql-stock")
    db.sql(f"{TABLE}; CREATE USER {db.name}; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {db.name}")
    db.sql("XA START 'a'; UPDATE t SET v = 8; XA END 'a'; XA PREPARE 'a'")
    with Mirror(db, address=dataclasses.replace(db.address, user=db.name, password="")) as mirror:
        db.sql("XA COMMIT 'a'")
        assert mirror.check() == {"t": ["Captured"]}


@both
def test_labels_that_the_catalog_spoils_arrive_unspoiled(database, kind):
    db = database(kind)
    db.sql("CREATE TABLE t (id int PRIMARY KEY, e enum('😀', 'a😎', 'why?') CHARSET utf8mb4)")
    with Mirror(db) as mirror:
        db.sql("INSERT INTO t VALUES (1, 1), (2, 1), (3, 3), (4, 1); UPDATE t SET e = 2 WHERE id IN (2, 4)")
        db.sql("DELETE FROM t WHERE id = 4")
        assert mirror.check() == {}
        assert mirror.values("t") == [("1", "😀"), ("2", "a😎"), ("3", "why?")]


def test_a_server_that_falls_silent_is_noticed(database, monkeypatch):
    monkeypatch.setattr(binlog_client, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(binlog_client, "_HEARTBEAT_NANOSECONDS", 3600 * 10**9)
    db = database("mysql-stock")
    db.sql(TABLE)
    with pytest.raises(TransientError, match="heartbeat"), Mirror(db) as mirror:
        eventually(lambda: mirror.log.read(0.1) and False)
