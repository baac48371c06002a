"""Keeps a run's status in the state store current, along with the lease that makes readers trust it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from wakeline.actors.state.lease import EXPIRY_SECONDS, Lease
from wakeline.actors.state.status import Status, without_positions, write_status
from wakeline.actors.state.store import Store
from wakeline.connectors.core.errors import TransientError


class StatusPublisher:
    """Confirms the lease before each write, so that a run which was taken over leaves its successor's status alone."""

    def __init__(self, store: Store, lease: Lease, current: Callable[[], Status]) -> None:
        self._store, self._lease, self._current = store, lease, current
        self._writing = threading.Lock()
        self._written: Status | None = None  # what the state store has
        self._written_at = self._confirmed_at = self._renewed_at = 0.0  # by the wall clock, as the lease expires

    def publish(self, at_once: bool = True) -> None:
        with contextlib.suppress(TransientError):  # the coordinator meets the same trouble, and reports it
            if at_once or self._is_due():
                self.write()

    def write(self) -> None:
        with self._writing:
            if (status := self._current()) is not self._written:
                self._confirm()
                write_status(self._store, status)
                self._written, self._written_at = status, time.time()

    def renew_lease(self) -> None:
        """Writes the status first, since readers trust it while the lease is live. Raises if the run was taken over."""
        now = time.time()
        may_have_expired = abs(now - self._renewed_at) > EXPIRY_SECONDS / 2
        if may_have_expired or abs(now - self._confirmed_at) >= self._store.periods.confirm:
            self._confirm()
        if self._is_due():
            self.write()
        self._lease.renew()
        self._renewed_at = now

    def _is_due(self) -> bool:
        """Whether to write the status now. If only the log's position has moved, it can wait as a checkpoint does."""
        status, periods, age = self._current(), self._store.periods, abs(time.time() - self._written_at)
        if not self._written or age >= periods.idle_checkpoint or status.state != self._written.state:
            return True
        return age >= periods.status and without_positions(status) != without_positions(self._written)

    def _confirm(self) -> None:
        self._lease.confirm()
        self._confirmed_at = time.time()
