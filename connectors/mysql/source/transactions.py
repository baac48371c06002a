"""Assembles binlog events into transactions, and decides where a batch of changes ends."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from wakeline.connectors.core.errors import PipelineError
from wakeline.connectors.core.positions import Position
from wakeline.connectors.core.source import LogBatch
from wakeline.connectors.mysql.event_types import (
    EARLIER_GTIDS,
    FORMAT,
    GTID_EVENTS,
    HEARTBEATS,
    INCIDENT,
    LOAD_QUERY,
    MARIADB_GTID,
    QUERY,
    ROTATE,
    ROWS,
    TABLE_MAP,
    WITHOUT_EFFECT,
    XA_PREPARE,
    XID,
)
from wakeline.connectors.mysql.source import events
from wakeline.connectors.mysql.source.cascades.follower import CascadeFollower
from wakeline.connectors.mysql.source.events import Event
from wakeline.connectors.mysql.source.offset import Offset, Span, file_number, lost_log, pack_position
from wakeline.connectors.mysql.source.row_buffer import RowBuffer
from wakeline.connectors.mysql.source.schema_tracker import DdlInterpreter, SchemaTracker, Track
from wakeline.connectors.mysql.source.watermarks import prepared_transactions
from wakeline.connectors.mysql.source.xa import PreparedTransactions, XaBranch
from wakeline.connectors.mysql.values.rows import RowsEvent
from wakeline.connectors.mysql.values.table_map import TableMap

BATCH_BYTES = 4 << 20  # of events; as text, their rows take about twice that

_EVENT_OVERHEAD = 40
_CACHED_MAPS = 20_000
_NOT_REPLAYED = GTID_EVENTS | HEARTBEATS | {ROTATE, FORMAT}


class TransactionAssembler:
    """Turns events into batches. `source_offset` always stands after the last whole transaction.

    A batch holds whole transactions, except that one larger than `BATCH_BYTES` leaves in pieces without a cursor.
    """

    def __init__(self, source_offset: Offset, tracker: SchemaTracker, cascades: CascadeFollower) -> None:
        self.source_offset, self._tracker, self._cascades = source_offset, tracker, cascades
        self._interpreter, self._held = DdlInterpreter(tracker), RowBuffer(tracker, cascades)
        self._prepared = PreparedTransactions(tracker.session, source_offset.prepared)
        self._maps: dict[bytes, tuple[TableMap, tuple[str, str]]] = {}
        self._bound: dict[bytes, tuple[TableMap, Track | None] | None] = {}  # by table number; None to pass over
        self._file_number, self._next_file = file_number(source_offset.file), source_offset.file
        self._size = 0  # of the held events
        self._whole = 0  # how many of them belong to whole transactions
        self._last_opening: tuple[int, bytes, int] | None = None
        self._last_time = time.time_ns() // 1000  # 0 only once a heartbeat has said that there is no more
        self._has_news = True

        # The transaction under way.
        self._opening: tuple[int, bytes, int] | None = None  # its offset, and its first event's body and time
        self._position, self._time = b"", 0
        self._gtid: Span | None = None
        self._grouped = False  # it goes on to a commit; otherwise it is a single statement
        self._branch: XaBranch | None = None  # while its events are held back as an XA transaction's
        self._sent = 0  # how many of its events have left in batches
        self._sent_tracks: set[Track] = set()
        self._savepoints: dict[bytes, int] = {}

    @property
    def position(self) -> Position:
        return pack_position(self.source_offset.epoch, self._file_number, self.source_offset.offset)

    @property
    def is_between_pieces(self) -> bool:
        return self._sent > 0

    @property
    def is_in_transaction(self) -> bool:
        return self._opening is not None

    def feed(self, stream: Iterable[Event]) -> Iterator[LogBatch]:
        """Consumes events, and yields the batches that must end on the way. The rest stays for `flush`."""
        bound, hold, own = self._bound, self._held.events.append, self._held.owners.append
        for kind, body, seconds, offset in stream:
            if self._branch is not None:
                yield from self._while_preparing(self._branch, (kind, body, seconds, offset))
            elif kind in ROWS:
                if binding := bound.get(body[:6]):
                    hold(RowsEvent(kind, body, binding[0], self._position, self._time))
                    own(binding[1])
                    self._size += len(body) + _EVENT_OVERHEAD
                    if self._size > BATCH_BYTES:
                        yield from self._take_whole() if self._whole else self._take_piece()
                elif body[:6] not in bound:
                    raise events.damaged(f"the rows before offset {offset} have no table map")
            elif kind == TABLE_MAP:
                if (mismatch := self._bind(body)) is not None:
                    yield from self.flush()
                    self._tracker.mismatch(mismatch, self._position)
            elif kind == XID:
                if self._commit(offset):
                    yield from self._take_whole()
            elif kind in GTID_EVENTS:
                if self._opening:
                    raise events.damaged(f"the transaction at offset {self._opening[0]} has no end")
                self._open(kind, body, seconds)
            elif kind == QUERY and body.endswith(b"\0BEGIN") and len(body) == 19 + body[8] + body[11] + 256 * body[12]:
                self._grouped = True
            elif kind in (QUERY, LOAD_QUERY):
                yield from self._statement(events.parse_query(kind, body), offset)
            else:
                self._between(kind, body, seconds, offset)

    def flush(self) -> Iterator[LogBatch]:
        """Yields the whole transactions so far, if the offset has moved or there are table events."""
        if (self._has_news or self._tracker.events) and not self._sent:
            yield from self._take_whole()

    def _open(self, kind: int, body: bytes, seconds: int) -> None:
        source_offset = self.source_offset
        self._opening = source_offset.offset, body, seconds
        self._position = pack_position(source_offset.epoch, self._file_number, source_offset.offset + 1)
        self._gtid, self._time = events.parse_gtid(kind, body, seconds)
        if source_offset.skipped and self._gtid and source_offset.skipped.has(*self._gtid):
            self._position = b""  # which every table has passed
        self._grouped = kind == MARIADB_GTID and not body[12] & events.MARIADB_STANDALONE
        if self._grouped and body[12] & events.MARIADB_PREPARED_XA:
            self._branch = XaBranch((source_offset.file, source_offset.offset))

    def _commit(self, offset: int) -> bool:
        """Ends the current transaction, and returns whether the batch must end here."""
        source_offset = self.source_offset
        if self._opening is None:
            raise events.damaged(f"the transaction that ends at offset {offset} has no beginning")
        if self._gtid:
            source_offset.gtids.add(*self._gtid)
        source_offset.offset, source_offset.anonymous = offset, self._gtid is None
        self._last_opening, self._last_time, self._opening = self._opening, self._time, None
        self._whole, self._has_news = len(self._held.events), True
        self._bound.clear()
        if not (self._sent or self._savepoints):
            return bool(self._tracker.events) or self._cascades.has_work
        was_split, self._sent, self._sent_tracks, self._savepoints = self._sent > 0, 0, set(), {}
        return was_split or bool(self._tracker.events) or self._cascades.has_work

    def _take_whole(self) -> Iterator[LogBatch]:
        source_offset, count, self._whole, self._has_news = self.source_offset, self._whole, 0, False
        for items, is_last in self._held.take(count, self.position):
            if not is_last:
                yield LogBatch(items, None, self._last_time)
        self._size = sum(len(event.body) + _EVENT_OVERHEAD for event in self._held.events)
        if self._last_opening:
            offset, body, seconds = self._last_opening
            source_offset.anchor = offset, events.fingerprint(body, seconds)
        if source_offset.skipped and source_offset.gtids.covers(source_offset.skipped):
            source_offset.skipped = None
        source_offset.prepared = self._prepared.places()
        self._cascades.commit(self.position)
        yield LogBatch(items, source_offset.cursor(), self._last_time)

    def _take_piece(self) -> Iterator[LogBatch]:
        count = len(self._held.events)
        self._sent_tracks.update(filter(None, self._held.owners))
        self._sent, self._size = self._sent + count, 0
        for items, _ in self._held.take(count, self._position):
            yield LogBatch(items, None, self._time)

    def _bind(self, body: bytes) -> tuple[str, str] | None:
        """Binds a table map's number to its tracked table. Returns its name if the map contradicts its schema."""
        if self._opening is None:
            raise events.damaged("a table map stands outside any transaction")
        if (parsed := self._maps.get(body)) is None:
            if len(self._maps) > _CACHED_MAPS:
                self._maps.clear()
                for each in self._tracker.tracks.values():
                    each.fitting.clear()
            table_map = TableMap.parse(body)
            parsed = self._maps[body] = table_map, (table_map.schema, table_map.name)
        table_map, name = parsed
        track = self._tracker.tracks.get(name)
        unowned = (table_map, None) if self._cascades.watches(name) and self._position else None
        if track is None or self._position <= track.after:
            self._bound[body[:6]] = unowned
        elif body in track.fitting or table_map.fits(track.table):
            track.fitting.add(body)
            self._bound[body[:6]] = table_map, track
        else:
            self._bound[body[:6]] = unowned
            return name
        return None

    def _statement(self, query: events.QueryEvent, offset: int) -> Iterator[LogBatch]:
        if self._opening is None:
            raise events.damaged(f"the statement before offset {offset} stands outside any transaction")
        text, ends = query.text, not self._grouped
        if text.startswith(b"SAVEPOINT "):
            self._savepoints[self._savepoint(text[10:])] = self._sent + len(self._held.events) - self._whole
        elif text.startswith(b"ROLLBACK TO "):
            yield from self._roll_back(self._savepoints.get(self._savepoint(text[12:])))
        elif text in (b"COMMIT", b"ROLLBACK"):
            ends = True
            if text == b"ROLLBACK":
                yield from self._roll_back(0)
        elif text.startswith(b"XA START ") and not self._grouped:
            self._branch, ends = XaBranch((self.source_offset.file, self.source_offset.offset)), False
        elif text.startswith((b"XA COMMIT ", b"XA ROLLBACK ")):
            yield from self._finish_xa(events.xa_name(text), commits=text.startswith(b"XA COMMIT "))
            ends = True
        elif self._position and not text.startswith(b"XA ") and not self._is_unfinished_alter():
            yield from self.flush()
            sql, effects = self._interpreter.apply(query, self._position, self._grouped)
            self._cascades.follow(sql, effects, query, self._position, self._interpreter.ddl_context)
        if ends and self._commit(offset):
            yield from self._take_whole()

    def _savepoint(self, name: bytes) -> bytes:
        """Returns a savepoint's sort key. Its name is logged in UTF-8, and compared ignoring case and accents."""
        if (mark := name[:1]) in (b"`", b'"'):
            name = name[1:-1].replace(2 * mark, mark)
        if name.isascii():
            return name.decode().upper().encode("utf-16-be")
        text = f"CONVERT(x'{name.hex()}' USING utf8mb4) COLLATE utf8mb4_general_ci"
        return bytes(self._tracker.session.rows(f"SELECT WEIGHT_STRING({text})")[0][0])

    def _is_unfinished_alter(self) -> bool:
        return bool(self._tracker.session.mariadb and self._opening and events.is_unfinished_alter(self._opening[1]))

    def _roll_back(self, kept: int | None) -> Iterator[LogBatch]:
        """Discards all but the transaction's first `kept` events.

        The server logs rolled-back rows when a transaction has also written to a table that cannot roll back.
        """
        yield from self.flush()
        if kept is not None and kept >= self._sent:
            self._held.discard_from(kept - self._sent)
            return
        # Some of them have left already, so their tables are loaded again.
        for name in list(self._cascades.members):
            self._cascades.lose(name, self._position)
        tables = (track.table for track in self._sent_tracks.union(filter(None, self._held.owners)))
        self._tracker.capture(
            {(table.schema, table.name) for table in tables} & self._tracker.tracks.keys(), self._position
        )

    def _while_preparing(self, branch: XaBranch, event: Event) -> Iterator[LogBatch]:
        kind, body, _, offset = event
        if kind != XA_PREPARE:
            if kind in GTID_EVENTS:
                raise events.damaged(f"the XA transaction at offset {branch.place[1]} has no end")
            self._prepared.hold(branch, event)
            return
        name, one_phase = events.parse_xa_prepare(body)
        self._branch = None
        if one_phase:
            yield from self._replay(name, branch)
        else:
            self._prepared.branches[name] = branch
        if self._commit(offset):
            yield from self._take_whole()

    def _finish_xa(self, name: str, commits: bool) -> Iterator[LogBatch]:
        tracker = self._tracker
        if branch := self._prepared.branches.get(name):
            if commits:
                yield from self._replay(name, branch)
            self._prepared.forget(self._prepared.branches.pop(name))
        elif commits and (self.source_offset.unloaded or prepared_transactions(tracker.session) is None):
            # It was prepared before the first cursor, and no scan could know that it had to wait.
            yield from self.flush()
            for member in list(self._cascades.members):
                self._cascades.lose(member, self._position)
            missed = [name for name, track in tracker.tracks.items() if track.after < self._position]
            tracker.capture(missed, self._position)

    def _replay(self, name: str, branch: XaBranch) -> Iterator[LogBatch]:
        self._grouped = True
        yield from self.feed(event for event in self._prepared.replay(name, branch) if event[0] not in _NOT_REPLAYED)
        self._prepared.forget(branch)

    def _between(self, kind: int, body: bytes, seconds: int, offset: int) -> None:
        """Handles an event that is no part of a transaction's work, such as a heartbeat or a rotation."""
        source_offset = self.source_offset
        if kind in HEARTBEATS:
            if self._last_time and not self._opening:
                self._last_time, self._has_news = 0, True
            return
        if kind == ROTATE:  # the cursor waits for the first event of the next file
            self._next_file = body[8:].decode()
            return
        if kind == FORMAT:
            if self._next_file == source_offset.file:
                return
            if self._opening:
                raise events.damaged(f"{source_offset.file} ends within a transaction")
            source_offset.file, source_offset.created, source_offset.anchor = self._next_file, seconds, None
            self._file_number, self._last_opening = file_number(source_offset.file), None
        elif kind in EARLIER_GTIDS:
            source_offset.gtids.update(events.earlier_gtids(kind, body))
        elif kind == INCIDENT:
            raise lost_log(f"The server reports that it failed to write changes to its binlog at {source_offset.label}")
        elif kind not in WITHOUT_EFFECT:
            raise PipelineError(
                f"The binlog has an event of the unknown type {kind} after {source_offset.label}, which may carry rows",
                "Turn off the server's feature that writes it, or upgrade Wakeline.",
            )
        if not self._opening:
            source_offset.offset, self._has_news = offset, True
