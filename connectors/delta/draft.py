"""The next version of one table: the files that a transaction writes, until a single commit makes them real."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import pyarrow as pa

from wakeline.connectors.compaction import Indices
from wakeline.connectors.delta.edits import Edit, KeyedEdit, MultisetEdit, Step
from wakeline.connectors.delta.ledger import Ledger, Record, table_folder
from wakeline.connectors.delta.log import Overtaken, Version
from wakeline.connectors.delta.parquet import DataFile, conform, read_file, write_files
from wakeline.connectors.delta.types import convert
from wakeline.connectors.errors import RowError, SchemaMovedError, TableError
from wakeline.connectors.schema import Alteration, Table
from wakeline.connectors.sink import Load, Receipt

_FOLD = 8  # this many small files of about one size become one
_TIDY_EVERY = 20  # commits
_NO_COLUMNS = pa.schema([("nothing", pa.int8())])
RELOAD = "Load the table again, with sink.existing: replace."


def misfit(wanted: pa.Schema, found: pa.Schema) -> str | None:
    """Why rows of `wanted` cannot go into a table that has `found`."""
    for field in wanted:
        if found.get_field_index(field.name) < 0:
            return f"it has no column {field.name}"
        if (kind := found.field(field.name).type) != field.type:
            return f"its column {field.name} is {kind}, not {field.type}"
    required = [field.name for field in found if not field.nullable and field.name not in wanted.names]
    return f"its column {required[0]} needs a value" if required else None


def refuse_nulls(table: Table, rows: pa.Table, schema: pa.Schema) -> None:
    for field in schema:
        if not field.nullable and field.name in rows.column_names and rows[field.name].null_count:
            raise RowError(f"Column {field.name} of the Delta table for {table.id} takes no NULL", "Let it take NULL.")


class Draft:
    def __init__(self, ledger: Ledger, table: Table, only_progress: bool) -> None:
        self._ledger, self._store, self._table = ledger, ledger.store, table
        self._open(table_folder(table))
        if only_progress and self._before is None:  # a table that is there is not ours yet
            self._open(ledger.stand_in(table.id))
        if not only_progress and self._version and (obstacle := self._version.obstacle()):
            cause = f"The Delta table for {table.id} uses {obstacle}, which Wakeline cannot keep"
            raise TableError(cause, "Remove the table and let Wakeline create it.")
        self._record = copy.deepcopy(self._before) or Record()
        self.schema = self._version.schema if self._version else _NO_COLUMNS
        self._base = self._version.files() if self._version and not only_progress else []
        self._files = {file.name: file for file in self._base}
        self._written: set[str] = set()
        self._new_schema = False
        self._new_columns: list[pa.Field] = []
        self._run: list[Step] = []
        self.held_bytes = 0
        self.saved = False

    def _open(self, folder: str) -> None:
        self._folder, self._version = folder, Version.latest(self._store, folder)
        self._before = self._ledger.read(folder, self._version)

    def begin_load(self, load: Load, schema: pa.Schema, replace: bool, may_create: bool) -> None:
        name = load.table.id
        if not self._version and not may_create:
            raise TableError(f"There is no Delta table for {name}", "Create it, or set sink.create: tables.")
        if any(file.rows != 0 for file in self._base) and not (load.table.key if load.merge else replace):
            how = "replace" if not load.table.key else "replace or merge"
            raise TableError(f"The Delta table for {name} already has rows", f"Set sink.existing to {how}.")
        if not load.merge:
            self.truncate()
        problem = misfit(schema, self.schema)
        if replace or load.merge or not self._version or self._version.is_ours:
            if problem or len(schema) != len(self.schema):
                self._reshape(schema, {name: name for name in schema.names if name in self.schema.names}, {})
        elif problem:
            raise TableError(f"The Delta table for {name} does not fit: {problem}", RELOAD)
        self._record = Record(load=load.id, commits=self._record.commits)

    def add_splits(self, load: Load, receipts: Sequence[Receipt]) -> None:
        if self._record.load != load.id:
            raise SchemaMovedError(f"This load of {load.table.id} has ended, or another has begun")
        for receipt in receipts:
            if receipt.split in self._record.reports:
                continue
            self._record.reports[receipt.split] = receipt.report
            for file in msgspec.msgpack.decode(receipt.files, type=list[DataFile]):
                if required := [field for field in self.schema if not field.nullable]:
                    for rows in self._read(file, pa.schema([field.with_nullable(True) for field in required])):
                        refuse_nulls(load.table, rows, self.schema)
                if load.merge and load.table.key:
                    keys = pa.concat_tables(self._read(file, pa.schema(map(self.schema.field, load.table.key))))
                    self._edit(Edit(keys, self.schema.empty_table()))
                self._files[file.name] = file
                self._record.loaded_files.append(file.name)

    def end_load(self, load: Load) -> None:
        if self._record.load == load.id:
            self._record = Record(commits=self._record.commits)

    def require(self, schema: pa.Schema) -> None:
        if problem := misfit(schema, self.schema) if self._version else "it is gone":
            raise TableError(f"The Delta table for {self._table.id} does not fit: {problem}", RELOAD)

    def hold(self, step: Step) -> None:
        self._run.append(step)
        self.held_bytes += step[1].nbytes

    def flush(self) -> None:
        run, self._run, self.held_bytes = self._run, [], 0
        if run:
            key = self._table.key
            self._edit(KeyedEdit(self.schema, key, run) if key else MultisetEdit(self.schema, run))

    def truncate(self) -> None:
        self._run, self.held_bytes = [], 0
        self._replace(list(self._files.values()), [])

    def alter(self, alteration: Alteration, schema: pa.Schema) -> None:
        origins, old = alteration.origins, self.schema
        if lost := sorted(set(origins.values()) - set(old.names)):
            raise TableError(f"The Delta table for {self._table.id} has no column {lost[0]}", RELOAD)
        taken = {name.lower() for name in (*alteration.old.names, *schema.names)}
        theirs = [field for field in old if field.name.lower() not in taken]
        kept = pa.schema([*(field for field in schema if field.name in origins), *theirs])
        in_place = all(new == name for new, name in origins.items()) and len(kept) == len(old)
        if in_place and not alteration.fills and not misfit(kept, old):
            self._new_columns = [field for field in schema if field.name not in origins]
        else:
            origins = origins | {field.name: field.name for field in theirs}
            self._reshape(pa.schema([*schema, *theirs]), origins, alteration.fills)

    def save(self, progress: bytes) -> None:
        self.flush()
        if list(self._files.values()) != self._base:
            self._fold()
        self._record.progress, self.saved = progress, True

    def commit(self) -> None:
        base = {file.name for file in self._base}
        added = [file for file in self._files.values() if file.name not in base]
        removed = [file for file in self._base if file.name not in self._files]
        if not (added or removed or self._new_schema or self._new_columns) and self._record == self._before:
            self._ledger.check_generation()
            return
        self._ledger.enlist(self._table)
        self._record.commits += 1
        version = self._ready_version()
        marks = self._ledger.write(self._folder, version, self._record)
        self._ledger.check_generation()
        self._written.clear()  # a commit that reports failure may still have landed
        version.commit(marks, added, removed, self.schema if self._new_schema else None)
        self._ledger.prune(self._folder, version.number)
        self._clear_staged()
        if self._record.commits % _TIDY_EVERY == 0:
            version.tidy()

    def _ready_version(self) -> Version:
        """Makes the commits that must come first. None of them changes a row, and each may be repeated."""
        version = self._version
        if version is None or self._new_schema or self._new_columns:
            self._ledger.check_generation()
        if version is None:
            self._new_schema = False
            return Version.create(self._store, self._folder, self.schema)
        if self._new_columns:
            version.add_columns(self._new_columns)
        elif not (self._new_schema and version.make_room(self.schema)):
            return version
        latest = Version.latest(self._store, self._folder)
        if latest is None or latest.number != version.number:
            raise Overtaken(f"{self._store.uri}/{self._folder}")
        return latest

    def _clear_staged(self) -> None:
        """Deletes what a load that is now over staged and never added."""
        if self._before and self._before.load and self._before.load != self._record.load:
            prefix = self._ledger.load_prefix(self._before.load)
            added = {*self._before.loaded_files, *self._files, *(file.name for file in self._base)}
            for name in self._store.list(self._folder):
                if name.startswith(prefix) and name not in added:
                    self._store.delete(f"{self._folder}/{name}")

    def discard(self) -> None:
        for name in self._written:
            self._store.delete(f"{self._folder}/{name}")

    def _read(self, file: DataFile, schema: pa.Schema) -> Iterator[pa.Table]:
        return read_file(self._store, self._folder, file, schema)

    def _replace(self, files: Sequence[DataFile], rows: Iterable[pa.Table]) -> None:
        for file in write_files(self._store, self._folder, "part-", rows):
            self._files[file.name] = file
            self._written.add(file.name)
        for file in files:
            del self._files[file.name]
            if file.name in self._written:
                self._store.delete(f"{self._folder}/{file.name}")
                self._written.remove(file.name)

    def _edit(self, edit: Edit) -> None:
        def revised(file: DataFile, matches: Indices) -> Iterator[pa.Table]:
            start = 0
            for rows in self._read(file, self.schema):
                yield edit.revise(rows, matches[start : start + len(rows)])
                start += len(rows)

        for file in filter(edit.may_touch, list(self._files.values())):
            matches = edit.match(self._read(file, edit.columns))
            if (matches >= 0).any():
                self._replace([file], revised(file, matches))
        self._replace([], [edit.additions])

    def _fold(self) -> None:
        """Joining only files of a size keeps the number of times that a row is copied logarithmic."""
        tiers = defaultdict(list)
        for file in self._files.values():
            if file.is_small:
                tiers[file.size.bit_length() // 3].append(file)
        for files in tiers.values():
            if len(files) >= _FOLD:
                self._replace(files, (rows for file in files for rows in self._read(file, self.schema)))

    def _reshape(self, schema: pa.Schema, origins: dict[str, str], fills: dict[str, str]) -> None:
        def reshaped(rows: pa.Table) -> pa.Table:
            values = {name: pa.repeat(fill, len(rows)) for name, fill in fills.items()}
            values |= {name: rows[origin].combine_chunks() for name, origin in origins.items()}
            try:
                made = {name: convert(self._table, column, schema.field(name)) for name, column in values.items()}
            except RowError as error:  # no incoming row is to blame
                raise TableError(error.cause, error.remedy) from None
            return conform(pa.table(made), schema)

        files = list(self._files.values())
        self._replace(files, (reshaped(rows) for file in files for rows in self._read(file, self.schema)))
        self.schema, self._new_schema = schema, True
