"""Reads what ClickHouse says about a table, and refuses one whose engine would keep or lose the wrong rows."""

from __future__ import annotations

import re
from dataclasses import dataclass

from wakeline.connectors.clickhouse import layout
from wakeline.connectors.clickhouse.connection import Connection, literal, quote
from wakeline.connectors.clickhouse.layout import DELETED, DURABLE, MARK, OWN_TYPES, ROW, VERSION
from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.toolkit.sql_sink.dialect import TableDescription

HERE = "database = currentDatabase()"
_ENGINE = re.compile(rf"(Replicated|Shared)?ReplacingMergeTree\(('(?:[^'\\]|\\.)*', )*{VERSION}, {DELETED}\)")
_FSYNCS = [re.compile(rf"\b{name} = (1|true)\b") for name in ("fsync_after_insert", "fsync_part_directory")]
_TOKEN = re.compile(r"(?s)`(?:[^`\\]|\\.)*`|'(?:[^'\\]|\\.)*'|[(),]|[^`'(),]+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}


@dataclass(frozen=True)
class StoredTable(TableDescription):
    """`key` is the source's if the sort order has all its columns. Else it is the whole sort order."""

    id: str
    comment: str
    placing: tuple[str, ...]  # the columns that the sort order and the partitions depend on
    is_durable: bool  # whether an insert that has returned survives a power cut

    @property
    def is_ours(self) -> bool:
        return self.comment.startswith(MARK)


def describe(connection: Connection, table: Table) -> StoredTable | None:
    name = layout.stored_name(table)
    fields = "name, type, is_in_sorting_key OR is_in_partition_key"
    columns = f"SELECT groupArray(({fields})) FROM system.columns WHERE {HERE} AND table = {literal(name)}"
    query = f"SELECT toString(uuid), comment, engine_full, sorting_key, ({columns}) FROM system.tables"
    if not (rows := connection.run(f"{query} WHERE {HERE} AND name = {literal(name)}")):
        return None
    [(table_id, comment, engine, sorting_key, found)] = rows
    described = [tuple(column.values()) for column in found]
    types = {column: kind for column, kind, _ in described}
    if not _ENGINE.match(engine) or any(types.get(own, kind) != kind for own, kind in OWN_TYPES.items()):
        remedy = f"Drop it, or give it ReplacingMergeTree({VERSION}, {DELETED}), with a UInt64 and a UInt8."
        raise TableError(f"The sink's table {name} does not keep versions as Wakeline writes them", remedy)
    order, placing = _terms(sorting_key or "tuple()"), tuple(column for column, _, places in described if places)
    # Rows that sort alike would replace each other. A delete must also be able to say where its row is.
    unknown = [column for column in placing if column not in {*table.names, *layout.identity(table)}]
    fits = set(layout.identity(table)) <= set(order) and not unknown
    key = table.key if fits else tuple(dict.fromkeys([*order, *unknown]))
    own = {column: kind for column, kind in types.items() if column not in (VERSION, DELETED, ROW)}
    # A shared engine keeps its parts in object storage.
    is_durable = engine.startswith("Shared") or all(setting.search(engine) for setting in _FSYNCS)
    return StoredTable(own, key, table_id, comment, placing, is_durable)


def not_durable(table: Table) -> TableError:
    name = layout.stored_name(table)
    cause = f"The sink's table {name} does not sync its inserts to disk, so a power cut could lose committed rows"
    return TableError(cause, f"Run: ALTER TABLE {quote(name)} MODIFY SETTING {DURABLE}")


def require_free_view(connection: Connection, table: Table) -> None:
    """Raises TableError if something else has the name of the table's view."""
    rows = connection.run(f"SELECT engine, comment FROM system.tables WHERE {HERE} AND name = {literal(table.name)}")
    if rows and rows[0] != ("View", MARK):
        remedy = f"Rename it, or route {table.id} elsewhere. A table of your own must be {layout.stored_name(table)}."
        raise TableError(f"The sink already has a table {table.name}, where Wakeline would put a view", remedy)


def is_replicated(connection: Connection) -> bool:
    """Whether the database repeats DDL on other servers, where a table that is not replicated would stay empty."""
    return connection.run("SELECT engine FROM system.databases WHERE name = currentDatabase()") == [("Replicated",)]


def _terms(expressions: str) -> list[str]:
    """Splits a list at its own commas, and unquotes each term that is a plain name."""
    terms, depth = [""], 0
    for token in _TOKEN.findall(expressions):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth:
            terms.append("")
        else:
            terms[-1] += token
    return [_unquoted(term.strip()) for term in terms]


def _unquoted(term: str) -> str:
    if term.startswith("(") and _TOKEN.fullmatch(term[1:-1]):  # a sort order of one column keeps its brackets
        term = term[1:-1]
    if not term.startswith("`") or not _TOKEN.fullmatch(term):
        return term
    return re.sub(r"(?s)\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), term[1:-1])
