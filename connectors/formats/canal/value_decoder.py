"""Decodes MySQL's values as Canal and TiCDC write them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from wakeline.connectors.core.errors import TableError
from wakeline.connectors.core.schema import Column, Kind
from wakeline.connectors.formats.decoding import values
from wakeline.connectors.formats.decoding.columns import make_column, portable
from wakeline.connectors.formats.decoding.options import Options
from wakeline.connectors.formats.decoding.parsing import parse_any
from wakeline.connectors.formats.decoding.values import Convert
from wakeline.connectors.formats.mysql.columns import describe

_SIZELESS = (Kind.TEXT, Kind.BYTES, Kind.BITS, Kind.DECIMAL, Kind.VECTOR)


def by_name(name: str, native: str) -> Column:
    """Makes a column from a MySQL type's name. TiCDC omits the parameters, so a type without them holds any value."""
    try:
        column = describe(name, native, True, None, None)
    except TableError:
        return make_column(name, Kind.TEXT)
    if column.kind == Kind.OTHER and column.native in ("enum", "set"):  # the numbers are all there is
        return make_column(name, Kind.INTEGER, length=64 if column.native == "set" else 16, unsigned=True)
    if "(" not in native and column.kind in _SIZELESS:
        return make_column(name, column.kind)
    if "(" not in native and column.scale is not None:
        return make_column(name, column.kind, scale=6)
    return portable(column)


def reader(column: Column, options: Options, to_bytes: Callable[[str], bytes]) -> Convert:
    match column.kind:
        case Kind.BYTES | Kind.GEOMETRY:
            return lambda value: values.hexed(to_bytes(value))
        case Kind.VECTOR:
            return lambda value: values.hexed(b"".join(struct.pack("<f", float(n)) for n in parse_any(value)))
        case Kind.BITS:
            return lambda value: f"{int(values.integer(value)):0{min(column.length or 1, 64)}b}"
        case Kind.ENUM:
            return lambda value: ("", *column.labels)[int(value)] if _is_number(value) else values.string(value)
        case Kind.SET:
            return lambda value: _members(column, int(value)) if _is_number(value) else values.string(value)
        case Kind.INSTANT:
            return values.instant_in(options.time_zone(), takes_earlier=options.repeated_hour == "earlier")
    return values.plain(column)


def _is_number(value: Any) -> bool:
    return isinstance(value, int) or value.isdecimal()


def _members(column: Column, mask: int) -> str:
    if mask >> len(column.labels):
        raise ValueError("it has more members than the type")
    return ",".join(label for at, label in enumerate(column.labels) if mask >> at & 1)
