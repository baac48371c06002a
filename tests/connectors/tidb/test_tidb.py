"""On the simulated cluster, or on the server whose tidb:// URL, with its `feed`, is in WAKELINE_TEST_TIDB."""

import contextlib
import dataclasses
import json
import os
import types
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.connectors.cockroachdb.test_feeds import followed, notes, seeds
from tests.distributed.real import RealTiDB
from tests.distributed.tidb import SimulatedTiDB
from tests.distributed.witness import Witness, simulate
from wakeline.connectors.core import transport
from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import SetupError, TableError
from wakeline.connectors.core.ownership import Location
from wakeline.connectors.core.positions import KeyRange, Point
from wakeline.connectors.core.registry import make_source
from wakeline.connectors.core.source import Altered, Captured, SourceSettings, Truncated
from wakeline.connectors.formats.decoding.events import FeedRecord
from wakeline.connectors.formats.decoding.options import Options
from wakeline.connectors.mysql.connection import connect
from wakeline.connectors.mysql.instance import server_of
from wakeline.connectors.tidb.values import changes_of
from wakeline.connectors.toolkit.message_source import batches
from wakeline.connectors.toolkit.message_source.decoding import MessageDecoder
from wakeline.testing.following import Follower, rows_of

REAL = os.environ.get("WAKELINE_TEST_TIDB")


@contextlib.contextmanager
def cluster(seed=0, may_be_real=True, **outlet):
    is_real = REAL and may_be_real
    with contextlib.closing(RealTiDB(REAL) if is_real else SimulatedTiDB(seed)) as database:
        if not is_real:
            database.start_job(**outlet)
        database.create("t")
        database.create("u")
        database.flow()
        yield database


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("outlet", ["canal-json", "ticdc-open", "folder", "across-nodes"])
def test_the_log_gives_the_state_at_every_resolved_time(seed, outlet, kafka, tmp_path):
    place = {"kafka": kafka, "format": outlet}
    if outlet in ("folder", "across-nodes"):
        place = {"folder": tmp_path / "feed", "across_nodes": outlet == "across-nodes"}
    seed = seed * 10 + len(outlet) + outlet.count("o")
    with cluster(seed, **place) as database:
        witness = simulate(database, seed, 50)
    assert witness.comparisons > 5 and witness.changes


@pytest.mark.soak
@pytest.mark.parametrize(("seed", "format"), [(1, "canal-json"), (2, "ticdc-open")])
def test_so_does_it_with_several_readers(seed, format, kafka):
    with cluster(seed, may_be_real=False, kafka=kafka, format=format, readers=2) as database:
        witness = simulate(database, seed, 50)
    assert witness.comparisons > 5 and witness.changes


def test_ddl_stands_between_its_rows_and_needs_no_old_catalog(tmp_path):
    with cluster(may_be_real=False, folder=tmp_path / "feed") as database, followed(database) as witness:
        witness.stop()
        witness.events, witness.changes = [], []
        database.commit(notes("t", 1) + notes("u", 1))
        database.add_column("t", "added", default=5)
        database.commit([("t", 2, {"added": 6, "mood": "7"})])
        database.truncate("u")
        database.collect_garbage()
        witness.start()
    assert [type(event) for _, event in witness.events] == [Altered, Truncated] and len(witness.changes) == 3
    assert (witness.rows("t"), witness.rows("u")) == ([("1", "x", None, "5"), ("2", None, "7", "6")], [])


def test_ddl_that_the_changefeed_hides_is_found_by_the_rows(tmp_path):
    with cluster(may_be_real=False, folder=tmp_path / "feed") as database, followed(database) as witness:
        database.job.send_statement = lambda version, sql: None
        database.add_column("t", "hidden", default=5)
        database.commit(notes("t", 1))
        database.rows, witness.events = None, []
        witness.copies["shop.t"].rows = witness.copies["shop.u"].rows = None
        witness.catch_up()
    assert [type(event) for _, event in witness.events] == [Captured] and witness.rows() == [("1", "x", None, "5")]


@contextlib.contextmanager
def cluster_with(column_type, zone="UTC", **outlet):
    """Its table `t` has a column `v`. Yields it with a follower that has loaded the table."""
    with contextlib.closing(SimulatedTiDB()) as database:
        database.zone = ZoneInfo(zone)
        database.start_job(**outlet)
        database.create("t")
        database.add_column("t", "v", type=column_type)
        database.flow()
        with contextlib.closing(Witness(database)) as witness:
            witness.take = types.MethodType(Follower.take, witness)  # the model's own text is not the canonical one
            yield database, witness


def write(database, *values, first=0):
    database.commit([("t", key, {"v": value}) for key, value in enumerate(values, first)])


@pytest.mark.parametrize("format", ["canal-json", "ticdc-open"])
@pytest.mark.parametrize(
    ("column_type", "stored", "texts"),
    [
        ("latin1", ["é€中", "\ufffd"], ["é€中", "\ufffd"]),
        ("vector", ["[1,-2.5,0.1]", "[]", None], ["\\x0000803f000020c0cdcccc3d", "\\x", None]),
    ],
)
def test_a_scan_and_the_feed_agree_on_latin1_and_vectors(kafka, format, column_type, stored, texts):
    with cluster_with(column_type, kafka=kafka, format=format) as (database, witness):
        write(database, *stored)
        witness.start().catch_up()
        write(database, *stored, first=5)
        witness.catch_up()
    assert [row[-1] for row in witness.rows()] == texts * 2 and len(witness.changes) == len(stored)


def test_latin1_that_is_no_utf8_is_not_carried_as_other_text(tmp_path):
    with cluster_with("latin1", folder=tmp_path / "feed") as (database, witness):
        witness.start().catch_up()
        write(database, b"caf\xe9")
        with pytest.raises(TableError, match="no character"):
            witness.catch_up()
    assert not witness.changes


def test_a_latin1_column_from_ddl_is_kept_and_one_taken_at_its_word_is_loaded_again(tmp_path):
    with cluster(may_be_real=False, folder=tmp_path / "feed") as database, followed(database) as witness:
        database.add_column("t", "v", type="latin1")
        witness.catch_up().stop()
        assert witness.table().column("v").charset == "utf8mb4" and type(witness.events[-1][1]) is Altered
        table, witness.events = witness.table(), []
        old = replace(table.column("v"), charset="latin1", collation="latin1_bin", private={})
        witness.copies["shop.t"].table = replace(table, columns=(*table.columns[:-1], old))
        witness.start().catch_up()
    assert [(name, type(event)) for name, event in witness.events] == [("shop.t", Captured)]


def test_a_timestamp_needs_the_zone_of_ticdc_and_is_right_in_the_hour_that_repeats(tmp_path):
    stored = ["2024-10-27 00:30:00", "2024-10-27 01:30:00", "2024-10-27 02:30:00", "0000-00-00 00:00:00"]
    with cluster_with("timestamp", "Europe/Paris", folder=tmp_path / "feed") as (database, witness):
        assert [("zone=UTC" in finding.remedy, finding.fatal) for finding in witness.source.check()] == [(True, True)]
        witness.start().catch_up()
        write(database, *stored)
        with pytest.raises(SetupError, match="time zone"):
            witness.catch_up()
        witness.stop()
        database.parameters["zone"] = "Europe/Paris"
        witness.settings = dataclasses.replace(witness.settings, address=database.address)
        witness.start().catch_up()
        assert witness.source.check() == []
    assert [row[-1] for row in witness.rows()] == [f"{text}+00" for text in stored] and len(witness.changes) == 4


EARLIER, LATER = "2024-10-27 00:30:00", "2024-10-27 01:30:00"  # both are 02:30 in Paris


@contextlib.contextmanager
def in_paris(folder):
    """Yields a cluster whose TiCDC is not at UTC, with a follower that has loaded two rows and is stopped."""
    with cluster_with("timestamp", "Europe/Paris", folder=folder) as (database, witness):
        database.parameters["zone"] = "Europe/Paris"
        witness.settings = dataclasses.replace(witness.settings, address=database.address, before_images=True)
        write(database, LATER, LATER)
        witness.start().catch_up().stop()
        witness.events.clear()
        yield database, witness


def test_each_version_of_a_row_has_its_own_instant_of_the_hour_that_repeats(tmp_path):
    with in_paris(tmp_path / "feed") as (database, witness):
        for value in EARLIER, LATER, LATER, "2025-01-01 00:00:00":  # in the messages, only the last is a change
            write(database, value)
        write(database, LATER, first=2)
        database.commit([("t", 1, None), ("t", 2, None)])
        witness.start().catch_up()
    versions = [(each["row"]["id"], (each["before"] or {}).get("v"), each["row"]["v"]) for each in witness.changes]
    earlier, later = f"{EARLIER}+00", f"{LATER}+00"
    assert sorted(versions, key=lambda version: version[0]) == [
        ("0", later, earlier),
        ("0", earlier, later),
        ("0", later, "2025-01-01 00:00:00+00"),
        ("1", None, later),
        ("2", None, later),
        ("2", None, later),
    ]
    assert not witness.events


def test_a_table_is_loaded_again_if_the_version_of_an_ambiguous_timestamp_is_collected(tmp_path):
    with in_paris(tmp_path / "feed") as (database, witness):
        write(database, EARLIER)
        write(database, "2025-01-01 00:00:00", first=1)
        database.collect_garbage()
        witness.start().catch_up()
    assert [type(event) for _, event in witness.events] == [Captured]
    assert [row[-1] for row in witness.rows()] == [f"{EARLIER}+00", "2025-01-01 00:00:00+00"]


def test_a_sink_on_any_node_of_the_cluster_is_known(tmp_path):
    def location(port, schema):
        with connect(Address("mysql", "127.0.0.1", port, "root")) as connection:
            return Location(server_of(connection), schema, "T")

    with cluster(may_be_real=False, folder=tmp_path / "feed") as database, contextlib.closing(SimulatedTiDB()) as other:
        own = [location(node.port, "Shop") for node in (database.listener, database.add_node())]
        foreign = [location(database.listener.port, "copy"), location(other.listener.port, "shop")]
        with contextlib.closing(Witness(database).source) as source:
            assert source.captured([*own, *foreign]) == own


def test_check_names_a_connection_without_tls_to_another_machine(kafka, monkeypatch):
    monkeypatch.setattr(transport, "is_local", lambda host: False)
    with cluster(may_be_real=False, kafka=kafka) as database:
        with contextlib.closing(Witness(database).source) as source:
            server, feed = source.check()
        assert "TiDB at 127.0.0.1 is not encrypted" in server.problem and "Kafka" in feed.problem
        assert not server.fatal and not feed.fatal


def test_a_run_that_ends_in_the_past_loads_the_past(kafka):
    with cluster(kafka=kafka) as database:
        database.commit(notes("t", 1, 2, 3))
        with contextlib.closing(Witness(database).source) as source:
            moment = source.pin()
        database.commit(notes("t", 1, 4, note="later"))
        database.add_column("t", "later")
        with followed(database, until=Point("position", moment.label)) as witness:
            source, table = witness.source, witness.table()
            assert witness.batches[-1].is_last and witness.rows() == [(key, "x", None) for key in "123"]
            assert (source.cut(table, KeyRange(), 2), source.last_key(table)) == (("2",), ("3",))
            with source.scan(table, KeyRange(("1",), ("2",))) as scan:
                assert [row["id"] for row in rows_of(scan)] == ["2"] and scan.high.position == moment.position


def test_a_time_that_is_collected_or_precedes_the_changefeed_is_refused(kafka):
    with cluster(may_be_real=False, kafka=kafka) as database:
        with contextlib.closing(Witness(database).source) as source:
            assert source.check() == []
            with pytest.raises(SetupError, match="first resolved mark is later"):
                source.rewind(Point("timestamp", time=1_750_000_000_000_000))
            moment = source.pin()
            database.collect_garbage()
            with pytest.raises(SetupError, match=r"GC safe point.*tidb_gc_life_time"):
                source.rewind(Point("position", moment.label))
        with contextlib.closing(Witness(database, until=Point("position", moment.label)).source) as source:
            assert ["GC safe point" in finding.problem for finding in source.check()] == [True]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("", "does not say where TiCDC writes"),
        ("feed=elsewhere", "neither a topic nor a folder"),
        ("feed=file:///feed&format=ticdc-open", "Give canal-json"),
        ("feed=file:///feed&zone=Nowhere", "no time zone"),
    ],
)
def test_a_wrong_url_is_refused(query, message):
    with pytest.raises(SetupError, match=message):
        make_source(SourceSettings(Address.parse(f"tidb://root@127.0.0.1/shop?{query}"), "p")).pin()


def test_values_in_messages_get_the_text_that_a_scan_of_mysql_gives(database):
    """Each is the type, the value in SQL, and what TiCDC's manual says that it sends."""
    cases = [
        ("enum('b','1')", "'1'", "2"),
        ("set('a','b','c')", "'a,c'", "5"),
        ("bit(9)", "5", "5"),
        ("float", "0.1", "0.1"),
        ("double", "1e21", "1000000000000000000000"),
        ("decimal(9,3)", "1.5", "1.500"),
        ("year", "0", "0000"),
        ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
        ("timestamp(3)", "'2024-07-01 10:00:00.5'", "2024-07-01 12:00:00.500"),
        ("timestamp", "'2024-01-01 10:00:00'", "2024-01-01 11:00:00"),
        ("datetime(6)", "'2024-02-29 00:00:10'", "2024-02-29 00:00:10.000000"),
        ("time(1)", "'-838:00:00.5'", "-838:00:00.5"),
        ("varbinary(4)", "x'00ff'", "\0\xff"),
        ("json", """'{"a": [1.5, "é"]}'""", '{"a": [1.5, "é"]}'),
    ]
    mysql = database("mysql")
    columns, values = ", ".join(f"c{at} {case[0]}" for at, case in enumerate(cases)), ", ".join(c[1] for c in cases)
    mysql.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns}); INSERT INTO t VALUES (1, {values})")
    settings = SourceSettings(mysql.address, "p")
    with contextlib.closing(make_source(settings)) as source:
        [table] = source.tables()
        with source.scan(table, KeyRange()) as scan:
            scanned = rows_of(scan)
    types = {f"c{at}": case[0].partition("(")[0] for at, case in enumerate(cases)} | {"id": "int"}
    row = {f"c{at}": case[2] for at, case in enumerate(cases)} | {"id": "1"}
    message = {"database": mysql.name, "table": "t", "type": "INSERT", "pkNames": ["id"], "mysqlType": types}
    decoder = MessageDecoder(Options(format="canal-json", zone="Europe/Paris"), settings)
    changes = decoder.decode(FeedRecord(json.dumps(message | {"data": [row], "_tidb": {"commitTs": 9}}).encode()))
    assert changes_of(table, batches.gather(changes), decoder.shapes.tables, False)["row"].to_pylist() == scanned
