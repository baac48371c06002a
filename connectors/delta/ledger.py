"""A pipeline's bookkeeping in a lake: its generation, its tables, and each table's record of progress.

A record is a small file that never changes. The table's commit names it in a `txn` action, which Delta carries
through checkpoints, so the record takes effect exactly when the data does.

Fencing:
1. A writer lists its table here, reads the table's version, checks the generation, and commits the next version.
2. A later start raises the generation, and then commits to each listed table.
A writer that passed its check read its version before that commit, and so finds the next one taken. A table is
always created empty, in a commit of its own, so that this holds for its first rows too.
"""

from __future__ import annotations

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from msgspec import Struct

from wakeline.connectors.delta.log import Overtaken, Version
from wakeline.connectors.delta.store import Store
from wakeline.connectors.errors import FencedError, PipelineError
from wakeline.connectors.formats.paths import digest, path_segment
from wakeline.connectors.schema import Table

_NONE = -1  # a `txn` action cannot be removed
_RANDOM_BITS = 24  # a record's number is its version and these, so that rivals for a version never share a file


class Record(Struct):
    progress: bytes = b""
    load: str | None = None
    reports: dict[str, bytes] = {}  # by split
    loaded_files: list[str] = []
    commits: int = 0


def table_folder(table: Table) -> str:
    return "/".join(path_segment(name, in_url=True) for name in (table.schema, table.name))


class Ledger:
    def __init__(self, store: Store, pipeline: str, generation: int) -> None:
        self.store, self._pipeline, self._generation = store, pipeline, generation
        self._home = f"_wakeline/{pipeline}"
        self._record_mark, self._generation_mark = f"wakeline/{pipeline}/record", f"wakeline/{pipeline}/generation"
        self._listed: set[str] = set()

    def stand_in(self, table_id: str) -> str:
        """The folder of an empty Delta table that holds the progress of a table that the lake does not have."""
        return f"{self._home}/absent/{digest(table_id)}"

    def load_prefix(self, load_id: str) -> str:
        return f"load-{digest(f'{self._pipeline}/{load_id}')[:16]}-"

    def check_generation(self) -> None:
        if any(int(name) > self._generation for name in self.store.list(f"{self._home}/generations")):
            cause = f"A later start of pipeline {self._pipeline} has taken over {self.store.uri}"
            raise FencedError(cause, "Let that one run.")

    def enlist(self, table: Table) -> None:
        if table.id not in self._listed:
            entry = msgspec.json.encode([table.id, table_folder(table)])
            self.store.put(f"{self._home}/tables/{digest(table.id)}", entry)
            self._listed.add(table.id)

    def read(self, folder: str, version: Version | None) -> Record | None:
        number = version.mark(self._record_mark) if version else None
        if version is None or number is None or number == _NONE:
            return None
        try:
            with self.store.open(f"{folder}/{self._home}/{number}") as file:
                return msgspec.msgpack.decode(file.read(), type=Record)
        except (FileNotFoundError, msgspec.DecodeError):
            latest = Version.latest(self.store, folder)
            if latest and latest.number > version.number:
                raise Overtaken(f"{self.store.uri}/{folder}") from None
            raise PipelineError(
                f"The record of progress in {self.store.uri}/{folder}/{self._home} is missing or damaged",
                "Restore it, or drop the pipeline and load again with sink.existing: replace.",
            ) from None

    def write(self, folder: str, version: Version, record: Record) -> dict[str, int]:
        """Returns the marks with which the commit after `version` adopts the record."""
        number = (version.number + 1) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        self.store.put(f"{folder}/{self._home}/{number}", msgspec.msgpack.encode(record))
        return {self._record_mark: number, self._generation_mark: self._generation}

    def prune(self, folder: str, committed: int) -> None:
        """Deletes the records from before a version. The last of them stays, for a reader that is a moment behind."""
        numbers = sorted(map(int, self.store.list(f"{folder}/{self._home}")))
        for number in [number for number in numbers if number >> _RANDOM_BITS < committed][:-1]:
            self.store.delete(f"{folder}/{self._home}/{number}")

    def raise_generation(self) -> None:
        self.check_generation()
        self.store.put(f"{self._home}/generations/{self._generation}", b"")
        for name in self.store.list(f"{self._home}/generations"):
            if int(name) < self._generation:
                self.store.delete(f"{self._home}/generations/{name}")

    def records(self, fence: bool) -> dict[str, Record]:
        def visit(entry: str) -> tuple[str, Record | None]:
            table_id, folders = self._locate(entry)
            own, stand_in = (self._latest_record(folder, fence) for folder in folders)
            return table_id, own or stand_in

        with ThreadPoolExecutor(8) as pool:
            found = pool.map(visit, self.store.list(f"{self._home}/tables"))
            return {table_id: record for table_id, record in found if record}

    def _locate(self, entry: str) -> tuple[str, tuple[str, str]]:
        with self.store.open(f"{self._home}/tables/{entry}") as file:
            table_id, folder = msgspec.json.decode(file.read())
        return table_id, (folder, self.stand_in(table_id))

    def _latest_record(self, folder: str, fence: bool) -> Record | None:
        while True:
            with suppress(Overtaken):
                version = Version.latest(self.store, folder)
                if fence and version and version.mark(self._generation_mark) != self._generation:
                    self.check_generation()
                    version.commit({self._generation_mark: self._generation})
                return self.read(folder, version)

    def drop(self) -> None:
        for entry in self.store.list(f"{self._home}/tables"):
            _, (folder, _) = self._locate(entry)
            if version := Version.latest(self.store, folder):
                version.commit({self._record_mark: _NONE, self._generation_mark: _NONE})
            self.store.delete_tree(f"{folder}/{self._home}")
        self.store.delete_tree(self._home)
        self._listed.clear()
