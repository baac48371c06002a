"""The PostgreSQL source: values that the log omits, visibility, the slot, privileges and damage."""

import contextlib
import datetime
import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.databases import Database, eventually, is_older_than_15
from wakeline._demo.servers import ADMIN, HOST, Postgres
from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import PipelineError, SetupError, TransientError
from wakeline.connectors.core.positions import KeyRange
from wakeline.connectors.core.schema import Column, Kind, Table
from wakeline.connectors.core.source import SourceSettings
from wakeline.connectors.postgres.connection import connect
from wakeline.connectors.postgres.source import frames, stream
from wakeline.connectors.postgres.source.messages import RelationMessage, parse_relation, parse_truncate
from wakeline.connectors.postgres.source.session import Session
from wakeline.connectors.postgres.source.tuples import SchemaMismatchError, TupleDecoder, widen
from wakeline.testing.following import Follower, rows_of

PLAIN = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0)"
EXTERNAL = "ALTER TABLE t ALTER big SET STORAGE EXTERNAL"


@pytest.fixture(
    params=["postgres", *(pytest.param(f"postgres@{v}", marks=pytest.mark.soak) for v in (13, 14, 15, 16, 18))]
)
def kind(request):
    return request.param


@pytest.fixture
def db(database, kind):
    return database(kind)


@pytest.fixture
def follower_of(database):
    with contextlib.ExitStack() as cleanup:

        def make(db, setup=PLAIN, **settings):
            db.sql(setup)
            return cleanup.enter_context(contextlib.closing(Follower(db, **settings)))

        yield make


def test_unchanged_large_values_are_absent_and_read_again_for_a_new_key(db, follower_of):
    follower = follower_of(db, f"CREATE TABLE t (id int PRIMARY KEY, v int, big text); {EXTERNAL}").start()
    follower.after("INSERT INTO t VALUES (1, 0, repeat('a', 9000)), (2, 0, repeat('b', 9000))")
    follower.after("UPDATE t SET v = 1")
    assert [change["absent"] for change in follower.changes] == ["001", "001"]
    follower.after("UPDATE t SET id = id + 10; DELETE FROM t WHERE id = 12")
    assert [change["absent"] for change in follower.changes] == [None, None, None, "001", None]


def test_a_large_key_comes_from_the_old_row(db, follower_of):
    follower = follower_of(db, f"CREATE TABLE t (big text PRIMARY KEY, v int); {EXTERNAL}").start()
    follower.after("INSERT INTO t VALUES (repeat('k', 2500), 0)", "UPDATE t SET v = 1")
    assert len(follower.changes) == 2


@pytest.mark.parametrize("key", ["PRIMARY KEY (id)", "CHECK (true)"])
def test_generated_columns_have_the_value_of_their_time(db, follower_of, key):
    generated = "g numeric(9, 1) GENERATED ALWAYS AS (v / 3.0 + length(big)) STORED"
    full = "" if "KEY" in key else "ALTER TABLE t REPLICA IDENTITY FULL"
    follower = follower_of(db, f"CREATE TABLE t (id int, {generated}, v int, big text, {key}); {EXTERNAL}; {full}")
    follower.start().after(
        "INSERT INTO t (id, v, big) VALUES (1, 1, repeat('a', 9000)), (2, NULL, 'b')",
        "UPDATE t SET v = 2 WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
    )
    assert [change["row"]["g"] for change in follower.changes[:3]] == ["9000.3", None, "9000.7"]
    follower.after("UPDATE t SET v = 5", "UPDATE t SET id = 3")


def test_a_row_larger_than_the_buffer_arrives(db, follower_of):
    follower = follower_of(db, "CREATE TABLE t (id int PRIMARY KEY, big text)").start()
    follower.after("INSERT INTO t VALUES (1, 'a'), (2, repeat('é', 9000000)), (3, 'b')", "DELETE FROM t WHERE id = 1")
    assert len(follower.changes) == 4


def test_batches_grow_while_many_tables_interleave_and_then_shrink(db, follower_of, monkeypatch):
    monkeypatch.setattr(stream, "_BYTES_PER_TABLE", 8 << 20)
    follower = follower_of(db, "; ".join(f"CREATE TABLE {name} (id serial PRIMARY KEY, big text)" for name in "abc"))
    follower.start()

    def megabytes_per_batch(names):
        inserts = "".join(f"INSERT INTO {name} (big) VALUES (repeat('x', 1000000));" for name in names)
        follower.after(inserts)
        return [sum(len(rows) for _, rows in batch.items) for batch in follower.batches if batch.items]

    assert megabytes_per_batch("abc" * 12) == [8, 25, 3]
    assert megabytes_per_batch("a" * 36)[-3:-1] == [8, 8]


def test_a_query_past_its_deadline_loses_its_connection_and_the_next_is_prepared_again(db):
    with contextlib.closing(Session(SourceSettings(db.address, db.name))) as session:
        assert session.query_table("SELECT $1", 7) == [(7,)]
        with pytest.raises(TransientError), session.errors():
            session.query("SELECT pg_sleep(600)", timeout=0.01)
        assert session.query_table("SELECT $1", 8) == [(8,)]


def test_users_types_are_defined_well_enough_to_be_made_again(db, database, kind, follower_of):
    has_icu = db.sql("SELECT 1 FROM pg_collation WHERE collname = 'und-x-icu'")
    loose = "provider = icu, locale = 'und-u-ks-level2', deterministic = false" if has_icu else "locale = 'C'"
    follower = follower_of(
        db,
        f"""CREATE SCHEMA "My types"; SET search_path = "My types"; CREATE EXTENSION citext;
        CREATE COLLATION loose ({loose});
        CREATE TYPE mood AS ENUM ('sad', 'it''s'); CREATE DOMAIN price AS numeric(6, 2) CHECK (VALUE > 0);
        CREATE DOMAIN feeling AS mood; CREATE TYPE span AS RANGE (subtype = float8);
        CREATE TYPE pair AS (m mood, s text COLLATE loose);
        CREATE TABLE public.t (e citext, f feeling, p price, ps price[], two pair[], r span, s text COLLATE loose,
            at timestamptz, i interval, x float8, b bytea, k regtype, PRIMARY KEY (e, f));
        ALTER DATABASE {db.name} SET datestyle = 'SQL, DMY'; ALTER DATABASE {db.name} SET extra_float_digits = -3;
        ALTER DATABASE {db.name} SET timezone = 'Asia/Kathmandu'; ALTER DATABASE {db.name} SET bytea_output = escape""",
    ).start()
    follower.after(
        """INSERT INTO t SELECT e, 'sad', 1.5, '{1}', '{"(sad,x)"}', '[1,2)', 'A', '0044-03-15 12:00+00 BC', '1 mon',
        0.1::float8 + 0.2, 'a', 'int4' FROM unnest('{a,B,c,D}'::"My types".citext[]) e"""
    )
    table, row = follower.table(), follower.changes[0]["row"]
    assert (row["at"], row["x"], row["b"]) == ("0044-03-15 12:00:00+00 BC", "0.30000000000000004", "\\x61")
    assert (table.column("p").kind, table.column("p").scale, table.column("ps").element.precision) == (
        Kind.DECIMAL,
        2,
        6,
    )
    bound = follower.source.cut(table, KeyRange(), 2)
    assert bound == ("B", "sad")
    with follower.source.scan(table, KeyRange(upper=bound)) as scan:
        assert {row["e"] for row in rows_of(scan)} == {"a", "B"}
    columns = [f"{c.name} {c.native}" + (f" COLLATE {c.collation}" if c.collation else "") for c in table.columns]
    twin = follower_of(database(kind), ";".join([*table.definitions, f"CREATE TABLE t ({', '.join(columns)})"]))
    assert twin.source.tables()[0].definitions == table.definitions


def test_the_key_is_one_that_the_log_carries(db, follower_of):
    follower = follower_of(
        db,
        """CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE); ALTER TABLE deferred REPLICA IDENTITY FULL;
        CREATE TABLE indexed (id int PRIMARY KEY, u int NOT NULL UNIQUE);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_u_key;
        CREATE TABLE declared (a int NOT NULL); ALTER TABLE declared REPLICA IDENTITY FULL;
        CREATE TABLE nullable (a int); ALTER TABLE nullable REPLICA IDENTITY FULL;
        CREATE TABLE "bare 100%s" (id int PRIMARY KEY DEFERRABLE);
        INSERT INTO deferred VALUES (1), (2); INSERT INTO indexed VALUES (1, 1); INSERT INTO declared VALUES (1)""",
        keys={"public.declared": ("a",), "public.nullable": ("a",)},
    )
    assert sorted(finding.sql for finding in follower.source.check()) == [
        (),
        ('ALTER TABLE public."bare 100%s" REPLICA IDENTITY FULL',),
    ]
    follower.start()
    assert [follower.table(name).key for name in ("deferred", "indexed", "declared")] == [(), ("u",), ("a",)]
    assert follower.broken.keys() == {"public.nullable"} and follower.table("bare 100%s").is_compared
    updates = ["deferred SET id = 3 - id", "indexed SET id = 2", "declared SET a = 2", '"bare 100%s" SET id = 1']
    follower.after(*(f"UPDATE {update}" for update in updates))


def test_a_user_needs_only_what_check_prints(db, follower_of):
    user = f"weak_{db.name}"
    address = Address.parse(db.url.replace(f"{ADMIN}:{db.server.password}", f"{user}:secret"))
    setup = (
        f"{PLAIN}; CREATE SCHEMA s; CREATE TABLE s.u (id int PRIMARY KEY); CREATE ROLE {user} LOGIN PASSWORD 'secret'"
    )
    follower = follower_of(db, setup, address=address)
    for finding in follower.source.check():
        db.sql(";".join(finding.sql))
    assert not follower.source.check()
    follower.start().after("INSERT INTO t VALUES (2, 0)", "ALTER TABLE t ADD c int")
    follower.after("CREATE TABLE later (id int PRIMARY KEY)")
    assert "ADD TABLE ONLY public.later" in follower.broken["public.later"]
    follower.stop()
    follower.source.drop()
    assert not db.sql(
        f"SELECT 1 FROM pg_publication UNION SELECT 1 FROM pg_replication_slots WHERE database = '{db.name}'"
    )


def test_a_named_slot_and_publication_are_left_alone(db, follower_of):
    follower = follower_of(db, f"{PLAIN}; CREATE PUBLICATION theirs FOR ALL TABLES", publication="theirs", slot=db.name)
    follower.source.pin()
    follower.start().after("CREATE TABLE u (id int PRIMARY KEY)", "UPDATE t SET v = 1")
    follower.stop()
    follower.source.drop()
    follower.after("INSERT INTO u VALUES (1)", stopped=True)


def test_the_slot_moves_only_when_it_is_released(db, database, kind, follower_of):
    follower = follower_of(db).start()
    confirmed = f"SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE database = '{db.name}'"
    pinned = db.sql(confirmed)
    follower.after("UPDATE t SET v = 1")
    database(kind).sql(PLAIN)
    follower.read_to(int(db.sql("SELECT pg_current_wal_flush_lsn() - '0/0'")[0][0]).to_bytes(8))
    assert db.sql(confirmed) == pinned and follower.log.retained_bytes() > 0
    follower.log.release(follower.cursor)
    eventually(lambda: db.sql(confirmed) == [(follower.cursor.label,)])


def test_a_slot_that_is_gone_or_made_anew_is_refused(db, follower_of):
    follower = follower_of(db).start()
    with pytest.raises(SetupError, match="is in use"):
        follower.source.drop()
    db.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database()")
    with pytest.raises(TransientError):
        eventually(lambda: follower.log.read(0.1) and False)
    follower.source.drop()
    with pytest.raises(PipelineError, match=f"wakeline_{db.name} is gone"):
        follower.source.relocate(follower.cursor)
    follower.source.pin()
    with pytest.raises(PipelineError, match=r"made anew.*wakeline resync"):
        follower.source.follow(follower.cursor, {})


def test_open_prepared_and_invisible_writes_are_unsettled(database, kind, follower_of):
    db = database(kind, private=True, options=["--max_prepared_transactions=1"])
    follower = follower_of(db).start()
    source, table = follower.source, follower.table()
    with contextlib.closing(db.connect()) as connection, connection.cursor() as writer:
        writer.execute("BEGIN; INSERT INTO t VALUES (2, 0)")
        assert (names := source.unsettled(table))
        writer.execute("PREPARE TRANSACTION 'p'")
        assert source.unsettled(table) == names
        writer.execute("COMMIT PREPARED 'p'")
        assert not source.unsettled(table)

        follower.after()
        db.sql("ALTER SYSTEM SET synchronous_standby_names = 'nobody'")
        follower.stop()  # or the server would wait for its stream to be read
        db.server.stop()
        db.server.start()
    source.close()
    follower.after(stopped=True)
    follower.after("SET synchronous_commit = local; UPDATE t SET v = 1")
    waiting = threading.Thread(target=db.sql, args=["UPDATE t SET v = 2 WHERE id = 1"])
    waiting.start()
    ((pid,),) = eventually(lambda: db.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    change = follower.catch_up().changes[-1]
    with follower.source.scan(table, KeyRange()) as scan:
        assert {row["v"] for row in rows_of(scan)} == {"1"}
    assert change["row"]["v"] == "2" and not scan.high.contains(change["position"], change["xid"])
    assert follower.source.unsettled(table)
    db.sql(f"SELECT pg_cancel_backend({pid})")
    waiting.join()


def test_a_write_left_open_while_its_table_is_published_is_not_lost(db, follower_of):
    follower = follower_of(db).start()
    db.sql("CREATE TABLE u (id int PRIMARY KEY)")
    with contextlib.closing(db.connect()) as connection, connection.cursor() as writer:
        writer.execute("BEGIN; INSERT INTO u VALUES (1)")
        follower.read_to(follower.log.mark())
        assert follower.source.unsettled(follower.table("u"))
        writer.execute("INSERT INTO u VALUES (2); COMMIT")
    follower.after()
    follower.after("INSERT INTO u VALUES (3)")
    assert follower.rows("u") == [("1",), ("2",), ("3",)]


def test_scans_and_the_log_honour_a_publications_row_filter_and_column_list(db, follower_of):
    def copied():
        return sorted(tuple(row.values()) for row in follower.copies["public.t"].all_rows())

    if is_older_than_15(db):
        pytest.skip("needs PostgreSQL 15")
    big = "repeat('a', 9000)"
    follower = follower_of(
        db,
        f"CREATE TABLE t (id int PRIMARY KEY, secret text, big text); {EXTERNAL};"
        f"INSERT INTO t VALUES (1, 's', 'x'), (2, 's', 'y'), (9, 's', {big});"
        "CREATE PUBLICATION mine FOR TABLE t (id, big) WHERE (id % 100 < 5)",
        publication="mine",
    )
    assert follower.source.check() == []
    [table] = follower.start().source.tables()
    assert copied() == [("1", "x"), ("2", "y")] and follower.source.digest(table, KeyRange(), table.names)[0] == 2
    follower.after(
        "INSERT INTO t VALUES (8, 's', 'z'); UPDATE t SET id = 3 WHERE id = 9; UPDATE t SET id = 7 WHERE id = 2"
    )
    assert copied() == [("1", "x"), ("3", "a" * 9000)]
    assert follower.after("ALTER TABLE t ADD unlisted int; UPDATE t SET big = 'b' WHERE id = 3") == []
    follower.after("ALTER PUBLICATION mine SET TABLE t (id, secret) WHERE (id > 7)")
    assert copied() == [("8", "s")]


def test_transaction_ids_are_widened_across_an_epoch():
    assert widen(np.array([2**32 - 2, 5], np.uint32), 3 * 2**32 + 1).tolist() == [3 * 2**32 - 2, 3 * 2**32 + 5]


def test_the_log_is_read_over_tls_and_check_warns_without_it(database, kind, follower_of, monkeypatch):
    db = database(kind, private=True)
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
    pem = serialization.Encoding.PEM
    for file, content in {
        "server.crt": builder.sign(key, hashes.SHA256()).public_bytes(pem),
        "server.key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }.items():
        (path := db.server.data / file).write_bytes(content)
        path.chmod(0o600)
        os.chown(path, db.server.data.stat().st_uid, -1)
    db.server.stop()
    db.server.options.append("--ssl=on")
    db.server.start()
    follower = follower_of(db, address=Address.parse(f"{db.url}?sslmode=require")).start()
    follower.after("INSERT INTO t SELECT generate_series(2, 5000), 0")
    assert len(follower.changes) == 4999

    monkeypatch.setattr("wakeline.connectors.core.transport.is_local", lambda _: False)
    for parameters, faults in {
        "sslmode=disable": ["is not encrypted"],
        "sslmode=require": ["is encrypted"],
        f"sslmode=verify-ca&sslrootcert={db.server.data / 'server.crt'}": [],
    }.items():
        findings = follower_of(db, "SELECT", address=Address.parse(f"{db.url}?{parameters}")).source.check()
        assert [each.problem.partition(f"{HOST} ")[2].partition(",")[0] for each in findings] == faults
        assert not any(each.fatal for each in findings)

    by_name = db.url.replace(HOST, "localhost") + f"?hostaddr={HOST}&sslrootcert=system"
    with pytest.raises(SetupError, match="certificate verify failed"):
        connect(Address.parse(by_name), "test")
    monkeypatch.setattr("ssl.get_default_verify_paths", lambda: SimpleNamespace(cafile=f"{db.server.data}/server.crt"))
    connect(Address.parse(by_name), "test").close()
    for url, cause in {
        by_name.replace("localhost", "other"): "not match",
        f"{by_name}&sslmode=require": "name",
    }.items():
        with pytest.raises(SetupError, match=cause):
            connect(Address.parse(url), "test")


@pytest.mark.soak
def test_the_log_goes_on_at_a_promoted_standby_unless_that_lacks_what_was_read(database, follower_of):
    db = database("postgres", private=True)
    follower, primary = follower_of(db).start(), db.server
    primary.sql("SELECT pg_create_physical_replication_slot('standby', true)")
    login = f"host={HOST} port={primary.port} user={ADMIN} password={primary.password} dbname=postgres"
    options = ["--primary_slot_name=standby", "--hot_standby_feedback=on", f"--primary_conninfo={login}"]
    with contextlib.closing(Postgres(options=[*options, "--sync_replication_slots=on"])) as standby:
        standby.password = primary.password
        assert not standby.spawn(
            [standby.programs / "pg_basebackup", "-D", "data", "-R", "-c", "fast", "-d", login]
        ).wait()
        standby.start()

        def is_synced():
            primary.sql("SELECT pg_log_standby_snapshot()")
            follower.log.release(follower.catch_up().cursor)
            return standby.sql("SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary")

        eventually(is_synced)
        db.sql("INSERT INTO t VALUES (2, 0)")
        eventually(lambda: standby.sql("SELECT 1 FROM t WHERE id = 2", db.name))
        with contextlib.closing(Follower(Database(standby, db.name))) as heir:
            assert "synced from the primary" in heir.source.check()[0].problem
            standby.sql("SELECT pg_promote()")
            heir.cursor, heir.copies = follower.cursor, follower.copies
            heir.after("INSERT INTO t VALUES (3, 0)", stopped=True)
            assert [change["row"]["id"] for change in heir.changes] == ["2", "3"]
            follower.copies[follower.id("t")].rows = None
            follower.after("INSERT INTO t VALUES (4, 0)")
            with pytest.raises(PipelineError, match="lacks changes"):
                heir.source.relocate(follower.cursor)


@pytest.mark.parametrize("rounds", [2000, pytest.param(300_000, marks=pytest.mark.soak)])
def test_damaged_messages_give_an_error_or_rows_that_are_well_formed(rounds):
    def row(*values):
        cells = [value if value in (b"n", b"u") else b"t" + len(value).to_bytes(4) + value for value in values]
        return len(cells).to_bytes(2) + b"".join(cells)

    oid, lsn = (7).to_bytes(4), (64).to_bytes(8)
    bodies = [
        b"B" + lsn + bytes(12),
        b"R" + oid + b"s\0t\0d\0\1\1id\0" + bytes(8),
        b"I" + oid + b"N" + row(b"1", "é".encode()),
        b"U" + oid + b"K" + row(b"1", b"n") + b"N" + row(b"2", b"u"),
        b"D" + oid + b"K" + row(b"2", b"n"),
        b"T" + (1).to_bytes(4) + b"\0" + oid,
        b"C\0" + lsn + (96).to_bytes(8) + bytes(8),
    ]
    table = Table(
        "s", "t", "postgresql", (Column("id", Kind.TEXT, "text", False), Column("v", Kind.TEXT, "text")), ("id",)
    )
    decoder = TupleDecoder(
        table, RelationMessage(7, "s", "t", False, (("id", 25, -1), ("v", 25, -1)), frozenset(["id"])), True
    )

    def decode(messages):
        data, ends = (
            np.frombuffer(b"".join(messages), np.uint8).copy(),
            np.cumsum([*map(len, messages)], dtype=np.int32),
        )
        found = np.zeros(len(messages), frames.FRAME)
        if (count := frames.split(data, 0, ends, np.zeros(1, frames.STATE), found)) < 0:
            return None
        for frame in (found := found[:count]):
            if parse := {frames.RELATION: parse_relation, frames.TRUNCATE: parse_truncate}.get(frame["kind"]):
                parse(data[frame["start"] : frame["end"]].tobytes())
        changes = decoder.decode(data, found[found["oid"] == 7], 0)
        changes.validate(full=True)
        return changes

    whole, chance = [b"w" + bytes(24) + body for body in bodies], random.Random(1)
    assert decode(whole)["op"].to_pylist() == [1, 3, 1, 3]
    for _ in range(rounds):
        messages, victim = list(whole), chance.randrange(len(whole))
        message, at = bytearray(messages[victim]), chance.randrange(25, len(messages[victim]))
        resized = chance.random() < 0.4
        if resized:
            message = chance.choice([message[:at], message + chance.randbytes(chance.randint(1, 9))])
        else:
            message[at] = chance.choice([0, 255, *b"tnuKON", chance.randrange(256)])
        messages[victim] = bytes(message)
        with contextlib.suppress(PipelineError, SchemaMismatchError):
            assert decode(messages) is None or not resized
