"""Decodes TiCDC's open protocol: batches of JSON events, each preceded by its length."""

from __future__ import annotations

import base64
import codecs
import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from wakeline.connectors.core.changes import Op
from wakeline.connectors.core.schema import Column, Kind, Table, table_id
from wakeline.connectors.formats.canal.decoder import CUT_ROW
from wakeline.connectors.formats.canal.value_decoder import by_name, reader
from wakeline.connectors.formats.decoding.clocks import TSO, just_before
from wakeline.connectors.formats.decoding.events import DdlStatement, Event, FeedRecord, ResolvedMark, RowChange
from wakeline.connectors.formats.decoding.parsing import parser
from wakeline.connectors.formats.decoding.shapes import Field, MessageShape, Shapes

_ROW, _DDL, _RESOLVED = 1, 2, 3
_BINARY, _PRIMARY, _UNSIGNED = 0x01, 0x08, 0x80
_TYPES = {1: "tinyint", 2: "smallint", 3: "int", 4: "float", 5: "double", 7: "timestamp", 8: "bigint", 9: "mediumint"}
_TYPES |= {10: "date", 11: "time", 12: "datetime", 13: "year", 14: "date", 16: "bit", 225: "vector", 245: "json"}
_TYPES |= {246: "decimal", 247: "enum", 248: "set"}
_STRINGS, _BLOBS = (15, 253, 254), (249, 250, 251, 252)
_GO_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(x[0-9a-fA-F]{2}|[abfnrtv\\"']))""")


class _Key(Struct):
    t: int = _ROW
    ts: Annotated[int, Meta(ge=0)] | None = None
    scm: str = ""
    tbl: str = ""
    ohk: bool = False
    ccl: str = ""


class _Cell(Struct):
    t: int
    h: bool = False
    f: int | None = None
    v: Any = None


class _Value(Struct):
    u: dict[str, _Cell] | None = None
    p: dict[str, _Cell] | None = None
    d: dict[str, _Cell] | None = None
    q: str = ""


_parse_key, _parse_value = parser(_Key).decode, parser(_Value).decode


def decode(shapes: Shapes, record: FeedRecord) -> list[Event]:
    key, value = record.key or b"{}", record.value or b""
    if key.startswith(b"{"):  # one event, as a file may have it
        keys, bodies = [key], [value]
    elif key[:8] == (1).to_bytes(8):
        keys, bodies = list(_frames(key[8:])), list(_frames(value))
    else:
        raise ValueError("its key does not begin with version 1 of the protocol")
    if len(keys) != len(bodies) and bodies:
        raise ValueError("its key and value have different numbers of events")
    events: list[Event] = []
    for head, body in zip(map(_parse_key, keys), bodies or [b""] * len(keys), strict=True):
        position = None if head.ts is None else TSO.of(head.ts)
        time = TSO.describe(position)[1] if position else 0
        if head.t == _RESOLVED and position:
            events.append(ResolvedMark(just_before(position)))
        elif head.t == _DDL:
            events.append(DdlStatement(head.scm, _parse_value(body).q, position, time))
        elif head.t != _ROW or head.ohk or head.ccl:
            raise ValueError(CUT_ROW if head.t == _ROW else "its kind of event is unknown")
        else:
            for change in _changes(shapes, record, head, _parse_value(body)):
                change.position, change.time = position, time
                events.append(change)
    return events


def _frames(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        start, at = at + 8, at + 8 + int.from_bytes(data[at : at + 8])
        if at > len(data):
            raise ValueError("it is cut short")
        yield data[start:at]


def _changes(shapes: Shapes, record: FeedRecord, head: _Key, value: _Value) -> list[RowChange]:
    if not (cells := value.u or value.d):
        raise ValueError("it has neither `u` nor `d`")
    names = (head.scm, head.tbl) if head.tbl else shapes.named(record)

    def make(known: Table | None) -> MessageShape:
        columns = {column.name: column for column in known.columns} if known else {}
        fields = {name: _field(shapes, name, cell, columns.get(name)) for name, cell in cells.items()}
        key = [name for name, cell in cells.items() if (cell.f or 0) & _PRIMARY]
        key = key or [name for name, cell in cells.items() if cell.h]
        return MessageShape(shapes, *names, fields, shapes.key_of(table_id(*names), key or None, known))

    if not (shape := shapes.get(*names, tuple([(name, c.t, c.f, c.h) for name, c in cells.items()]), make)):
        return []
    row = {name: cell.v for name, cell in cells.items()}
    if value.u and value.p:
        return shape.changes(Op.UPDATE, row, row | {name: cell.v for name, cell in value.p.items()})
    return shape.changes(Op.INSERT if value.u else Op.DELETE, row)


def _field(shapes: Shapes, name: str, cell: _Cell, known: Column | None) -> Field:
    flags, is_blob = cell.f or 0, cell.t in _BLOBS
    if is_blob or cell.t in _STRINGS:
        column = known or by_name(name, "blob" if flags & _BINARY else "text")
    elif known or (cell.t in _TYPES and cell.f is not None):  # without flags the sign is not known
        column = known or by_name(name, _TYPES[cell.t] + " unsigned" * bool(flags & _UNSIGNED))
    else:
        return None
    if is_blob and column.kind != Kind.BYTES:
        return column, lambda text: _from_base64(text).decode()
    return column, reader(column, shapes.options, _from_base64 if is_blob else _from_go_literal)


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _from_go_literal(text: str) -> bytes:
    data, at = bytearray(), 0
    for escape in _GO_ESCAPE.finditer(text):
        data += text[at : escape.start()].encode()
        if escape[3]:
            data += codecs.decode(escape[0], "unicode_escape").encode("latin-1")
        else:
            data += chr(int(escape[1] or escape[2], 16)).encode()
        at = escape.end()
    return bytes(data + text[at:].encode())
