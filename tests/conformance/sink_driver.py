"""Calls a sink as the engine does, and reads back what it holds."""

import json
import secrets
from collections import Counter
from pathlib import Path

import pyarrow as pa

from wakeline.connectors.changes import Op, change_schema, make_rows
from wakeline.connectors.formats.paths import path_segment
from wakeline.connectors.positions import Cursor
from wakeline.connectors.registry import make_sink
from wakeline.connectors.schema import Column, Kind, Table
from wakeline.connectors.sink import Load, SinkSettings

CURSOR = Cursor(bytes(8), "0/0")


def integer(name, nullable=True):
    return Column(name, Kind.INTEGER, "integer", nullable, length=32)


def text(name, nullable=True):
    return Column(name, Kind.TEXT, "text", nullable)


def table_of(*columns, name="t", key=("id",), engine="postgresql", **rest):
    return Table("public", name, engine, columns, key, **rest)


T = table_of(integer("id", nullable=False), integer("v"), text("s"))
ABSENT = object()


def insert(*row):
    return Op.INSERT, row, None


def update(*row, before=None):
    return Op.UPDATE, row, before


def delete(*row):
    return Op.DELETE, row, None


def reread(*row):
    return Op.READ, row, None


def spelled(row):
    return tuple(None if value is None or value is ABSENT else str(value) for value in row)


def in_chunks(whole):
    """As the engine may pass it: an empty chunk first, and then slices."""
    return pa.concat_tables([whole.slice(0, 0), whole.slice(0, 1), whole.slice(1)])


def rows_of(table, rows):
    return in_chunks(make_rows(table, [spelled(row) for row in rows]))


def changes_of(table, changes):
    def image(row):
        return row and dict(zip(table.names, spelled(row), strict=False))

    def mask(row):
        return "".join("01"[value is ABSENT] for value in row) if ABSENT in row else None

    header = {"position": bytes(7) + b"\1", "xid": 1, "time": 1_700_000_000_000_000}
    return pa.Table.from_pylist(
        [
            {**header, "op": op, "row": image(row), "before": image(before), "absent": mask(row)}
            for op, row, before in changes
        ],
        change_schema(table),
    )


class Driver:
    """One place to write to, and the sinks that were built for it."""

    def __init__(self, address):
        self.address, self._built = address, []
        self.sink = self.build()

    def build(self, generation=1, pipeline="shop", address=None, **settings):
        self._built.append(make_sink(SinkSettings(address or self.address, pipeline, generation, **settings)))
        return self._built[-1]

    def start(self, **settings):
        self.sink = self.build(**settings)
        return self.sink.open()

    def close(self):
        for sink in self._built:
            sink.close()

    def commit(self, table, action, progress=b"progress"):
        with self.sink.transaction() as transaction:
            action(transaction)
            transaction.save(table, progress)

    def begin(self, table, replace=False, merge=False):
        load = Load(table, secrets.token_hex(4), merge)
        self.commit(table, lambda transaction: transaction.begin_load(load, replace))
        return load

    def stage(self, load, split, rows, report=b"report", sink=None):
        return (sink or self.sink).stage(load, split, [rows_of(load.table, rows)], report, CURSOR)

    def add(self, load, *receipts):
        self.commit(load.table, lambda transaction: transaction.add_splits(load, receipts))

    def end(self, load):
        self.commit(load.table, lambda transaction: transaction.end_load(load))

    def load(self, table, rows=(), **how):
        load = self.begin(table, **how)
        self.add(load, self.stage(load, "all", rows))
        self.end(load)

    def prepare(self, table, *changes):
        return self.sink.prepare(table, in_chunks(changes_of(table, changes)))

    def apply(self, table, *changes, progress=b"progress"):
        self.commit(table, lambda transaction: transaction.apply(table, self.prepare(table, *changes)), progress)

    def alter(self, alteration):
        self.commit(alteration.new, lambda transaction: transaction.alter(alteration))

    def rows(self, table):
        """As tuples of text, through a sink that has written nothing."""
        if self.sink.keeps_history:
            return self._replay(table)
        reader = self.build()
        pieces = list(reader.read(table, table.names))
        reader.close()
        return [tuple(row.values()) for piece in pieces for row in piece.to_pylist()]

    def assert_holds(self, table, rows):
        assert Counter(self.rows(table)) == Counter(map(spelled, rows))

    def _replay(self, table):
        """Strict about repeats: only an update overwrites, so an event that was written twice shows."""
        rows = []

        def remove(gone):
            names = table.key or table.names
            found = next((row for row in rows if all(row[name] == gone[name] for name in names)), None)
            rows.remove(found)

        for path in sorted((Path(self.address.location) / path_segment(table.id)).glob("*.jsonl")):
            for event in filter(None, map(json.loads, path.read_bytes().splitlines())):
                if event["op"] == "t":
                    rows.clear()
                if event["op"] in "ud":
                    remove(event.get("before") or event["after"])
                if event["op"] in "rcu":
                    rows.append(event["after"])
        return [spelled(row.get(name) for name in table.names) for row in rows]
