"""Decodes Canal's flat JSON, from Canal itself or from TiCDC, and the schema files of TiCDC's storage sink."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from wakeline.connectors.core.changes import Op
from wakeline.connectors.core.schema import Column, Kind, Table, table_id
from wakeline.connectors.formats.canal.value_decoder import by_name, reader
from wakeline.connectors.formats.decoding.clocks import TSO, just_before
from wakeline.connectors.formats.decoding.events import DdlStatement, Event, FeedRecord, ResolvedMark, RowChange
from wakeline.connectors.formats.decoding.outlines import Json, Outline, Text, all_but, in_key
from wakeline.connectors.formats.decoding.parsing import parser
from wakeline.connectors.formats.decoding.shapes import Field, MessageShape, Row, Shapes

CUT_ROW = "TiCDC has cut a large row down to its key: turn large-message-handle off"

_OPS = {"INSERT": Op.INSERT, "UPDATE": Op.UPDATE, "DELETE": Op.DELETE, "INIT": Op.READ}
_Timestamp = Annotated[int, Meta(ge=0)]


class _Extension(Struct, rename="camel"):
    commit_ts: _Timestamp | None = None
    watermark_ts: _Timestamp | None = None
    only_handle_key: bool = False
    claim_check_location: str = ""


class _Message(Struct, rename="camel"):
    type: str | None = None
    database: str | None = None
    table: str | None = None
    pk_names: tuple[str, ...] | None = None
    is_ddl: bool = False
    es: int | None = None
    sql: str | None = None
    mysql_type: dict[str, str] | None = None
    data: list[dict[str, Any]] | None = None
    old: list[dict[str, Any] | None] | None = None
    extension: _Extension | None = field(default=None, name="_tidb")
    # The rest are the fields of the storage sink's checkpoint and schema files.
    checkpoint: _Timestamp | None = field(default=None, name="checkpoint-ts")
    version: _Timestamp | None = field(default=None, name="TableVersion")
    owner: str = field(default="", name="Schema")
    query: str = field(default="", name="Query")


_parse = parser(_Message).decode
_READ_FIELDS = {member.encode_name for member in structs.fields(_Message)}


class _Shape(MessageShape):
    """A shape whose integer columns widen to text, because Canal's values are strings and its types may be stale."""

    def can_be_text(self, column: Column) -> bool:
        return column.kind == Kind.INTEGER


def decode(shapes: Shapes, record: FeedRecord) -> list[Event]:
    if not record.value:
        return []
    message = _parse(record.value)
    extension = message.extension or _Extension()
    if (promised := extension.watermark_ts or message.checkpoint) is not None:  # all below it has been sent
        return [ResolvedMark(just_before(TSO.of(promised)))]
    if message.version is not None:
        position = TSO.of(message.version)
        return (
            [DdlStatement(message.owner, message.query, position, TSO.describe(position)[1])] if message.query else []
        )
    if message.type is None:
        raise ValueError("it has no `type`")
    commit, time = TSO.of(extension.commit_ts) if extension.commit_ts else None, (message.es or 0) * 1000
    if message.is_ddl or message.type == "TRUNCATE":
        return [DdlStatement(message.database or "", message.sql or "", commit, time)]
    if message.type not in _OPS:
        if message.data:
            raise ValueError("its `type` is none of INSERT, UPDATE and DELETE")
        return []
    if extension.only_handle_key or extension.claim_check_location:
        raise ValueError(CUT_ROW)
    if message.data is None:
        raise ValueError("it has no `data`")
    op, events = _OPS[message.type], list[Event]()
    olds = message.old if op == Op.UPDATE and message.old else [None] * len(message.data)
    if len(olds) != len(message.data):
        raise ValueError("its `old` and `data` differ in length")
    for row, old in zip(message.data, olds, strict=True):
        if shape := _shape(shapes, record, message, row):
            for change in shape.changes(op, row, None if old is None else row | old):
                change.position, change.time = commit, time
                events.append(change)
    return events


def outline(record: FeedRecord, change: RowChange | None) -> Outline | None:
    """Returns the outline of a message that has been decoded, if it has one row."""
    if not record.value:
        return None
    message, text = _parse(record.value), Text(record.value)
    if message.type not in _OPS or len(message.data or ()) != 1:
        return None
    members = text.members()
    found = Outline(all_but(members, _READ_FIELDS) | {in_key(record): Json.REST}, tick=1000)
    found.row = text.members(text.items(members["data"])[0])
    if message.old and message.old[0] is not None:
        old = text.members(text.items(members["old"])[0])
        found.free |= all_but(old)
        found.before = found.row | old if message.type == "UPDATE" else None
    found.time = members["es"] if message.es else None
    if message.extension and message.extension.commit_ts:
        found.position = text.members(members["_tidb"])["commitTs"]
        found.free[found.position] = Json.INTEGER
    return found


def _shape(shapes: Shapes, record: FeedRecord, message: _Message, row: Row) -> MessageShape | None:
    names = (message.database, message.table) if message.database and message.table else shapes.named(record)
    types = message.mysql_type or {}

    def make(known: Table | None) -> MessageShape:
        columns = {name: by_name(name, native) for name, native in types.items()}
        columns |= {column.name: column for column in known.columns} if known else {}
        fields = dict[str, Field].fromkeys(row)
        for name in columns.keys() & row.keys():
            fields[name] = columns[name], reader(columns[name], shapes.options, lambda text: text.encode("latin-1"))
        return _Shape(shapes, *names, fields, shapes.key_of(table_id(*names), message.pk_names or (), known))

    return shapes.get(*names, (message.pk_names, *row, *types.items()), make)
