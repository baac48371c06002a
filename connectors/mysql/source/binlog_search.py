"""Searches the binlog for transaction boundaries and DDL, on a connection of its own and without decoding rows."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field

from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.renames import Rename
from wakeline.connectors.formats.mysql.statements import Action, effects_of
from wakeline.connectors.mysql.event_types import (
    EARLIER_GTIDS,
    FORMAT,
    GTID_EVENTS,
    HEARTBEATS,
    MARIADB_CHECKPOINT,
    MARIADB_GTID,
    QUERY,
    ROTATE,
    STOP,
    XA_PREPARE,
)
from wakeline.connectors.mysql.source import events
from wakeline.connectors.mysql.source.binlog_client import read_from
from wakeline.connectors.mysql.source.catalog import Name, folds_names
from wakeline.connectors.mysql.source.ddl import renames_in
from wakeline.connectors.mysql.source.offset import FIRST_OFFSET, GtidSet, Offset, Span, position_of
from wakeline.connectors.mysql.source.schema_tracker import statement_text
from wakeline.connectors.mysql.source.session import Session

_OUTSIDE = GTID_EVENTS | EARLIER_GTIDS | {ROTATE, FORMAT, STOP, MARIADB_CHECKPOINT}
_WITHOUT_DDL = re.compile(rb"\s*(COMMIT|ROLLBACK|SAVEPOINT|XA|INSERT|UPDATE|DELETE|REPLACE)\b", re.IGNORECASE)
_PLAIN_CREATE = re.compile(r"\s*CREATE\s+TABLE\b(?!.*\bSELECT\b)", re.IGNORECASE | re.DOTALL)
_KEEPS_SCHEMA = (Action.EMPTIED, Action.WRITTEN, Action.CALLED)


@dataclass
class LoggedTransaction:
    """A transaction's GTID, time, extent and DDL, without its rows."""

    gtid: Span | None
    time: int
    fingerprint: int
    grouped: bool  # it is more than one statement
    end: int = 0
    statements: list[events.QueryEvent] = field(default_factory=list)  # those that may be DDL
    prepares: str | None = None
    finishes: str | None = None
    commits: bool = False  # whether it finishes that XA transaction with a commit


@dataclass(frozen=True)
class Redefinition:
    """A statement that may have changed a table's columns."""

    position: Position
    action: Action
    is_plain_create: bool  # the table did not exist before, and is empty after


def file_start(like: Offset, file: str) -> Offset:
    """Returns the offset of a file's start, with the server and reader of `like`."""
    return Offset(like.server, like.reader, file, FIRST_OFFSET, 0, GtidSet(), like.anonymous, like.epoch)


def walk(session: Session, source_offset: Offset) -> Generator[LoggedTransaction]:
    """Yields each transaction up to the end of the log. At each yield, `source_offset` stands just before it."""
    current: LoggedTransaction | None = None
    file = source_offset.file
    with contextlib.closing(read_from(session, (file, source_offset.offset))) as log:
        for kind, body, seconds, offset in log:
            if current and kind in _OUTSIDE:
                yield current
                _step_over(source_offset, current)
                current = None
            if kind in GTID_EVENTS:
                grouped = kind == MARIADB_GTID and not body[12] & events.MARIADB_STANDALONE
                current = LoggedTransaction(
                    *events.parse_gtid(kind, body, seconds), events.fingerprint(body, seconds), grouped
                )
            elif kind in HEARTBEATS:
                continue
            elif current:
                _note(current, kind, body)
            elif kind == ROTATE:
                file = body[8:].decode()
            elif kind != FORMAT:
                if kind in EARLIER_GTIDS:
                    source_offset.gtids.update(events.earlier_gtids(kind, body))
                source_offset.offset = offset
            elif file != source_offset.file or source_offset.offset == FIRST_OFFSET:
                source_offset.file, source_offset.offset, source_offset.created, source_offset.anchor = (
                    file,
                    offset,
                    seconds,
                    None,
                )
            if current:
                current.end = offset
    if current:
        yield current
        _step_over(source_offset, current)


def seek(session: Session, source_offset: Offset, stops_at: Callable[[LoggedTransaction], bool]) -> bool:
    """Moves `source_offset` up to the first transaction that `stops_at` accepts. Returns False at the log's end."""
    with contextlib.closing(walk(session, source_offset)) as transactions:
        return any(map(stops_at, transactions))


def redefinitions(session: Session, start: Offset, names: list[Name]) -> dict[Name, list[Redefinition]]:
    """Returns, for each table that DDL after `start` may have changed, the first two such statements."""
    fold = str.lower if folds_names(session) else str
    by_folded = {(fold(schema), fold(name)): (schema, name) for schema, name in names}
    found: dict[Name, list[Redefinition]] = {}
    source_offset, now = copy.deepcopy(start), position_of(start.epoch, session.log_end())
    with contextlib.closing(walk(session, source_offset)) as transactions:
        for transaction in transactions:
            if (position := position_of(start.epoch, (source_offset.file, source_offset.offset + 1))) > now:
                break
            for query in transaction.statements:
                sql = statement_text(session, query)
                for effect in effects_of(sql, query.schema, query.sql_mode):
                    if effect.action in _KEEPS_SCHEMA and not query.failed:
                        continue
                    if effect.schema is None:
                        touched = [name for name in names if name[1].lower() in sql.lower()]
                    elif effect.name is None:
                        touched = [name for name in names if fold(name[0]) == fold(effect.schema)]
                    else:
                        touched = list(filter(None, [by_folded.get((fold(effect.schema), fold(effect.name)))]))
                    plain = effect.action is Action.REPLACED and not (transaction.grouped or query.failed)
                    change = Redefinition(position, effect.action, plain and bool(_PLAIN_CREATE.match(sql)))
                    for name in touched:
                        found[name] = [*found.get(name, ()), change][:2]
    return found


def renames_ahead(session: Session, source_offset: Offset, known: Collection[Name]) -> list[Rename]:
    """Moves `source_offset` to where the log ends now, and returns the renames on the way.

    Only the binlog shows a rename, so this part of it is read twice: here, and later for its changes.
    """
    found: list[Rename] = []
    now = position_of(source_offset.epoch, session.log_end())
    with contextlib.closing(walk(session, source_offset)) as transactions:
        for transaction in transactions:
            if (position := position_of(source_offset.epoch, (source_offset.file, source_offset.offset + 1))) > now:
                break
            for query in transaction.statements:
                found += renames_in(session, statement_text(session, query), query, position, known)
    return found


def _note(transaction: LoggedTransaction, kind: int, body: bytes) -> None:
    if kind == XA_PREPARE:
        name, one_phase = events.parse_xa_prepare(body)
        transaction.prepares = None if one_phase else name
    elif kind == QUERY:
        query = events.parse_query(kind, body)
        if query.text == b"BEGIN":
            transaction.grouped = True
        elif query.text.startswith((b"XA COMMIT ", b"XA ROLLBACK ")):
            transaction.finishes, transaction.commits = events.xa_name(query.text), query.text.startswith(b"XA COMMIT ")
        elif not _WITHOUT_DDL.match(query.text):
            transaction.statements.append(query)


def _step_over(source_offset: Offset, transaction: LoggedTransaction) -> None:
    if transaction.gtid:
        source_offset.gtids.add(*transaction.gtid)
    if transaction.prepares:
        source_offset.prepared[transaction.prepares] = source_offset.file, source_offset.offset
    if transaction.finishes:
        source_offset.prepared.pop(transaction.finishes, None)
    source_offset.anchor = source_offset.offset, transaction.fingerprint
    source_offset.offset, source_offset.anonymous = transaction.end, transaction.gtid is None
