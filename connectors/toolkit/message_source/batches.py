"""Converts decoded changes to Arrow: first to one schema for all shapes, which can be sorted, then to their table's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wakeline.connectors.core.changes import Op, change_schema
from wakeline.connectors.core.schema import Table
from wakeline.connectors.formats.decoding.events import RowChange

_TEXTS = pa.list_(pa.string())


def gather(changes: Sequence[RowChange]) -> pa.Table:
    """Collects changes of any shapes into one Arrow table, with each row's values as a list."""
    columns = {
        "position": pa.array([change.position for change in changes], pa.binary()),
        "op": pa.array([change.op for change in changes], pa.int8()),
        "time": pa.array([change.time for change in changes], pa.int64()),
        "shape": pa.array([change.shape for change in changes], pa.int32()),
        "row": pa.array([change.row for change in changes], _TEXTS),
        "before": pa.array([change.before for change in changes], _TEXTS),
        "absent": pa.array([change.absent for change in changes], pa.string()),
    }
    return pa.table(columns)


def with_keys(rows: pa.Table, shapes: Sequence[Table]) -> pa.Table:
    """Adds the column `key` to the gathered rows of one table: a text that only equal keys share."""
    numbers, lists = shapes_in(rows), rows["row"].combine_chunks()
    which = pc.index_in(rows["shape"], pa.array(numbers, pa.int32())).to_numpy()
    places = [[shapes[number].names.index(name) for name in sorted(shapes[number].key)] for number in numbers]
    starts, parts = lists.offsets.to_numpy()[:-1], list[pa.Array]()
    for at in np.array(list(itertools.zip_longest(*places, fillvalue=-1))):
        values = lists.values.take(pa.array(starts + at[which], mask=at[which] < 0))
        parts += pc.binary_length(values).cast(pa.string()), values
    return rows.append_column("key", pc.binary_join_element_wise(*parts, ":", null_handling="skip"))


def idle_updates(rows: pa.Table) -> np.ndarray:
    """Returns the indices of the gathered updates whose old row equals the new one."""
    updates = np.flatnonzero((rows["op"].to_numpy() == Op.UPDATE) & rows["before"].is_valid().to_numpy())
    if not len(updates):
        return updates
    new, old = (rows[side].take(updates).combine_chunks() for side in ("row", "before"))
    is_same = pc.coalesce(pc.equal(new.values, old.values), pc.and_(new.values.is_null(), old.values.is_null()))
    return updates[np.logical_and.reduceat(is_same.to_numpy(zero_copy_only=False), new.offsets.to_numpy()[:-1])]


def as_positions(numbers: np.ndarray, counters: np.ndarray | None = None) -> pa.Array:
    """Converts numbers to positions of 8 bytes, and 0 to NULL. The counters of HLC timestamps add 4 bytes."""
    data = numbers.astype(">u8")
    if counters is not None and (counters >= 0).any():
        data = np.rec.fromarrays([data, counters.astype(">u4")])
    positions = pa.Array.from_buffers(pa.binary(data.itemsize), len(data), [None, pa.py_buffer(data.tobytes())])
    return pc.if_else(numbers != 0, positions.cast(pa.binary()), None)


def by_table(rows: pa.Table, shapes: Sequence[Table]) -> dict[str, pa.Table]:
    """Splits gathered rows by the id of their table, in order of appearance."""
    numbers, ids = shapes_in(rows), dict[str, int]()
    groups = np.array([ids.setdefault(shapes[number].id, len(ids)) for number in numbers])
    if len(ids) <= 1:
        return dict.fromkeys(ids, rows)
    which = groups[pc.index_in(rows["shape"], pa.array(numbers, pa.int32())).to_numpy()]
    rows, ends = rows.take(np.argsort(which, kind="stable")), np.cumsum(np.bincount(which)).tolist()
    return {name: rows[start:end] for name, start, end in zip(ids, [0, *ends], ends, strict=False)}


def shapes_in(rows: pa.Table) -> list[int]:
    """Returns the numbers of the rows' shapes, in order of appearance."""
    return list(pc.unique(rows["shape"]).to_pylist())


def as_changes(table: Table, rows: pa.Table, shapes: Sequence[Table]) -> pa.Table:
    """Converts gathered rows to the table's change schema. A column that a row's message lacks is NULL."""
    numbers = shapes_in(rows)
    which = pc.index_in(rows["shape"], pa.array(numbers, pa.int32())).to_numpy()
    orders = [{name: at for at, name in enumerate(shapes[number].names)} for number in numbers]
    places = np.array([[order.get(name, -1) for name in table.names] for order in orders])
    schema = change_schema(table)

    def image(side: str) -> pa.Array:
        lists = rows[side].combine_chunks()
        if lists.null_count == len(lists):
            return pa.nulls(len(lists), schema.field(side).type)
        starts, nulls = lists.offsets.to_numpy()[:-1], lists.is_null().to_numpy(zero_copy_only=False)
        columns = [lists.values.take(pa.array(starts + at[which], mask=nulls | (at[which] < 0))) for at in places.T]
        return pa.StructArray.from_arrays(columns, table.names, mask=pa.array(nulls))

    absent = rows["absent"]
    if absent.null_count < len(absent):
        masks = zip(absent.to_pylist(), places[which], strict=True)
        absent = pa.array([mask and "".join(f"{mask}0"[at] for at in order) for mask, order in masks], pa.string())
    xids = np.zeros(len(rows), np.int64)
    return pa.table(
        [rows["op"], rows["position"], xids, rows["time"], image("row"), image("before"), absent], schema=schema
    )
