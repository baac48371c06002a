"""Keeps track of what a process is waiting for, so that the status can say so when nothing moves."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from wakeline.actors.protocol import coordinator, enumerator, log_reader
from wakeline.actors.protocol.machine import Work
from wakeline.actors.protocol.writer import commits
from wakeline.actors.state.status import Waiting
from wakeline.connectors.core.errors import TransientError
from wakeline.connectors.core.waiting import reporting_waits

LOCK_HINT = "Look for a lock there."
_SPLIT_HINT = "Look for a lock at either end, unless this is a large table without a key."
_SPLIT_SECONDS = 60  # a healthy split can be overdue, but seldom takes this long
_MOST_NAMED = 3


def _describe(work: Work, seconds: float) -> tuple[str, str]:
    """Returns what completes "waiting for", and a hint. Both are empty if the status explains a delay otherwise."""
    match work:
        case commits.Commit(steps):
            return f"the sink to commit {_named(step.progress.table.id for step in steps)}", LOCK_HINT
        case commits.Resolve():
            return "the sink to take a resolved timestamp", ""
        case commits.Backfill(result):
            return f"the sink to take a split of {result.job.table.id}", LOCK_HINT
        case commits.Spill() | commits.Discard() | coordinator.StoreCheckpoint():
            return "a write to pipeline.state", ""
        case enumerator.Survey(job) | enumerator.Cut(job):
            return f"the source to answer a query on {job.table.id}", LOCK_HINT
        case enumerator.Measure(jobs):
            return f"the source to give the size of {_named(job.table.id for job in jobs)}", LOCK_HINT
        case enumerator.Assign(splits):
            tables = _named(job.table.id for job, _ in splits)
            return f"a split of {tables} to be copied", _SPLIT_HINT if seconds > _SPLIT_SECONDS else ""
        case log_reader.Read() | log_reader.Mark() | log_reader.Release() | log_reader.KeepAlive():
            return "the source to answer the reader of its log", ""
    return "", ""


def _named(tables: Iterable[str]) -> str:
    names = list(dict.fromkeys(tables))
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


class _Step(NamedTuple):
    work: Work | str  # a text completes "waiting for"
    hint: str
    since: float
    reason: str = ""  # that a connector has given

    def waiting(self) -> Waiting:
        seconds = time.time() - self.since
        what, hint = (self.work, self.hint) if isinstance(self.work, str) else _describe(self.work, seconds)
        return Waiting(what or "a connector" * bool(self.reason), self.since, self.reason or hint, bool(self.reason))


class WorkUnderWay:
    """What each thread is doing, and since when."""

    def __init__(self) -> None:
        self._by_thread: dict[int, _Step] = {}

    def begin(self, work: Work | str, hint: str = "") -> None:
        """Notes this thread's next step, or that its work has had a result."""
        self._by_thread[threading.get_ident()] = _Step(work, hint, time.time())

    @contextlib.contextmanager
    def doing(self, work: Work | str, hint: str = "", is_wanted: Callable[[], bool] | None = None) -> Iterator[None]:
        """With `is_wanted`, a connector's `wait_until` goes on for as long as that holds, and its reason is shown."""
        self.begin(work, hint)
        try:
            with reporting_waits(partial(self._hear, is_wanted)) if is_wanted else contextlib.nullcontext():
                yield
        finally:
            del self._by_thread[threading.get_ident()]

    def _hear(self, is_wanted: Callable[[], bool], reason: str) -> None:
        thread = threading.get_ident()
        self._by_thread[thread] = self._by_thread[thread]._replace(reason=reason)
        if not is_wanted():
            raise TransientError(reason or "A wait was cut short")

    def overdue(self) -> tuple[Waiting, ...]:
        late = (step for step in self._by_thread.copy().values() if step.reason or Waiting.is_overdue(step.since))
        return tuple(wait for step in late if (wait := step.waiting()).what)
