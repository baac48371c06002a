"""Places in a change log."""

from __future__ import annotations

from msgspec import Struct

# Sorts in commit order. A transaction's position is above the cursor before it and not above the cursor after it.
Position = bytes

# One value per key column, in the text form of its kind.
Key = tuple[str, ...]


class Cursor(Struct, frozen=True):
    """A point between two transactions, with all that the source needs to go on from there."""

    position: Position
    label: str  # for people: 0/16B3748, binlog.000003:1207
    token: bytes = b""  # the source's own, and small: it is stored with every commit


class Watermark(Struct, frozen=True, omit_defaults=True):
    """A set of transactions: those up to `position`, less the ones that a snapshot of transaction ids hides."""

    position: Position
    horizon: int | None = None  # ids from here up had not begun
    running: frozenset[int] = frozenset()

    def contains(self, position: Position, xid: int) -> bool:
        hidden = self.horizon is not None and (xid >= self.horizon or xid in self.running)
        return position <= self.position and not hidden


class KeyRange(Struct, frozen=True):
    """The keys above `lower` and up to `upper`, in the source's order. None leaves that end open."""

    lower: Key | None = None
    upper: Key | None = None
