"""What is particular to writing to MySQL and MariaDB: DDL outside transactions, locks, and tables made beforehand."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pytest
from msgspec import structs

from tests.databases import eventually
from wakeline.connectors.address import Address
from wakeline.connectors.changes import Op, as_changes, make_rows
from wakeline.connectors.errors import FencedError, RowError, SetupError, TableError, TransientError
from wakeline.connectors.mysql.connection import connect
from wakeline.connectors.mysql.sink import MySQLSink
from wakeline.connectors.mysql.values.columns import describe
from wakeline.connectors.positions import Cursor
from wakeline.connectors.schema import Alteration, Column, Kind, Table
from wakeline.connectors.sink import Load, SinkSettings

CURSOR = Cursor(b"", "")


def number(name, **more):
    return Column(name, Kind.INTEGER, "integer", length=32, **more)


def text(name, length=None, **more):
    return Column(name, Kind.TEXT, "text", length=length, **more)


def postgres_table(*columns, key=("id",), name="t"):
    return Table("public", name, "postgresql", columns, key)


PAIRS = postgres_table(number("id"), number("v"))


class Crash(Exception):
    pass


class Mirror:
    """A database, and an open sink on it."""

    def __init__(self, database, cleanup):
        self.database, self.sql, self._cleanup = database, database.sql, cleanup
        self.sink = self.start(1)

    def build(self, generation=1, **settings):
        sink = MySQLSink(replace(SinkSettings(self.database.address, "p", generation), **settings))
        self._cleanup.callback(sink.close)
        return sink

    def start(self, generation, **settings):
        self.sink = self.build(generation, **settings)
        self.sink.open()
        return self.sink

    def begin(self, table, name="one", replace=False, merge=False):
        load = Load(table, name, merge)
        with self.sink.transaction() as transaction:
            transaction.begin_load(load, replace)
            transaction.save(table, b"loading")
        return load

    def end(self, load):
        with self.sink.transaction() as transaction:
            transaction.end_load(load)
            transaction.save(load.table, b"streaming")

    def stage(self, load, split, rows):
        return self.sink.stage(load, split, [rows_of(load.table, rows)], b"report", CURSOR)

    def load(self, table, rows=(), **how):
        load = self.begin(table, **how)
        self.stage(load, "all", rows)
        self.end(load)

    def apply(self, table, *changes):
        with self.sink.transaction() as transaction:
            transaction.apply(table, self.sink.prepare(table, pa.concat_tables(changes)))
            transaction.save(table, b"later")

    def alter(self, alteration, crash=False):
        with contextlib.suppress(Crash), self.sink.transaction() as transaction:
            transaction.alter(alteration)
            if crash:
                raise Crash
            transaction.save(alteration.new, b"altered")

    def rows(self, columns="*"):
        return self.sql(f"SELECT {columns} FROM t ORDER BY 1")

    def read(self, table):
        rows = (tuple(row.values()) for batch in self.sink.read(table, table.names) for row in batch.to_pylist())
        return sorted(rows, key=repr)

    def ddl(self):
        return self.sql("SHOW CREATE TABLE t")[0][1]


def rows_of(table, rows):
    return make_rows(table, [[value if value is None else str(value) for value in row] for row in rows])


def change(table, op, *rows, absent=None):
    changes = as_changes(table, rows_of(table, rows), op)
    return changes.set_column(6, "absent", pa.array([absent] * len(rows), pa.string()))


def described(database):
    listed = database.sql(
        "SELECT column_name, IF(column_name = 'j', 'json', column_type), is_nullable = 'YES', character_set_name, "
        "collation_name FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = 't' "
        "ORDER BY ordinal_position"
    )
    columns = [describe(*column) for column in listed]
    return Table(database.name, "t", database.server.scheme, tuple(columns), ("id",))


@pytest.fixture(params=["mysql", "mariadb"])
def mirror(request, database):
    created = database(request.param)
    with contextlib.ExitStack() as cleanup:
        yield Mirror(created, cleanup)


# Values


def test_postgresql_values_come_back_as_they_went_in(mirror):
    cases = [
        (Column("flag", Kind.BOOLEAN, "boolean"), "t", "f"),
        (Column("big", Kind.INTEGER, "bigint", length=64), "-9223372036854775808", "0"),
        (Column("free", Kind.DECIMAL, "numeric"), "0." + "0" * 39 + "1", "NaN"),
        (Column("wide", Kind.DECIMAL, "numeric(50,2)", precision=50, scale=2), "1" * 48 + ".01", "-0.50"),
        (Column("coarse", Kind.DECIMAL, "numeric(5,-2)", precision=5, scale=-2), "9999900", "-100"),
        (Column("day", Kind.DATE, "date"), "0001-01-01", "9999-12-31"),
        (Column("at", Kind.INSTANT, "timestamptz"), "1969-12-31 23:59:59.999999+00", "2100-01-01 00:00:00.000001+00"),
        (Column("clock", Kind.TIME, "time", scale=0), "24:00:00", "00:00:00"),
        (Column("raw", Kind.BYTES, "bytea"), "\\x005c27ff", "\\x"),
        (Column("bits", Kind.BITS, "bit(10)", length=10), "0000000101", "1000000001"),
        (Column("doc", Kind.JSON, "json"), '{"a": 1,  "a": 1e400}', "null"),
        (Column("list", Kind.ARRAY, "text[]"), '{"a\\\\b",NULL}', "{}"),
        (text("it's 100%s `so`"), "\\' ),( 😀\n", "NULL"),
    ]
    table = postgres_table(number("id"), *(case[0] for case in cases))
    rows = [(str(at), *(case[at] for case in cases)) for at in (1, 2)] + [("3", *[None] * len(cases))]
    mirror.load(table, rows[:1])
    mirror.apply(table, change(table, Op.INSERT, *rows[1:]))
    assert mirror.read(table) == rows


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (Column("v", Kind.DOUBLE, "float8"), "NaN"),
        (Column("v", Kind.DECIMAL, "numeric(9,2)", precision=9, scale=2), "NaN"),
        (Column("v", Kind.DATE, "date"), "15000-01-01"),
        (Column("v", Kind.INSTANT, "timestamptz"), "0044-03-15 12:00:00+00 BC"),
        (number("v"), "1),(2,3"),
        (text("v", 2), "ab  "),
    ],
)
def test_a_value_that_mysql_cannot_hold_is_refused(mirror, column, value):
    table = postgres_table(number("id"), column)
    mirror.load(table)
    assert "public.t" in mirror.sink.objection(table, rows_of(table, [(1, value)]))
    with pytest.raises(RowError):
        mirror.apply(table, change(table, Op.INSERT, (1, value)))
    assert mirror.rows() == []


@pytest.mark.parametrize("made", [None, "CREATE TABLE t (id text COLLATE utf8mb4_bin, v int, UNIQUE (id(5)))"])
def test_text_keys_never_merge(mirror, made):
    table = postgres_table(text("id"), number("v"))
    if made:
        mirror.sql(made)
    mirror.load(table, [("a", 1), ("A", 2), ("á", 3), ("long one", 4)])
    mirror.apply(table, change(table, Op.UPDATE, ("A", 9)), change(table, Op.DELETE, ("a ", None), ("á", None)))
    for key in ("a ", "long two"):
        with pytest.raises(RowError) if made else contextlib.nullcontext():
            mirror.apply(table, change(table, Op.INSERT, (key, 0)))
    assert [row for row in mirror.read(table) if row[1] != "0"] == [("A", "9"), ("a", "1"), ("long one", "4")]
    assert mirror.sink.objection(table, rows_of(table, [("a" * 70_000, 0)]))


def test_wide_rows_and_long_keys_fit_the_limits_of_innodb(mirror):
    columns = [text(f"s{at}", 50) for at in range(120)] + [text(f"l{at}", 4000) for at in range(20)]
    table = postgres_table(text("id"), Column("k", Kind.BYTES, "bytea"), text("j", 900), *columns, key=("id", "k", "j"))
    row = ("é" * 200, "\\x00", "😀" * 900, *("😀" * column.length for column in columns))
    assert mirror.sink.check([table]) == []
    mirror.load(table, [row])
    assert mirror.read(table) == [row]


def test_a_row_longer_than_a_packet_is_sent_in_pieces(mirror):
    table = postgres_table(number("id"), Column("b", Kind.BYTES, "bytea"), text("s"))
    row = ("1", "\\x" + "00ff" * 400_000, "é'\\" * 200_000)
    mirror.sql("SET GLOBAL max_allowed_packet = 1048576")
    try:
        mirror.start(2)
        mirror.load(table, [row])
    finally:
        mirror.sql("SET GLOBAL max_allowed_packet = DEFAULT")
    assert mirror.read(table) == [row]
    assert "max_allowed_packet" in mirror.sink.objection(table, rows_of(table, [(2, None, "x" * 2_000_000)]))


ODD_COLUMNS = """
    id int PRIMARY KEY, day date, at timestamp(3) NULL, y year, f float, d double, z int(6) unsigned zerofill, b bit(9),
    e enum('é','it''s','1') COLLATE latin1_bin NOT NULL, s set('a','b') COLLATE ascii_bin, g point, t time(1),
    c char(3) COLLATE latin1_swedish_ci, raw binary(3), j json"""
ODD_ROWS = """
    SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00';
    INSERT INTO t VALUES
    (1, '2024-02-31', 0, 0, 1234567, 5e-324, 42, 257, 'none', '', POINT(1, 2), '-838:59:59', 'é', x'01', '[1]'),
    (2, 0, '2024-01-02 03:04:05.6', 2000, 3.402823e38, 0.1, 0, 0, '1', 'a,b', NULL, NULL, '', '', '{"a": "b"}')"""


@pytest.mark.parametrize("kind", ["mysql", "mariadb"])
def test_the_types_and_odd_values_of_either_engine_are_kept(mirror, database, kind):
    source = database(kind)
    source.sql(f"CREATE TABLE t ({ODD_COLUMNS}); {ODD_ROWS}")
    table = described(source)
    with contextlib.closing(MySQLSink(SinkSettings(source.address, "reader"))) as reader:
        (rows,) = (as_changes(table, batch, Op.UPDATE) for batch in reader.read(table, table.names))
    shown = "id, CONCAT(day), UNIX_TIMESTAMP(at), y + 0, f * 1e0, d, z, b, e + 0, s, g, t, HEX(c), raw, j"
    mirror.load(table)
    for step in ("DO 0", "UPDATE t SET e = 1", "UPDATE t SET e = 1; CREATE UNIQUE INDEX u ON t (z)"):
        mirror.sql(step)
        mirror.apply(table, rows)
        assert mirror.rows(shown) == source.sql(f"SELECT {shown} FROM t ORDER BY 1")
    if kind == mirror.database.server.scheme:
        assert described(mirror.database).columns == table.columns


def test_what_the_other_engine_lacks_is_mapped(mirror):
    to_mysql = mirror.database.server.scheme == "mysql"
    collation = "utf8mb4_uca1400_as_ci" if to_mysql else "utf8mb4_0900_as_ci"
    key = Column("id", Kind.TEXT, "varchar(4)", length=4, charset="utf8mb4", collation=collation)
    own = Column("own", Kind.UUID, "uuid") if to_mysql else Column("own", Kind.VECTOR, "vector(1)")
    value = "123e4567-e89b-12d3-a456-426614174000" if to_mysql else "\\x0000803f"
    table = Table("s", "t", "mariadb" if to_mysql else "mysql", (key, own), ("id",))
    rows = [("a ", value), ("a", value), ("á", None)]
    mirror.load(table, rows)
    assert mirror.read(table) == rows


def test_decimals_inside_json_keep_their_digits(mirror):
    table = Table("s", "t", "mysql", (Column("id", Kind.INTEGER, "int"), Column("j", Kind.JSON, "json")), ("id",))
    rows = [("1", '{"a\\"": [1.50, -12345678901234567890.123456789], "b\'": 0.30000000000000004}'), ("2", "2.00")]
    mirror.load(table, rows)
    assert mirror.read(table) == rows


def test_copies_without_a_key_are_compared_byte_for_byte(mirror):
    name = Column("s", Kind.TEXT, "varchar(8)", charset="utf8mb4", collation="utf8mb4_general_ci")
    columns = (name, Column("f", Kind.FLOAT, "float"), Column("j", Kind.JSON, "json"), Column("n", Kind.INTEGER, "int"))
    table, blank = Table("s", "t", "mysql", columns), (None,) * 4
    kept = [
        (s, f, '{"k": 1}', "1") for s, f in [("x", "1234567"), ("X", "1234567"), ("x ", "1234567"), ("x", "1234568")]
    ]
    mirror.load(table, [*kept, kept[0], kept[0], blank, blank])
    mirror.apply(table, change(table, Op.DELETE, kept[0], kept[0], blank))
    assert mirror.read(table) == sorted([*kept, blank], key=repr)


# Tables that the user made or changed


def test_rows_swap_unique_values_and_keep_the_users_columns(mirror):
    table = postgres_table(number("id"), number("v"), text("body"))
    mirror.load(table, [(1, 1, "one"), (2, 2, "two"), (3, 3, "three")])
    mirror.sql("ALTER TABLE t ADD UNIQUE (v), ADD note int, ADD twice int AS (v * 2); UPDATE t SET note = id")
    patch = change(table, Op.UPDATE, (2, 1, None), absent="001")
    mirror.apply(
        table, change(table, Op.UPDATE, (1, 2, "new"), (3, 4, "c")), patch, change(table, Op.INSERT, (4, 3, "d"))
    )
    after = [(1, 2, "new", 1, 4), (2, 1, "two", 2, 2), (3, 4, "c", 3, 8), (4, 3, "d", None, 6)]
    assert mirror.rows() == after
    with pytest.raises(RowError, match="Duplicate"):
        mirror.apply(table, change(table, Op.INSERT, (5, 1, "a thief")))
    assert mirror.rows() == after


def test_a_unique_value_may_be_in_two_splits_until_the_load_ends(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, v int, UNIQUE KEY `the user's` (v) COMMENT 'a, b')")
    made = mirror.ddl()
    mirror.begin(PAIRS, "abandoned")
    load = mirror.begin(PAIRS, replace=True)
    mirror.stage(load, "a", [(1, 5)])
    mirror.stage(load, "b", [(2, 5)])
    with pytest.raises(TableError, match="unique index"):
        mirror.end(load)
    mirror.apply(PAIRS, change(PAIRS, Op.UPDATE, (1, 6)))
    mirror.end(load)
    assert (mirror.rows(), mirror.ddl()) == ([(1, 6), (2, 5)], made)


@pytest.mark.parametrize(
    ("column", "made", "good", "bad"),
    [
        (Column("v", Kind.DATETIME, "timestamp"), "datetime", "2024-01-02 03:04:05", "2024-01-02 03:04:05.5"),
        (Column("v", Kind.DECIMAL, "numeric"), "decimal(5,1)", "1.5", "1.25"),
        (Column("v", Kind.DECIMAL, "numeric(5,1)", precision=5, scale=1), "int", "2", "1.5"),
        (text("v"), "char(4)", "a", "a "),
        (text("v"), "text CHARSET latin1", "é", "中"),
        (Column("v", Kind.BYTES, "bytea"), "binary(2)", "\\x0100", "\\x01"),
    ],
)
def test_a_narrower_column_takes_only_what_it_keeps(mirror, column, made, good, bad):
    table = postgres_table(number("id"), column)
    mirror.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {made})")
    mirror.load(table, [(1, good)])
    with pytest.raises(RowError):
        mirror.apply(table, change(table, Op.UPDATE, (1, bad)))
    assert mirror.read(table) == [("1", good)]


@pytest.mark.parametrize(
    "made",
    [
        "(id int PRIMARY KEY)",
        "(id int, v int)",
        "(id int PRIMARY KEY, v float)",
        "(id int PRIMARY KEY, v int, own int NOT NULL)",
        "(id int PRIMARY KEY, v int) ENGINE=MyISAM",
    ],
)
def test_a_table_that_does_not_fit_is_refused_unless_it_may_be_replaced(mirror, made):
    mirror.sql(f"CREATE TABLE t {made}")
    with pytest.raises(TableError, match="does not fit"):
        mirror.begin(PAIRS)
    mirror.load(PAIRS, [(1, 16777217)], replace=True)
    assert mirror.rows() == [(1, 16777217)]


def test_a_new_load_follows_the_source_and_keeps_what_the_user_added(mirror):
    mirror.load(postgres_table(number("id"), number("v"), number("gone")), [(1, 1, 1)])
    mirror.sql("ALTER TABLE t ADD note int DEFAULT 7, ADD KEY mine (v)")
    table = postgres_table(number("id"), text("v", 9), number("k"), key=("id", "k"))
    mirror.load(table, [(1, "a", 1), (1, "b", 2)], name="two", replace=True)
    assert sorted(mirror.rows()) == [(1, "a", 1, 7), (1, "b", 2, 7)] and "`mine`" in mirror.ddl()


def test_foreign_keys_are_checked_only_if_asked_and_triggers_are_reported(mirror):
    mirror.sql(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE seen (id int);"
        "CREATE TABLE t (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES parent (id));"
        "CREATE TRIGGER watch BEFORE INSERT ON t FOR EACH ROW INSERT INTO seen VALUES (NEW.id)"
    )
    (warning,) = mirror.sink.check([PAIRS])
    assert "watch" in warning.problem and not warning.fatal
    mirror.load(PAIRS, [(1, 1)])
    mirror.start(2, fire_triggers=True)
    with pytest.raises(RowError, match="foreign key"):
        mirror.apply(PAIRS, change(PAIRS, Op.INSERT, (2, 2)))
    mirror.apply(PAIRS, change(PAIRS, Op.UPDATE, (1, None)))
    assert (mirror.rows(), mirror.sql("SELECT * FROM seen")) == ([(1, None)], [(1,)])


# Names and set-up


def test_names_that_mysql_would_confuse_are_refused(mirror):
    twin, cased = structs.replace(PAIRS, schema="other"), postgres_table(number("id"), number("ID"), name="u")
    assert [finding.fatal for finding in mirror.sink.check([PAIRS, twin, cased])] == [True, True]
    mirror.load(PAIRS, [(1, 1)])
    for table in (twin, cased):
        with pytest.raises(TableError, match=table.id):
            mirror.begin(table, replace=True)
    assert mirror.rows() == [(1, 1)]


def test_the_privileges_that_check_names_are_enough(mirror):
    user, server = mirror.database.name, mirror.database.server
    mirror.sql(f"CREATE USER {user} IDENTIFIED BY 'päss word'")
    address = replace(mirror.database.address, user=user, password="päss word")
    (finding,) = mirror.build(address=address).check([PAIRS])
    server.sql(finding.sql[0])
    assert mirror.start(1, address=address, pipeline="weak").check([PAIRS]) == []
    mirror.load(PAIRS, [(1, 1), (2, 2)])
    mirror.start(2, address=address, pipeline="weak")
    mirror.apply(PAIRS, change(PAIRS, Op.DELETE, (1, None)))
    mirror.alter(Alteration(PAIRS, postgres_table(number("id")), {"id": "id"}))
    mirror.sink.drop()
    assert mirror.rows() == [(2,)]


def test_connection_faults_are_explained(mirror):
    url = mirror.database.url
    for address in (
        replace(mirror.database.address, password="not the password"),
        Address.parse(f"{url}_missing"),
        Address.parse(f"{url}?sslmod=required"),
        Address.parse(f"{url}?ssl-mode=VERIFY_IDENTITY"),
    ):
        with pytest.raises(SetupError) as refusal:
            connect(address)
        assert address.password not in str(refusal.value)


# Crashes and locks


def test_columns_swap_names_once_across_a_crash_and_again_when_asked(mirror):
    table = postgres_table(number("id"), number("a"), number("b"))
    swap = Alteration(table, table, {"id": "id", "a": "b", "b": "a"})
    mirror.load(table, [(1, 10, 20)])
    mirror.sql("ALTER TABLE t COMMENT 'mine'")
    mirror.alter(swap, crash=True)
    mirror.start(2)
    mirror.alter(swap)
    assert mirror.rows() == [(1, 20, 10)]
    mirror.alter(swap)
    assert mirror.rows() == [(1, 10, 20)]
    mirror.sink.drop()
    assert mirror.ddl().endswith("COMMENT='mine'") and mirror.sql("SHOW TABLES") == [("t",)]


def test_an_alteration_fills_widens_and_reorders_and_leaves_no_default_of_its_own(mirror):
    old = postgres_table(number("id"), text("s", 2), number("gone"))
    new = postgres_table(text("wide", 9), number("id"), number("n", nullable=False), text("long", nullable=False))
    mirror.load(old, [(1, "ab", 0)])
    mirror.sql("ALTER TABLE t ALTER s SET DEFAULT 'me'")
    alteration = Alteration(old, new, {"id": "id", "wide": "s"}, {"n": "5", "long": "it's \\ é"})
    mirror.alter(alteration, crash=True)
    mirror.alter(alteration)
    mirror.apply(new, change(new, Op.INSERT, ("nine long", 2, 0, "")))
    assert mirror.rows() == [("ab", 1, 5, "it's \\ é"), ("nine long", 2, 0, "")]
    assert "DEFAULT 'me'" in mirror.ddl() and "`n` int" in mirror.ddl() and "5" not in mirror.ddl().split("`n`")[1][:30]


def test_ddl_that_waits_for_a_lock_does_not_outlive_a_later_start(mirror):
    mirror.load(PAIRS, [(1, 1)])
    waiting = "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'ALTER%'"
    with ThreadPoolExecutor() as pool, contextlib.closing(mirror.database.connect()) as reader:
        reader.query("BEGIN")
        reader.query("SELECT * FROM t")
        altering = pool.submit(mirror.alter, Alteration(PAIRS, postgres_table(number("id")), {"id": "id"}))
        eventually(lambda: mirror.sql(waiting))
        mirror.start(2)
    assert isinstance(altering.exception(), FencedError | TransientError)
    assert mirror.rows() == [(1, 1)]


def test_a_split_that_hangs_holds_up_neither_others_nor_the_next_load(mirror):
    load, peer = mirror.begin(PAIRS), mirror.build()

    def rows():
        yield rows_of(PAIRS, [(1, 1)])
        peer_of_both = mirror.build()
        peer_of_both.open()
        assert peer_of_both.stage(load, "b", [rows_of(PAIRS, [(2, 2)])], b"", CURSOR).rows == 1
        mirror.apply(PAIRS, change(PAIRS, Op.INSERT, (3, 3)), change(PAIRS, Op.DELETE, (0, None)))
        assert mirror.rows() == [(2, 2), (3, 3)]
        mirror.begin(PAIRS, "two", replace=True)

    with pytest.raises(TransientError):
        peer.stage(load, "a", rows(), b"", CURSOR)
    assert mirror.rows() == []


def test_a_deadlock_is_transient(mirror):
    mirror.load(PAIRS, [(key, 0) for key in range(500)])
    with ThreadPoolExecutor() as pool, contextlib.closing(mirror.database.connect()) as heavier:
        heavier.query("BEGIN")
        heavier.query("UPDATE t SET v = 7 WHERE id > 100")
        with pytest.raises(TransientError, match="Deadlock"), mirror.sink.transaction() as transaction:
            transaction.apply(PAIRS, mirror.sink.prepare(PAIRS, change(PAIRS, Op.UPDATE, (1, 1))))
            pool.submit(heavier.query, "UPDATE t SET v = 7 WHERE id = 1")
            transaction.apply(PAIRS, mirror.sink.prepare(PAIRS, change(PAIRS, Op.UPDATE, (400, 1))))
        pool.shutdown()
    mirror.apply(PAIRS, change(PAIRS, Op.UPDATE, (1, 1)))
    assert mirror.sql("SELECT id, v FROM t WHERE v") == [(1, 1)]


def test_a_batch_reads_no_more_rows_than_it_changes(mirror):
    table = postgres_table(number("id"), text("k"), number("v"), number("w"), key=("id", "k"))
    mirror.load(table, [(key, "k", key, 0) for key in range(5000)])
    mirror.sql("CREATE UNIQUE INDEX u ON t (v)")

    def rows_read():
        return sum(int(count) for _, count in mirror.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%next'"))

    mirror.apply(table, change(table, Op.DELETE, (0, "k", 0, 0)))
    before = rows_read()
    swap = change(table, Op.UPDATE, (1, "k", 2, 0), (2, "k", 1, 0))
    patch = change(table, Op.UPDATE, (4, "k", None, 1), absent="0010")
    mirror.apply(table, swap, patch, change(table, Op.DELETE, (3, "k", None, None)))
    assert rows_read() - before < 2500
    assert mirror.rows("id, v, w")[:3] == [(1, 2, 0), (2, 1, 0), (4, 4, 1)]
