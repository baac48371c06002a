"""The source's SQL connection, and its queries about the server and the binlog."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import pymysql

from wakeline.connectors.core.errors import SetupError, TransientError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.source import SourceSettings
from wakeline.connectors.mysql.connection import Connection, connect, error_code, translated
from wakeline.connectors.mysql.pymysql_adapter import undecoded
from wakeline.connectors.mysql.source.offset import Offset, Place, file_number, position_of

DENIED = {1044, 1142, 1143, 1227}
YEAR = 31_536_000  # the longest time-out that a server takes

_FACTS = ("version", "server_id", "server_uuid", "lower_case_table_names", "binlog_order_commits")
_TRUSTED_IDLE_SECONDS = 5
_CANNOT_LIST = 1220  # the file has been purged, or its last event is only half written


class ListedEvent(NamedTuple):
    """A row of SHOW BINLOG EVENTS."""

    kind: str
    start: int
    end: int
    info: bytes  # a statement is in its client's character set


class Session:
    """One connection, opened at first use. `origin` names the server that it must reach."""

    def __init__(self, settings: SourceSettings, origin: Offset | None, timeout: int) -> None:
        self.settings, self.origin, self._timeout = settings, origin, timeout
        self._connection: Connection | None = None
        self._facts: dict[str, str] = {}
        self._filters: tuple[set[str], set[str]] | None = None
        self._last_used = 0.0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wraps one piece of work and translates its errors. A failure closes the connection, so that it is reset."""
        if self._connection and time.monotonic() - self._last_used > _TRUSTED_IDLE_SECONDS:
            try:
                self.rows("DO 0")
            except pymysql.Error:  # the server's wait_timeout, as a rule
                self.close()
        try:
            with translated(self.settings.address):
                yield
        except BaseException:
            self.close()
            raise

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            timeout = self._timeout
            self._connection = connect(
                self.settings.address, database=None, read_timeout=timeout, write_timeout=timeout
            )
            self._facts, self._filters = self.variables(*_FACTS), None
            self.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            limit = "max_statement_time" if self.mariadb else "max_execution_time"
            self.rows(f"SET lock_wait_timeout = 10, net_write_timeout = 3600, {limit} = 0")
        return self._connection

    def rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            self._last_used = time.monotonic()
            return list(cursor.fetchall())

    def rows_if_allowed(self, sql: str, denied: Container[int] = DENIED) -> list[tuple[Any, ...]] | None:
        """Runs a query, and returns None if it fails with one of the `denied` error codes."""
        try:
            return self.rows(sql)
        except pymysql.Error as error:
            if error_code(error) in denied:
                return None
            raise

    def variables(self, *names: str) -> dict[str, str]:
        """Returns the global variables among `names` that this server has."""
        return dict(self.rows("SHOW GLOBAL VARIABLES WHERE variable_name IN %s", names))

    def status(self, name: str) -> int:
        """Returns one of the server's global status counters."""
        return int(self.rows("SHOW GLOBAL STATUS LIKE %s", name.replace("_", "\\_"))[0][1])

    def fact(self, name: str) -> str:
        """Returns one of the variables that were read on connecting, or an empty string."""
        return self._facts.get(name, "") if self.connection else ""

    @property
    def mariadb(self) -> bool:
        return "mariadb" in self.fact("version").lower()

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.fact("version").split(".")[:2])

    @property
    def identity(self) -> str:
        return self.fact("server_uuid") or self.fact("server_id")

    @property
    def status_statement(self) -> str:
        return "SHOW MASTER STATUS" if self.mariadb or self.version < (8, 2) else "SHOW BINARY LOG STATUS"

    def log_end(self) -> Place:
        status = self.rows(self.status_statement)
        if not status:
            raise SetupError("The server writes no binlog", "Start it with log_bin set.")
        return status[0][0], int(status[0][1])

    def log_events(self, after: Place, limit: int) -> list[ListedEvent]:
        """Lists the first events after a place, as far as its file goes, or none if the server cannot list them now."""
        try:
            with undecoded(self.connection):
                rows = self.rows(f"SHOW BINLOG EVENTS IN %s FROM {after[1]:d} LIMIT {limit:d}", after[0])
        except pymysql.Error as error:
            if error_code(error) == _CANNOT_LIST:
                return []
            raise
        return [ListedEvent(kind.decode(), start, end, info or b"") for _, start, kind, _, end, info in rows]

    def log_filters(self) -> tuple[set[str], set[str]]:
        """Returns the databases in binlog_do_db and in binlog_ignore_db, which only a restart changes."""
        if self._filters is None:
            status = self.rows_if_allowed(self.status_statement)
            only, ignored = status[0][2:4] if status else ("", "")
            self._filters = set(only.split(",")) - {""}, set(ignored.split(",")) - {""}
        return self._filters

    def clock(self) -> int:
        """Returns the server's time, in microseconds since 1970."""
        return int(self.rows("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")[0][0])

    def log_files(self) -> dict[str, int]:
        """Returns the size of each binlog file by its name, oldest first."""
        return {name: int(size) for name, size, *_ in self.rows("SHOW BINARY LOGS")}

    def log_bytes_after(self, place: Place) -> int:
        first, offset = file_number(place[0]), place[1]
        return max(0, sum(size for name, size in self.log_files().items() if file_number(name) >= first) - offset)

    def require_origin(self) -> None:
        if self.origin and self.origin.server != self.identity:
            raise TransientError(
                f"The server that answers is {self.identity}, but the pipeline follows server {self.origin.server}",
                "After a failover it goes on by itself. Otherwise give a URL that always leads to one server.",
            )

    def position(self, place: Place) -> Position:
        self.require_origin()
        return position_of(self.origin.epoch if self.origin else 0, place)

    def end_transaction(self) -> None:
        """Rolls back. If that fails it closes the connection, which ends the transaction too."""
        try:
            if self._connection:
                self.rows("ROLLBACK")
        except pymysql.Error:
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(pymysql.Error):
                connection.close()
