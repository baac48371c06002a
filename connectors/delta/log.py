"""One version of a Delta table, and the commit that follows exactly that version."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, TableFeatures, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, RemoveAction

from wakeline.connectors.delta.parquet import DataFile, has_bounds
from wakeline.connectors.delta.store import Store
from wakeline.connectors.errors import TransientError

_DESCRIPTION = "Replicated by Wakeline"
# Every commit replaces files, so Delta's default of a week would keep thousands of copies of a busy table.
_PROPERTIES = {"delta.deletedFileRetentionDuration": "interval 1 hours"}
_HARMLESS_FEATURES = {"timestampNtz", "appendOnly", "invariants"}
_NO_UPKEEP = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)


class Overtaken(TransientError):
    def __init__(self, uri: str) -> None:
        super().__init__(f"Another writer committed to {uri} first", "If this goes on, stop the other writer.")


class Version:
    def __init__(self, store: Store, folder: str, table: DeltaTable) -> None:
        self._store, self._folder, self._table = store, folder, table
        self.number = table.version()

    @classmethod
    def latest(cls, store: Store, folder: str) -> Version | None:
        try:
            return cls(store, folder, DeltaTable(f"{store.uri}/{folder}", storage_options=store.options))
        except TableNotFoundError:
            # deltalake says the same of a folder that it may not read.
            if any(name.endswith(".json") for name in store.list(f"{folder}/_delta_log")):
                raise
            return None

    @classmethod
    def create(cls, store: Store, folder: str, schema: pa.Schema) -> Version:
        uri = f"{store.uri}/{folder}"
        table = DeltaTable.create(
            uri,
            schema,
            description=_DESCRIPTION,
            configuration=_PROPERTIES,
            storage_options=store.options,
            commit_properties=CommitProperties(max_commit_retries=0),
        )
        if table.version() != 0:
            raise Overtaken(uri)
        store.sync(f"{folder}/_delta_log/{0:020}.json")
        return cls(store, folder, table)

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema(self._table.schema().to_arrow())

    @property
    def is_ours(self) -> bool:
        return self._table.metadata().description == _DESCRIPTION

    def mark(self, name: str) -> int | None:
        return self._table.transaction_version(name)

    def files(self) -> list[DataFile]:
        actions = pa.table(self._table.get_add_actions())
        names, sizes, counts = (actions[name].to_pylist() for name in ("path", "size_bytes", "num_records"))
        bounds: list[dict[str, tuple[Any, Any]]] = [{} for _ in names]
        if names and {"min", "max"} <= set(actions.column_names):
            least, greatest = actions["min"].combine_chunks(), actions["max"].combine_chunks()
            for name in (field.name for field in least.type if has_bounds(field.type)):
                ends = least.field(name).to_pylist(), greatest.field(name).to_pylist()
                for known, low, high in zip(bounds, *ends, strict=True):
                    if low is not None and high is not None:
                        known[name] = low, high
        return list(map(DataFile, map(unquote, names), sizes, counts, bounds))

    def obstacle(self) -> str | None:
        """What the table uses that a writer of plain files would break."""
        metadata, protocol = self._table.metadata(), self._table.protocol()
        if metadata.partition_columns:
            return "partitions"
        if metadata.configuration.get("delta.appendOnly", "").lower() == "true":
            return "delta.appendOnly"
        if "delta.setTransactionRetentionDuration" in metadata.configuration:
            return "delta.setTransactionRetentionDuration"
        if any(b"delta.invariants" in (field.metadata or {}) for field in self.schema):
            return "invariants"
        if 2 < protocol.min_writer_version < 7:
            return f"the features of writer version {protocol.min_writer_version}"
        return ", ".join(sorted(set(protocol.writer_features or ()) - _HARMLESS_FEATURES)) or None

    def make_room(self, schema: pa.Schema) -> bool:
        """Commits the protocol that `schema` needs, if it must: deltalake would leave the table unreadable."""
        if pa.timestamp("us") not in schema.types or "timestampNtz" in (self._table.protocol().writer_features or ()):
            return False
        feature = TableFeatures.TimestampWithoutTimezone
        self._advance(lambda **how: self._table.alter.add_feature(feature, True, **how), {})
        return True

    def add_columns(self, fields: Sequence[pa.Field]) -> None:
        added = Schema.from_arrow(pa.schema(fields)).fields
        self._advance(lambda **how: self._table.alter.add_columns(added, **how), {})

    def commit(
        self,
        marks: dict[str, int],
        added: Sequence[DataFile] = (),
        removed: Sequence[DataFile] = (),
        schema: pa.Schema | None = None,
    ) -> None:
        """With a `schema`, all of the old files go."""
        now = time.time_ns() // 1_000_000
        actions: list[AddAction | RemoveAction] = [
            AddAction(file.name, file.size, {}, now, True, file.statistics) for file in added
        ]
        if schema is None:
            actions += [RemoveAction(file.name, True, now, file.size, {}) for file in removed]
        mode, columns = ("append", self._table.schema()) if schema is None else ("overwrite", schema)
        self._advance(lambda **how: self._table.create_write_transaction(actions, mode, columns, **how), marks)

    def _advance(self, write: Callable[..., None], marks: dict[str, int]) -> None:
        transactions = [Transaction(name, value) for name, value in marks.items()]
        # With no retries, deltalake writes the very next version or nothing.
        properties = CommitProperties(max_commit_retries=0, app_transactions=transactions)
        try:
            write(commit_properties=properties, post_commithook_properties=_NO_UPKEEP)
        except CommitFailedError:
            latest = Version.latest(self._store, self._folder)
            if latest and latest.number > self.number:
                raise Overtaken(f"{self._store.uri}/{self._folder}") from None
            raise
        self.number += 1
        self._store.sync(f"{self._folder}/_delta_log/{self.number:020}.json")

    def tidy(self) -> None:
        """Deletes the files and log entries that the table's retention has let go, and writes a checkpoint."""
        try:
            self._table.update_incremental()
            # First, since a checkpoint forgets expired files. A full vacuum could take a later writer's files.
            self._table.vacuum(dry_run=False, post_commithook_properties=_NO_UPKEEP)
            self._table.create_checkpoint()
            for name in self._store.list(f"{self._folder}/_delta_log"):
                if name.startswith((f"{self._table.version():020}", "_last_checkpoint")):
                    self._store.sync(f"{self._folder}/_delta_log/{name}")
            self._table.cleanup_metadata()
        except (DeltaError, OSError) as error:  # the data is committed, and the next round tries again
            logging.getLogger(__name__).warning("Could not tidy %s: %s", self._folder, type(error).__name__)
