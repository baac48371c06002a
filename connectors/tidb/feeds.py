"""Reads TiCDC's messages as changes, typed by the schemas that the catalog and the DDL since then give."""

from __future__ import annotations

import glob
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wakeline.connectors.core.errors import SchemaMovedError, TableError
from wakeline.connectors.core.positions import Cursor, Position
from wakeline.connectors.core.schema import Table, table_id
from wakeline.connectors.core.source import Altered, Followed, SourceSettings, Truncated
from wakeline.connectors.formats.decoding.clocks import TSO
from wakeline.connectors.mysql.source import catalog
from wakeline.connectors.mysql.source.events import QueryEvent
from wakeline.connectors.mysql.source.schema_tracker import DdlInterpreter
from wakeline.connectors.tidb import reselect
from wakeline.connectors.tidb.options import Options
from wakeline.connectors.tidb.session import CollectedError, TiDBSession, parse_tso
from wakeline.connectors.tidb.tracking import TiDBTracker
from wakeline.connectors.tidb.values import changes_of
from wakeline.connectors.toolkit.changefeed.events import SortedBatch
from wakeline.connectors.toolkit.changefeed.sink_uri import open_reader
from wakeline.connectors.toolkit.changefeed.timeline import Timeline
from wakeline.connectors.toolkit.message_source import batches
from wakeline.connectors.toolkit.message_source import tracker as messages
from wakeline.connectors.toolkit.message_source.decoding import MessageDecoder
from wakeline.connectors.toolkit.message_source.feeds import MessageFeeds
from wakeline.connectors.toolkit.message_source.sharing import open_events

_UTF8MB4_BIN = 46
_REVIVES = re.compile(r"\s*(RECOVER|FLASHBACK)\b", re.IGNORECASE)


class TiCDCDecoder(MessageDecoder):
    """Decodes TiCDC's messages, taking from the catalog the keys that they do not name."""

    def __init__(self, options: Options, session: TiDBSession) -> None:
        self._session = session
        tables = session.settings.tables or (f"{glob.escape(table_id(options.address.path, ''))}*",)
        settings = replace(session.settings, tables=tables, keys={}, before_images=True)
        super().__init__(options.messages, settings, self._key_of)

    def _key_of(self, schema: str, name: str) -> Table | None:
        """Returns a table's key if it is not the primary key, the only kind that a message names.

        It gives no column types, since today's may not be those of the message's time.
        """
        with self._session.working():
            table = catalog.read_tables(self._session, [(schema, name)]).get((schema, name))
        is_needed = isinstance(table, Table) and table.private["key_index"] != "PRIMARY"
        return Table(schema, name, "", (), table.key) if isinstance(table, Table) and is_needed else None


class TiDBFeeds(MessageFeeds):
    """Turns the sorter's releases into changes and table events."""

    def __init__(self, settings: SourceSettings, options: Options, cursor: Cursor, known: dict[str, Followed]) -> None:
        self._session, self._with_before = TiDBSession(settings), settings.before_images
        self._options, self._timeline = options, Timeline(settings, TSO, parse_tso, self._session.now)
        with self._session.working():
            self._tables = TiDBTracker(self._session, self._timeline, known, cursor.position)
        self._interpreter = DdlInterpreter(self._tables)
        make_decoder = partial(TiCDCDecoder, options, self._session)
        reader = open_events(open_reader(options.require_feed(), options.messages), make_decoder)
        super().__init__(reader, messages.Tracker(settings, {}, options.messages), cursor, TSO)

    def interpret(self, release: SortedBatch) -> list[messages.Item]:
        tables, changes = self._tables, list[messages.Item]()
        if release.barriers:
            with self._session.working():
                self._carry_out(release)
        for name, track in list(tables.tracks.items()) if release.streams else ():
            held = release.streams.get(track.table.id)
            if held is not None and len(held := held.filter(pc.greater(held["position"], track.after))):
                self._options.require_zone(track.table)
                try:
                    rows = changes_of(track.table, held, self.decoder.shapes.tables, self._with_before)
                except (ValueError, pa.ArrowException):
                    with self._session.working():
                        tables.mismatch(name, held["position"][-1].as_py())
                else:
                    changes += self._settled(name, track.table, rows)
        events, tables.events = tables.events, []
        return [*events, *changes]

    def mark(self) -> Position:
        with self._session.working():
            return self._timeline.horizon()

    def close(self) -> None:
        super().close()
        self._session.close()

    def _relevant(self, rows: pa.Table) -> pa.Table:
        """Leaves out a reorganisation's updates. One that moves a timestamp within a repeated hour looks the same."""
        if not len(idle := batches.idle_updates(rows)):
            return rows
        is_kept = np.ones(len(rows), np.bool_)
        is_kept[idle] = reselect.have_repeated_hour(
            rows["row"].take(idle).combine_chunks(), self._options.messages.zone
        )
        return rows.filter(is_kept)

    def _settled(self, name: catalog.Name, table: Table, changes: pa.Table) -> list[messages.Item]:
        """Reselects the ambiguous values of the changes. If that fails, it reloads the table and returns none."""
        if not (doubtful := reselect.doubts(table, changes, self._options.messages.zone)):
            return [(table.id, changes)]
        try:
            with self._session.working():
                return [(table.id, reselect.settle(self._session, table, changes, doubtful))]
        except (reselect.UnsettledError, CollectedError, SchemaMovedError, TableError):
            with self._session.working():
                self._tables.capture([name], changes["position"][-1].as_py())
            return []

    def _carry_out(self, release: SortedBatch) -> None:
        """Applies a release's DDL to the tracked tables."""
        tables, position = self._tables, release.barriers[0].position
        open_to_it = {name: track for name, track in tables.tracks.items() if track.after < position}
        for statement in (barrier.payload for barrier in release.barriers):
            if _REVIVES.match(statement.sql):
                names = catalog.selected_names(self._session)
                tables.capture([name for name in names if name not in tables.tracks and tables.wants(name)], position)
            else:
                query = QueryEvent(statement.sql.encode(), statement.schema, 0, _UTF8MB4_BIN, failed=False)
                self._interpreter.apply(query, position, in_transaction=False)
        for table, event in list(tables.events):
            name = next((name for name, track in open_to_it.items() if track.table.id == table), None)
            # Rows that share the timestamp of DDL came before it, and nothing gives the order of several statements.
            is_crowded = table in release.streams or release.position is None or len(release.barriers) > 1
            if name and isinstance(event, Truncated):
                open_to_it[name].after = position
            elif name and isinstance(event, Altered) and is_crowded:
                tables.events.remove((table, event))
                tables.capture([name], position)
