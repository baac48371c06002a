"""COPY's binary format must store just what the text would."""

import contextlib
from datetime import date, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conformance.sink_driver import Driver, T, table_of
from wakeline.connectors.address import Address
from wakeline.connectors.errors import RowError
from wakeline.connectors.postgres import copy
from wakeline.connectors.postgres.connection import connect
from wakeline.connectors.postgres.sink import binary
from wakeline.connectors.schema import Column, Kind

WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5)
MOMENTS = st.datetimes(datetime.min, datetime.max).map(
    lambda moment: moment.isoformat(" ", "microseconds").rstrip("0").rstrip(".")
)
VALUES = {
    "smallint": st.integers(-(2**15), 2**15 - 1).map(str),
    "integer": st.integers(-(2**31), 2**31 - 1).map(str),
    "bigint": st.integers(-(2**63), 2**63 - 1).map(str),
    "real": st.floats(width=32).map(lambda number: f"{number:.9g}".replace("inf", "Infinity").replace("nan", "NaN")),
    "double precision": st.floats().map(repr),
    "numeric": st.from_regex(r"-?[0-9]{1,14}(\.[0-9]{1,14})?", fullmatch=True),
    "boolean": st.sampled_from("tf"),
    "date": st.dates(date.min, date.max).map(str),
    "timestamp without time zone": MOMENTS,
    "timestamp with time zone": MOMENTS.map("{}+00".format),
    "text": WORDS,
    "bpchar": WORDS,
    "json": st.sampled_from(["null", '{"a":  1.0}']),
    "jsonb": st.sampled_from(["null", '{"a":  1.0}']),
    "bytea": st.binary(max_size=5).map(lambda data: f"\\x{data.hex()}"),
    "uuid": st.uuids().map(str),
}


@pytest.fixture(scope="module")
def connection(server):
    with contextlib.closing(connect(Address.parse(server("postgres").url("postgres")), "test")) as connection:
        columns = ", ".join(f'"{name}" {name}' for name in VALUES)
        connection.cursor().execute(f"CREATE TEMPORARY TABLE every ({columns})")
        yield connection


@settings(max_examples=100)
@given(st.lists(st.fixed_dictionaries({name: st.none() | values for name, values in VALUES.items()}), min_size=2))
def test_binary_and_text_store_the_same_values(connection, values):
    rows = pa.Table.from_pylist(values, pa.schema([(name, pa.string()) for name in VALUES])).slice(1)
    stored = []
    for form, encoded in ("binary", binary.encode(rows, list(VALUES))), ("csv", copy.encode(rows)):
        connection.cursor().execute("TRUNCATE pg_temp.every")
        copy.copy_in(connection, "pg_temp.every", list(VALUES), encoded, form)
        stored.append(pa.concat_tables(copy.copy_out(connection, "TABLE pg_temp.every", list(VALUES))).to_pylist())
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("date", day)
            for day in ["infinity", "0044-03-15 BC", "15000-01-01", "0000-01-01", "2024-02-31", "2024-00-10"]
        ),
        *(("numeric", number) for number in ["NaN", "-Infinity", "1e5", "", "-", ".", "1.2.3", "9" * 2000]),
        ("timestamp with time zone", "0044-03-15 12:00:00+00 BC"),
        ("timestamp without time zone", "0000-01-01 00:00:00"),
        ("smallint", "32768"),
        ("boolean", "1"),
        ("bytea", "abcd"),
        ("point", "(0,0)"),
    ],
)
def test_what_is_not_plain_is_left_to_the_server(name, value):
    assert binary.encode(pa.table({"a": [value, None]}), [name]) is None


def test_a_large_split_takes_odd_values_and_refuses_impossible_ones(database):
    table = table_of(*T.columns, Column("day", Kind.DATE, "date"))
    plain = [(n, n if n % 3 else None, f"row {n}", "2024-02-29") for n in range(20_000)]
    with contextlib.closing(Driver(database("postgres").address)) as driver:
        driver.start()
        load = driver.begin(table)
        for impossible in (-1, 0, "\0", None), (-1, 0, "", "0000-01-01"):
            with pytest.raises(RowError):
                driver.stage(load, "a", [*plain[:3000], impossible])
        driver.stage(load, "a", plain[3000:])
        driver.stage(load, "b", [*plain[:3000], (-1, 0, "", "infinity")])
        driver.assert_holds(table, [*plain, (-1, 0, "", "infinity")])
