"""ClickHouse's dialect: the journal, the tables, and the way that rows get in and out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from wakeline.connectors.clickhouse import catalog, connection, evolution, layout, types, values
from wakeline.connectors.clickhouse.catalog import HERE, StoredTable
from wakeline.connectors.clickhouse.connection import Connection, listed, literal, quote
from wakeline.connectors.clickhouse.delta import VersionDelta
from wakeline.connectors.clickhouse.evolution import Evolution
from wakeline.connectors.clickhouse.layout import DELETED, DURABLE, ROW, VERSION, Layout
from wakeline.connectors.core.errors import WakelineError
from wakeline.connectors.core.schema import Alteration, Column, Table
from wakeline.connectors.core.sink import SinkSettings
from wakeline.connectors.toolkit.sql_sink.journal_dialect import Commit, Entry, JournalDialect, Step
from wakeline.connectors.toolkit.sql_sink.tracking import DROPPED, damage_error

_JOURNAL = (
    "(pipeline String, generation UInt64, kind String, key String, value Nullable(String), sequence UInt64)"
    " ENGINE = ReplacingMergeTree(sequence) PARTITION BY (pipeline, generation)"
    f" ORDER BY (kind, key, pipeline, generation) SETTINGS {DURABLE}"
)


class ClickHouseDialect(JournalDialect):
    connection: Connection

    def __init__(self, settings: SinkSettings) -> None:
        super().__init__(settings)
        self._has_all_years: bool | None = None

    def connect(self) -> Connection:
        return Connection(self.settings)

    def run(self, statement: str) -> list[tuple[Any, ...]]:
        return self.connection.run(statement)

    def run_repeatable(self, statement: str) -> None:
        self.connection.run_repeatable(statement)

    def classify(self, error: Exception) -> type[WakelineError] | None:
        return connection.classify(error)

    # Names and types

    def quote(self, name: str) -> str:
        return quote(name)

    def literal(self, text: str) -> str:
        return literal(text)

    def name(self, table: Table) -> str:
        return layout.stored_name(table)

    def relation(self, table: Table) -> str:
        return quote(self.name(table))

    def column_type(self, table: Table, column: Column) -> str:
        return types.column_type(table, column)

    def holds(self, actual: str, wanted: str) -> bool:
        return types.holds(actual, wanted)

    # The journal

    def create_journal(self) -> None:
        self.run(f"CREATE TABLE IF NOT EXISTS {self.journal} {_JOURNAL}")

    def entries(self, condition: str) -> list[Entry]:
        query = f"SELECT {', '.join(Entry._fields)} FROM {self.journal} FINAL WHERE {condition} AND value IS NOT NULL"
        return list(map(Entry._make, self.run(query)))

    def append(self, entries: Sequence[Entry]) -> None:
        """One batch of one partition becomes one part, which appears whole or not at all."""
        rows = pa.table(list(zip(*entries, strict=True)), Entry._fields)
        rows = rows.set_column(Entry._fields.index("value"), "value", rows["value"].cast(pa.string()))
        self.connection.insert(self.journal, rows, is_repeatable=True)

    def remove_entries(self, pipeline: str, generation: int) -> None:
        self.run(f"ALTER TABLE {self.journal} DROP PARTITION ({literal(pipeline)}, {generation})")

    # Tables

    def describe(self, table: Table) -> StoredTable | None:
        return catalog.describe(self.connection, table)

    def tables(self, prefix: str) -> list[str]:
        query = f"SELECT name FROM system.tables WHERE {HERE} AND startsWith(name, {literal(prefix)})"
        return [name for (name,) in self.run(query)]

    def drop_table(self, name: str) -> None:
        self.run(f"DROP TABLE IF EXISTS {quote(name)} SYNC")  # else its files would stay for eight minutes

    def create(self, table: Table) -> None:
        catalog.require_free_view(self.connection, table)
        self._create(table)

    def expose(self, table: Table) -> None:
        """Makes the view anew, since it keeps the columns that its table had then."""
        if self.settings.create_tables:
            catalog.require_free_view(self.connection, table)
            self.run(layout.create_view(table))

    def create_staged(self, staged: str, table: Table, names: Sequence[str]) -> None:
        self.run(layout.create_work_table(staged, self._types(table), is_keyless=not table.key))

    def create_staging(self, staged: Table, table: Table, former: Sequence[str], commit: Commit) -> None:
        """A table that stays as it is passes on the indexes, codecs and columns that its owner has given it."""
        stored, wanted = self._settled(table, commit), self._types(table)
        if not evolution.is_replaceable(table, stored):
            if stored.key != table.key:
                raise evolution.irreplaceable_error(table)
            self._create(staged)
            return
        fits = all(name in stored.types and types.holds(stored.types[name], kind) for name, kind in wanted.items())
        if fits and set(former) <= wanted.keys() and stored.comment == Layout.wanted(table).comment:
            self.run(
                f"CREATE TABLE {self.relation(staged)} AS {self.relation(table)} COMMENT {literal(stored.comment)}"
            )
        else:
            self._create(staged)

    def refit(self, table: Table, former: Sequence[str], commit: Commit) -> list[Step]:
        return Evolution(self.connection, table, self._settled(table, commit), commit).refit(former)

    def alter(self, alteration: Alteration, commit: Commit) -> list[Step]:
        table = alteration.new
        return Evolution(self.connection, table, self._settled(table, commit), commit).alter(alteration)

    def replace(self, table: Table, staged: Table, former: Sequence[str], commit: Commit) -> list[Step]:
        """Where the table must stay, the new rows come at one version, and then all older ones are deleted."""
        if evolution.is_replaceable(table, stored := self._settled(table, commit)):
            return [evolution.swap_step(self.connection, table, self.name(staged))]
        self.refit(table, former, commit)
        old, new, insert = commit.next_version(), commit.next_version(), f"INSERT INTO {self.relation(table)}"
        names, placing = listed([*table.names, *[ROW] * (not table.key)]), listed(stored.placing)
        statements = (
            f"{insert} ({names}, {VERSION}) SELECT {names}, {new} FROM {self.current_rows(staged)}",
            f"{insert} ({placing}, {VERSION}, {DELETED}) SELECT {placing}, {old}, 1"
            f" FROM {self.current_rows(table)} AND {VERSION} < {old}",
        )
        return [Step(self.name(table), self.name(staged), statements)]

    def swap(self, step: Step, spare: str, commit: Commit) -> None:
        evolution.swap(self.connection, step, spare, commit)

    # Rows

    def typed(self, table: Table, rows: pa.Table) -> pa.Table:
        return values.typed(table, rows)

    def require_storable(self, table: Table, rows: pa.Table) -> None:
        if not self._has_all_years and (error := values.distant_date(table, rows)):
            if self._has_all_years is None:
                self._has_all_years = values.has_all_years(self.connection)
            if not self._has_all_years:
                raise error

    def bulk_load(self, staged: str, table: Table, rows: pa.Table) -> None:
        self.require_storable(table, rows)
        self.connection.insert(staged, rows)

    def read(self, table: Table, columns: Sequence[str], source: str) -> Iterator[pa.Table]:
        chosen = list(map(table.column, columns))
        terms = ", ".join(f"{values.readable(column)} AS _wakeline_{at}" for at, column in enumerate(chosen))
        for batch in self.connection.stream(f"SELECT {terms} FROM {source}"):
            yield pa.table(list(map(values.decode, chosen, batch.columns)), list(columns))

    def current_rows(self, table: Table) -> str:
        return layout.current_rows(table)

    def has_versions(self, table: Table) -> bool:
        return bool(self.run(f"SELECT 1 FROM {self.relation(table)} WHERE {layout.in_shard(table)} LIMIT 1"))

    def last_version(self, table: Table) -> int:
        return int(self.run(f"SELECT max({VERSION}) FROM {self.relation(table)}")[0][0])

    def delta(self, table: Table, commit: Commit) -> VersionDelta:
        return VersionDelta(self, table, self._stored(table), commit)

    def _types(self, table: Table) -> dict[str, str]:
        return {column.name: types.column_type(table, column) for column in table.columns}

    def _create(self, table: Table) -> None:
        self.run(
            layout.create_table(self.name(table), table, self._types(table), catalog.is_replicated(self.connection))
        )

    def _stored(self, table: Table) -> StoredTable:
        if not (stored := self.describe(table)):
            raise damage_error(table, DROPPED)
        if not stored.is_durable:
            raise catalog.not_durable(table)
        return stored

    def _settled(self, table: Table, commit: Commit) -> StoredTable:
        evolution.cancel_alterations(self.connection, table, commit)
        return self._stored(table)
