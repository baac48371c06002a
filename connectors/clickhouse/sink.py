"""The sink for `clickhouse://`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import ClassVar

from wakeline.connectors.clickhouse import catalog, layout
from wakeline.connectors.clickhouse.connection import Connection, Options
from wakeline.connectors.clickhouse.dialect import ClickHouseDialect
from wakeline.connectors.core.errors import TableError, WakelineError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.core.limits import SinkLimits, Special
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.sink import Stored
from wakeline.connectors.core.transport import transport_warnings
from wakeline.connectors.toolkit.sql_sink.journal_sink import JournalSink

_DATES = frozenset({Special.ZERO_DATES, Special.INFINITE_DATES, Special.INVALID_DATES, Special.DISTANT_DATES})


class ClickHouseSink(JournalSink):
    system = "ClickHouse"
    option_names = Options.names()
    dialect = ClickHouseDialect
    commit_interval: ClassVar[float] = 2.0  # each commit adds a part to each table that it changes
    sorts_batches = True
    limits = SinkLimits(lacks=_DATES | {Special.NON_FINITE_NUMBERS})

    def open(self) -> dict[str, Stored]:
        """Also brings back the views that someone has dropped."""
        stored, dialect = super().open(), self._session.dialect
        with self._session.connected():
            present = set(dialect.tables(""))
            for table in (record.table for record in self._owners.records()):
                if dialect.name(table) in present and table.name not in present:
                    dialect.expose(table)
        return stored

    def _findings(self, tables: Sequence[Table]) -> Iterator[Finding]:
        address, connection = self.settings.address, self._session.dialect.connection
        tls = Options.of(self.settings).uses_tls(address)
        yield from transport_warnings(
            self.system, address.host, is_encrypted=tls, is_verified=tls, remedy="Add ?tls=true to its URL."
        )
        [(engine,)] = connection.run("SELECT engine FROM system.databases WHERE name = currentDatabase()")
        if engine not in ("Atomic", "Replicated", "Shared"):
            yield Finding(f"The database {address.path} has the engine {engine}", "Name one with the engine Atomic.")
        names = {layout.stored_name(table): table for table in tables}
        for table in tables:
            if taken := next((name for name in table.names if name.startswith("_wakeline_")), None):
                yield Finding(
                    f"{table.id} has a column {taken}, a name for Wakeline's own", "Rename it in a projection."
                )
            if table.name in names:
                yield Finding(f"{table.id} would land on the versions of {names[table.name].id}", "Give it a `route`.")
            try:
                layout.Layout.wanted(table)
                if self.settings.create_tables:
                    catalog.require_free_view(connection, table)
            except TableError as error:
                yield Finding(error.cause, error.remedy)
            yield from _durability_findings(connection, table)
        yield from super()._findings(tables)

    def _failure_finding(self, error: WakelineError) -> Finding:
        remedy = "Check the URL's host, HTTP port, login and database, and whether the server expects TLS."
        return Finding(error.cause, error.remedy or remedy)


def _durability_findings(connection: Connection, table: Table) -> Iterator[Finding]:
    stored = None
    with suppress(TableError):  # the general checks report a wrong engine
        stored = catalog.describe(connection, table)
    if stored and not stored.is_durable:
        error = catalog.not_durable(table)
        yield Finding(error.cause, error.remedy)
