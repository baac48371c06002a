"""Changes as Debezium's JSON events, one to a line and without schemas."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wakeline.connectors.changes import Op
from wakeline.connectors.errors import RowError
from wakeline.connectors.formats.binary import contents, to_hex
from wakeline.connectors.formats.debezium_values import encode_values
from wakeline.connectors.formats.json_text import filled, literal
from wakeline.connectors.positions import Cursor
from wakeline.connectors.schema import Column, Kind, Table

PLACEHOLDER = "__debezium_unavailable_value"
_OPS = pa.array(["r", "c", "u", "d"])
_PIECE_BYTES = 4 << 20


def encode(
    table: Table, changes: pa.Table, pipeline: str, database: str, label: str = "", snapshot: str = "incremental"
) -> bytes:
    """`label` becomes `source.label`, and `snapshot` is the `source.snapshot` of the rows that were read."""
    source = _source(table, pipeline, database, label)
    try:
        return b"".join(contents(_events(table, piece, source, snapshot))[0] for piece in _pieces(changes))
    except ValueError as error:
        cause = f"{table.id} has a value that is not of its column's type: {str(error)[:200]}"
        raise RowError(cause, "Correct the value at the source.") from None


def encode_truncate(table: Table, cursor: Cursor, pipeline: str, database: str) -> bytes:
    now = time.time_ns() // 1_000_000
    place = filled(*_place(table, pa.array([cursor.position], pa.binary()), pa.array([0])))[0].as_py()
    source = f'{_source(table, pipeline, database, cursor.label)},"ts_ms":{now},"snapshot":"false"{place}'
    return f'{{"before":null,"after":null,"source":{source}}},"op":"t","ts_ms":{now},"transaction":null}}\n'.encode()


def _pieces(changes: pa.Table) -> Iterator[pa.RecordBatch]:
    """Small enough for the processor's cache, and far from the 2 GB that a string array can hold."""
    rows = max(1, len(changes) * _PIECE_BYTES // max(changes.nbytes, _PIECE_BYTES))
    for start in range(0, len(changes), rows):
        yield from changes.slice(start, rows).combine_chunks().to_batches()


def _source(table: Table, pipeline: str, database: str, label: str) -> str:
    """The part of `source` that all events share, left open."""
    names = {"db": database, "schema": table.schema} if table.engine == "postgresql" else {"db": table.schema}
    fields = {"version": "wakeline", "connector": table.engine, "name": pipeline, **names, "table": table.name}
    return literal(fields | ({"label": label} if label else {}))[:-1]


def _place(table: Table, positions: pa.Array, xids: pa.Array) -> list[pa.Array | str]:
    data, offsets = contents(positions)
    if table.engine != "postgresql":
        return [',"position":"', to_hex(positions), '"']
    transaction = [',"txId":', pc.if_else(pc.equal(xids, 0), None, xids).cast(pa.string())]
    if (np.diff(offsets) == 8).all():
        return [*transaction, ',"lsn":', pa.array(np.frombuffer(data, ">u8").astype(np.uint64)).cast(pa.string())]
    return [*transaction, ',"lsn":null,"position":"', to_hex(positions), '"']


def _events(table: Table, changes: pa.RecordBatch, source: str, snapshot: str) -> pa.Array:
    ops, now = changes["op"], time.time_ns() // 1_000_000
    head: pa.Array | str = '{"before":null,"after":'
    tail: pa.Array | str = ""
    if (before := changes["before"]).null_count < len(before):
        head = pc.if_else(before.is_valid(), filled('{"before":', *_image(table, before, None), ',"after":'), head)
    if (deleted := pc.equal(ops, int(Op.DELETE))).true_count:
        head, tail = pc.if_else(deleted, '{"before":', head), pc.if_else(deleted, ',"after":null', "")
    committed = np.asarray(changes["time"]) // 1000
    return filled(
        *(head, *_image(table, changes["row"], changes["absent"]), tail, f',"source":{source},"ts_ms":'),
        pa.array(np.where(committed, committed, now)).cast(pa.string()),
        pc.if_else(pc.equal(ops, int(Op.READ)), f',"snapshot":{literal(snapshot)}', ',"snapshot":"false"'),
        *_place(table, changes["position"], changes["xid"]),
        *('},"op":"', _OPS.take(ops), f'","ts_ms":{now},"transaction":null}}\n'),
    )


def _image(table: Table, rows: pa.StructArray, absent: pa.Array | None) -> list[pa.Array | str]:
    """The parts of each row's JSON object."""
    lacks = None
    if absent is not None and absent.null_count < len(absent):
        marks = contents(absent.fill_null("0" * len(table.columns)))[0]
        lacks = np.frombuffer(marks, np.uint8).reshape(len(rows), -1) == ord("1")
    parts: list[pa.Array | str] = []
    for at, (column, text) in enumerate(zip(table.columns, rows.flatten(), strict=True)):
        if lacks is not None and lacks[:, at].any():
            values = encode_values(column, table.engine, pc.if_else(lacks[:, at], None, text))
            values = pc.if_else(lacks[:, at], _placeholder(column), values)
        else:
            values = encode_values(column, table.engine, text)
        parts += [f"{',' if at else '{'}{literal(column.name)}:", values]
    return [*parts, "}"]


def _placeholder(column: Column) -> str:
    if column.kind == Kind.ARRAY and column.element:
        return f"[{_placeholder(column.element)}]"
    return literal(base64.b64encode(PLACEHOLDER.encode()).decode() if column.kind == Kind.BYTES else PLACEHOLDER)
