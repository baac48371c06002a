"""`verify`: does the sink hold what the source does, also while both are being written?

1. Both ends are read, and their row hashes summed in buckets by key. Buckets, unlike ranges, need no common order.
2. The buckets that differ are read again for their keys. Those that differ are suspects.
3. A suspect is looked up in the source before and after the sink catches up and is read. It is a difference only if
   the source held still and the sink is otherwise, twice running.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from wakeline._comparison import Comparison, Difference, TableComparison, Values
from wakeline.actors.blueprint import Blueprint
from wakeline.actors.protocol.evolution import DELETED
from wakeline.actors.protocol.reconcile import find
from wakeline.actors.protocol.recovery import progress_of
from wakeline.connectors.compaction import group_ids
from wakeline.connectors.errors import SchemaMovedError, SetupError, TableError
from wakeline.connectors.hashing import Hashes, hash_rows
from wakeline.connectors.positions import KeyRange
from wakeline.connectors.schema import Table
from wakeline.connectors.sink import Sink
from wakeline.connectors.source import Source
from wakeline.connectors.spelling import respell

T = TypeVar("T")
Batches = Iterator[pa.Table]
Found = dict[tuple[str | None, ...], list[tuple[Values, Values]]]  # by respelled key: rows, respelled and as read

_BUCKETS = 1 << 16
_ROWS_PER_SCAN = 500_000
_ROWS_PER_PASS = 2_000_000  # whose keys are in memory at once
_SUSPECTS_PER_LOOK = 10_000
_MOST_DIFFERENCES = 1000
_LOOKS = 5


def verify(blueprint: Blueprint, catch_up: Callable[[], None]) -> Comparison:
    if blueprint.policy.keeps_history:
        cause = f"{blueprint.sink.address.scheme}:// keeps a history of changes, not tables"
        raise SetupError(cause, "There is nothing to compare.")
    with contextlib.closing(blueprint.open_source()) as source, contextlib.closing(blueprint.open_sink()) as sink:
        catch_up()
        stored, results = sink.stored(), {}
        for table in [table for table in source.tables() if table.id != blueprint.signal_table]:
            try:
                if table.id not in stored:
                    raise TableError("It has not been loaded")
                shape = progress_of(table.id, stored[table.id]).shape
                results[table.id] = _Comparer(blueprint, source, sink, table, shape, catch_up).compare()
            except (TableError, SchemaMovedError) as error:
                results[table.id] = TableComparison(error=str(error))
    return Comparison(not any(result.differences or result.error for result in results.values()), results)


class _Comparer:
    def __init__(
        self, blueprint: Blueprint, source: Source, sink: Sink, table: Table, shape: Table, catch_up: Callable[[], None]
    ) -> None:
        self._source, self._sink, self._table, self._shape, self._catch_up = source, sink, table, shape, catch_up
        self._columns = [name for name in table.names if name in shape.names]
        self._key = list(table.key) or self._columns
        self._deletes = blueprint.policy.deletes
        self._alike = table.engine == "postgresql" and blueprint.sink.address.scheme.startswith("postgres")
        if blueprint.policy.schema_change == "evolve" and self._columns != table.names:
            raise TableError(f"The sink lacks the columns {', '.join(set(table.names) - set(shape.names))}")

    def compare(self) -> TableComparison:
        (source_sums, source_counts), (sink_sums, sink_counts) = self._on_both(self._bucket_sums)
        rows = int(source_counts.sum()), int(sink_counts.sum())
        unequal = np.flatnonzero((source_sums != sink_sums) | (source_counts != sink_counts))
        passes = np.cumsum(np.maximum(source_counts, sink_counts)[unequal]) // _ROWS_PER_PASS
        differences: list[Difference] = []
        undecided = 0
        for number in np.unique(passes):
            suspects = self._suspects(unequal[passes == number])
            for offset in range(0, len(suspects), _SUSPECTS_PER_LOOK):
                confirmed, restless = self._look_again(suspects.slice(offset, _SUSPECTS_PER_LOOK))
                differences, undecided = differences + confirmed, undecided + restless
                if len(differences) > _MOST_DIFFERENCES:
                    return TableComparison(*rows, differences[:_MOST_DIFFERENCES], False, undecided)
        return TableComparison(*rows, differences, True, undecided)

    def _on_both(self, reduce: Callable[[Batches], T]) -> tuple[T, T]:
        with ThreadPoolExecutor(1) as beside:
            of_sink = beside.submit(reduce, self._sink_rows())
            return reduce(self._source_rows()), of_sink.result()

    def _source_rows(self) -> Batches:
        """In splits, as a load would: no transaction lasts for the whole table."""
        lower = None
        while True:
            upper = self._source.cut(self._table, KeyRange(lower), _ROWS_PER_SCAN) if self._table.key else None
            with self._source.scan(self._table, KeyRange(lower, upper)) as scan:
                yield from (rows.select(self._columns) for rows in scan.rows)
            if not (lower := upper):
                return

    def _sink_rows(self) -> Batches:
        is_soft = self._deletes == "soft"
        for rows in self._sink.read(self._shape, self._columns + [DELETED.name] * is_soft):
            yield rows.filter(pc.not_equal(rows[DELETED.name], "t")).select(self._columns) if is_soft else rows

    def _spelled(self, rows: pa.Table) -> pa.Table:
        return rows if self._alike else respell(self._table, rows)

    def _hashed(self, rows: pa.Table) -> tuple[npt.NDArray[np.int64], Hashes]:
        rows = self._spelled(rows)
        return (hash_rows(rows.select(self._key)) % _BUCKETS).astype(np.int64), hash_rows(rows)

    def _bucket_sums(self, batches: Batches) -> tuple[Hashes, npt.NDArray[np.int64]]:
        sums, counts = np.zeros(_BUCKETS, np.uint64), np.zeros(_BUCKETS, np.int64)
        for buckets, hashes in map(self._hashed, batches):
            np.add.at(sums, buckets, hashes)
            counts += np.bincount(buckets, minlength=_BUCKETS)
        return sums, counts

    def _suspects(self, wanted: npt.NDArray[np.int64]) -> pa.Table:
        def collect(batches: Batches) -> list[tuple[pa.Table, Hashes]]:
            found = []
            for rows in batches:
                buckets, hashes = self._hashed(rows)
                chosen = np.isin(buckets, wanted)
                found.append((rows.select(self._key).filter(chosen), hashes[chosen]))
            return found

        source, sink = self._on_both(collect)
        nothing = pa.schema([(name, pa.string()) for name in self._key]).empty_table(), np.zeros(0, np.uint64)
        keys, hashes = zip(nothing, *source, *sink, strict=True)
        in_source = sum(len(some) for _, some in source)
        _, groups = np.unique(np.concatenate(hashes), return_inverse=True)
        balance = np.bincount(groups, np.where(np.arange(len(groups)) < in_source, 1, -1))
        odd = pa.concat_tables(keys).filter(balance[groups] != 0)
        return odd.take(np.unique(group_ids(self._spelled(odd)), return_index=True)[1])

    def _look_again(self, keys: pa.Table) -> tuple[list[Difference], int]:
        """Returns the differences, and how many keys never held still."""
        differences, struck = [], set()
        for _ in range(_LOOKS):
            before = self._in_source(keys)
            self._catch_up()
            shown, after = self._among(self._sink_rows(), keys), self._in_source(keys)
            again, strikes = [], set()
            for at, key in enumerate(_tuples(self._spelled(keys))):
                was, held, now = (_multiset(found.get(key, [])) for found in (before, shown, after))
                if held in (was, now) or (self._deletes == "ignore" and not now):
                    continue
                if was == now and key in struck:
                    differences.append(self._difference(after.get(key, []), shown.get(key, [])))
                    continue
                again.append(at)
                strikes |= {key} if was == now else set()
            if not again:
                return differences, 0
            keys, struck = keys.take(again), strikes
        return differences, len(keys)

    def _in_source(self, keys: pa.Table) -> Found:
        if not self._table.key:
            return self._among(self._source_rows(), keys)
        with self._source.lookup(self._table, keys) as scan:
            return self._among((rows.select(self._columns) for rows in scan.rows), keys)

    def _among(self, batches: Batches, keys: pa.Table) -> Found:
        found: Found = {}
        keys = self._spelled(keys)
        for rows in batches:
            rows = rows.filter(find(self._spelled(rows.select(self._key)), keys) >= 0)
            for spelled, row in zip(self._spelled(rows).to_pylist(), rows.to_pylist(), strict=True):
                found.setdefault(tuple(spelled[name] for name in self._key), []).append((spelled, row))
        return found

    def _difference(self, source: list[tuple[Values, Values]], sink: list[tuple[Values, Values]]) -> Difference:
        key = {name: (source or sink)[0][1][name] for name in self._key}
        if len(source) != len(sink):
            return Difference("missing" if len(source) > len(sink) else "extra", key)
        names = [name for name in self._columns if source[0][0][name] != sink[0][0][name]]
        return Difference("different", key, *({name: end[0][1][name] for name in names} for end in (source, sink)))


def _tuples(rows: pa.Table) -> Iterator[tuple[str | None, ...]]:
    return zip(*(column.to_pylist() for column in rows.columns), strict=True)


def _multiset(rows: list[tuple[Values, Values]]) -> Counter[tuple[str | None, ...]]:
    return Counter(tuple(spelled.values()) for spelled, _ in rows)
