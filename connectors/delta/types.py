"""The Delta type of each kind of column, and the way between it and text. A value is kept exactly or refused."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc

from wakeline.connectors.errors import RowError, TableError
from wakeline.connectors.formats.binary import from_hex, to_hex
from wakeline.connectors.schema import Column, Kind, Table

_FIXED = {
    Kind.BOOLEAN: pa.bool_(),
    Kind.FLOAT: pa.float32(),
    Kind.DOUBLE: pa.float64(),
    Kind.BYTES: pa.binary(),
    Kind.GEOMETRY: pa.binary(),
    Kind.VECTOR: pa.binary(),
    Kind.DATE: pa.date32(),
    Kind.DATETIME: pa.timestamp("us"),
    Kind.INSTANT: pa.timestamp("us", "UTC"),
    Kind.YEAR: pa.int16(),
}
_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64())
_TRUTHS = pa.array(["f", "t"])


def delta_schema(table: Table, text_columns: Sequence[str]) -> pa.Schema:
    """`text_columns` are globs on `schema.table.column`."""
    seen: dict[str, str] = {}
    for name in table.names:
        if (twin := seen.setdefault(name.lower(), name)) != name:
            cause = f"{table.id} has the columns {twin} and {name}, which Delta cannot tell apart"
            raise TableError(cause, "Rename one of them, or exclude the table.")

    def kind(column: Column) -> pa.DataType:
        path = f"{table.id}.{column.name}"
        return pa.string() if any(path == glob or fnmatchcase(path, glob) for glob in text_columns) else _type(column)

    return pa.schema([(column.name, kind(column)) for column in table.columns])


def _type(column: Column) -> pa.DataType:
    if column.kind == Kind.INTEGER:
        bits = (column.length or 64) + column.unsigned
        return next((kind for kind in _INTEGERS if bits <= kind.bit_width), pa.decimal128(20, 0))
    if column.kind == Kind.DECIMAL and column.precision and 0 <= (column.scale or 0) <= column.precision <= 38:
        return pa.decimal128(column.precision, column.scale or 0)
    return _FIXED.get(column.kind, pa.string())


def typed(table: Table, rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Rows of text, or some of their columns, in the types of `schema`."""
    columns = [convert(table, rows[name].combine_chunks(), schema.field(name)) for name in rows.column_names]
    return pa.table(columns, names=rows.column_names)


def convert(table: Table, values: pa.Array, field: pa.Field) -> pa.Array:
    """Text, or the values of a column's earlier type, in the type of `field`."""
    if values.type == field.type:
        return values
    if values.type == pa.float32() and field.type == pa.float64():
        return values.cast(field.type)  # by way of text, 0.1 would become another number
    try:
        return _parse(as_text(values), field.type)
    except (ValueError, NotImplementedError) as error:
        raise RowError(
            f"Column {field.name} of {table.id} has a value that Delta's {field.type} cannot hold: {str(error)[:200]}",
            f"Correct the value, or add {table.id}.{field.name} to sink.options.text_columns and load the table again.",
        ) from None


def _parse(text: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind == pa.binary():
        return from_hex(text)
    if kind == pa.bool_():
        places = pc.index_in(text, _TRUTHS)
        return (places if places.null_count == text.null_count else text).cast(kind)
    if pa.types.is_temporal(kind) and pc.any(pc.starts_with(text, "0000")).as_py():
        raise ValueError("there is no year 0")
    return text.cast(kind)


def as_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if kind == pa.binary():
        return pc.binary_replace_slice(to_hex(values), 0, 0, "\\x")
    if kind == pa.bool_():
        return pc.if_else(values, "t", "f")
    if pa.types.is_decimal(kind) and kind.scale:
        return _decimal_text(values)
    if pa.types.is_timestamp(kind):
        text = values.cast(pa.timestamp("us")).cast(pa.string())
        text = pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")
        return pc.binary_join_element_wise(text, "+00", "") if kind.tz else text
    text = values.cast(pa.string())
    if pa.types.is_floating(kind):
        return pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    return text


def _decimal_text(values: pa.Array) -> pa.Array:
    """Arrow's own cast gives small numbers an exponent."""
    scale = values.type.scale
    unscaled = values.view(pa.decimal128(38, 0)).cast(pa.string())
    digits = pc.ascii_lpad(pc.ascii_ltrim(unscaled, "-"), scale + 1, "0")
    sign = pc.if_else(pc.starts_with(unscaled, "-"), "-", "")
    return pc.binary_join_element_wise(sign, pc.binary_replace_slice(digits, -scale, -scale, "."), "")
