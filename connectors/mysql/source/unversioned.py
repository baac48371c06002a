"""Takes the watermarks of a scan of a table without snapshots, such as MyISAM, Aria and MEMORY.

A query sees such a table as it was when the query got its table lock. Nothing is visible before it is logged, except as
`late_logging` says. But a concurrent insert blocks no query, so a logged one may not be visible yet. The end of the log
is a low watermark only with one of these proofs that its writers have unlocked:

- LOCK TABLES has been granted a read lock, which waits for concurrent inserts too.
- No session has the table in use.
- On MySQL, a later write has been logged, since writers take turns and unlock after each concurrent insert. Each
  partition has its own lock, though. On MariaDB it proves nothing: Aria admits several inserts at once, and
  LOCK TABLES ... WRITE CONCURRENT spans statements.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator

import pymysql

from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.mysql.connection import error_code, qualified, quote
from wakeline.connectors.mysql.source import catalog, late_logging
from wakeline.connectors.mysql.source.offset import Place
from wakeline.connectors.mysql.source.session import DENIED, Session
from wakeline.connectors.mysql.source.untouched import has_no_row_events
from wakeline.connectors.mysql.source.watermarks import attempts

_VERSIONED = ("innodb", "rocksdb", "tokudb")
_WITH_CONCURRENT_INSERTS = ("myisam", "aria", "csv")
_WITHOUT_CONCURRENT_INSERTS = ("memory", "blackhole")  # of any engine in neither list, only LOCK TABLES is trusted
_DATABASE_DENIED = 1044
_LOCK_TIMEOUT = 1205
_LOCK_SECONDS = 2
_TIMEOUT = 20
_TURN_SECONDS = 240
_EVENTS_TO_READ = 1000


def has_snapshots(table: Table) -> bool:
    return _storage(table) in _VERSIONED


def may_lock(session: Session, table: Table) -> bool:
    """Whether the user may lock the table. It tries a missing one, as the server checks privileges first."""
    try:
        session.rows(f"LOCK TABLES {qualified(table.schema, '_wakeline_no_such_table')} READ")
    except pymysql.Error as error:
        return error_code(error) != _DATABASE_DENIED  # a user may lack SELECT on the missing table alone
    session.rows("UNLOCK TABLES")
    return True


@contextlib.contextmanager
def watermarks(
    session: Session, table: Table, start: Callable[[], None], cancel: Callable[[], None]
) -> Iterator[tuple[Place, Place]]:
    """Yields the low and high watermark of the query that `start` sends. `cancel` abandons it before a retry."""
    with contextlib.closing(Session(session.settings, session.origin, _TURN_SECONDS + 60)) as observer:
        with session.working(), observer.working():
            observer.require_origin()
            places = _start_query(observer, table, start, cancel)
        yield places


def _start_query(
    observer: Session, table: Table, start: Callable[[], None], cancel: Callable[[], None]
) -> tuple[Place, Place]:
    is_allowed = may_lock(observer, table)
    if not is_allowed and _storage(table) in _WITH_CONCURRENT_INSERTS:
        _await_turn(observer, table)
    low = observer.log_end()
    may_succeed = is_allowed or _storage(table) in _WITH_CONCURRENT_INSERTS + _WITHOUT_CONCURRENT_INSERTS
    for _ in attempts(_TIMEOUT if may_succeed else 0):
        if is_allowed and _lock(observer, table):
            if end := _logged_end(observer, table):
                start()
            observer.rows("UNLOCK TABLES")  # which fails if the connection, and so the lock, has been lost
            if end:
                return end, end
        elif _writers_have_unlocked(observer, table, low):
            start()
            if not late_logging.has_delayed_inserts(observer) and late_logging.replica_has_logged(observer, table):
                high = observer.log_end()
                if table.key:  # changes between the watermarks can be replayed only over rows that have a key
                    return low, high
                if has_no_row_events(observer, table, low, high):
                    return high, high
            cancel()
            low = observer.log_end()
    raise _no_moment(observer, table, is_allowed)


def _logged_end(observer: Session, table: Table) -> Place | None:
    """Returns the end of the log, or None if the locked table may hold a write that is not in it."""
    if late_logging.has_delayed_inserts(observer) and _count_users(observer, table) > 1:
        return None
    return observer.log_end() if late_logging.replica_has_logged(observer, table) else None


def _no_moment(observer: Session, table: Table, is_allowed: bool) -> TableError:
    if not is_allowed:
        remedy = f"Grant the user LOCK TABLES on {table.schema}"
    elif late_logging.has_delayed_inserts(observer):
        remedy = "Turn INSERT DELAYED off with max_delayed_threads = 0, and run FLUSH TABLES"
    else:
        remedy = "Pause its writers, and let a replica catch up"
    return TableError(
        f"{table.id} uses {table.private['storage']}, which has no snapshots, and no moment was found at which it "
        "could be read at a known place in the binlog",
        f"{remedy}. Or move the table to InnoDB.",
    )


def _await_turn(observer: Session, table: Table) -> None:
    """Waits for our other scans of the table, which would keep it in use. The turn ends with the connection."""
    name = f"wakeline scan {hashlib.sha256(table.id.encode()).hexdigest()[:32]}"  # a name has at most 64 characters
    observer.rows("DO GET_LOCK(%s, %s)", name, _TURN_SECONDS)


def _lock(observer: Session, table: Table) -> bool:
    observer.rows(f"SET lock_wait_timeout = {_LOCK_SECONDS}")
    lock = f"LOCK TABLES {qualified(table.schema, table.name)} READ"
    return observer.rows_if_allowed(lock, {*DENIED, _LOCK_TIMEOUT}) is not None


def _writers_have_unlocked(observer: Session, table: Table, end: Place) -> bool:
    """Whether it is certain that a query which begins now sees every write that was logged before `end`."""
    if _storage(table) not in _WITH_CONCURRENT_INSERTS:
        return _storage(table) in _WITHOUT_CONCURRENT_INSERTS
    if not _count_users(observer, table):
        return True
    return not observer.mariadb and _is_written(observer, table, end) and not catalog.is_partitioned(observer, table)


def _count_users(observer: Session, table: Table) -> int:
    opened = observer.rows(f"SHOW OPEN TABLES FROM {quote(table.schema)}")
    return sum(users for _, name, users, _ in opened if name.lower() == table.name.lower())


def _is_written(observer: Session, table: Table, after: Place) -> bool:
    """Whether a write to the table is among the first events after a place."""
    name = f" ({table.schema}.{table.name})".encode()
    events = observer.log_events(after, _EVENTS_TO_READ)
    return any(event.kind == "Table_map" and event.info.endswith(name) for event in events)


def _storage(table: Table) -> str:
    return str(table.private["storage"]).lower()
