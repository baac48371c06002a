"""Reads a MySQL table by key range or by key, between a low and a high watermark."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence

import pyarrow as pa
import pymysql

from wakeline.connectors.core.errors import SchemaMovedError, TableError, TransientError
from wakeline.connectors.core.positions import Key, KeyRange, Watermark
from wakeline.connectors.core.schema import Column, Kind, Table
from wakeline.connectors.core.source import Hook, Scan
from wakeline.connectors.mysql.connection import Connection, error_code, explain, qualified, quote
from wakeline.connectors.mysql.pymysql_adapter import abandon_result
from wakeline.connectors.mysql.source import catalog, unversioned
from wakeline.connectors.mysql.source.digest import row_hash
from wakeline.connectors.mysql.source.session import DENIED, Session
from wakeline.connectors.mysql.source.watermarks import open_snapshot
from wakeline.connectors.mysql.values.text import fetch, literal, read_result, select_list
from wakeline.connectors.toolkit.sql_source.dialect import Comparison, ScanDialect

_REDEFINED = 1412
_NO_COLUMN = 1054
_HASH = Column("", Kind.INTEGER, "bigint unsigned", unsigned=True)


class MySQLDialect(ScanDialect):
    name = "mysql"
    has_limit = True
    keys_per_query = 1000

    def quote(self, name: str) -> str:
        return quote(name)

    def constant(self, column: Column, value: str) -> str:
        return literal(column, value)

    def key_terms(self, table: Table) -> list[str]:
        return [quote(name) for name in table.key]

    def compare(self, table: Table, operator: Comparison, key: Key) -> str:
        """Writes `a > 1 OR a = 1 AND b > 2`, which MySQL turns into index ranges. An ENUM needs a list of values."""
        values, choices, equal = self.constants(table, key), [], ""
        for name, value in zip(table.key, values, strict=True):
            column, sign = table.column(name), operator if name == table.key[-1] else operator[0]
            test = f"{quote(name)} {sign} {value}"
            if column.kind is Kind.ENUM and len(column.labels) <= self.keys_per_query:
                own = int(value)
                numbers = range(own + 1, len(column.labels) + 1) if sign == ">" else range(own + (sign == "<="))
                test = f"{quote(name)} IN ({', '.join(map(str, numbers))})" if numbers else "FALSE"
            choices.append(equal + test)
            equal += f"{quote(name)} = {value} AND "
        return f"({' OR '.join(choices)})"

    def user_filter(self, table: Table, where: str) -> str:
        from wakeline.connectors.formats.mysql.tokenizer import is_one_expression  # it loads sqlglot

        if not is_one_expression(where):
            raise TableError(f"The filter for {table.id} is not one expression", "Write it with no ; and no comment.")
        return f"({where})"


DIALECT = MySQLDialect()


def select_keys(session: Session, table: Table, clauses: str, where: str | None) -> list[pa.Table]:
    if where is not None:  # so that a dropped column is not blamed on the filter
        _require_shape(session, table)
    return list(select_rows(session, table, [table.column(name) for name in table.key], clauses, where))


def digest(session: Session, table: Table, within: KeyRange, columns: Sequence[Column]) -> tuple[int, int]:
    rows = f"{qualified(table.schema, table.name)} WHERE {DIALECT.in_range(table, within)}"
    with _explained(session, table, None):
        [(count, total)] = session.rows(f"SELECT COUNT(*), SUM({row_hash(columns)}) FROM {rows}")
    return int(count), int(total or 0)


def row_hashes(session: Session, table: Table, within: KeyRange, columns: Sequence[Column]) -> Iterator[pa.Table]:
    key = [table.column(name) for name in table.key]
    rows = f"{qualified(table.schema, table.name)} WHERE {DIALECT.in_range(table, within)}"
    with _explained(session, table, None):
        select = f"SELECT {select_list(key)}, {row_hash(columns)} FROM {rows}"
        yield from fetch(session.connection, select, [*key, _HASH])


@contextlib.contextmanager
def snapshot(
    session: Session, table: Table, conditions: Iterable[str], where: str | None = None, hook: Hook | None = None
) -> Iterator[Scan]:
    """Reads the rows that meet the conditions. `where` is the user's filter, which they hold already."""
    order = _storage_order(table)

    def read() -> Generator[pa.Table, None, None]:
        for condition in conditions:
            yield from select_rows(session, table, table.columns, f"WHERE {condition}{order}", where)

    with session.working():
        low, high = open_snapshot(session, table, hook)
        current = _require_shape(session, table)  # whose storage engine may be another by now
    try:
        if session.settings.uses_log and not unversioned.has_snapshots(current):
            with _unversioned_scan(session, current, list(conditions) or ["FALSE"], where) as scan:
                yield scan
        else:
            with contextlib.closing(read()) as rows:
                yield Scan(low, high, rows)
    finally:
        session.end_transaction()


@contextlib.contextmanager
def _unversioned_scan(session: Session, table: Table, conditions: list[str], where: str | None) -> Iterator[Scan]:
    """Scans a table whose storage engine has no snapshots, such as MyISAM.

    Every query must begin between the watermarks, so the rows of all but the last wait in memory.
    """
    # Without its priority the query would wait behind the writers, which may be waiting for the observer's lock.
    select = f"SELECT HIGH_PRIORITY {select_list(table.columns)} FROM {qualified(table.schema, table.name)}"
    order = _storage_order(table)
    *earlier, last = (f"{select} WHERE {condition}{order}" for condition in conditions)
    held: list[pa.Table] = []
    started: list[Connection] = []

    def start() -> None:
        with _explained(session, table, where):
            if where is not None:
                session.rows(f"USE {quote(table.schema)}")
            held[:] = [rows for sql in earlier for rows in fetch(session.connection, sql, table.columns)]
            session.connection.query(last, unbuffered=True)
        started.append(session.connection)

    def cancel() -> None:
        abandon_result(started.pop())
        session.close()
        session.rows("START TRANSACTION READ ONLY")
        _require_shape(session, table)

    def read() -> Generator[pa.Table, None, None]:
        yield from held
        with _explained(session, table, where):
            yield from read_result(started[0], table.columns)

    try:
        with unversioned.watermarks(session, table, start, cancel) as (low, high), contextlib.closing(read()) as rows:
            yield Scan(Watermark(session.position(low)), Watermark(session.position(high)), rows)
    finally:
        for connection in started:
            abandon_result(connection)


def _require_shape(session: Session, table: Table) -> Table:
    """Returns the table as the catalog has it now. Raises SchemaMovedError if its schema has changed."""
    name = table.schema, table.name
    with _explained(session, table, None):
        code = catalog.share_lock(session, *name)
    if code in DENIED:
        raise catalog.unreadable(*name)
    current = None if code else catalog.read_tables(session, [name]).get(name)
    if not isinstance(current, Table) or not catalog.same_shape(table, current):
        raise _moved(table)
    return current


def select_rows(
    session: Session, table: Table, columns: Sequence[Column], clauses: str, where: str | None
) -> Iterator[pa.Table]:
    with _explained(session, table, where):
        if where is not None:
            session.rows(f"USE {quote(table.schema)}")
        sql = f"SELECT {select_list(columns)} FROM {qualified(table.schema, table.name)} {clauses}"
        yield from fetch(session.connection, sql, columns)


@contextlib.contextmanager
def _explained(session: Session, table: Table, where: str | None) -> Iterator[None]:
    try:
        yield
    except TableError as error:
        raise TableError(f"{table.id}: {error.cause}", error.remedy) from None
    except pymysql.Error as error:
        code, explanation = error_code(error), explain(session.settings.address, error)
        if code == _REDEFINED or (where is None and code in (_NO_COLUMN, *catalog.MISSING)):
            raise _moved(table) from None
        if isinstance(explanation, TransientError):
            raise explanation from None
        remedy = explanation.remedy if where is None else "Check the filter."
        raise TableError(f"Cannot read {table.id}: {explanation.cause}", remedy) from None


def _moved(table: Table) -> SchemaMovedError:
    return SchemaMovedError(f"{table.id} has changed or gone", "It is read again once the binlog has said how.")


def _storage_order(table: Table) -> str:
    """Orders by the key if it is the clustered index. That costs nothing, and keeps the server on that index."""
    return f" ORDER BY {', '.join(DIALECT.key_terms(table))}" if table.private["clustered"] else ""
