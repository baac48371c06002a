"""A `check()` that returns no event shows that the cascades came as changes, and not by loading a table again."""

import contextlib
import copy
import random
import shutil

import pyarrow as pa
import pymysql
import pytest

from tests.connectors.mysql.source.mirror import Mirror, make_source, run
from wakeline.connectors.core.address import Address
from wakeline.connectors.core.changes import Op
from wakeline.connectors.mysql.source import row_buffer, transactions

every_kind = pytest.mark.parametrize("kind", ["mysql", "mysql-stock", "mariadb"])
both = pytest.mark.parametrize("kind", ["mysql-stock", "mariadb"])

ALWAYS = "ON DELETE CASCADE ON UPDATE CASCADE"
SHOP = f"""
    CREATE TABLE shop (id int PRIMARY KEY, name text);
    CREATE TABLE cart (id int PRIMARY KEY, note text, shop int, FOREIGN KEY (shop) REFERENCES shop (id) {ALWAYS});
    CREATE TABLE item (cart int, n int, note text, PRIMARY KEY (cart, n),
        FOREIGN KEY (cart) REFERENCES cart (id) {ALWAYS});
    CREATE TABLE review (id int PRIMARY KEY, note text, cart int,
        FOREIGN KEY (cart) REFERENCES cart (id) ON DELETE SET NULL ON UPDATE SET NULL);
    INSERT INTO shop VALUES (1, 'a'), (2, 'b'), (3, 'c');
    INSERT INTO cart VALUES (1, 'c1', 1), (2, 'c2', 1), (3, 'c3', 2), (4, 'c4', NULL), (5, 'c5', 3);
    INSERT INTO item VALUES (1, 1, 'i1'), (1, 2, 'i2'), (2, 1, 'i3'), (3, 1, 'i4'), (4, 1, 'i5'), (5, 1, 'i6');
    INSERT INTO review VALUES (1, 'r1', 1), (2, 'r2', 3), (3, 'r3', NULL), (4, 'r4', 5)"""


@pytest.fixture
def follow(tmp_path):
    return lambda db, **settings: Mirror(db, cache=str(tmp_path / "cache"), **settings)


def changes_of(mirror, name):
    items = (item for batch in mirror.batches for table, item in batch.items if table.endswith(f".{name}"))
    return [change for item in items if isinstance(item, pa.Table) for change in item.to_pylist()]


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        ("mysql", "FULL"),
        ("mysql-stock", "FULL"),
        ("mysql-stock", "MINIMAL"),
        ("mariadb", "FULL"),
        ("mariadb", "MINIMAL"),
    ],
)
def test_each_action_arrives_through_a_chain(database, follow, kind, image):
    db = database(kind)
    db.sql(SHOP)
    with follow(db) as mirror:
        db.sql(
            f"SET binlog_row_image = {image}; DELETE FROM shop WHERE id = 1; UPDATE shop SET id = 20 WHERE id = 2;"
            "UPDATE cart SET id = 30 WHERE id = 3; UPDATE shop SET name = 'same key'"
        )
        assert mirror.check() == {}
        assert mirror.values("cart") == [("30", "c3", "20"), ("4", "c4", None), ("5", "c5", "3")]
        assert mirror.values("item") == [("30", "1", "i4"), ("4", "1", "i5"), ("5", "1", "i6")]
        assert [row[2] for row in mirror.values("review")] == [None, None, None, "5"]


def test_a_cascade_is_in_its_parents_transaction(database, follow):
    db = database("mysql")
    db.sql(SHOP)
    with follow(db) as mirror:
        db.sql("DELETE FROM shop WHERE id = 1")
        mirror.check()
        [parent], items = changes_of(mirror, "shop"), changes_of(mirror, "item")
        assert [(c["op"], c["position"], c["time"]) for c in items] == [
            (Op.DELETE, parent["position"], parent["time"])
        ] * 3


def test_a_sink_of_events_gets_whole_rows_for_updates(database, follow):
    db = database("mysql")
    db.sql(SHOP)
    with follow(db, before_images=True) as mirror:
        db.sql("UPDATE shop SET id = 20 WHERE id = 2")
        mirror.check()
        [change] = changes_of(mirror, "cart")
        assert (change["row"], change["absent"]) == ({"id": "3", "note": "c3", "shop": "20"}, None)


@both
def test_a_transaction_is_followed_in_its_order(database, follow, kind):
    db = database(kind)
    db.sql(SHOP)
    with follow(db) as mirror:
        db.sql(
            """BEGIN; INSERT INTO cart VALUES (6, 'goes', 1); UPDATE cart SET shop = 2 WHERE id = 2;
            REPLACE INTO shop VALUES (1, 'again'); INSERT INTO cart VALUES (1, 'stays', 1);
            SAVEPOINT s; DELETE FROM shop WHERE id = 3; ROLLBACK TO s; COMMIT;
            INSERT INTO shop VALUES (3, '') ON DUPLICATE KEY UPDATE id = 33;
            SET foreign_key_checks = 0; DELETE FROM shop WHERE id = 2; SET foreign_key_checks = 1;
            XA START 'x'; DELETE FROM cart WHERE id = 4; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'"""
        )
        assert mirror.check() == {}
        assert mirror.values("cart") == [("1", "stays", "1"), ("2", "c2", "2"), ("3", "c3", "2"), ("5", "c5", "33")]


@both
def test_cycles_and_keys_that_refer_to_their_own_table(database, follow, kind):
    db = database(kind)
    db.sql(
        """CREATE TABLE node (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES node (id) ON DELETE CASCADE);
        INSERT INTO node VALUES (1, NULL), (2, 1), (3, 2), (4, 2), (5, 5), (6, NULL), (7, 6), (8, 7), (9, NULL);
        CREATE TABLE a (id int PRIMARY KEY, b int);
        CREATE TABLE b (id int PRIMARY KEY, a int, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE);
        ALTER TABLE a ADD FOREIGN KEY (b) REFERENCES b (id) ON DELETE CASCADE;
        INSERT INTO a VALUES (1, NULL), (2, NULL), (3, NULL); INSERT INTO b VALUES (1, 1), (2, 2), (3, 3);
        UPDATE a SET b = 3 - id WHERE id < 3"""
    )
    with follow(db) as mirror:
        db.sql(
            "DELETE FROM node WHERE id IN (1, 5); DELETE FROM node WHERE id BETWEEN 6 AND 8; DELETE FROM a WHERE id = 1"
        )
        assert mirror.check() == {}
        assert (mirror.values("node"), mirror.values("a")) == ([("9", None)], [("3", None)])


@both
@pytest.mark.parametrize(("deleting", "left"), [("a", []), ("z", [("1", None)])])
def test_of_two_keys_on_one_column_the_first_by_name_acts(database, follow, kind, deleting, left):
    db, key = database(kind), "FOREIGN KEY (p) REFERENCES parent (id) ON DELETE"
    db.sql(
        f"""CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent VALUES (1);
        CREATE TABLE child (id int PRIMARY KEY, p int,
            CONSTRAINT m {key} SET NULL, CONSTRAINT {deleting} {key} CASCADE);
        INSERT INTO child VALUES (1, 1)"""
    )
    with follow(db) as mirror:
        db.sql("DELETE FROM parent")
        assert (mirror.check(), mirror.values("child")) == ({}, left)


@both
def test_parents_that_are_not_captured(database, follow, kind):
    db = database(kind)
    db.sql(SHOP)
    with follow(db, tables=(f"{db.name}.item",)) as mirror:
        db.sql("INSERT INTO cart VALUES (6, '', 1); INSERT INTO item VALUES (6, 1, ''); DELETE FROM shop WHERE id = 1")
        assert mirror.check() == {}
        assert [row[0] for row in mirror.values("item")] == ["3", "4", "5"]
        assert {table for batch in mirror.batches for table, _ in batch.items} == {f"{db.name}.item"}


def test_a_parent_that_cannot_be_read_is_refused_with_its_grant(database, follow):
    db = database("mysql")
    user = f"u_{db.name}"
    db.sql(
        f"{SHOP}; CREATE USER {user} IDENTIFIED BY 'p'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user};"
        f"GRANT SELECT ON cart TO {user}"
    )
    address = Address.parse(f"mysql://{user}:p@{db.address.host}:{db.address.port}/{db.name}")
    source = make_source(db, address=address)
    [finding] = [finding for finding in source.check() if finding.fatal]
    assert f"{db.name}.cart cascades from {db.name}.shop" in finding.problem
    with Mirror(db, address=address) as mirror:
        assert "cascades from" in mirror.errors[f"{db.name}.cart"]
    db.sql(";".join(finding.sql))
    assert not [finding for finding in source.check() if finding.fatal]
    source.close()


@pytest.mark.parametrize(
    ("kind", "collation", "gone"),
    [
        ("mysql", "utf8mb4_0900_ai_ci", 4),
        ("mysql", "utf8mb4_bin", 2),
        ("mysql", "latin1_swedish_ci", 5),
        ("mariadb", "utf8mb4_general_ci", 5),
        ("mariadb", "utf8mb4_uca1400_as_ci", 4),
        ("mariadb", "utf8mb4_nopad_bin", 1),
    ],
)
def test_text_is_matched_by_its_collation(database, follow, kind, collation, gone):
    db, text = database(kind), f"varchar(9) COLLATE {collation}"
    db.sql(
        f"""CREATE TABLE parent (code {text} PRIMARY KEY); INSERT INTO parent VALUES ('ae'), ('b');
        CREATE TABLE child (id int PRIMARY KEY, code {text}, FOREIGN KEY (code) REFERENCES parent (code) {ALWAYS});
        SET foreign_key_checks = 0; INSERT INTO child VALUES (1, 'ae'), (2, 'AE'), (3, 'b')"""
    )
    with follow(db) as mirror:
        db.sql("SET foreign_key_checks = 0; INSERT INTO child VALUES (4, 'aé'), (5, 'ae  '), (6, 'aE'), (7, 'B')")
        db.sql("DELETE FROM parent WHERE code = 'ae'; UPDATE parent SET code = 'B' WHERE code = 'b'")
        assert mirror.check() == {}
        assert len(mirror.values("child")) == 7 - gone


@both
def test_other_shapes_of_key(database, follow, kind):
    db = database(kind)
    db.sql(
        f"""CREATE TABLE parent (id int PRIMARY KEY, day date, tag binary(2), UNIQUE (day, tag));
        CREATE TABLE child (id int PRIMARY KEY, tag binary(2), day date, twice int AS (id * 2),
            FOREIGN KEY (day, tag) REFERENCES parent (day, tag) {ALWAYS});
        CREATE TABLE keyless (parent int, note text, FOREIGN KEY (parent) REFERENCES parent (id) {ALWAYS});
        INSERT INTO parent VALUES (1, '2020-01-01', 'a'), (2, '2020-01-01', 'b'), (3, NULL, 'c');
        INSERT INTO child (id, day, tag) SELECT id, day, tag FROM parent;
        INSERT INTO keyless VALUES (1, 'twin'), (1, 'twin'), (2, NULL), (2, NULL), (3, 'x')"""
    )
    with follow(db) as mirror:
        db.sql(
            "SET binlog_row_image = MINIMAL; UPDATE parent SET tag = 'z', id = 10 WHERE id = 1;"
            "DELETE FROM keyless WHERE parent = 2 LIMIT 1; DELETE FROM parent WHERE id IN (2, 3)"
        )
        assert mirror.check() == {}
        assert mirror.values("keyless") == [("10", "twin")] * 2
        assert len(mirror.values("child")) == 2


@both
@pytest.mark.parametrize(
    "ddl",
    [
        f"CREATE TABLE late (id int PRIMARY KEY, shop int, FOREIGN KEY (shop) REFERENCES shop (id) {ALWAYS});"
        "INSERT INTO late VALUES (1, 1), (2, 2), (3, 3)",
        f"ALTER TABLE review ADD FOREIGN KEY (id) REFERENCES cart (id) {ALWAYS}",
        "ALTER TABLE item DROP FOREIGN KEY item_ibfk_1",
        "ALTER TABLE cart ADD COLUMN first int FIRST",
        "ALTER TABLE cart RENAME COLUMN shop TO store",
        "RENAME TABLE cart TO basket",
        "TRUNCATE item; INSERT INTO item VALUES (1, 9, ''), (3, 9, '')",
        "ALTER TABLE item DROP FOREIGN KEY item_ibfk_1; DELETE FROM cart WHERE id = 4; SET foreign_key_checks = 0;"
        f"ALTER TABLE item ADD FOREIGN KEY (cart) REFERENCES cart (id) {ALWAYS}; SET foreign_key_checks = 1",
    ],
    ids=["table", "key", "dropped", "column", "renamed column", "renamed table", "truncate", "dropped and added"],
)
def test_ddl_is_followed_at_once_and_from_behind(database, follow, kind, ddl):
    db = database(kind)
    db.sql(SHOP)
    with follow(db) as mirror:
        mirror.stop()
        db.sql("DELETE FROM shop WHERE id = 3; INSERT INTO shop VALUES (3, ''); INSERT INTO cart VALUES (5, '', 3)")
        db.sql(f"{ddl}; DELETE FROM shop WHERE id = 1")
        mirror.resume()
        mirror.check()
        db.sql("DELETE FROM shop WHERE id = 2")
        assert mirror.check() == {}


@pytest.mark.parametrize(
    "writes",
    [
        "ALTER TABLE shop ADD extra int;"
        f"ALTER TABLE late ADD FOREIGN KEY (id) REFERENCES shop (id) {ALWAYS}; DELETE FROM shop WHERE id = 1",
        "ALTER TABLE item DROP FOREIGN KEY item_ibfk_1; DELETE FROM cart WHERE id = 4; SET foreign_key_checks = 0;"
        f"ALTER TABLE item ADD FOREIGN KEY (cart) REFERENCES cart (id) {ALWAYS}",
        "ALTER TABLE late ADD extra int; DELETE FROM shop WHERE id = 1; SET foreign_key_checks = 0; DROP TABLE shop",
    ],
    ids=["a key after other DDL", "a key that goes and comes back", "a parent that is gone"],
)
def test_the_catalog_may_be_ahead_of_the_log(database, follow, writes):
    db = database("mysql-stock")
    db.sql(f"{SHOP}; CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1), (2)")
    with follow(db) as mirror:
        db.sql(writes)
        mirror.check()


def test_the_index_is_filled_while_the_log_is_not_read(database, follow):
    db = database("mysql")
    db.sql(SHOP)
    mirror = follow(db)
    mirror.resume()
    mirror.log.keep_alive()
    db.sql("SET lock_wait_timeout = 5; ALTER TABLE cart ADD extra int")
    mirror.check()
    mirror.stop()


def test_an_added_column_reloads_nothing(database, follow):
    db = database("mysql-stock")
    db.sql(SHOP)
    with follow(db) as mirror:
        mirror.stop()
        db.sql("DELETE FROM shop WHERE id = 3; ALTER TABLE cart ADD extra int FIRST; DELETE FROM shop WHERE id = 1")
        mirror.resume()
        assert mirror.check() == {"cart": ["Altered"]}


def test_a_restart_takes_the_index_back_to_its_cursor(database, follow):
    db = database("mysql")
    db.sql(SHOP)
    with follow(db) as mirror:
        db.sql("UPDATE cart SET shop = 2 WHERE id = 1")
        mirror.check()
        mirror.log.release(mirror.cursor)
        checkpoint = copy.deepcopy((mirror.cursor, mirror.rows))
        db.sql("DELETE FROM shop WHERE id = 2; INSERT INTO cart VALUES (1, 'new', 3); UPDATE shop SET id = id + 10")
        mirror.check()
        mirror.cursor, mirror.rows = checkpoint
        mirror.resume()
        assert mirror.check() == {}


@pytest.mark.parametrize("fate", ["removed", "damaged"])
def test_a_lost_index_reloads_only_what_a_cascade_may_have_changed(database, follow, tmp_path, fate):
    db = database("mysql")
    db.sql(SHOP)
    with follow(db) as mirror:
        for writes, events in (
            ("INSERT INTO item VALUES (3, 2, ''); UPDATE shop SET name = 'x'", {}),
            ("DELETE FROM cart WHERE id = 1", {"item": ["Captured"], "review": ["Captured"]}),
        ):
            mirror.stop()
            if fate == "removed":
                shutil.rmtree(tmp_path / "cache")
            for file in tmp_path.glob("cache/*"):
                file.write_bytes(b"no database" * 1000)
            db.sql(writes)
            mirror.resume()
            assert mirror.check() == events
        db.sql("DELETE FROM shop")
        assert mirror.check() == {}


def test_a_large_cascade_comes_in_pieces(database, follow, monkeypatch):
    monkeypatch.setattr(row_buffer, "CASCADED_ROWS", 50)
    db = database("mysql")
    db.sql(f"{SHOP}; INSERT INTO item VALUES {', '.join(f'(1, {n}, NULL)' for n in range(3, 300))}")
    with follow(db) as mirror:
        db.sql(
            "BEGIN; INSERT INTO item VALUES (1, 300, ''); DELETE FROM shop WHERE id = 1;"
            "INSERT INTO cart VALUES (1, '', 2); INSERT INTO item VALUES (1, 299, 'again'); COMMIT"
        )
        assert mirror.check() == {}
        sizes = [len(item) for batch in mirror.batches for _, item in batch.items if isinstance(item, pa.Table)]
        assert max(sizes) <= 51


@pytest.mark.parametrize("options", [(), ("--innodb-native-foreign-keys=ON",)], ids=["logged", "native"])
def test_a_server_that_logs_cascades_gives_each_once(database, follow, tmp_path, options):
    db = database("mysql@9", private=True, options=options)
    db.sql(SHOP)
    with follow(db) as mirror:
        db.sql("DELETE FROM shop WHERE id = 1; UPDATE cart SET id = 30 WHERE id = 3")
        assert mirror.check() == {}
        assert [change["op"] for change in changes_of(mirror, "item")] == [Op.DELETE] * 4 + [Op.INSERT]
    assert (tmp_path / "cache").exists() == bool(options)


def random_write(chance):
    a, b, table = chance.randrange(8), chance.randrange(8), chance.choice(["shop", "cart", "cart", "review"])
    return chance.choice(
        [
            f"{chance.choice(['INSERT', 'INSERT', 'REPLACE'])} INTO shop VALUES ({a}, 's{b}')",
            *[f"{verb} INTO cart VALUES ({a}, 'c{b}', {b})" for verb in ("INSERT", "INSERT", "REPLACE")],
            *[f"REPLACE INTO item VALUES ({a}, {b % 3}, 'i{b}')", f"REPLACE INTO review VALUES ({a}, 'r', {b})"] * 2,
            f"UPDATE cart SET shop = {b} WHERE id = {a}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"DELETE FROM {table} WHERE id = {a}",
            chance.choice(["BEGIN", "COMMIT", "ROLLBACK", *[f"SET foreign_key_checks = {int(a > 0)}"] * 2]),
        ]
    )


@every_kind
def test_random_writes_and_restarts(database, follow, monkeypatch, kind):
    monkeypatch.setattr(row_buffer, "CASCADED_ROWS", 7)
    monkeypatch.setattr(transactions, "BATCH_BYTES", 1000)
    db, chance = database(kind), random.Random(kind)
    db.sql(SHOP)
    with follow(db) as mirror, db.connect() as connection:
        for _ in range(8):
            checkpoint = copy.deepcopy((mirror.cursor, mirror.rows))
            for _ in range(120):
                with contextlib.suppress(pymysql.IntegrityError, pymysql.OperationalError):  # a key refuses it
                    run(connection, random_write(chance))
            run(connection, "COMMIT")
            assert mirror.check() == {}
            if chance.random() < 0.4:
                mirror.cursor, mirror.rows = checkpoint
                mirror.resume()
                assert mirror.check() == {}
            mirror.log.release(mirror.cursor)
