"""Checks the server's settings, the user's privileges and the selected tables, and says how to fix each problem."""

from __future__ import annotations

from collections.abc import Iterator

import pymysql

from wakeline.connectors.core.errors import SetupError, TableError
from wakeline.connectors.core.findings import Finding
from wakeline.connectors.core.schema import Table
from wakeline.connectors.mysql.connection import error_code, qualified, quote, transport_findings
from wakeline.connectors.mysql.source import catalog, late_logging, offset_lookup, services, unversioned
from wakeline.connectors.mysql.source.binlog_client import file_created
from wakeline.connectors.mysql.source.session import Session
from wakeline.connectors.mysql.source.watermarks import prepared_transactions

_SETTINGS = (
    "log_bin",
    "binlog_format",
    "binlog_row_image",
    "log_slave_updates",
    "log_replica_updates",
    "binlog_expire_logs_seconds",
)


def check(session: Session) -> list[Finding]:
    if not session.mariadb and session.version < (5, 7):
        return [Finding(f"MySQL {session.fact('version')} is too old", "Upgrade to 5.7 or later.")]
    if session.settings.uses_log and (obstacle := services.obstacle(session)):
        return [obstacle]
    user, _, host = session.rows("SELECT CURRENT_USER()")[0][0].rpartition("@")
    account = f"{quote(user)}@{quote(host)}"
    variables = session.variables(*_SETTINGS)
    names = catalog.selected_names(session)
    uses_log = session.settings.uses_log
    findings = [*(_check_settings(session, variables) if uses_log else ()), *_check_database(session, account)]
    findings += transport_findings(session.settings.address, session.connection)
    if uses_log and variables["log_bin"] == "ON":
        findings += _check_log_access(session, account)
    for (schema, name), entry in catalog.read_tables(session, names).items():
        if catalog.share_lock(session, schema, name):
            refusal = catalog.unreadable(schema, name)
            grant = f"GRANT SELECT ON {qualified(schema, name)} TO {account}"
            findings.append(Finding(refusal.cause, refusal.remedy, (grant,)))
        elif isinstance(entry, TableError):
            findings.append(Finding(entry.cause, entry.remedy))
        else:
            findings += _check_table(session, entry, variables["binlog_row_image"], account)
    return findings


def _check_settings(session: Session, variables: dict[str, str]) -> Iterator[Finding]:
    if variables["log_bin"] != "ON":
        yield services.no_binlog(session)
    if variables["binlog_format"] != "ROW":
        yield services.setting_finding(
            session,
            f"binlog_format is {variables['binlog_format']}, so the binlog may hold statements in place of rows",
            "Change it, also in the server's configuration, and have the applications connect again.",
            "binlog_format",
            "'ROW'",
        )
    if str(session.settings.server_id) == session.fact("server_id"):
        yield Finding("source.server_id is the server's own id", "Choose another, or leave it out.")
    if "ON" not in (variables.get("log_slave_updates"), variables.get("log_replica_updates")):
        noun = "SLAVE" if session.version < (8, 1) or session.mariadb else "REPLICA"
        if session.rows_if_allowed(f"SHOW {noun} STATUS"):
            yield Finding(
                "The server is a replica that does not log what it applies",
                f"Restart it with log_{noun.lower()}_updates on, or capture from its primary.",
            )
    if session.fact("binlog_order_commits") == "OFF":
        yield services.setting_finding(
            session,
            "binlog_order_commits is off, so without GTIDs a scan must wait for a moment with no commit",
            "Turn it on.",
            "binlog_order_commits",
            "ON",
            fatal=False,
        )
    yield from services.retention_findings(session, variables.get("binlog_expire_logs_seconds"))


def _check_database(session: Session, account: str) -> Iterator[Finding]:
    database = session.settings.address.path
    try:
        if database:
            session.rows(f"USE {quote(database)}")
    except pymysql.Error as error:
        if error_code(error) != 1044:
            raise
        grant = f"GRANT SELECT ON {quote(database)}.* TO {account}"
        yield Finding(f"The user may not read the database {database}", "Grant it that privilege.", (grant,))


def _check_log_access(session: Session, account: str) -> Iterator[Finding]:
    status = session.rows_if_allowed(session.status_statement)
    if not status or not _may_dump(session, status[0][0]):
        yield Finding(
            "The user lacks the privileges to read the binlog",
            "Grant it both replication privileges.",
            (f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account}",),
        )
    if status:
        yield from _check_until(session)
    if any(session.log_filters()):
        yield Finding(
            "The server filters its binlog, so it does not log a TRUNCATE from a session that uses another database",
            "Remove binlog_do_db and binlog_ignore_db, or have such sessions USE the table's database first.",
            fatal=False,
        )
    if prepared_transactions(session) is None:
        yield Finding(
            "The user cannot see prepared XA transactions, so one from before the first start makes all tables reload",
            "Grant it that privilege if the applications use XA.",
            (f"GRANT XA_RECOVER_ADMIN ON *.* TO {account}",),
            fatal=False,
        )


def _check_until(session: Session) -> Iterator[Finding]:
    try:
        if until := session.settings.until:
            offset_lookup.parse_point(session, until)
    except SetupError as error:
        yield Finding(error.cause, error.remedy)


def _may_dump(session: Session, file: str) -> bool:
    try:
        file_created(session, file)
    except SetupError:
        return False
    return True


def _check_table(session: Session, table: Table, row_image: str, account: str) -> Iterator[Finding]:
    name = qualified(table.schema, table.name)
    if not unversioned.has_snapshots(table):
        problem = f"{table.id} uses {table.private['storage']}, which has no snapshots, so a scan holds up its writers"
        remedy, sql = "Move it to InnoDB.", f"ALTER TABLE {name} ENGINE = InnoDB"
        if session.settings.uses_log and not unversioned.may_lock(session, table):
            problem += ". The user may not lock it, so its load may fail while the table is busy"
            remedy = "Move it to InnoDB, or grant the user that privilege."
            sql = f"GRANT LOCK TABLES ON {quote(table.schema)}.* TO {account}"
        yield Finding(problem, remedy, (sql,), fatal=False)
        if session.settings.uses_log and late_logging.lacks_privilege(session):
            refusal = late_logging.missing_privilege(table)
            yield Finding(refusal.cause, refusal.remedy, (f"GRANT SLAVE MONITOR ON *.* TO {account}",), fatal=False)
    if not session.settings.uses_log:
        return
    if not table.key and row_image != "FULL":
        yield services.setting_finding(
            session,
            f"{table.id} has no key, and with binlog_row_image {row_image} the binlog lacks parts of its rows",
            "Log full rows, or give the table a key.",
            "binlog_row_image",
            "'FULL'",
        )
