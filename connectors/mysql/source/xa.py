"""Holds back the events of XA transactions until they commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from wakeline.connectors.mysql.event_types import XA_PREPARE
from wakeline.connectors.mysql.source.binlog_client import read_from
from wakeline.connectors.mysql.source.events import Event, parse_xa_prepare
from wakeline.connectors.mysql.source.offset import Place, lost_log
from wakeline.connectors.mysql.source.session import Session

_BUFFER_BYTES = 8 << 20


@dataclass
class XaBranch:
    """One XA transaction. Its events are kept if they fit in memory, and else read again from `place` at its commit."""

    place: Place
    events: list[Event] | None = field(default_factory=list)
    size: int = 0


class PreparedTransactions:
    """Holds XA transactions until they commit, since their rows are logged when they are prepared."""

    def __init__(self, session: Session, places: dict[str, Place]) -> None:
        self._session = session
        self.branches = {name: XaBranch(place, None) for name, place in places.items()}
        self._room = _BUFFER_BYTES

    def places(self) -> dict[str, Place]:
        return {name: branch.place for name, branch in self.branches.items()}

    def hold(self, branch: XaBranch, event: Event) -> None:
        if branch.events is None:
            return
        size = len(event[1]) + 200
        branch.events.append(event)
        branch.size, self._room = branch.size + size, self._room - size
        if self._room < 0:
            self.forget(branch)

    def forget(self, branch: XaBranch) -> None:
        self._room += branch.size
        branch.events, branch.size = None, 0

    def replay(self, name: str, branch: XaBranch) -> Iterator[Event]:
        """Yields a transaction's events, up to the one that prepared it."""
        if (events := branch.events) is not None:
            yield from events
            return
        with contextlib.closing(read_from(self._session, branch.place)) as log:
            for event in log:
                if event[0] == XA_PREPARE:
                    if parse_xa_prepare(event[1])[0] == name:
                        return
                    break
                yield event
        raise lost_log(f"The binlog no longer has the XA transaction {name} at {branch.place[0]}:{branch.place[1]}")
