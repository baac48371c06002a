"""Finds out which of MariaDB's prepared XA transactions are in the midst of their commit.

The server logs an XA COMMIT and moves the position of new snapshots past it, and only then makes it visible. Until then
XA RECOVER lists the transaction, just as it lists one that awaits its commit. Only the binlog tells the two apart.
A crash in between leaves the transaction in that state until someone commits it again.
"""

from __future__ import annotations

import contextlib

from wakeline.connectors.core.errors import PipelineError
from wakeline.connectors.mysql.event_types import QUERY, ROTATE, XA_PREPARE
from wakeline.connectors.mysql.pymysql_adapter import undecoded
from wakeline.connectors.mysql.source import events
from wakeline.connectors.mysql.source.binlog_client import read_from
from wakeline.connectors.mysql.source.offset import FIRST_OFFSET, Offset, Place, file_number
from wakeline.connectors.mysql.source.session import Session

# For each log, a place before which every XA commit is visible. It is kept for the process, since each of Spark's tasks
# has a new session, and would otherwise search a whole file.
_visible_before: dict[tuple[str, int, int], Place] = {}


def listed(session: Session) -> set[str]:
    """Returns the transactions that XA RECOVER lists, named as in the binlog."""
    with undecoded(session.connection):
        rows = session.rows("XA RECOVER")
    return {events.xid_name(data[:length], data[length:], format_id) for format_id, length, _, data in rows}


def committing(session: Session, names: set[str]) -> set[str]:
    """Returns those of the listed transactions whose commit is logged, and may not be visible yet.

    A name can be used again once its transaction has ended, so its last event decides.
    """
    known = _visible_before.get(_log_key(session, session.origin)) if session.origin else None
    found: set[str] = set()
    for file in reversed(session.log_files()):
        if not names or (known and file_number(file) < file_number(known[0])):
            break
        try:
            last = _last_events(session, known if known and known[0] == file else (file, FIRST_OFFSET), names)
        except PipelineError:
            if session.log_files().get(file):
                raise
            break  # it has expired or was deleted by hand, which need be no loss to the log reader
        found |= {name for name, is_commit in last.items() if is_commit}
        names = (names - last.keys()) & listed(session)
    return found


def note_visible(session: Session, place: Place) -> None:
    """Records that every XA commit before a place is visible, so that no later search goes back beyond it."""
    if session.origin:
        _visible_before[_log_key(session, session.origin)] = place


def _log_key(session: Session, origin: Offset) -> tuple[str, int, int]:
    session.require_origin()  # after a failover, the place would be looked up in another server's log
    return origin.server, origin.reader, origin.epoch  # a `resync`, as after a reset binlog, chooses a new reader


def _last_events(session: Session, start: Place, names: set[str]) -> dict[str, bool]:
    """Returns, for each name that the rest of a file prepares or commits, whether the last such event is a commit."""
    last: dict[str, bool] = {}
    with contextlib.closing(read_from(session, start)) as log:
        for kind, body, _, _ in log:
            if kind == XA_PREPARE:
                name, is_commit = events.parse_xa_prepare(body)[0], False
            elif kind == QUERY and (text := events.parse_query(kind, body).text).startswith(b"XA COMMIT "):
                name, is_commit = events.xa_name(text), True
            elif kind == ROTATE and body[8:].decode() != start[0]:
                break
            else:
                continue
            if name in names:
                last[name] = is_commit
    return last
