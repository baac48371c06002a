"""Reselects the values that are ambiguous in TiCDC's messages.

A TIMESTAMP comes as a local time, which stands for two instants in the hour that a clock change repeats. A latin1
column may hold any bytes, and JSON has U+FFFD for those that are no UTF-8.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from operator import ne
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wakeline.connectors.core.changes import Op
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.schema import Column, Kind, Table
from wakeline.connectors.formats.decoding.clocks import just_before
from wakeline.connectors.mysql.source import scans
from wakeline.connectors.tidb.session import UNCHECKED, TiDBSession

Row = dict[str, Any]

_SECONDS, _SECONDS_LENGTH = "%Y-%m-%d %H:%M:%S", 19


class UnsettledError(Exception):
    """A row cannot be reselected, since its key is ambiguous or the table's history does not have it."""


def doubts(table: Table, changes: pa.Table, zone: str) -> dict[str, dict[str, str]]:
    """Returns, by column, each ambiguous value and the other one that it may stand for."""
    found = {}
    for column in table.columns:
        if UNCHECKED in column.private or (column.kind == Kind.INSTANT and zone != "UTC"):
            sides = (pc.struct_field(changes[side], [column.name]).combine_chunks() for side in ("row", "before"))
            found[column.name] = _alternatives(column, pa.concat_arrays(list(sides)), zone)
    return {name: alternatives for name, alternatives in found.items() if alternatives}


def have_repeated_hour(rows: pa.ListArray, zone: str) -> np.ndarray:
    """Returns, for each list of a row's values, whether one of them is a timestamp in a repeated hour."""
    found, values = np.zeros(len(rows), np.bool_), rows.flatten()
    if zone != "UTC":
        later = _later_instants(values.filter(pc.ends_with(values, "+00")), zone)
        is_repeated = pc.is_in(values, pa.array(list(later), pa.string()))
        found[pc.list_parent_indices(rows).filter(is_repeated).to_numpy()] = True
    return found


def settle(session: TiDBSession, table: Table, changes: pa.Table, doubtful: dict[str, dict[str, str]]) -> pa.Table:
    """Replaces ambiguous values by those that the table had at their time.

    Raises TableError for bytes that are no text, as a scan does.
    """
    if doubtful.keys() & set(table.key):
        raise UnsettledError
    sides = {side: changes[side].to_pylist() for side in ("row", "before")}
    by_moment: dict[Position, list[Row]] = defaultdict(list)
    for moment, row in _versions(table, changes, sides):
        if any(row[name] in doubtful[name] for name in doubtful):
            by_moment[moment].append(row)
    for moment, rows in by_moment.items():
        stored = _select(session, table, [*table.key, *doubtful], rows, moment)
        for row, (name, alternatives) in product(rows, doubtful.items()):
            if (value := row[name]) in alternatives:
                row[name] = stored.get(_key(table, row), {}).get(name)
                if row[name] not in (value, alternatives[value]):
                    raise UnsettledError
    for side, images in sides.items():
        field = changes.schema.field(side)
        changes = changes.set_column(changes.schema.get_field_index(side), field, pa.array(images, field.type))
    return changes.filter(pa.array(map(ne, sides["row"], sides["before"]), pa.bool_()))  # without idle updates


def _versions(table: Table, changes: pa.Table, sides: dict[str, list[Row]]) -> Iterator[tuple[Position, Row]]:
    """Yields each old and new row with a moment at which the table had it.

    The changes are all that the table got in their span, so most rows can be read just before it or at its end.
    """
    ops, positions = changes["op"].to_pylist(), changes["position"].to_pylist()
    latest: dict[tuple[str, ...], Row | None] = {}
    for op, position, row, before in zip(ops, positions, sides["row"], sides["before"], strict=True):
        key = _key(table, row)
        moment = just_before(position if key in latest else positions[0])
        old, new = (row, None) if op == Op.DELETE else (before, row)
        yield from ((moment, version) for version in (latest.get(key), old) if version)
        latest[key] = new
    yield from ((positions[-1], row) for row in latest.values() if row)


def _select(
    session: TiDBSession, table: Table, names: list[str], rows: list[Row], moment: Position
) -> dict[tuple[str, ...], Row]:
    keys = pa.table({name: [row[name] for row in rows] for name in table.key})
    with session.as_of(moment):
        return {
            _key(table, row): row
            for condition in scans.DIALECT.with_keys(table, keys)
            for batch in scans.select_rows(session, table, list(map(table.column, names)), f"WHERE {condition}", None)
            for row in batch.to_pylist()
        }


def _key(table: Table, row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in table.key)


def _alternatives(column: Column, values: pa.Array, zone: str) -> dict[str, str]:
    if column.kind == Kind.INSTANT:
        return _later_instants(values, zone)
    return {text: text for text in values.filter(pc.match_substring(values, "\ufffd")).to_pylist()}


def _later_instants(values: pa.Array, zone: str) -> dict[str, str]:
    """Maps each timestamp of a repeated hour, for which the decoder has taken the earlier instant, to the later one."""
    # A zero date becomes NULL.
    earlier = pc.strptime(pc.utf8_slice_codeunits(values, 0, _SECONDS_LENGTH), _SECONDS, "s", error_is_null=True)
    local = pc.local_timestamp(earlier.cast(pa.timestamp("s", zone)))
    later = pc.assume_timezone(local, zone, ambiguous="latest").cast(pa.timestamp("s"))
    differs = pc.not_equal(earlier, later)
    pairs = zip(values.filter(differs).to_pylist(), later.filter(differs).to_pylist(), strict=True)
    return {text: f"{other:{_SECONDS}}{text[_SECONDS_LENGTH:]}" for text, other in pairs}
