"""Prepared changes: their net effect as literals, in bytes that can travel between processes."""

from __future__ import annotations

import msgspec
import pyarrow as pa

from wakeline.connectors.compaction import Net, compact
from wakeline.connectors.mysql.sink.literals import encode
from wakeline.connectors.schema import Table


def pack(table: Table, changes: pa.Table) -> bytes:
    net = compact(table, changes)
    parts = [net.deletes, net.inserts, net.updates, *net.patches]
    return msgspec.msgpack.encode([memoryview(_serialised(encode(table, part))) for part in parts])


def unpack(batch: bytes) -> Net:
    parts = msgspec.msgpack.decode(batch, type=list[bytes])
    deletes, inserts, updates, *patches = (pa.ipc.open_stream(part).read_all() for part in parts)
    return Net(deletes, inserts, updates, patches)


def _serialised(literals: pa.Table) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, literals.schema) as writer:
        writer.write_table(literals)
    return stream.getvalue()
