"""Reads tables from information_schema, and says which cannot be captured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pymysql
from msgspec import structs

from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.schema import Column, Table, table_id
from wakeline.connectors.formats.mysql.columns import base_type, describe
from wakeline.connectors.mysql.connection import error_code, qualified
from wakeline.connectors.mysql.pymysql_adapter import undecoded
from wakeline.connectors.mysql.source.session import DENIED, Session

Name = tuple[str, str]  # a schema, and a table in it
CatalogEntry = Table | TableError  # a table, or why it is refused
Rows = list[tuple[Any, ...]]

MISSING = {1049, 1109, 1146}

_SYSTEM_SCHEMAS = ("information_schema", "mysql", "performance_schema", "sys")
_IS_TABLE = "table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')"
_AT_ONCE = 100
_STORED_ELSEWHERE = ("mrg_myisam", "federated", "connect")  # storage engines


def is_selected(session: Session, schema: str, name: str) -> bool:
    database = session.settings.address.path
    in_database = schema == database or (folds_names(session) and schema.lower() == database.lower())
    return (in_database or schema not in _SYSTEM_SCHEMAS) and session.settings.selects(schema, name, in_database)


def folds_names(session: Session) -> bool:
    return session.fact("lower_case_table_names") != "0"


def selected_names(session: Session) -> list[Name]:
    sql = f"SELECT table_schema, table_name FROM information_schema.tables WHERE {_IS_TABLE}"
    if session.settings.tables:
        rows = session.rows(sql)
    else:
        rows = session.rows(f"{sql} AND table_schema = %s", session.settings.address.path)
    return sorted((schema, name) for schema, name in rows if is_selected(session, schema, name))


def read_tables(session: Session, names: Iterable[Name]) -> dict[Name, CatalogEntry]:
    """Returns each of `names` that exists, as its table or as the reason why it cannot be captured."""
    entries: dict[Name, CatalogEntry] = {}
    for schema, group in _groups(names):
        facts = _ask(session, schema, group, "tables", "table_type, engine, table_collation", f"AND {_IS_TABLE}")
        fields = "ordinal_position, column_name, column_type, is_nullable, character_set_name, collation_name, extra"
        columns = _ask(session, schema, group, "columns", fields)
        fields = "index_name, seq_in_index, column_name, sub_part, index_type"
        indexes = _ask(session, schema, group, "statistics", fields, "AND non_unique = 0")
        for name in group:
            if facts[name] and columns[name]:
                try:
                    entry: CatalogEntry = _build(
                        session, (schema, name), facts[name][0], sorted(columns[name]), indexes[name]
                    )
                except TableError as refusal:
                    entry = refusal
                entries[schema, name] = entry
    return entries


def read_at_position(session: Session, names: Iterable[Name]) -> Iterator[tuple[Name, CatalogEntry | None, Position]]:
    """Yields each table, or None if it is missing, with a position at which it had that schema.

    DDL holds a table's metadata lock until it is logged, so none is half done while we share that lock.
    """
    for schema, group in _groups(names):
        session.rows("START TRANSACTION READ ONLY")
        codes = {name: share_lock(session, schema, name) for name in group}
        entries = read_tables(session, [(schema, name) for name, code in codes.items() if code not in MISSING])
        position = session.position(session.log_end())
        session.rows("ROLLBACK")
        for name in group:
            entry = entries.get((schema, name))
            yield (schema, name), unreadable(schema, name) if entry and codes[name] else entry, position


def estimate(session: Session, table: Table) -> tuple[int, int]:
    """Returns the server's figures for the table's rows and bytes, which are 0 if the table has gone."""
    if not session.mariadb and session.version >= (8, 0):
        session.rows("SET information_schema_stats_expiry = 0")  # or the figures may be a day old
    found = _ask(session, table.schema, [table.name], "tables", "table_rows, data_length")[table.name]
    rows, size = next(iter(found), (0, 0))
    return int(rows or 0), int(size or 0)


def is_partitioned(session: Session, table: Table) -> bool:
    found = _ask(session, table.schema, [table.name], "tables", "create_options")[table.name]
    return any("partitioned" in (options or "") for (options,) in found)


def share_lock(session: Session, schema: str, name: str) -> int:
    """Takes the table's shared metadata lock, which blocks DDL but no write until the transaction ends.

    Returns 0, or the error code if the table is missing or access is denied.
    """
    try:
        session.rows(f"SELECT * FROM {qualified(schema, name)} LIMIT 0")
    except pymysql.Error as error:
        if error_code(error) in MISSING | DENIED:
            return error_code(error)
        raise
    return 0


def unreadable(schema: str, name: str) -> TableError:
    return TableError(f"The user may not read all of {table_id(schema, name)}", "Grant it the right to select from it.")


def column_shape(column: Column) -> tuple[Any, ...]:
    """Returns the properties that decide a value's bytes and text. Servers report the others in different ways."""
    sizes = column.length, column.precision, column.scale
    return column.kind, base_type(column), *sizes, column.unsigned, column.labels, column.charset


def same_shape(table: Table, entry: CatalogEntry | None) -> bool:
    return (
        isinstance(entry, Table)
        and (table.names, table.key) == (entry.names, entry.key)
        and list(map(column_shape, table.columns)) == list(map(column_shape, entry.columns))
    )


def _groups(names: Iterable[Name]) -> Iterator[tuple[str, list[str]]]:
    by_schema = defaultdict(list)
    for schema, name in names:
        by_schema[schema].append(name)
    for schema, group in by_schema.items():
        for start in range(0, len(group), _AT_ONCE):
            yield schema, group[start : start + _AT_ONCE]


def _ask(session: Session, schema: str, names: list[str], view: str, fields: str, more: str = "") -> dict[str, Rows]:
    # Older servers look one table up directly only if it is named with `=`.
    test, value = ("=", names[0]) if len(names) == 1 else ("IN", names)
    sql = f"SELECT table_schema, table_name, {fields} FROM information_schema.{view}"
    answers = defaultdict(list)
    for row in session.rows(f"{sql} WHERE table_schema = %s AND table_name {test} %s {more}", schema, value):
        if row[0] == schema:  # the comparison may have ignored case
            answers[row[1]].append(tuple(part.decode() if isinstance(part, bytes) else part for part in row[2:]))
    return answers


def _build(session: Session, name: Name, facts: Sequence[str], fields: Rows, indexes: Rows) -> Table:
    table, (table_type, storage, collation) = table_id(*name), facts
    if table_type == "SYSTEM VERSIONED":
        raise TableError(
            f"{table} is system-versioned, and the binlog mixes its history with its rows",
            "List it under source.exclude, or drop its versioning.",
        )
    if session.settings.uses_log and str(storage).lower() in _STORED_ELSEWHERE:
        raise TableError(
            f"{table} uses {storage}, so its rows are stored elsewhere and may change with no trace under its name",
            "List it under source.exclude, or move it to InnoDB. `--until loaded` copies it as it is.",
        )
    if session.settings.uses_log and not _is_logged(session, name[0]):
        raise TableError(
            f"The server leaves the database of {table} out of its binlog",
            "Change binlog_do_db or binlog_ignore_db in its configuration, and restart it.",
        )
    try:
        columns = tuple(describe(field[1], field[2], field[3] == "YES", field[4], field[5]) for field in fields)
    except TableError as error:
        raise TableError(f"{table}: {error.cause}", error.remedy) from None
    if any(kind in field[6].upper() for field in fields for kind in ("VIRTUAL", "STORED GENERATED", "PERSISTENT")):
        columns = _with_expressions(session, name, columns)
    index, key, clustered = _choose_key(table, columns, indexes, session.settings.keys.get(table, ()))
    if short_year := next((c.name for c in columns if c.name in key and c.native == "year(2)"), None):
        raise TableError(
            f"The key of {table} has the year(2) column {short_year}, which the server does not compare in index order",
            "Change its type to year.",
        )
    counter = next((field[1] for field in fields if "auto_increment" in field[6]), None)
    notes = {"storage": storage, "collation": collation, "key_index": index, "clustered": clustered, "counter": counter}
    return Table(*name, "mariadb" if session.mariadb else "mysql", columns, key, private=notes)


def _with_expressions(session: Session, name: Name, columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Notes each generated column's expression, by which a transform tells that it depends on a hidden column."""
    rows = _ask(session, name[0], [name[1]], "columns", "column_name, HEX(generation_expression), extra")[name[1]]
    texts = {column: bytes.fromhex(sql) for column, sql, extra in rows if sql and "DEFAULT_GENERATED" not in extra}
    return tuple(
        structs.replace(
            each, private={**each.private, "expression": texts[each.name].decode(errors="backslashreplace")}
        )
        if each.name in texts
        else each
        for each in columns
    )


def _is_logged(session: Session, schema: str) -> bool:
    fold = str.lower if folds_names(session) else str
    only, ignored = (set(map(fold, listed)) for listed in session.log_filters())
    return fold(schema) in only if only else fold(schema) not in ignored


def _choose_key(
    table: str, columns: Sequence[Column], indexes: Rows, declared: Sequence[str]
) -> tuple[str | None, tuple[str, ...], bool]:
    """Returns the key's index if it has one, its columns, and whether the rows are stored in its order."""
    parts = defaultdict(list)
    for index, _, column, prefix, method in sorted(indexes, key=lambda row: row[:2]):
        parts[index].append((column, prefix, method))
    if primary := parts.get("PRIMARY"):
        return "PRIMARY", tuple(part[0] for part in primary), all(part[1] is None for part in primary)
    by_name = {column.name.lower(): column for column in columns}
    for name in declared:
        if name.lower() not in by_name:
            raise TableError(f"The key declared for {table} names {name}, which is no column", "Correct source.keys.")
        if by_name[name.lower()].nullable:
            raise TableError(
                f"The key declared for {table} has the nullable column {name}",
                "Forbid nulls in that column, or take the table out of source.keys.",
            )
    if declared:
        return None, tuple(by_name[name.lower()].name for name in declared), False
    required = {column.name for column in columns if not column.nullable}
    for index, members in sorted(parts.items(), key=lambda item: len(item[1])):
        if all(column in required and method == "BTREE" for column, _, method in members):
            return index, tuple(member[0] for member in members), False
    return None, (), False


def create_statement(session: Session, name: Name) -> str:
    """Returns the table's DDL, or an empty string if it is missing or access is denied."""
    with undecoded(session.connection):
        rows = session.rows_if_allowed(f"SHOW CREATE TABLE {qualified(*name)}", {*DENIED, *MISSING})
    text = rows[0][1] if rows else ""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")  # for a default in raw bytes
