"""The index that finds a parent's child rows: an SQLite file that can be rolled back to any unreleased cursor."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import msgpack

from wakeline.connectors.core.errors import TransientError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.schema import Column, Kind
from wakeline.connectors.mysql.source.cascades.plan import CascadeMember, Plan
from wakeline.connectors.mysql.source.session import Session
from wakeline.connectors.mysql.values.text import literal

Values = tuple[str | None, ...]  # of a member's followed columns
Reference = str | bytes | None  # equal for values that the server finds equal; None if a part is NULL
Stored = tuple[Reference, ...]  # a row's values, and then its reference through each key of its table
_Undo = tuple[Position, int, int, Stored | None]  # the change's transaction, member and row, and what was there before

_SCHEMA = """
    CREATE TABLE extent (lineage TEXT, oldest BLOB, newest BLOB);
    CREATE TABLE plans (position BLOB, plan BLOB);
    CREATE TABLE undo (newest BLOB, entries BLOB);
    CREATE INDEX undo_by_position ON undo (newest)"""
_PATTERN = "cascades-1-*.sqlite"  # with the version of this layout
_WAIT_FOR_LOCK_SECONDS = 10
_ROWS_AT_ONCE = 5000


class ChildIndex:
    """Holds the followed columns of each member's rows, with an undo log.

    It is no part of a checkpoint. One that is lost, damaged or behind the cursor is replaced by an empty one.
    """

    def __init__(self, folder: Path, lineage: str, position: Position) -> None:
        """Opens the index as of `position`. `lineage` names the log that the positions belong to."""
        self._folder, self._lineage, self._oldest = folder, lineage, position
        self._database: sqlite3.Connection | None = None  # none until a table has rows to keep
        self._undo: list[_Undo] = []
        self.plan = Plan()
        for file in sorted(folder.glob(_PATTERN)):
            if self._database or not self._reopen(file, position):
                for part in folder.glob(f"{file.name}*"):
                    part.unlink(missing_ok=True)

    def save_plan(self, plan: Plan, position: Position) -> None:
        self.plan = plan
        if self._database:
            self._database.execute("INSERT INTO plans VALUES (?, ?)", (position, msgpack.encode(plan)))

    def commit(self, position: Position) -> None:
        """Notes that the index has all changes up to this cursor. It must come before the cursor is passed on."""
        if self._database:
            self._store_undo()
            self._database.execute("UPDATE extent SET newest = ?", (position,))
            self._database.commit()

    def release(self, position: Position) -> None:
        """Deletes the undo log and the plans before this cursor, as no restart will go back beyond it."""
        self._oldest = max(self._oldest, position)
        if database := self._database:
            database.execute("UPDATE extent SET oldest = max(oldest, ?)", (position,))
            database.execute("DELETE FROM undo WHERE newest <= ?", (position,))
            in_force = "SELECT max(rowid) FROM plans WHERE position <= ?"
            if database.execute(f"DELETE FROM plans WHERE rowid < ({in_force})", (position,)).rowcount:
                self._drop_unused(keeps_newer=True)

    def close(self) -> None:
        if self._database:
            self._database.close()

    # Filling

    def create(self, member: CascadeMember) -> int:
        """Creates the SQLite table for a member's rows, and returns its number."""
        database = self._database = self._database or self._new_file()
        number = max(self._numbers(), default=0) + 1
        columns = ", ".join(f"c{at}" for at in range(len(member.columns) + len(member.keys)))
        database.execute(f"CREATE TABLE t{number} (number INTEGER PRIMARY KEY, {columns})")
        return number

    def fill(self, member: CascadeMember, rows: Iterable[Stored]) -> None:
        marks = ", ?" * (len(member.columns) + len(member.keys))
        self._open.executemany(f"INSERT INTO t{member.number} VALUES (NULL{marks})", rows)

    def finish(self, member: CascadeMember) -> None:
        table, key = f"t{member.number}", ", ".join(_key_columns(member))
        self._open.execute(f"CREATE INDEX {table}_key ON {table} ({key})")
        for at in range(len(member.columns), len(member.columns) + len(member.keys)):
            self._open.execute(f"CREATE INDEX {table}_c{at} ON {table} (c{at}) WHERE c{at} IS NOT NULL")

    # Following

    def find(self, member: CascadeMember, values: Sequence[object]) -> tuple[int, Stored] | None:
        """Returns the number and contents of the row with this key, or without a key of one with all these values."""
        key = _key_columns(member)
        sql = f"SELECT * FROM t{member.number} WHERE {' IS ? AND '.join(key)} IS ? LIMIT 1"
        found = self._open.execute(sql, values[: len(key)]).fetchone()
        return found and (found[0], found[1:])

    def referring(
        self, member: CascadeMember, key: int, reference: Reference, may_move: bool
    ) -> Iterator[tuple[int, Stored]]:
        """Yields the child rows with this reference. `may_move` says that the caller may change later ones."""
        column = f"c{len(member.columns) + key}"
        sql = f"SELECT * FROM t{member.number} WHERE {column} = ? AND number > ? ORDER BY number LIMIT ?"
        last, limit = 0, 1 if may_move else _ROWS_AT_ONCE
        while True:
            rows = self._open.execute(sql, (reference, last, limit)).fetchall()
            yield from ((row[0], row[1:]) for row in rows)
            if len(rows) < limit:
                return
            last = rows[-1][0]

    def write(
        self, member: CascadeMember, old: tuple[int, Stored] | None, new: Stored | None, position: Position
    ) -> None:
        """Inserts, replaces or deletes a row."""
        row = self._put(member.number, old[0] if old else None, new)
        self._undo.append((position, member.number, row, old[1] if old else None))
        if len(self._undo) >= _ROWS_AT_ONCE:
            self._store_undo()

    @property
    def _open(self) -> sqlite3.Connection:
        assert self._database
        return self._database

    def _put(self, number: int, row: int | None, contents: Stored | None) -> int:
        if contents is None:
            self._open.execute(f"DELETE FROM t{number} WHERE number = ?", (row,))
            return row or 0
        sql = f"REPLACE INTO t{number} VALUES (?{', ?' * len(contents)})"
        return self._open.execute(sql, (row, *contents)).lastrowid or 0

    def _store_undo(self) -> None:
        if self._undo:
            self._open.execute("INSERT INTO undo VALUES (?, ?)", (self._undo[-1][0], msgpack.encode(self._undo)))
            self._undo = []

    # Files

    def _new_file(self) -> sqlite3.Connection:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        prefix, suffix = _PATTERN.split("*")
        descriptor, file = tempfile.mkstemp(suffix, prefix, self._folder)  # for its owner alone
        os.close(descriptor)
        database = _connect(Path(file))
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO extent VALUES (?, ?, ?)", (self._lineage, self._oldest, self._oldest))
        return database

    def _reopen(self, file: Path, position: Position) -> bool:
        """Rolls the file back to `position`. Returns False if it is damaged, locked, or does not cover that."""
        with contextlib.suppress(sqlite3.Error):
            self._database = database = _connect(file)
            covering = "UPDATE extent SET newest = :at WHERE lineage = :log AND :at BETWEEN oldest AND newest"
            if database.execute(covering, {"log": self._lineage, "at": position}).rowcount:
                self._rewind(position)
                return True
        self.close()
        self._database = None
        return False

    def _rewind(self, position: Position) -> None:
        database, latest = self._open, "SELECT rowid, entries FROM undo WHERE newest > ? ORDER BY rowid DESC LIMIT 1"
        while found := database.execute(latest, (position,)).fetchone():
            database.execute("DELETE FROM undo WHERE rowid = ?", found[:1])
            self._undo = [(at, number, row, old) for at, number, row, old in msgpack.decode(found[1])]
            while self._undo and self._undo[-1][0] > position:
                self._put(*self._undo.pop()[1:])
            self._store_undo()
        database.execute("DELETE FROM plans WHERE position > ?", (position,))
        self._drop_unused(keeps_newer=False)
        database.commit()
        self.plan = next(reversed(self._plans()), Plan())

    def _plans(self) -> list[Plan]:
        return [
            msgpack.decode(plan, type=Plan) for (plan,) in self._open.execute("SELECT plan FROM plans ORDER BY rowid")
        ]

    def _numbers(self) -> list[int]:
        tables = self._open.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 't[0-9]*'")
        return [int(name[1:]) for (name,) in tables.fetchall()]

    def _drop_unused(self, keeps_newer: bool) -> None:
        """Drops the tables that no plan uses. `keeps_newer` spares the newest, which may still be filling."""
        used = {member.number for plan in self._plans() for member in plan.members}
        for number in set(self._numbers()) - used:
            if not keeps_newer or number < max(used, default=0):
                self._open.execute(f"DROP TABLE t{number}")


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Translates SQLite's errors. A corrupt file is removed, so that it is rebuilt."""
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            for file in folder.glob(f"{_PATTERN}*"):
                file.unlink(missing_ok=True)
        cause = f"Cannot use the index of foreign keys in {folder}: {error}"
        raise TransientError(cause, "Make room there, or grant access.") from None


def _connect(file: Path) -> sqlite3.Connection:
    """Opens the file with an exclusive lock, which keeps out another generation and spares the WAL shared memory."""
    database = sqlite3.connect(file, timeout=_WAIT_FOR_LOCK_SECONDS, check_same_thread=False)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA journal_size_limit = 67108864; PRAGMA wal_autocheckpoint = 8000; PRAGMA cache_size = -65536"
        )
    except sqlite3.Error:
        database.close()
        raise
    return database


def _key_columns(member: CascadeMember) -> list[str]:
    return [f"c{at}" for at in range(len(member.table.key or member.columns))]


_VALUES_PER_QUERY = 500
_MOST_CACHED = 200_000


def reference(columns: Sequence[Column], weights: Values) -> Reference:
    """Returns a foreign key's value in a form that is equal exactly when the server finds the values equal.

    `weights` are the values themselves, except that text is given by its weight under its collation.
    """
    if None in weights:
        return None
    if len(columns) == 1 and columns[0].kind is not Kind.TEXT:
        return weights[0]
    return hashlib.blake2b(msgpack.encode(weights), digest_size=16).digest()


def weight_sql(column: Column, text: str) -> str:
    """Returns SQL for the collation weight of the expression `text`, without trailing spaces if the collation pads."""
    space, nothing = literal(column, " "), literal(column, "")
    padded = f"TRIM(TRAILING WEIGHT_STRING({space}) FROM WEIGHT_STRING(RTRIM({text})))"
    return f"HEX(IF({space} = {nothing}, {padded}, WEIGHT_STRING({text})))"


class Weights:
    """Asks the server for the weights of text, and remembers the latest."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[tuple[str | None, str], str] = {}

    def refer(self, columns: Sequence[Column], values: Values) -> Reference:
        return reference(columns, tuple(map(self._weight, columns, values)))

    def prefetch(self, column: Column, values: Iterable[object]) -> None:
        if len(self._known) > _MOST_CACHED:
            self._known.clear()
        wanted = list({v for v in values if isinstance(v, str) and (column.collation, v) not in self._known})
        for start in range(0, len(wanted), _VALUES_PER_QUERY):
            some = wanted[start : start + _VALUES_PER_QUERY]
            rows = " UNION ALL ".join(f"SELECT {at} AS n, {literal(column, v)} AS v" for at, v in enumerate(some))
            for at, weight in self._session.rows(f"SELECT n, {weight_sql(column, 'v')} FROM ({rows}) AS given"):
                self._known[column.collation, some[at]] = weight

    def _weight(self, column: Column, value: str | None) -> str | None:
        if value is None or column.kind is not Kind.TEXT:
            return value
        if (column.collation, value) not in self._known:
            self.prefetch(column, [value])
        return self._known[column.collation, value]
