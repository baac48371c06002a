"""Writers run in Ray's processes, so they leave events in an outbox in the state, and the run prints them from there.

An event is removed once it is printed: delivery is at least once.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, ClassVar

import msgspec
import pyarrow as pa

from wakeline.connectors.changes import Op, as_changes
from wakeline.connectors.errors import FencedError, SetupError
from wakeline.connectors.findings import Finding
from wakeline.connectors.formats import debezium
from wakeline.connectors.positions import Cursor
from wakeline.connectors.schema import Alteration, Table
from wakeline.connectors.sink import Load, Receipt, Shelf, SinkSettings, Stored

_OUTBOX, _STAGED, _TABLES, _GENERATION = "stdout/outbox", "stdout/staged", "stdout/tables", "stdout/generation"
_MOST_WAITING = 64
_order = itertools.count()


def drain(shelf: Shelf, out: BinaryIO) -> None:
    for name in shelf.list(_OUTBOX):
        out.write(shelf.get(name) or b"")
        out.flush()
        shelf.delete(name)


class StdoutSink:
    keeps_history: ClassVar[bool] = True
    commit_interval: ClassVar[float] = 0

    def __init__(self, settings: SinkSettings) -> None:
        assert settings.shelf
        self._settings, self._shelf = settings, settings.shelf
        self._names = settings.pipeline, settings.source_database
        self._reports: dict[str, list[bytes]] = {}  # of the tables in the open transaction

    def check(self, tables: Sequence[Table]) -> list[Finding]:
        given = self._settings.address.parameters | self._settings.options
        unknown = [name for name, value in given.items() if (name, value) != ("format", "debezium-json")]
        return [Finding(f"stdout:// does not take this {name}", "Its one format is debezium-json.") for name in unknown]

    def has_rows(self, table: Table) -> bool:
        return False

    def stored(self) -> dict[str, Stored]:
        return dict(filter(None, map(self._record, self._shelf.list(_TABLES))))

    def open(self) -> dict[str, Stored]:
        self._check_generation()
        self._shelf.put(_GENERATION, str(self._settings.generation).encode())
        for name in self._shelf.list(_STAGED):
            self._shelf.delete(name)
        return self.stored()

    def stage(self, load: Load, split: str, rows: Iterable[pa.Table], report: bytes, cursor: Cursor) -> Receipt:
        files, count = [], 0
        for batch in rows:
            reads = as_changes(load.table, batch, Op.READ, cursor.position, time.time_ns() // 1000)
            files.append(f"{_STAGED}/{secrets.token_hex(8)}")
            self._shelf.put(files[-1], debezium.encode(load.table, reads, *self._names, snapshot="true"))
            count += len(batch)
        return Receipt(split, report, count, " ".join(files).encode())

    def prepare(self, table: Table, changes: pa.Table) -> list[bytes]:
        return [debezium.encode(table, changes, *self._names)]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[StdoutSink]:
        self._check_generation()
        self._reports = {}
        yield self

    def begin_load(self, load: Load, replace: bool) -> None:
        if self._record(_record_name(load.table)):
            self.truncate(load.table, Cursor(b"", ""))
        self._reports[load.table.id] = []

    def add_splits(self, load: Load, receipts: Sequence[Receipt]) -> None:
        for name in (name for receipt in receipts for name in receipt.files.decode().split()):
            self._post(self._shelf.get(name) or b"")
            self._shelf.delete(name)
        self._reports[load.table.id] = [*self._stored_reports(load.table), *(receipt.report for receipt in receipts)]

    def end_load(self, load: Load) -> None:
        self._reports[load.table.id] = []

    def apply(self, table: Table, prepared: Sequence[bytes]) -> None:
        self._post(b"".join(prepared))

    def truncate(self, table: Table, cursor: Cursor) -> None:
        self._post(debezium.encode_truncate(table, cursor, *self._names))

    def alter(self, alteration: Alteration) -> None:
        """Each event names its own columns."""

    def save(self, table: Table, progress: bytes) -> None:
        self._check_generation()
        reports = self._reports[table.id] if table.id in self._reports else self._stored_reports(table)
        self._shelf.put(_record_name(table), msgspec.msgpack.encode((table.id, Stored(progress, reports))))

    def objection(self, table: Table, rows: pa.Table) -> str | None:
        return None

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[pa.Table]:
        raise SetupError("stdout:// keeps no rows to read")

    def drop(self) -> None:
        for name in (*self._shelf.list(_OUTBOX), *self._shelf.list(_STAGED), *self._shelf.list(_TABLES), _GENERATION):
            self._shelf.delete(name)

    def close(self) -> None:
        pass

    def _post(self, events: bytes) -> None:
        self._check_generation()
        while len(self._shelf.list(_OUTBOX)) >= _MOST_WAITING:  # whoever reads our output is slow
            time.sleep(0.05)
            self._check_generation()
        name = f"{self._settings.generation:012}-{next(_order):012}-{secrets.token_hex(4)}"
        self._shelf.put(f"{_OUTBOX}/{name}", events)

    def _check_generation(self) -> None:
        if int(self._shelf.get(_GENERATION) or 0) > self._settings.generation:
            raise FencedError("A later start of this pipeline has taken over its output")

    def _record(self, name: str) -> tuple[str, Stored] | None:
        data = self._shelf.get(name)
        return msgspec.msgpack.decode(data, type=tuple[str, Stored]) if data else None

    def _stored_reports(self, table: Table) -> list[bytes]:
        record = self._record(_record_name(table))
        return record[1].reports if record else []


def _record_name(table: Table) -> str:
    return f"{_TABLES}/{hashlib.sha256(table.id.encode()).hexdigest()[:32]}"
