"""Proves that the transactions between a scan's watermarks left its table alone, so that it needs no backfill.

It lists that stretch of the binlog with SHOW BINLOG EVENTS, and so never waits for the log reader. Only plain
transactions of row events pass, since a table map names each table that those write. All else counts as a write: a
statement, DDL, XA, a compressed transaction, a rotation, and an event of an unknown type.
"""

from __future__ import annotations

import re

import pymysql

from wakeline.connectors.core.schema import Table
from wakeline.connectors.mysql.connection import error_code
from wakeline.connectors.mysql.source.cascades.foreign_keys import ancestors
from wakeline.connectors.mysql.source.offset import Place
from wakeline.connectors.mysql.source.session import DENIED, ListedEvent, Session

_MOST_BYTES = 1 << 20
_MOST_EVENTS = 2000
_PLAIN_EVENTS = {
    *("Gtid", "Anonymous_Gtid", "Xid", "Table_map", "Rows_query"),
    *("Write_rows", "Update_rows", "Update_rows_partial", "Delete_rows"),
}
_PLAIN_QUERY = re.compile(rb"BEGIN|COMMIT|SAVEPOINT `\w+`")
_TABLE_MAP = re.compile(rb"table_id: \d+ \((.*)\)", re.DOTALL)
_LONGEST_INFO = 250  # the server cuts a table map's text off at 255 bytes


def is_untouched(session: Session, table: Table, low: Place, high: Place) -> bool:
    """Whether it is certain that no transaction after `low` and up to `high` changed the table."""
    if low[0] != high[0] or high[1] - low[1] > _MOST_BYTES:
        return False
    # The foreign keys are read after `high`, so they hold for the stretch only if no DDL has been logged since either.
    # DDL is logged before anyone can read its result. That is why the list is taken second, and to the log's end.
    if (parents := ancestors(session, (table.schema, table.name))) is None:
        return False
    try:
        events = session.log_events(low, _MOST_EVENTS)
    except pymysql.Error as error:
        if error_code(error) in DENIED:
            return False
        raise
    if not 0 < len(events) < _MOST_EVENTS or events[-1].end < high[1] or not all(map(_is_plain, events)):
        return False
    # Names that differ only in case, or in the place of a dot, are taken to be the same.
    names = {f"{schema}.{name}".lower() for schema, name in ((table.schema, table.name), *parents)}
    written = {_mapped_name(event.info) for event in events if event.kind == "Table_map" and event.start < high[1]}
    return None not in written and written.isdisjoint(names)


def has_no_row_events(session: Session, table: Table, low: Place, high: Place) -> bool:
    """Whether it is certain that no table map between the watermarks names the table.

    That is proof enough for a table without transactions, whose rows no cascade, XA commit or compression hides.
    """
    names, place = {None, f"{table.schema}.{table.name}".lower()}, low
    while place[0] == high[0] and place[1] < high[1]:
        events = [event for event in session.log_events(place, _MOST_EVENTS) if event.start < high[1]]
        if not events or events[-1].end <= place[1]:  # an event's end wraps around at 4 GiB
            return False
        if any(event.kind == "Table_map" and _mapped_name(event.info) in names for event in events):
            return False
        place = place[0], events[-1].end
    return place == high


def _is_plain(event: ListedEvent) -> bool:
    return event.kind in _PLAIN_EVENTS or (event.kind == "Query" and bool(_PLAIN_QUERY.fullmatch(event.info)))


def _mapped_name(info: bytes) -> str | None:
    """Returns the name in a table map's text, in lower case, or None if it cannot be relied on."""
    found = _TABLE_MAP.fullmatch(info) if len(info) <= _LONGEST_INFO else None
    name = found[1].decode(errors="replace").lower() if found else None
    # A conversion between character sets leaves these in place of what it cannot carry.
    return None if name is None or "?" in name or "\ufffd" in name else name
