"""Parses the binlog events that carry no rows: statements, GTIDs and XA prepares."""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

from wakeline.connectors.core.errors import PipelineError
from wakeline.connectors.mysql.event_types import (
    ANONYMOUS_GTID,
    LOAD_QUERY,
    MARIADB_GTID,
    MARIADB_GTID_LIST,
    TAGGED_GTID,
)
from wakeline.connectors.mysql.source.offset import GtidSet, Span, lost_log

# An event is its type, its body without header and checksum, its time in seconds, and the offset of its end.
Event = tuple[int, bytes, int, int]

# What parsing raises on bytes that are not what their kind says.
MALFORMED = (struct.error, IndexError, ValueError, OverflowError, zlib.error)

MARIADB_STANDALONE, MARIADB_PREPARED_XA = 1, 64

_SETTING_SIZES = {0: 4, 1: 8, 3: 4}
_SQL_MODE, _CHARSET, _CATALOG = 1, 4, 6


class QueryEvent(NamedTuple):
    """A logged statement, with the session settings that decide what it means."""

    text: bytes
    schema: str  # the session's default
    sql_mode: int
    collation: int  # of the client's character set, which `text` is in
    failed: bool  # it was logged although it ended in an error
    literal_collation: int = 0  # the connection's, into whose character set the server converts strings


def damaged(what: str) -> PipelineError:
    return lost_log(f"The binlog is damaged: {what}")


def parse_query(kind: int, body: bytes) -> QueryEvent:
    schema_length, error, settings_length = struct.unpack_from("<BHH", body, 8)
    at = 26 if kind == LOAD_QUERY else 13
    end, sql_mode, collation, literals = at + settings_length, 0, 0, 0
    while at < end and (body[at] in _SETTING_SIZES or body[at] == _CATALOG):
        if body[at] == _SQL_MODE:
            sql_mode = int.from_bytes(body[at + 1 : at + 9], "little")
        at += 1 + _SETTING_SIZES.get(body[at], 1 + body[at + 1])
    if at < end and body[at] == _CHARSET:
        collation, literals = struct.unpack_from("<HH", body, at + 1)
    schema = body[end : end + schema_length].decode()
    return QueryEvent(body[end + schema_length + 1 :], schema, sql_mode, collation, error != 0, literals)


def parse_gtid(kind: int, body: bytes, seconds: int) -> tuple[Span | None, int]:
    """Returns a transaction's GTID if it has one, and its commit time in microseconds."""
    if kind == MARIADB_GTID:
        return (body[8:12], 1, int.from_bytes(body[:8], "little") + 1), seconds * 1_000_000
    if kind == TAGGED_GTID:
        return _parse_tagged_gtid(body)
    time = int.from_bytes(body[42:49], "little") & (2**55 - 1) or seconds * 1_000_000
    if kind == ANONYMOUS_GTID:
        return None, time
    number = int.from_bytes(body[17:25], "little")
    return (body[1:17], number, number + 1), time


def _parse_tagged_gtid(body: bytes) -> tuple[Span, int]:
    """Parses a tagged GTID event. Each field follows its number, and even UUID bytes have variable lengths."""
    _, at = _integers(body, 0, 6)  # version, size, last required field; 0, flags; 1
    server, at = _integers(body, at, 16)
    (_, doubled, _, tag_length), at = _integers(body, at, 4)  # 2, number with its sign in the lowest bit; 3, tag
    times, _ = _integers(body, at + tag_length, 6)  # 4, last committed; 5, sequence number; 6, time
    return (bytes(server) + body[at : at + tag_length], doubled // 2, doubled // 2 + 1), times[-1]


def _integers(body: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Reads `count` variable-length integers. The trailing one bits of the first byte count the further bytes."""
    values = []
    for _ in range(count):
        size = (body[at] ^ (body[at] + 1)).bit_length()
        values.append(int.from_bytes(body[at : at + size], "little") >> min(size, 8))
        at += size
    return values, at


def fingerprint(body: bytes, seconds: int) -> int:
    """Returns a checksum of a GTID event, by which a restart recognizes the same transaction."""
    return zlib.crc32(body, seconds)


def is_unfinished_alter(mariadb_gtid: bytes) -> bool:
    """Whether the transaction is the start or the rollback of an ALTER, which binlog_alter_two_phase also logs."""
    at = 21 if mariadb_gtid[12] & 2 else 13
    return mariadb_gtid[12] & 0xC1 == MARIADB_STANDALONE and len(mariadb_gtid) > at and mariadb_gtid[at] & 0x0A != 0


def earlier_gtids(kind: int, body: bytes) -> GtidSet:
    """Returns the GTIDs of all earlier files, from the event that lists them at the start of a file."""
    gtids = GtidSet()
    if kind == MARIADB_GTID_LIST:
        for index in range(int.from_bytes(body[:4], "little") & (2**28 - 1)):
            domain, _, number = struct.unpack_from("<4sIQ", body, 4 + 16 * index)
            gtids.add(domain, 1, number + 1)
        return gtids
    tagged, at = body[7] == 1, 8
    for _ in range(int.from_bytes(body[1:7] if tagged else body[:7], "little")):
        series, at = body[at : at + 16], at + 16
        if tagged:
            (length,), at = _integers(body, at, 1)
            series, at = series + body[at : at + length], at + length
        for _ in range(struct.unpack_from("<Q", body, at)[0]):
            gtids.add(series, *struct.unpack_from("<QQ", body, at + 8))
            at += 16
        at += 8
    return gtids


def parse_xa_prepare(body: bytes) -> tuple[str, bool]:
    """Returns the XA transaction's name as statements write it, and whether this is a one-phase commit."""
    one_phase, format_id, global_length, branch_length = struct.unpack_from("<?III", body)
    name, branch = body[13 : 13 + global_length], body[13 + global_length : 13 + global_length + branch_length]
    return xid_name(name, branch, format_id), one_phase


def xid_name(name: bytes, branch: bytes, format_id: int) -> str:
    return f"x'{name.hex()}',x'{branch.hex()}',{format_id}"


def xa_name(statement: bytes) -> str:
    return statement.split()[2].decode().lower()
