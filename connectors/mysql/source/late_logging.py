"""Rules out that a table without snapshots holds a write which is not in the binlog yet.

As a rule a writer logs its statement before it unlocks the table. Two writers of MariaDB unlock first: a replica's SQL
thread, and the handler of INSERT DELAYED. A scan that began in between would hold a row beyond its high watermark.
"""

from __future__ import annotations

from typing import NamedTuple

import pymysql

from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.schema import Table
from wakeline.connectors.mysql.connection import error_code
from wakeline.connectors.mysql.source.offset import Place
from wakeline.connectors.mysql.source.session import DENIED, Session
from wakeline.connectors.mysql.source.watermarks import attempts

_CATCH_UP_SECONDS = 0.05  # short, since the SQL thread may be waiting for the scan's own lock


class _Replication(NamedTuple):
    """How far a replica has got in the log of one primary."""

    received: Place
    applied: Place
    received_gtids: str  # empty unless it replicates by GTID


def has_delayed_inserts(session: Session) -> bool:
    """Whether a handler of INSERT DELAYED is running. Each keeps its table in use for as long as it lives."""
    return session.mariadb and session.status("Delayed_insert_threads") > 0


def lacks_privilege(session: Session) -> bool:
    """Whether the server is a running MariaDB replica whose progress the user may not see."""
    return _is_replicating(session) and _replica_status(session) is None


def missing_privilege(table: Table) -> TableError:
    return TableError(
        f"{table.id} uses {table.private['storage']}, in which a MariaDB replica shows a write before it logs it, and "
        "the user may not see how far the replica has got",
        "Grant the user SLAVE MONITOR, or move the table to InnoDB.",
    )


def replica_has_logged(session: Session, table: Table) -> bool:
    """Waits briefly until a replica has applied and logged all that it has received by now."""
    if not _is_replicating(session):
        return True
    first: dict[str, _Replication] = {}
    for _ in attempts(_CATCH_UP_SECONDS):
        if (status := _replica_status(session)) is None:
            raise missing_privilege(table)
        first = first or status
        if all(_has_applied(session, first.get(name, now), now) for name, now in status.items()):
            return True
    return False


def _has_applied(session: Session, earlier: _Replication, now: _Replication) -> bool:
    if _order(now.applied) < _order(earlier.received):
        return False
    # Parallel threads apply GTID domains out of order, and the applied place is then that of the foremost.
    sql = "SELECT @@slave_parallel_threads = 0 OR MASTER_GTID_WAIT(%s, 0) = 0"
    return bool(session.rows(sql, earlier.received_gtids)[0][0])


def _is_replicating(session: Session) -> bool:
    return session.mariadb and session.status("Slaves_running") > 0


def _replica_status(session: Session) -> dict[str, _Replication] | None:
    """Returns each running replication by its name, or None without the privilege to see them."""
    try:
        with session.connection.cursor(pymysql.cursors.DictCursor) as cursor:
            cursor.execute("SHOW ALL SLAVES STATUS")
            rows = cursor.fetchall()
    except pymysql.Error as error:
        if error_code(error) in DENIED:
            return None
        raise
    return {
        row["Connection_name"]: _Replication(
            (row["Master_Log_File"], int(row["Read_Master_Log_Pos"])),
            (row["Relay_Master_Log_File"], int(row["Exec_Master_Log_Pos"])),
            "" if row["Using_Gtid"] == "No" else row["Gtid_IO_Pos"],
        )
        for row in rows
        if row["Slave_SQL_Running"] == "Yes"
    }


def _order(place: Place) -> tuple[int, str, int]:
    """Sorts places in a primary's log. The file's name is empty until the replica has first connected."""
    return len(place[0]), *place
