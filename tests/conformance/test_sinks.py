"""What every sink promises, whatever it writes to."""

import contextlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from msgspec.structs import replace

from tests.conformance.sink_driver import (
    ABSENT,
    CURSOR,
    Driver,
    T,
    delete,
    insert,
    integer,
    reread,
    rows_of,
    table_of,
    text,
    update,
)
from wakeline.connectors.address import Address
from wakeline.connectors.errors import FencedError, RowError, SchemaMovedError, TableError, TransientError
from wakeline.connectors.schema import Alteration, Column, Kind
from wakeline.connectors.sink import Load, Stored

DATABASES = ["postgres", "mysql", "mariadb"]
MIRRORS = [*DATABASES, "delta"]
every_sink = pytest.mark.parametrize("kind", [*MIRRORS, "file"])
mirrors = pytest.mark.parametrize("kind", MIRRORS)
databases = pytest.mark.parametrize("kind", DATABASES)

OTHER = replace(T, name="other")
KEYLESS = replace(T, key=())
TWO_ROWS = [(1, 10, "a"), (2, 20, "b")]


@pytest.fixture
def unopened(kind, database, tmp_path):
    address = database(kind).address if kind in DATABASES else Address.parse(f"{kind}://{tmp_path}/sink")
    with contextlib.closing(Driver(address)) as driver:
        yield driver


@pytest.fixture
def driver(unopened):
    unopened.start()
    return unopened


# Progress


@every_sink
def test_a_new_sink_passes_its_check_and_holds_nothing(unopened):
    assert not [finding for finding in unopened.sink.check([T]) if finding.fatal]
    assert not unopened.sink.has_rows(T)
    assert unopened.sink.stored() == unopened.sink.open() == {}
    unopened.sink.drop()
    unopened.sink.drop()


@every_sink
def test_an_unknown_option_fails_the_check(unopened):
    findings = unopened.build(options={"colour": "red"}).check([T])
    assert any(finding.fatal and "colour" in finding.problem for finding in findings)


@every_sink
def test_progress_is_any_bytes_and_needs_no_table(driver):
    progress = bytes(range(256)) * 400
    driver.commit(T, lambda transaction: None, progress)
    assert driver.start(generation=2) == {T.id: Stored(progress, [])}
    assert not driver.sink.has_rows(T)


@every_sink
def test_a_block_that_raises_leaves_neither_rows_nor_progress(driver):
    driver.load(T, TWO_ROWS)
    with pytest.raises(ZeroDivisionError), driver.sink.transaction() as transaction:
        transaction.apply(T, driver.prepare(T, insert(3, 30, "c")))
        transaction.truncate(T, CURSOR)
        transaction.save(T, b"lost")
        raise ZeroDivisionError
    driver.assert_holds(T, TWO_ROWS)
    assert driver.sink.stored()[T.id].progress == b"progress"
    driver.apply(T, insert(4, 40, "d"), progress=b"kept")
    driver.assert_holds(T, [*TWO_ROWS, (4, 40, "d")])
    assert driver.sink.stored()[T.id].progress == b"kept"


@every_sink
def test_no_table_shows_a_commit_before_its_block_ends(driver):
    driver.load(T)
    driver.load(OTHER)
    with driver.sink.transaction() as transaction:
        for table in T, OTHER:
            transaction.apply(table, driver.prepare(table, insert(1, 10, table.name)))
            transaction.save(table, table.name.encode())
        assert driver.rows(T) == driver.rows(OTHER) == []
    driver.assert_holds(T, [(1, 10, "t")])
    driver.assert_holds(OTHER, [(1, 10, "other")])
    assert driver.build().stored() == {T.id: Stored(b"t", []), OTHER.id: Stored(b"other", [])}


@every_sink
def test_pipelines_keep_apart_and_drop_leaves_the_data(driver):
    driver.load(T, TWO_ROWS)
    first = driver.sink
    assert driver.start(pipeline="second", generation=9) == {}
    driver.load(OTHER, TWO_ROWS)
    with first.transaction() as transaction:
        transaction.save(T, b"not fenced")
    first.drop()
    assert first.stored() == {}
    assert set(driver.sink.stored()) == {OTHER.id}
    driver.apply(OTHER, delete(1))
    driver.assert_holds(T, TWO_ROWS)
    assert driver.start(generation=0) == {}


# Fencing


@every_sink
def test_an_earlier_generation_can_no_longer_write_or_open(driver):
    driver.load(T, TWO_ROWS)
    load = driver.begin(OTHER)
    driver.build(generation=2).open()
    with pytest.raises(FencedError):
        driver.apply(T, insert(3, 30, "c"), progress=b"stale")
    with pytest.raises(FencedError):
        driver.add(load, driver.stage(load, "a", TWO_ROWS))
    with pytest.raises(FencedError):
        driver.begin(T, replace=True)
    with pytest.raises(FencedError):
        driver.build(generation=1).open()
    assert driver.start(generation=2)[T.id].progress == b"progress"
    driver.assert_holds(T, TWO_ROWS)
    driver.assert_holds(OTHER, [])


@every_sink
def test_open_shuts_out_a_writer_that_hangs_in_a_commit(driver):
    driver.load(T, TWO_ROWS)
    with pytest.raises((FencedError, TransientError)), driver.sink.transaction() as transaction:
        transaction.apply(T, driver.prepare(T, update(1, 11, "stale")))
        transaction.save(T, b"stale")
        assert driver.start(generation=2)[T.id].progress == b"progress"
        driver.apply(T, update(1, 12, "fresh"), progress=b"fresh")
    driver.assert_holds(T, [(1, 12, "fresh"), (2, 20, "b")])
    assert driver.sink.stored()[T.id].progress == b"fresh"


@every_sink
def test_open_shuts_out_a_split_that_hangs(driver):
    load = driver.begin(T)

    def rows():
        yield rows_of(T, TWO_ROWS)
        assert driver.start(generation=2)[T.id].reports == []

    with contextlib.suppress(FencedError, TransientError):
        driver.build().stage(load, "a", rows(), b"stale", CURSOR)
    driver.assert_holds(T, [])
    assert driver.sink.stored()[T.id].reports == []


# Loads


@every_sink
def test_reports_are_kept_with_their_splits_until_the_load_ends(driver):
    load = driver.begin(T)
    pieces = [rows_of(T, rows) for rows in ([(1, 10, "a")], [], [(2, 20, "b")])]
    full = driver.build().stage(load, "a", iter(pieces), b"\0full", CURSOR)
    empty = driver.build().stage(load, "b", iter([]), b"\xffempty", CURSOR)
    assert (full.split, full.report, full.rows, empty.rows) == ("a", b"\0full", 2, 0)
    driver.add(load, full, empty)
    assert sorted(driver.start(generation=2)[T.id].reports) == [b"\0full", b"\xffempty"]
    driver.add(load, driver.stage(load, "c", [(3, 30, "c")]))
    driver.apply(T, update(1, 11, "held"))
    driver.end(load)
    driver.end(load)
    assert driver.sink.stored()[T.id].reports == []
    assert driver.sink.has_rows(T)
    driver.assert_holds(T, [(1, 11, "held"), (2, 20, "b"), (3, 30, "c")])


@every_sink
def test_a_split_that_runs_twice_shows_the_rows_of_its_receipt(driver):
    load = driver.begin(T)
    attempts = {b"first": TWO_ROWS, b"second": [(1, 11, "later")]}
    receipts = [driver.stage(load, "a", rows, report, driver.build()) for report, rows in attempts.items()]
    driver.add(load, receipts[-1])
    assert receipts[-1].rows == len(attempts[receipts[-1].report])
    assert driver.sink.stored()[T.id].reports == [receipts[-1].report]
    driver.end(load)
    driver.assert_holds(T, attempts[receipts[-1].report])


@every_sink
def test_a_split_whose_scan_fails_leaves_nothing(driver):
    def rows():
        yield rows_of(T, TWO_ROWS)
        raise SchemaMovedError("The scan broke off")

    load = driver.begin(T)
    with pytest.raises(SchemaMovedError, match="broke off"):
        driver.sink.stage(load, "a", rows(), b"broken", CURSOR)
    driver.add(load, driver.stage(load, "a", [(1, 11, "again")]))
    assert driver.sink.stored()[T.id].reports == [b"report"]
    driver.assert_holds(T, [(1, 11, "again")])


@every_sink
def test_splits_run_beside_each_other_and_beside_commits(driver):
    driver.load(OTHER)
    load, all_begun, committed = driver.begin(T), threading.Barrier(4, timeout=60), threading.Event()

    def rows(number):
        yield rows_of(T, [(number, 0, "a")])
        all_begun.wait()
        assert committed.wait(60)
        yield rows_of(T, [(10 + number, 0, "b")])

    with ThreadPoolExecutor(3) as pool:
        splits = [pool.submit(driver.build().stage, load, f"s{n}", rows(n), b"%d" % n, CURSOR) for n in range(3)]
        all_begun.wait()
        driver.apply(OTHER, insert(1, 10, "a"))
        driver.add(load)
        committed.set()
    driver.add(load, *(split.result() for split in splits))
    driver.end(load)
    driver.assert_holds(T, [row for n in range(3) for row in [(n, 0, "a"), (10 + n, 0, "b")]])


@every_sink
def test_a_split_of_a_load_that_is_over_never_shows(driver):
    first = driver.begin(T)
    driver.add(first, driver.stage(first, "a", TWO_ROWS))
    second = driver.begin(T, replace=True)
    assert driver.sink.stored()[T.id].reports == []
    with contextlib.suppress(SchemaMovedError):
        driver.stage(first, "b", [(3, 30, "stale")])
    driver.add(second, driver.stage(second, "a", [(1, 11, "fresh")]))
    driver.end(second)
    with contextlib.suppress(SchemaMovedError):
        driver.stage(second, "b", [(4, 40, "late")])
    driver.assert_holds(T, [(1, 11, "fresh")])
    assert driver.sink.stored()[T.id].reports == []


@every_sink
def test_a_table_with_rows_is_refused_unless_replaced(driver):
    driver.load(T, TWO_ROWS)
    driver.start(pipeline="second")
    with pytest.raises(TableError, match=r"sink\.existing"):
        driver.begin(T)
    driver.assert_holds(T, TWO_ROWS)
    driver.load(T, [(3, 30, "c")], replace=True)
    driver.assert_holds(T, [(3, 30, "c")])


@every_sink
def test_beginning_a_load_twice_is_as_good_as_once(driver):
    load = Load(T, "twice")
    for _ in range(2):
        driver.commit(T, lambda transaction: transaction.begin_load(load, False))
    driver.add(load, driver.stage(load, "a", TWO_ROWS))
    driver.assert_holds(T, TWO_ROWS)


@mirrors
def test_a_merge_overwrites_by_key_and_keeps_the_rest(driver):
    driver.load(T, TWO_ROWS)
    driver.load(T, [(2, 21, None), (3, 30, "c")], merge=True)
    driver.assert_holds(T, [(1, 10, "a"), (2, 21, None), (3, 30, "c")])


@mirrors
def test_a_replacing_load_changes_columns_and_key(driver):
    driver.load(T, TWO_ROWS)
    wide = Column("v", Kind.INTEGER, "bigint", nullable=False, length=64)
    changed = table_of(integer("id", nullable=False), wide, text("added"), key=("id", "v"))
    driver.load(changed, [(1, 2**40, "x"), (1, 2, "y")], replace=True)
    driver.apply(changed, insert(1, 3, "z"), delete(1, 2))
    driver.assert_holds(changed, [(1, 2**40, "x"), (1, 3, "z")])


@mirrors
def test_no_table_is_created_when_that_is_forbidden(driver):
    driver.start(create_tables=False)
    assert any(finding.fatal for finding in driver.sink.check([T]))
    with pytest.raises(TableError):
        driver.begin(T)


# Changes


@every_sink
def test_changes_take_effect_in_their_order(driver):
    driver.load(T, TWO_ROWS)
    with driver.sink.transaction() as transaction:
        first = driver.prepare(T, insert(3, 30, "c"), update(3, 31, None), delete(1), insert(4, 40, "d"))
        transaction.apply(T, [*first, *driver.prepare(T), *driver.prepare(T, delete(4), insert(1, 11, "again"))])
        transaction.apply(T, driver.prepare(T, delete(2), insert(2, 21, ""), update(1, 12, "again")))
        transaction.save(T, b"progress")
    driver.assert_holds(T, [(1, 12, "again"), (2, 21, ""), (3, 31, None)])


@every_sink
def test_a_truncate_stands_between_the_changes_of_its_commit(driver):
    driver.load(T, TWO_ROWS)
    with driver.sink.transaction() as transaction:
        transaction.apply(T, driver.prepare(T, insert(3, 30, "c")))
        transaction.truncate(T, CURSOR)
        transaction.apply(T, driver.prepare(T, insert(1, 11, "after")))
        transaction.save(T, b"progress")
    driver.assert_holds(T, [(1, 11, "after")])


@mirrors
def test_changes_that_meet_the_unexpected_still_leave_the_latest_row(driver):
    driver.load(T, TWO_ROWS)
    driver.apply(T, insert(1, 11, "there"), insert(3, 30, "new"), update(4, 40, "missing"), delete(5))
    driver.apply(T, reread(2, 21, "read"), reread(6, 60, "read"), update(7, 70, ABSENT))
    driver.assert_holds(T, [(1, 11, "there"), (2, 21, "read"), (3, 30, "new"), (4, 40, "missing"), (6, 60, "read")])


@mirrors
def test_an_absent_value_is_unchanged_and_not_null(driver):
    driver.load(T, TWO_ROWS)
    driver.apply(T, update(1, 11, ABSENT), update(2, ABSENT, None), insert(3, 30, "c"), update(3, 31, ABSENT))
    driver.assert_holds(T, [(1, 11, "a"), (2, 20, None), (3, 31, "c")])


@every_sink
def test_a_table_without_a_key_counts_its_copies(driver):
    twin, blank = (1, None, "a"), (2, None, None)
    driver.load(KEYLESS, [twin, twin, twin, blank, blank, (1, None, "A"), (1, None, "a ")])
    driver.apply(KEYLESS, delete(*twin), update(3, 3, "c", before=twin), delete(*blank), insert(3, 3, "c"))
    driver.assert_holds(KEYLESS, [twin, blank, (1, None, "A"), (1, None, "a "), (3, 3, "c"), (3, 3, "c")])


@every_sink
def test_a_table_may_be_all_key(driver):
    pairs = table_of(integer("a", nullable=False), integer("b", nullable=False), key=("b", "a"))
    driver.load(pairs, [(1, 2), (2, 1)])
    driver.apply(pairs, delete(1, 2), insert(1, 1), update(2, 1))
    driver.assert_holds(pairs, [(1, 1), (2, 1)])


@every_sink
def test_keys_that_differ_in_case_accent_or_padding_stay_apart(driver):
    words = table_of(Column("id", Kind.TEXT, "character varying(20)", nullable=False, length=20), integer("v"))
    driver.load(words, [(word, 0) for word in ("a", "A", "á", "a ", "")])
    driver.apply(words, update("A", 1), delete("a "), insert(" ", 2))
    driver.assert_holds(words, [("a", 0), ("A", 1), ("á", 0), ("", 0), (" ", 2)])


@mirrors
@pytest.mark.parametrize("table", [T, KEYLESS], ids=["keyed", "keyless"])
def test_random_changes_to_a_few_keys_end_as_a_model_does(driver, table):
    dice, model = random.Random(1), {}

    def change():
        key = dice.randrange(6)
        old, new = model.get(key), (key, dice.choice([None, 0, 1]), dice.choice([None, "", "x"]))
        if old and dice.random() < 0.3:
            return delete(*model.pop(key))
        if old and table.key and dice.random() < 0.3:
            model[key] = (*new[:2], old[2])
            return update(*new[:2], ABSENT)
        model[key] = new
        return update(*new, before=old) if old else insert(*new)

    driver.load(table)
    for _ in range(12):
        driver.apply(table, *(change() for _ in range(dice.randrange(1, 12))))
        driver.assert_holds(table, model.values())


# Values and names

AWKWARD = [
    "",
    " ",
    "NULL",
    "\\N",
    "\\.",
    "\n\\.\n",
    "a\tb\r\n",
    "\"q\" 'q' `q`",
    "{a,b}",
    "%s",
    "\\",
    "\ufeffé😀",
    None,
]


@every_sink
def test_text_stays_text_on_every_path(driver):
    def rows(first, values):
        return [(first + at, 0, value) for at, value in enumerate(values)]

    driver.load(T, rows(0, AWKWARD) + rows(100, AWKWARD[::-1]))
    driver.apply(T, *(update(*row) for row in rows(100, AWKWARD)), *(insert(*row) for row in rows(200, AWKWARD)))
    driver.assert_holds(T, rows(0, AWKWARD) + rows(100, AWKWARD) + rows(200, AWKWARD))


@every_sink
def test_names_stay_names(driver):
    names = ["select", 'a"b', "c`d", "it's", "100%s", "größe 名", "x.y", "back\\slash", "{0}"]
    odd = table_of(integer("Key", nullable=False), *map(integer, names), name="Tâble \"`'; %s", key=("Key",))
    driver.load(odd, [(1, *range(9)), (2, *range(9))])
    driver.apply(odd, update(1, *range(1, 10)), delete(2), insert(3, *range(9)))
    driver.assert_holds(odd, [(1, *range(1, 10)), (3, *range(9))])
    assert set(driver.sink.stored()) == {odd.id}


def clock(value):
    whole, _, fraction = value.removesuffix("+00").partition(".")
    return whole, fraction.rstrip("0"), value.endswith("+00")


# PostgreSQL's type, MySQL's, the kind with its details, values, and what makes two spellings equal.
VALUES = [
    ("smallint", "smallint", Kind.INTEGER, {"length": 16}, ["-32768", "32767"], int),
    ("bigint", "bigint", Kind.INTEGER, {"length": 64}, [str(-(2**63)), str(2**63 - 1)], int),
    (None, "bigint unsigned", Kind.INTEGER, {"length": 64, "unsigned": True}, ["0", str(2**64 - 1)], int),
    ("boolean", None, Kind.BOOLEAN, {}, ["t", "f"], str),
    ("numeric(38,9)", "decimal(38,9)", Kind.DECIMAL, {"precision": 38, "scale": 9},
     ["9" * 29, "-0.000000001"], Decimal),
    ("real", "float", Kind.FLOAT, {}, ["0.5", "1234567"], float),
    ("double precision", "double", Kind.DOUBLE, {}, ["0.30000000000000004", "5e-324"], float),
    ("bytea", "blob", Kind.BYTES, {}, ["\\x", "\\x005c0aff"], str),
    ("bit(10)", "bit(10)", Kind.BITS, {"length": 10}, ["0000000101", "1000000001"], str),
    ("date", "date", Kind.DATE, {}, ["1000-01-01", "9999-12-31"], str),
    ("timestamp(6) without time zone", "datetime(6)", Kind.DATETIME, {"scale": 6},
     ["1582-10-10 00:00:00.000001", "9999-12-31 23:59:59"], clock),
    ("timestamp(6) with time zone", "timestamp(6)", Kind.INSTANT, {"scale": 6},
     ["1970-01-01 00:00:01+00", "2024-10-27 01:30:00.5+00"], clock),
    ("time(6) without time zone", None, Kind.TIME, {"scale": 6}, ["00:00:00", "23:59:59.999999"], clock),
    (None, "time(6)", Kind.DURATION, {"scale": 6}, ["-838:59:58.5", "00:00:00.000001"], clock),
    (None, "year", Kind.YEAR, {}, ["1901", "2155"], int),
    ("jsonb", "json", Kind.JSON, {}, ["null", '{"a": [1, "é\\n\\""]}'], json.loads),
    ("uuid", None, Kind.UUID, {},
     ["00000000-0000-0000-0000-000000000000", "123e4567-e89b-12d3-a456-426614174000"], str),
    (None, "set('a','b')", Kind.SET, {"labels": ("a", "b")}, ["", "a,b"], str),
]  # fmt: skip


@mirrors
@pytest.mark.parametrize("engine", ["postgresql", "mysql"])
def test_every_common_kind_reads_back_with_its_meaning(driver, engine):
    chosen = [(native, *case[2:]) for case in VALUES if (native := case[engine == "mysql"])]
    columns = [Column(f"c{at}", kind, native, **details) for at, (native, kind, details, *_) in enumerate(chosen)]
    table = table_of(integer("id", nullable=False), *columns, engine=engine)
    low, high = ([case[3][at] for case in chosen] for at in range(2))
    blank = [None] * len(chosen)
    driver.load(table, [(1, *low), (2, *high), (3, *blank), (4, *blank), (5, *blank), (6, *low)])
    driver.apply(table, update(4, *low), update(5, *high), update(6, *blank))
    driver.apply(table, insert(7, *low), insert(8, *high), insert(9, *blank))

    def meanings(values):
        return [value and case[4](value) for case, value in zip(chosen, values, strict=True)]

    assert [meanings(row[1:]) for row in sorted(driver.rows(table))] == [*map(meanings, (low, high, blank))] * 3


@mirrors
def test_a_row_that_cannot_be_stored_is_named_and_the_rest_can_go_in(driver, kind):
    engine = "mysql" if kind in ("postgres", "delta") else "postgresql"
    impossible = "2024-02-31" if engine == "mysql" else "infinity"
    days = table_of(integer("id", nullable=False), Column("day", Kind.DATE, "date"), integer("v"), engine=engine)
    good, bad = (2, "2024-02-29", 0), (1, impossible, 0)
    load = driver.begin(days)
    with pytest.raises(RowError, match=r"public\.t"):
        driver.stage(load, "a", [good, bad])
    driver.add(load, driver.stage(load, "a", [(1, None, 0)]))
    driver.end(load)
    for change in insert(3, impossible, 0), update(*bad):
        with pytest.raises(RowError, match=r"public\.t"):
            driver.apply(days, insert(*good), change)
    assert driver.sink.objection(days, rows_of(days, [good, bad]))
    assert driver.sink.objection(days, rows_of(days, [bad]).select(["id", "day"]))
    assert driver.sink.objection(days, rows_of(days, [good])) is None
    driver.assert_holds(days, [(1, None, 0)])
    driver.apply(days, insert(*good))
    driver.assert_holds(days, [(1, None, 0), good])


@mirrors
def test_read_gives_the_columns_asked_for_in_their_order(driver):
    driver.load(T, [(1, 10, "a")])
    [piece] = filter(len, driver.sink.read(T, ["s", "id"]))
    assert list(piece.to_pydict().items()) == [("s", ["a"]), ("id", ["1"])]


# Schema changes


@mirrors
def test_an_alteration_adds_fills_widens_and_drops(driver):
    driver.load(T, TWO_ROWS)
    wide = Column("v", Kind.INTEGER, "bigint", length=64)
    new = table_of(T.columns[0], text("filled", nullable=False), wide, integer("blank"))
    driver.alter(Alteration(T, new, {"id": "id", "v": "v"}, {"filled": "it's \\ %s"}))
    driver.apply(new, insert(3, "new", 2**40, 1))
    driver.assert_holds(new, [(1, "it's \\ %s", 10, None), (2, "it's \\ %s", 20, None), (3, "new", 2**40, 1)])


@mirrors
def test_columns_trade_names_once_though_the_commit_is_repeated(driver):
    old = table_of(integer("id", nullable=False), integer("a"), integer("b"))
    driver.load(old, [(1, 10, 20)])
    new = table_of(integer("code", nullable=False), integer("b"), integer("a"), key=("code",))
    alteration = Alteration(old, new, {"code": "id", "b": "a", "a": "b"})
    with pytest.raises(ZeroDivisionError), driver.sink.transaction() as transaction:
        transaction.alter(alteration)
        raise ZeroDivisionError
    driver.start(generation=2)
    driver.alter(alteration)
    driver.apply(new, insert(2, 30, 40))
    driver.assert_holds(new, [(1, 10, 20), (2, 30, 40)])


@mirrors
def test_a_column_that_is_dropped_and_added_again_forgets_its_values(driver):
    driver.load(T, TWO_ROWS)
    driver.alter(Alteration(T, T, {"id": "id", "s": "s"}))
    driver.assert_holds(T, [(1, None, "a"), (2, None, "b")])


@mirrors
def test_a_column_of_the_engine_is_typed_by_its_kind(driver):
    marked = replace(T, columns=(*T.columns, Column("_deleted", Kind.BOOLEAN, "")))
    driver.load(marked, [(1, 10, "a", "f")])
    driver.apply(marked, update(1, ABSENT, ABSENT, "t"))
    driver.assert_holds(marked, [(1, 10, "a", "t")])


@databases
def test_a_database_commits_a_split_and_its_report_by_itself(driver):
    load = driver.begin(T)
    first = driver.stage(load, "a", TWO_ROWS, b"first")
    assert driver.start(generation=2)[T.id].reports == [b"first"]
    assert driver.stage(load, "a", [(3, 30, "c")], b"second") == first
    driver.assert_holds(T, TWO_ROWS)
