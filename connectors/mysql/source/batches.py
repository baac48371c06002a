"""Gathers row events, and decodes them into batches a table at a time."""

from __future__ import annotations

from collections import defaultdict

import pyarrow as pa

from wakeline.connectors.errors import SchemaMovedError, TableError
from wakeline.connectors.mysql.source.completion import complete
from wakeline.connectors.mysql.source.tracking import Track, Tracker
from wakeline.connectors.mysql.values.rows import RowsEvent, decode
from wakeline.connectors.source import TableEvent

Items = list[tuple[str, pa.Table | TableEvent]]


class HeldRows:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.events: list[RowsEvent] = []
        self.owners: list[Track] = []  # one for each of `events`

    def discard_from(self, index: int) -> None:
        del self.events[index:], self.owners[index:]

    def take(self, count: int) -> Items:
        """The changes of the first `count` events, then what has happened to tables."""
        events, owners = self.events[:count], self.owners[:count]
        del self.events[:count], self.owners[:count]
        by_track: dict[Track, list[RowsEvent]] = defaultdict(list)
        for track, event in zip(owners, events, strict=True):
            by_track[track].append(event)
        items: Items = []
        for track, its_events in by_track.items():
            if (changes := self._decode(track, its_events)) is not None and len(changes):
                items.append((track.table.id, changes))
        items += self._tracker.events
        self._tracker.events.clear()
        return items

    def _decode(self, track: Track, events: list[RowsEvent]) -> pa.Table | None:
        tracker, table = self._tracker, track.table
        name, session = (table.schema, table.name), tracker.session
        if tracker.tracks.get(name) is not track:
            return None
        try:
            return complete(session, table, decode(table, events, session.settings.before_images))
        except SchemaMovedError:  # the values that the log lacks can no longer be read in this shape
            tracker.capture([name], events[0].position)
        except TableError as error:
            tracker.fail(name, error, events[0].position)
        return None
