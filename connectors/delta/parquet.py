"""A table's data files: writing them with statistics, and reading them back a batch at a time."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from wakeline.connectors.delta.store import Store

FILE_BYTES = 32 << 20  # in memory; a change to one row rewrites this much
_BATCH_BYTES = 8 << 20
_LONGEST_BOUND = 100
_LARGE = "-large"  # in a name: the log has no other way to tell a small file from one that compresses well


class DataFile(Struct, frozen=True):
    name: str
    size: int
    rows: int | None
    # Per column that `has_bounds`, where known: its least and greatest value.
    bounds: dict[str, tuple[Any, Any]] = {}
    statistics: str = ""  # for the log; only a file that is not yet in it has them

    @property
    def is_small(self) -> bool:
        return self.size < FILE_BYTES // 8 and _LARGE not in self.name


def has_bounds(kind: pa.DataType) -> bool:
    """Whether every Delta writer's statistics for this type can be trusted to the last digit."""
    return bool(pa.types.is_integer(kind) or pa.types.is_string(kind))


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """In the order of `schema`, with NULL for the columns that are missing."""
    present = set(rows.column_names)
    columns = [rows[field.name] if field.name in present else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(columns, schema=schema)


def read_file(store: Store, folder: str, file: DataFile, schema: pa.Schema) -> Iterator[pa.Table]:
    with store.open(f"{folder}/{file.name}") as source:
        reader = pq.ParquetFile(source, coerce_int96_timestamp_unit="us", pre_buffer=False)
        # By number, since a name with a dot would be taken for a nested column.
        leaves = reader.reader.column_paths
        wanted = [at for at, path in enumerate(leaves) if path[0] in schema.names]
        for at in range(reader.num_row_groups):
            group = reader.metadata.row_group(at)
            size = max(1, group.num_rows * _BATCH_BYTES // max(group.total_byte_size, _BATCH_BYTES))
            for batch in reader.reader.iter_batches(size, [at], column_indices=wanted, use_threads=False):
                yield conform(pa.Table.from_batches([batch]), schema)


def write_files(store: Store, folder: str, prefix: str, rows: Iterable[pa.Table]) -> Iterator[DataFile]:
    held: list[pa.Table] = []
    size = 0
    for piece in filter(len, rows):
        held.append(piece)
        size += piece.nbytes
        if size >= FILE_BYTES:
            yield _write_file(store, folder, prefix, pa.concat_tables(held))
            held, size = [], 0
    if held:
        yield _write_file(store, folder, prefix, pa.concat_tables(held))


def _write_file(store: Store, folder: str, prefix: str, rows: pa.Table) -> DataFile:
    name = f"{prefix}{secrets.token_hex(12)}{_LARGE if rows.nbytes >= FILE_BYTES // 8 else ''}.parquet"
    output = pa.BufferOutputStream()
    pq.write_table(
        rows,
        output,
        row_group_size=max(1, len(rows) * _BATCH_BYTES // max(rows.nbytes, _BATCH_BYTES)),
        use_dictionary=[field.name for field in rows.schema if pa.types.is_string(field.type)],
        dictionary_pagesize_limit=64 << 10,  # gives up early on text that does not repeat
        store_decimal_as_integer=True,
        store_schema=False,
    )
    data = output.getvalue().to_pybytes()
    store.put(f"{folder}/{name}", data)
    extremes = {name: found for name in rows.column_names if (found := _extremes(rows[name]))}
    statistics = {
        "numRecords": len(rows),
        "minValues": {name: low for name, (low, _) in extremes.items()},
        "maxValues": {name: high for name, (_, high) in extremes.items()},
        "nullCount": {field.name: rows[field.name].null_count for field in rows.schema if not field.type.num_fields},
    }
    bounds = {name: found for name, found in extremes.items() if has_bounds(rows[name].type)}
    return DataFile(name, len(data), len(rows), bounds, json.dumps(statistics))


def _extremes(column: pa.ChunkedArray) -> tuple[Any, Any] | None:
    """As the log spells them. Floats and decimals have none: NaN and JSON's numbers would make readers skip rows."""
    if not (has_bounds(column.type) or pa.types.is_temporal(column.type)) or column.null_count == len(column):
        return None
    if pa.types.is_timestamp(column.type):
        zone = "Z" if column.type.tz else ""
        low, high = pc.min_max(column.cast(pa.int64())).as_py().values()
        try:
            moments = [datetime(1970, 1, 1) + timedelta(microseconds=micros) for micros in (low, high + 999)]
        except OverflowError:
            return None
        low, high = (moment.isoformat(timespec="milliseconds") + zone for moment in moments)
        return low, high
    low, high = pc.min_max(column).as_py().values()
    if isinstance(low, date):
        return low.isoformat(), high.isoformat()
    return None if isinstance(low, str) and max(len(low), len(high)) > _LONGEST_BOUND else (low, high)
