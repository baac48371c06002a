"""Finds out which of MariaDB's prepared XA transactions are in the midst of their commit.

The server logs an XA COMMIT and moves the position of new snapshots past it, and only then makes it visible. Until then
XA RECOVER lists the transaction, just as it lists one that awaits its commit. Only the binlog tells the two apart.
A crash in between leaves the transaction in that state until someone commits it again.
"""

from __future__ import annotations

import contextlib
from itertools import takewhile

from wakeline.connectors.core.errors import PipelineError
from wakeline.connectors.mysql.pymysql_adapter import undecoded
from wakeline.connectors.mysql.source import events
from wakeline.connectors.mysql.source.binlog_search import walk
from wakeline.connectors.mysql.source.offset import FIRST_OFFSET, GtidSet, Offset, Place, file_number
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
    """Returns those of the listed transactions whose commit may be logged, and not be visible yet.

    A name can be used again once its transaction has ended, so its last event decides. If that event could lie in a
    file that has expired, the name is returned too.
    """
    known = _visible_before.get(_log_key(session, session.origin)) if session.origin else None
    oldest = file_number(known[0]) if known else 1  # the first file that could hold such a commit
    found: set[str] = set()
    for file in reversed(session.log_files()):
        try:
            last = _last_events(session, known if known and known[0] == file else (file, FIRST_OFFSET), names)
        except PipelineError:
            if session.log_files().get(file):
                raise
            break  # it has expired or was deleted by hand, which need be no loss to the log reader
        found |= {name for name, is_commit in last.items() if is_commit}
        names = (names - last.keys()) & listed(session)
        if not names or file_number(file) <= oldest:
            return found
    return found | names


def note_visible(session: Session, place: Place) -> None:
    """Records that every XA commit before a place is visible, so that no later search goes back beyond it."""
    if session.origin:
        _visible_before[_log_key(session, session.origin)] = place


def _log_key(session: Session, origin: Offset) -> tuple[str, int, int]:
    session.require_origin()  # after a failover, the place would be looked up in another server's log
    return origin.server, origin.reader, origin.epoch  # a `resync`, as after a reset binlog, chooses a new reader


def _last_events(session: Session, start: Place, names: set[str]) -> dict[str, bool]:
    """Returns, for each name that the rest of a file prepares or ends, whether the last such event is a commit."""
    last: dict[str, bool] = {}
    reached = Offset("", 0, *start, 0, GtidSet())
    with contextlib.closing(walk(session, reached)) as transactions:
        for transaction in takewhile(lambda _: reached.file == start[0], transactions):
            if (name := transaction.prepares or transaction.finishes) and name in names:
                last[name] = transaction.commits
    return last
