"""Mirrors each table into a Delta table, by copy-on-write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import ClassVar

import msgspec
import pyarrow as pa

from wakeline.connectors.compaction import compact
from wakeline.connectors.delta.draft import RELOAD, Draft, misfit, refuse_nulls
from wakeline.connectors.delta.edits import Verb, pack, steps, unpack
from wakeline.connectors.delta.ledger import Ledger, table_folder
from wakeline.connectors.delta.log import Version
from wakeline.connectors.delta.parquet import FILE_BYTES, read_file, write_files
from wakeline.connectors.delta.store import explained, make_store
from wakeline.connectors.delta.types import as_text, delta_schema, typed
from wakeline.connectors.errors import RowError, SetupError, TableError, TransientError, WakelineError
from wakeline.connectors.findings import Finding
from wakeline.connectors.positions import Cursor
from wakeline.connectors.schema import Alteration, Table
from wakeline.connectors.sink import Load, Receipt, SinkSettings, Stored

_NEEDS_COLUMN_MAPPING = frozenset(" ,;{}()\n\t=")


class DeltaSink:
    keeps_history: ClassVar[bool] = False
    commit_interval: ClassVar[float] = 10.0

    def __init__(self, settings: SinkSettings) -> None:
        self._settings, self._place = settings, str(settings.address)
        globs = settings.options.get("text_columns", "").split(",")
        self._text_columns = [glob.strip() for glob in globs if glob.strip()]

    @cached_property
    def _ledger(self) -> Ledger:
        settings = self._settings
        if unknown := sorted(set(settings.options) - {"text_columns"}):
            raise SetupError(f"A Delta sink has no option {unknown[0]}", "Its only option is text_columns.")
        return Ledger(make_store(settings.address), settings.pipeline, settings.generation)

    def _latest(self, table: Table) -> Version | None:
        return Version.latest(self._ledger.store, table_folder(table))

    def check(self, tables: Sequence[Table]) -> list[Finding]:
        try:
            with explained(self._place):
                return self._ledger.store.check() or [found for table in tables for found in self._check_table(table)]
        except WakelineError as error:
            return [Finding(error.cause, error.remedy)]

    def _check_table(self, table: Table) -> Iterator[Finding]:
        try:
            delta_schema(table, self._text_columns)
        except TableError as error:
            yield Finding(error.cause, error.remedy)
        if odd := [name for name in table.names if _NEEDS_COLUMN_MAPPING & set(name)]:
            problem = f"Some Delta readers refuse a column name such as {odd[0]!r} in {table.id}"
            yield Finding(problem, "Rename the column if yours does.", fatal=False)
        version = self._latest(table)
        if version is None and not self._settings.create_tables:
            yield Finding(f"There is no Delta table for {table.id}", "Make one, or set sink.create: tables.")
        if version and (obstacle := version.obstacle()):
            problem = f"The Delta table for {table.id} uses {obstacle}, which Wakeline cannot keep"
            yield Finding(problem, "Remove the table and let Wakeline make it.")

    def has_rows(self, table: Table) -> bool:
        with explained(f"{table.id} in {self._place}"):
            version = self._latest(table)
            return version is not None and any(file.rows != 0 for file in version.files())

    def stored(self) -> dict[str, Stored]:
        return self._stored(fence=False)

    def open(self) -> dict[str, Stored]:
        with explained(self._place):
            self._ledger.raise_generation()
        return self._stored(fence=True)

    def _stored(self, fence: bool) -> dict[str, Stored]:
        with explained(self._place):
            records = self._ledger.records(fence)
        return {table: Stored(record.progress, list(record.reports.values())) for table, record in records.items()}

    def stage(self, load: Load, split: str, rows: Iterable[pa.Table], report: bytes, cursor: Cursor) -> Receipt:
        table, schema = load.table, delta_schema(load.table, self._text_columns)
        with explained(f"{table.id} in {self._place}"):
            self._ledger.check_generation()
            pieces = (typed(table, piece, schema) for piece in rows)
            files = list(
                write_files(self._ledger.store, table_folder(table), self._ledger.load_prefix(load.id), pieces)
            )
        return Receipt(split, report, sum(file.rows or 0 for file in files), msgspec.msgpack.encode(files))

    def prepare(self, table: Table, changes: pa.Table) -> list[bytes]:
        if not len(changes):
            return []
        schema = delta_schema(table, self._text_columns)
        return [pack(verb, typed(table, rows, schema)) for verb, rows in steps(compact(table, changes))]

    @contextmanager
    def transaction(self) -> Iterator[DeltaTransaction]:
        transaction = DeltaTransaction(self._ledger, self._text_columns, self._settings.create_tables)
        try:
            yield transaction
            transaction.commit()
        finally:
            transaction.discard()

    def objection(self, table: Table, rows: pa.Table) -> str | None:
        try:
            typed(table, rows, delta_schema(table, self._text_columns))
            with explained(f"{table.id} in {self._place}"):
                if version := self._latest(table):
                    refuse_nulls(table, rows, version.schema)
        except RowError as error:
            return str(error)
        return None

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema(map(delta_schema(table, self._text_columns).field, columns))
        with explained(f"{table.id} in {self._place}"):
            version = self._latest(table)
            if version is None:
                return
            found = pa.schema([field.with_nullable(True) for field in version.schema])
            if problem := version.obstacle() or misfit(schema, found):
                raise TableError(f"The Delta table for {table.id} does not fit: {problem}", RELOAD)
            for file in version.files():
                for rows in read_file(self._ledger.store, table_folder(table), file, schema):
                    yield pa.table([as_text(column.combine_chunks()) for column in rows.columns], list(columns))

    def drop(self) -> None:
        with explained(self._place):
            self._ledger.drop()

    def close(self) -> None:
        self.__dict__.pop("_ledger", None)


class DeltaTransaction:
    def __init__(self, ledger: Ledger, text_columns: Sequence[str], may_create: bool) -> None:
        self._ledger, self._text_columns, self._may_create = ledger, text_columns, may_create
        self._drafts: dict[str, Draft] = {}

    @contextmanager
    def _explained(self, table_id: str) -> Iterator[None]:
        try:
            with explained(f"{table_id} in {self._ledger.store.uri}"):
                yield
        except (TransientError, TableError):
            with explained(self._ledger.store.uri):
                self._ledger.check_generation()  # a later start may be the cause
            raise

    @contextmanager
    def _draft(self, table: Table, only_progress: bool = False) -> Iterator[Draft]:
        with self._explained(table.id):
            if table.id not in self._drafts:
                self._drafts[table.id] = Draft(self._ledger, table, only_progress)
            yield self._drafts[table.id]

    def begin_load(self, load: Load, replace: bool) -> None:
        with self._draft(load.table) as draft:
            draft.begin_load(load, delta_schema(load.table, self._text_columns), replace, self._may_create)

    def add_splits(self, load: Load, receipts: Sequence[Receipt]) -> None:
        with self._draft(load.table) as draft:
            draft.flush()
            draft.add_splits(load, receipts)

    def end_load(self, load: Load) -> None:
        with self._draft(load.table) as draft:
            draft.require(delta_schema(load.table, self._text_columns))
            draft.end_load(load)

    def apply(self, table: Table, prepared: Sequence[bytes]) -> None:
        with self._draft(table) as draft:
            draft.require(delta_schema(table, self._text_columns))
            for verb, rows in map(unpack, prepared):
                if verb != Verb.DELETE:
                    refuse_nulls(table, rows, draft.schema)
                draft.hold((verb, rows))
                # Batches are gathered, up to a limit for all tables, so that a file is not rewritten for each.
                while sum(other.held_bytes for other in self._drafts.values()) > FILE_BYTES:
                    max(self._drafts.values(), key=lambda other: other.held_bytes).flush()

    def truncate(self, table: Table, cursor: Cursor) -> None:
        with self._draft(table) as draft:
            draft.require(delta_schema(table, self._text_columns))
            draft.truncate()

    def alter(self, alteration: Alteration) -> None:
        with self._draft(alteration.new) as draft:
            draft.alter(alteration, delta_schema(alteration.new, self._text_columns))

    def save(self, table: Table, progress: bytes) -> None:
        with self._draft(table, only_progress=True) as draft:
            draft.save(progress)

    def commit(self) -> None:
        for table_id, draft in self._drafts.items():
            if draft.saved:
                with self._explained(table_id):
                    draft.commit()

    def discard(self) -> None:
        for draft in self._drafts.values():
            with suppress(WakelineError), explained(""):  # no version names these files, so they only take room
                draft.discard()
