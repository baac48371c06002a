"""Holds the rows events of a batch, and decodes them a table at a time when it ends."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from wakeline.connectors.core.errors import SchemaMovedError, TableError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.schema import Table
from wakeline.connectors.core.source import Captured, TableEvent
from wakeline.connectors.mysql.source.cascades.follower import CascadeFollower
from wakeline.connectors.mysql.source.cascades.resolver import Cascaded
from wakeline.connectors.mysql.source.cascades.rows import EVENT_SHIFT, Orders, cascaded_changes, decode_ordered
from wakeline.connectors.mysql.source.reselect import reselect
from wakeline.connectors.mysql.source.schema_tracker import SchemaTracker, Track
from wakeline.connectors.mysql.values.rows import RowsEvent, decode

Items = list[tuple[str, pa.Table | TableEvent]]
Found = list[tuple[int, Cascaded]]  # each with the order of the change that caused it

CASCADED_ROWS = 20_000  # in one piece


class _TableRows:
    """One table's rows events within a batch."""

    def __init__(self, table: Table, events: list[RowsEvent], before_images: bool) -> None:
        self._table, self._events, self._before_images = table, events, before_images
        self.numbers: list[int] = []  # of the table's own among `events`
        self._rest: tuple[pa.Table, Orders] | None = None  # once a cascade has needed their order

    def take(self, found: Found, end: int | None) -> pa.Table:
        """Returns the logged changes before `end` that have not been taken, merged in order with the cascaded ones."""
        table, events = self._table, self._events
        if not found and not self._rest:
            return decode(table, [events[number] for number in self.numbers], self._before_images)
        changes, orders = self._rest or decode_ordered(table, events, self.numbers, self._before_images)
        count = len(orders) if end is None else int(np.searchsorted(orders, end))
        self._rest = changes.slice(count), orders[count:]
        if not found:
            return changes.slice(0, count)
        cascaded, causes = cascaded_changes(table, found, events, self._before_images)
        # A cascade comes before the change that caused it, which is of this table if its key refers to itself.
        places = np.argsort(np.append(causes, orders[:count]), kind="stable")
        return pa.concat_tables([cascaded, changes.slice(0, count)]).take(places)


class RowBuffer:
    """Holds rows events until their batch ends, and then decodes them along with the cascades that they cause."""

    def __init__(self, tracker: SchemaTracker, cascades: CascadeFollower) -> None:
        self._tracker, self._cascades = tracker, cascades
        self.events: list[RowsEvent] = []
        self.owners: list[Track | None] = []  # one for each of `events`; None if it is held only for its cascades

    def discard_from(self, index: int) -> None:
        del self.events[index:], self.owners[index:]

    def take(self, count: int, position: Position) -> Iterator[tuple[Items, bool]]:
        """Yields the changes of the first `count` events, followed by the pending table events.

        A large cascade splits them into several pieces. Each comes with whether it is the last.
        """
        events, owners = self.events[:count], self.owners[:count]
        del self.events[:count], self.owners[:count]
        logged: dict[Track, _TableRows] = {}
        for number, track in enumerate(owners):
            if track:
                (logged.get(track) or logged.setdefault(track, self._rows_of(track, events))).numbers.append(number)
        error_position = events[0].position or position if events else position
        cascaded = self._cascades.resolve(events)
        while len(found := list(islice(cascaded, CASCADED_ROWS))) == CASCADED_ROWS:
            yield self._piece(events, logged, found, found[-1][0], error_position), False
        items = self._piece(events, logged, found, None, error_position)
        for _, event in self._tracker.events:
            if isinstance(event, Captured):
                self._cascades.notice((event.table.schema, event.table.name))
        items += self._tracker.events
        self._tracker.events.clear()
        yield items, True

    def _rows_of(self, track: Track, events: list[RowsEvent]) -> _TableRows:
        return _TableRows(track.table, events, self._tracker.session.settings.before_images)

    def _piece(
        self,
        events: list[RowsEvent],
        logged: dict[Track, _TableRows],
        found: Found,
        end: int | None,
        position: Position,
    ) -> Items:
        """Returns the cascaded changes in `found`, with their tables' logged ones up to `end`, if given."""
        by_track, items = self._by_track(found, events), Items()
        self._cascades.report(self._tracker, position)
        logged |= {track: self._rows_of(track, events) for track in by_track if track not in logged}
        for track in by_track if end is not None else logged:
            if self._tracker.tracks.get((track.table.schema, track.table.name)) is track:
                with self._isolating_errors(track, position):
                    changes = logged[track].take(by_track.get(track, []), end)
                    if len(changes := reselect(self._tracker.session, track.table, changes)):
                        items.append((track.table.id, changes))
        return items

    def _by_track(self, found: Found, events: list[RowsEvent]) -> dict[Track, Found]:
        """Groups cascaded changes by captured table, without those from before the table's load."""
        by_track = defaultdict(list)
        for order, change in found:
            name, position = change.member.name, events[order >> EVENT_SHIFT].position
            if (track := self._tracker.tracks.get(name)) and position > track.after:
                if _names_its_row(change, track.table):
                    by_track[track].append((order, change))
                else:
                    self._cascades.lose(name, position)
        return by_track

    @contextlib.contextmanager
    def _isolating_errors(self, track: Track, position: Position) -> Iterator[None]:
        """Keeps an error to its table, which is loaded again or fails while the others go on."""
        name = track.table.schema, track.table.name
        try:
            yield
        except SchemaMovedError:  # the values that the log lacks can no longer be read in this shape
            self._tracker.capture([name], position)
        except TableError as error:
            self._tracker.fail(name, error, position)


def _names_its_row(change: Cascaded, table: Table) -> bool:
    """Whether a cascaded change identifies its row. Without a key that takes all values, also generated ones."""
    member = change.member
    if table.key or member.table.key:
        return table.key == member.table.key
    return table.names == member.table.names and not (change.new and member.generated)
