"""Takes the low and the high watermark of a consistent snapshot.

The server logs a commit before it makes it visible. So the end of the log is a high watermark when it is read after the
snapshot opens, but a low one only once there is proof that every commit before it has finished.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from wakeline.connectors.core.errors import TransientError
from wakeline.connectors.core.positions import Watermark
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.source import Moment
from wakeline.connectors.mysql.source import xa_commits
from wakeline.connectors.mysql.source.offset import Place, position_of
from wakeline.connectors.mysql.source.session import DENIED, Session
from wakeline.connectors.mysql.source.untouched import is_untouched

Hook = Callable[[Moment], None]

_BEGIN = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
_TIMEOUT = 20
_TRIES_FOR_EXACTNESS = 4
_TIME_FOR_EXACTNESS = 0.05
_XA_SECONDS_BEFORE_SEARCH = 0.5  # waiting is cheaper than searching the binlog, and most transactions end soon
_EVENTS_TO_COUNT = 5000
_XA_REFUSED = 1401  # how MySQL 8 reports the missing privilege


def open_snapshot(
    session: Session, table: Table | None = None, hook: Hook | None = None
) -> tuple[Watermark, Watermark]:
    """Starts a consistent snapshot on the session, and returns its low and high watermark.

    If only one `table` is to be read, they hold for that table alone, and are equal unless it may have been written.
    """
    at: Hook = hook or (lambda _: None)
    if not session.settings.uses_log:
        return _open_without_log(session, at)

    def begin() -> tuple[Place, Place]:
        return _open_on_mariadb(session, at) if session.mariadb else _open_on_mysql(session, table, at)

    low, high = begin()
    deadline = time.monotonic() + _TIME_FOR_EXACTNESS
    for _ in range(0 if hook else _TRIES_FOR_EXACTNESS):  # another try would undo what a hook has staged
        if low == high or time.monotonic() > deadline:
            break
        low, high = begin()
    return Watermark(session.position(low)), Watermark(session.position(high))


def visible_end(session: Session) -> Place:
    """Returns the current end of the log, after waiting until every commit before it is visible."""
    end = session.log_end()
    if not session.mariadb and not _await_commits(session, end, _TIMEOUT):
        raise _stuck()
    return end


def prepared_transactions(session: Session) -> set[str] | None:
    """Returns the XA transactions that await their commit, or None without the privilege to see them."""
    sql = "XA RECOVER FORMAT = 'SQL'" if session.mariadb else "XA RECOVER CONVERT XID"
    rows = session.rows_if_allowed(sql, {*DENIED, _XA_REFUSED})
    return None if rows is None else {f"XA {format_id} {length} {data!s}" for format_id, length, _, data in rows}


def unsettled(session: Session) -> set[str]:
    """Returns the transactions that are logged but not yet visible, for which a first load must wait."""
    # A transaction is logged as prepared before it is listed as such.
    end = session.log_end()
    settled = _await_snapshot(session, end, 0.2) if session.mariadb else _await_commits(session, end, 2.0)
    session.rows("ROLLBACK")
    return (prepared_transactions(session) or set()) | (set() if settled else {"a commit that is not yet visible"})


def _open_without_log(session: Session, at: Hook) -> tuple[Watermark, Watermark]:
    at("before_low")
    session.rows(_BEGIN)
    at("after_low")
    at("before_high")
    at("after_high")
    return Watermark(b""), Watermark(b"")


def _open_on_mysql(session: Session, table: Table | None, at: Hook) -> tuple[Place, Place]:
    at("before_low")
    low = visible_end(session)
    at("after_low")
    session.rows(_BEGIN)
    at("before_high")
    high = session.log_end()
    at("after_high")
    return high if table and low != high and is_untouched(session, table, low, high) else low, high


def _await_commits(session: Session, end: Place, timeout: float) -> bool:
    """Waits until the commits before `end` are visible, and returns False on a time-out.

    A transaction owns its GTID, or counts as anonymous, from before it is logged until after it is visible.
    """
    owned, anonymous = _owned_gtids(session), True
    for _ in attempts(timeout):
        owned = owned and owned & _owned_gtids(session)
        anonymous = anonymous and not _anonymous_have_finished(session, end)
        if not owned and not anonymous:
            return True
    return False


def _owned_gtids(session: Session) -> set[tuple[str, str]]:
    entries = (entry.strip().split(":") for entry in session.rows("SELECT @@global.gtid_owned")[0][0].split(","))
    return {(server, number) for server, *numbers in entries for number in numbers if "#" in number}


def _anonymous_have_finished(session: Session, end: Place) -> bool:
    if not _count_anonymous(session):
        return True
    if session.fact("binlog_order_commits") != "ON":
        return False
    # A busy server never counts 0. But commits finish in log order, so if as many have been logged after `end` as are
    # unfinished a moment later, none of the unfinished lies before it.
    if (now := session.log_end()) == end:
        return False
    if now[0] != end[0]:  # a file is closed only when all of its commits have finished
        return True
    later = sum(event.kind == "Anonymous_Gtid" for event in session.log_events(end, _EVENTS_TO_COUNT))
    return later >= _count_anonymous(session)


def _count_anonymous(session: Session) -> int:
    return session.status("Ongoing_anonymous_transaction_count")


def _open_on_mariadb(session: Session, at: Hook) -> tuple[Place, Place]:
    at("before_low")
    # The snapshot's position is exact, except that it moves past an XA COMMIT before that is visible.
    end, begun = session.log_end(), _count_xa_commits(session)
    still_prepared = _await_xa_commits(session)
    xa_commits.note_visible(session, end)
    # It must also hold whatever the log reader has passed on or over.
    if (place := _await_snapshot(session, end, _TIMEOUT)) is None:
        raise _stuck()
    is_exact = not still_prepared and _count_xa_commits(session) == begun
    at("after_low")
    at("before_high")
    at("after_high")
    return place if is_exact else end, place


def _count_xa_commits(session: Session) -> int:
    """Counts the XA commits that have begun, whether or not they have finished."""
    return session.status("Com_xa_commit")


def _await_xa_commits(session: Session) -> set[str]:
    """Waits until every XA commit that has been logged is visible, and returns the transactions that stay prepared."""
    prepared = _await_xa_ends(session, xa_commits.listed(session), _XA_SECONDS_BEFORE_SEARCH)
    if prepared and (stuck := _await_xa_ends(session, xa_commits.committing(session, prepared), _TIMEOUT)):
        raise TransientError(
            f"The server lists the XA transaction {min(stuck)} as prepared, but the binlog has its commit, "
            "or no longer has the file that would show one",
            "Have its transaction manager end it. If the server crashed during that commit, run XA COMMIT again.",
        )
    return prepared


def _await_xa_ends(session: Session, names: set[str], timeout: float) -> set[str]:
    """Waits for prepared transactions to end, and returns those that have not."""
    for _ in attempts(timeout):
        if not names or not (names := names & xa_commits.listed(session)):
            break
    return names


def _await_snapshot(session: Session, end: Place, timeout: float) -> Place | None:
    for _ in attempts(timeout):
        session.rows(_BEGIN)
        place = _snapshot_place(session)
        if position_of(0, place) >= position_of(0, end):
            return place
    return None


def _snapshot_place(session: Session) -> Place:
    """Returns the binlog position of MariaDB's snapshot.

    The server answers through variables that all sessions share, so ours take a lock and ask until three answers agree.
    """
    session.rows("DO GET_LOCK('wakeline snapshot position', 2)")
    answers: list[Place] = []
    while len(answers) < 3 or len(set(answers[-3:])) > 1:
        status = dict(session.rows("SHOW SESSION STATUS LIKE 'Binlog\\_snapshot\\_%'"))
        answers.append((status["Binlog_snapshot_file"], int(status["Binlog_snapshot_position"])))
    session.rows("DO RELEASE_LOCK('wakeline snapshot position')")
    return answers[-1]


def attempts(timeout: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, until `timeout` seconds have passed."""
    deadline, pause = time.monotonic() + timeout, 0.0005
    while True:
        yield
        if time.monotonic() > deadline:
            return
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def _stuck() -> TransientError:
    return TransientError(
        f"A commit in the binlog has not become visible in {_TIMEOUT:.0f} s",
        "Check whether the server is waiting for a semi-synchronous replica.",
    )
