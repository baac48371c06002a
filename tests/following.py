"""Follows a source as the engine would, into tables in memory, and holds every batch to the `Log` contract."""

import time
from collections import Counter

import msgspec
import pyarrow as pa

from tests.databases import eventually
from wakeline.connectors.changes import Op, change_schema
from wakeline.connectors.positions import KeyRange
from wakeline.connectors.registry import make_source
from wakeline.connectors.schema import Table
from wakeline.connectors.source import Altered, Broken, Captured, Dropped, Followed, SourceSettings, Truncated


def rows_of(scan):
    return [row for batch in scan.rows for row in batch.to_pylist()]


def bag(rows):
    return Counter(tuple(sorted(row.items())) for row in rows)


class Copy:
    """One table. It is strict: an insert needs an absent row, an update or a delete a present one."""

    def __init__(self, table, position):
        self.table, self.position, self.rows, self.high = table, position, None, None

    def key(self, row):
        return tuple(row[name] for name in self.table.key or self.table.names)

    def load(self, rows, high):
        self.rows, self.high = {}, high
        for row in rows:
            self.rows.setdefault(self.key(row), []).append(row)

    def all_rows(self):
        return [row for copies in self.rows.values() for row in copies]

    def apply(self, change):
        row, old = change["row"], {}
        if change["op"] != Op.INSERT:
            key = self.key(row if self.table.key or change["op"] == Op.DELETE else change["before"])
            old = self.rows[key].pop()
        if change["op"] != Op.DELETE:
            lacking = [name for name, flag in zip(row, change["absent"] or "", strict=False) if flag == "1"]
            copies = self.rows.setdefault(self.key(row), [])
            assert not (self.table.key and copies)
            copies.append(row | {name: old.get(name) for name in lacking})

    def alter(self, alteration):
        assert alteration.old.columns == self.table.columns
        self.table, origins = alteration.new, alteration.origins
        if self.rows is not None:
            names, fills = self.table.names, alteration.fills
            altered = [{n: row[origins[n]] if n in origins else fills.get(n) for n in names} for row in self.all_rows()]
            self.load(altered, self.high)


class Follower:
    def __init__(self, database, address=None, **settings):
        self.database = database
        self.settings = SourceSettings(address or database.address, database.name, **settings)
        self.source, self.log, self.cursor = make_source(self.settings), None, None
        self.copies, self.broken = {}, {}
        self.events, self.changes, self.batches = [], [], []

    def start(self):
        """Pins at first, and later goes on from the last cursor. Then catches up."""
        self.cursor = self.source.relocate(self.cursor) if self.cursor else self.source.pin()
        self.source.close()
        self.source = make_source(SourceSettings(**vars(self.settings) | {"origin": self.cursor}))
        known = {name: Followed(None, self.cursor.position) for name in self.broken}
        for name, copy in self.copies.items():
            stored = msgspec.msgpack.decode(msgspec.msgpack.encode(copy.table), type=Table)
            known[name] = Followed(stored, max(copy.position, self.cursor.position))
        self.log = self.source.follow(self.cursor, known)
        return self.catch_up()

    def stop(self):
        if self.log:
            self.log.close()
        self.log = None

    def close(self):
        self.stop()
        self.source.close()

    def id(self, name):
        return f"{self.database.schema}.{name}"

    def table(self, name="t"):
        return self.copies[self.id(name)].table

    def catch_up(self):
        """Reads up to a mark, and loads the tables that ask for it. Nothing may write meanwhile."""
        self.read_to(self.log.mark())
        for copy in self.copies.values():
            if copy.rows is None:
                eventually(lambda table=copy.table: not self.source.unsettled(table), "open transactions")
                with self.source.scan(copy.table, KeyRange()) as scan:
                    copy.load(rows_of(scan), scan.high)
        return self

    def read_to(self, position):
        deadline = time.monotonic() + 120
        while True:
            assert time.monotonic() < deadline, "the log did not reach the position"
            if batch := self.log.read(0.05):
                self.take(batch)
            if self.cursor.position >= position and not (self.batches and self.batches[-1].cursor is None):
                return

    def take(self, batch):
        self.batches.append(batch)
        newest_row = {}
        for name, item in batch.items:
            assert name not in self.broken
            if isinstance(item, pa.Table):
                self.take_changes(name, item, batch)
                newest_row.setdefault(name, item["position"][0].as_py())
            else:
                assert name not in newest_row or (isinstance(item, Truncated) and newest_row[name] == item.position)
                self.take_event(name, item)
        if batch.cursor:
            assert batch.cursor.position >= self.cursor.position
            self.cursor = batch.cursor

    def take_changes(self, name, changes, batch):
        copy = self.copies[name]
        changes.validate(full=True)
        assert changes.schema == change_schema(copy.table)
        for change in changes.to_pylist():
            assert change["position"] > max(self.cursor.position, copy.position)
            assert not batch.cursor or change["position"] <= batch.cursor.position
            self.changes.append(change)
            if copy.rows is not None and not copy.high.contains(change["position"], change["xid"]):
                copy.apply(change)

    def take_event(self, name, event):
        self.events.append((name, event))
        match event:
            case Captured():
                self.copies[name] = Copy(event.table, event.position)
            case Altered():
                self.copies[name].alter(event.alteration)
                self.copies[name].position = event.position
            case Truncated():
                self.copies[name].load([], self.copies[name].high) if self.copies[name].high else None
            case Dropped():
                del self.copies[name]
            case Broken():
                self.copies.pop(name, None)
                self.broken[name] = event.error

    def after(self, *statements, stopped=False):
        """Runs each statement, catches up and compares. Returns the kinds of the events meanwhile."""
        self.events, self.changes, self.batches = [], [], []
        if stopped:
            self.stop()
        for statement in statements:
            self.database.sql(statement)
        self.start() if stopped else self.catch_up()
        self.assert_equal()
        return [type(event) for _, event in self.events]

    def assert_equal(self):
        tables = {table.id: table for table in self.source.tables() if table.id not in self.broken}
        assert tables.keys() == self.copies.keys()
        for name, table in tables.items():
            copy = self.copies[name]
            assert [(c.name, c.kind, c.length, c.nullable) for c in copy.table.columns] == [
                (c.name, c.kind, c.length, c.nullable) for c in table.columns
            ]
            with self.source.scan(copy.table, KeyRange()) as scan:
                assert bag(copy.all_rows()) == bag(rows_of(scan))

    def rows(self, name="t"):
        return sorted((tuple(row.values()) for row in self.copies[self.id(name)].all_rows()), key=str)
