"""Sets of global transaction ids.

A MySQL id is numbered within its server's UUID and its tag. A MariaDB id is numbered within its replication domain, and
stands for all lower numbers of that domain too.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from uuid import UUID

from msgspec import Struct

# What the ids are numbered within, the first number, and the number after the last.
Span = tuple[bytes, int, int]


class GtidSet(Struct, array_like=True):
    edges: dict[bytes, list[int]] = {}  # ascending: where a run of numbers starts, where it has ended, and so on

    @classmethod
    def parse(cls, text: str, mariadb: bool) -> GtidSet:
        """Reads `gtid_executed`, or MariaDB's `gtid_binlog_pos`."""
        gtids = cls()
        for entry in filter(None, "".join(text.split()).split(",")):
            if mariadb:
                domain, _, number = entry.split("-")
                gtids.add(int(domain).to_bytes(4, "little"), 1, int(number) + 1)
                continue
            server, *parts = entry.split(":")
            tag = b""
            for part in parts:
                if part[0].isdigit():
                    first, _, last = part.partition("-")
                    gtids.add(UUID(server).bytes + tag, int(first), int(last or first) + 1)
                else:
                    tag = part.encode()
        return gtids

    def add(self, series: bytes, start: int, stop: int) -> None:
        edges = self.edges.setdefault(series, [])
        if edges and edges[-2] <= start <= edges[-1] <= stop:
            edges[-1] = stop
            return
        left, right = bisect_left(edges, start), bisect_right(edges, stop)
        edges[left:right] = [start] * (left % 2 == 0) + [stop] * (right % 2 == 0)

    def has(self, series: bytes, start: int, stop: int) -> bool:
        edges = self.edges.get(series, [])
        at = bisect_right(edges, start)
        return at % 2 == 1 and stop <= edges[at]

    def spans(self) -> list[Span]:
        return [
            (series, start, stop)
            for series, edges in self.edges.items()
            for start, stop in zip(edges[::2], edges[1::2], strict=True)
        ]

    def update(self, other: GtidSet) -> None:
        for span in other.spans():
            self.add(*span)

    def covers(self, other: GtidSet) -> bool:
        return all(self.has(*span) for span in other.spans())
