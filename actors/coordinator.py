"""The coordinator actor: runs one generation after another, and takes the user's commands as calls."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import ray

from wakeline.actors.enumerator import EnumeratorActor
from wakeline.actors.host import comparer, startup
from wakeline.actors.host.actor_pool import ActorPool
from wakeline.actors.host.config import PipelineConfig
from wakeline.actors.host.event_loop import Actor, EventLoop
from wakeline.actors.host.failpoints import failpoint
from wakeline.actors.host.failures import Backoff, explain
from wakeline.actors.host.lazy_pandas import defer_pandas
from wakeline.actors.host.monitors import SinkAuditor, guard_source
from wakeline.actors.host.probes import EndProbes
from wakeline.actors.host.schema_keeper import SchemaKeeper
from wakeline.actors.host.status import StatusAggregator
from wakeline.actors.host.waits import LOCK_HINT, WorkUnderWay
from wakeline.actors.log_reader import LogReaderActor, LogStart
from wakeline.actors.protocol import coordinator
from wakeline.actors.protocol.config import COORDINATOR, ENUMERATOR, LOG_READER, ProtocolConfig
from wakeline.actors.protocol.coordinator import Answer, Halt, Publish, StoreCheckpoint, Submit, Wait
from wakeline.actors.protocol.machine import Work
from wakeline.actors.protocol.markers import Envelope, Node
from wakeline.actors.protocol.messages import Checkpointed, Notice, Released, TableReport
from wakeline.actors.protocol.progress import SnapshotSignal
from wakeline.actors.state.checkpoints import store_checkpoint
from wakeline.actors.state.identity import note_stop
from wakeline.actors.state.lease import Holder, Lease
from wakeline.actors.state.status import CheckpointStatus, Retry, Status, Waiting
from wakeline.actors.writer import WriterActor
from wakeline.connectors.core.errors import PipelineError, TransientError, WakelineError

Goal = Literal["running", "paused", "stopped"]

_CHECK_SECONDS = 0.25
_HALT_SECONDS = 60
_SILENT_SINK_SECONDS = 15
_STUCK_SECONDS = 10


class CoordinatorActor:
    """Each command returns once it has taken effect, with an error or None."""

    def __init__(self, config: PipelineConfig, holder: Holder, last: Status, goal: Goal) -> None:
        defer_pandas()
        self._config, self._goal = config, goal
        self._store = config.open_store()
        self._lease, self._status = Lease(self._store, holder), StatusAggregator(last)
        self._actors, self._backoff = ActorPool(), Backoff()
        self._loop: EventLoop | None = None
        self._auditor: SinkAuditor | None = None
        self._schema = SchemaKeeper(lambda: self._config, self._status.status, self._say)
        self._changed = threading.Condition()
        self._failures: queue.SimpleQueue[tuple[int, WakelineError | None]] = queue.SimpleQueue()
        self._commands, self._answered = itertools.count(), set[int]()
        self._retry, self._resync = set[str](), set[str]()
        self._revision = self._running_revision = 0  # rises with each command that needs a new generation
        self._restarts = last.restarts
        self._reached: Goal | None = None
        self._fatal: WakelineError | None = None
        self._handle = ray.get_runtime_context().current_actor
        self._under_way = WorkUnderWay()
        self._probes = EndProbes(lambda: self._config, self._status, lambda: self._goal != "running")
        threading.Thread(target=self._run_generations, daemon=True).start()
        guarding = lambda: self._config, lambda: self._goal != "running", self._say
        threading.Thread(target=guard_source, args=guarding, daemon=True).start()
        comparing = lambda: self._config, self._running_tables, self.snapshot, self._say
        threading.Thread(target=comparer.compare_at_intervals, args=comparing, daemon=True).start()

    def status(self) -> tuple[Status, list[Notice], WakelineError | None]:
        """Returns the status, the notices since the last call, and the error that ended the pipeline, if any."""
        fatal = self._fatal
        self._status.set(building=self._schema.building)
        self._status.note_waits("generations", self._under_way.overdue())
        return self._status.status(), self._status.take_notices(), fatal

    def wait(self, timeout: float | None) -> WakelineError | None:
        """Waits twice: for the loads to end, and then for what the source has committed meanwhile.

        Under `sink.create: schema` it then waits for the indexes and constraints, and catches up again.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if auditor := self._auditor:
            auditor.await_audit(timeout)
        error = self._wait_and_compare(deadline) or self._ask(Wait, deadline)
        if error or not self._config.sink.creates_schema:
            return error
        return self._schema.await_round(deadline) or self._ask(Wait, deadline)

    def _wait_and_compare(self, deadline: float | None) -> WakelineError | None:
        """A table that cannot be compared now may have been altered, which the next wait brings in."""
        while not (error := self._ask(Wait, deadline)):
            signals, errors = comparer.compare(self._config, self._status.reports())
            if signals and (error := self._ask(partial(Submit, signals=signals), deadline)):
                break
            if not errors or (error := next((e for e in errors if not isinstance(e, TransientError)), None)):
                break
            time.sleep(_CHECK_SECONDS)
        return error

    def reach_end(self) -> WakelineError | None:
        return self._ask(partial(Wait, to_end=True), None)

    def ready(self) -> WakelineError | None:
        """Waits until the status lists the tables."""
        return self._ask(lambda command: Submit(command, ()), None) if self._goal == "running" else None

    def snapshot(self, signals: Sequence[SnapshotSignal]) -> WakelineError | None:
        if self._goal != "running":
            return PipelineError(f"The pipeline is {self._goal}", "Resume it first.")
        return self._ask(lambda command: Submit(command, tuple(signals)), None)

    def pause(self) -> WakelineError | None:
        return self._set_goal("paused")

    def resume(self, tables: Sequence[str] = ()) -> WakelineError | None:
        self._retry.update(tables)
        self._revision += bool(tables)
        return self._set_goal("running")

    def resync(self, tables: Sequence[str]) -> WakelineError | None:
        """Returns once a checkpoint says that they are to be loaded again."""
        if self._goal != "running":
            return PipelineError(f"The pipeline is {self._goal}", "Resume it first.")
        self._resync.update(tables)
        self._revision += 1
        self._wake()
        with self._changed:
            self._changed.wait_for(lambda: self._fatal or self._goal != "running" or not self._resync & set(tables))
        return self._fatal or (PipelineError(f"The pipeline was {self._goal}") if self._resync else None)

    def reload(self, config: PipelineConfig) -> WakelineError | None:
        self._config = config
        self._revision += 1
        return self._set_goal(self._goal)

    def stop(self) -> WakelineError | None:
        return self._set_goal("stopped")

    def deliver(self, generation: int, envelope: Envelope) -> None:
        if (loop := self._loop) and loop.generation == generation:
            loop.post(envelope)

    def report(self, generation: int, error: WakelineError) -> None:
        self._failures.put((generation, error))

    def report_waits(self, generation: int, actor: str, waits: tuple[Waiting, ...]) -> None:
        if (loop := self._loop) and loop.generation == generation:
            self._status.note_waits(actor, waits)

    def _set_goal(self, goal: Goal) -> WakelineError | None:
        if self._goal == "stopped" != goal:
            return PipelineError("The pipeline is stopping")
        self._goal, revision, restarts = goal, self._revision, self._restarts

        def is_settled() -> bool:
            if goal == "running" and self._restarts > restarts:
                return True  # it keeps trying, and the status says why
            return self._reached == goal and (goal != "running" or self._running_revision >= revision)

        self._wake()
        with self._changed:
            while not self._changed.wait_for(lambda: self._fatal or self._goal != goal or is_settled(), _STUCK_SECONDS):
                if goal == "stopped" and not self._loop:  # a start may wait long for a server, and need not finish
                    self._announce(goal)
        return self._fatal

    def _ask(self, command: Callable[[int], object], deadline: float | None) -> WakelineError | None:
        """Asks each generation in turn, until one answers."""
        number, asked = next(self._commands), None
        with self._changed:
            while number not in self._answered:
                if self._fatal or self._reached == "stopped":
                    return self._fatal or PipelineError("The pipeline was stopped")
                if deadline is not None and time.monotonic() >= deadline:
                    return TransientError("Timed out")
                if self._loop and self._loop is not asked and self._reached == "running" == self._goal:
                    asked = self._loop
                    asked.post(command(number))
                self._changed.wait(_CHECK_SECONDS)
            self._answered.remove(number)
        return None

    def _announce(self, reached: Goal | None) -> None:
        if reached:
            self._status.set(state=reached)
        with self._changed:
            self._reached = reached
            self._changed.notify_all()

    # Generations, on a thread of their own

    def _run_generations(self) -> None:
        while self._reached != "stopped":
            try:
                if self._goal == "running":
                    self._run_generation()
                elif self._reached != self._goal:
                    with self._under_way.doing("the sink to shut out its writers", LOCK_HINT):
                        self._come_to_rest(self._goal)
                else:
                    self._failures.get()
            except Exception as raised:
                error = explain(raised, self._config)
                try:
                    self._back_off(error, self._backoff.delay_after(error, time.monotonic()))
                except WakelineError as fatal:
                    self._status.set(state="failed", error=str(fatal), retrying=None)
                    self._fatal = fatal
                    self._announce(None)
                    return

    def _back_off(self, error: WakelineError, delay: float) -> None:
        self._restarts += 1
        self._status.set(retrying=Retry(self._backoff.attempts, str(error)), restarts=self._restarts)
        if self._status.status().state == "paused":
            self._status.set(state="starting")
        self._announce(None)
        self._probes.note_failure()
        self._say(f"{str(error).rstrip('. ')}. Trying again{f' in {delay:g} s' if delay else ''}.")
        deadline = time.monotonic() + delay
        while self._goal == "running" and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._failures.get(timeout=left)

    def _run_generation(self) -> None:
        """Runs one generation, until it fails or the user wants something else."""
        revision, retry, resync = self._revision, set(self._retry), set(self._resync)

        def is_wanted() -> bool:
            return self._goal == "running" and self._revision == revision

        self._announce(None)
        self._actors.spawn(_actor_classes(self._config.protocol))
        with self._under_way.doing("pipeline.state to give the last checkpoint", is_wanted=is_wanted):
            begun = startup.begin_generation(self._config, self._lease, retry, resync, self._under_way.begin)
        config, recovery, checkpoint = begun.config, begun.recovery, begun.checkpoint.id
        protocol = config.protocol
        self._schema.resume()
        for notice in begun.notices:
            self._say(notice)
        self._retry -= retry
        self._resync -= resync
        self._status.reset(protocol, recovery)
        self._status.set(checkpoint=CheckpointStatus(checkpoint, time.time()))
        self._probes.cursor = begun.checkpoint.cursor
        join_timeout, report = 0.0, partial(self.report, config.generation)
        self._auditor = auditor = SinkAuditor(config, begun.checkpoint, self._status.status, report, self._under_way)
        try:
            starts = {LOG_READER: LogStart(recovery.log, recovery.known), **recovery.writers}
            with self._under_way.doing("Ray to start the pipeline's actors"):
                peers = self._actors.prepare(config, starts, self._handle)
            node = Node(COORDINATOR, protocol.peers(COORDINATOR), coordinator.Coordinator(protocol, checkpoint))
            effects = _CoordinatorEffects(partial(self._perform, config.generation, auditor))
            self._loop = loop = EventLoop(config, node, lambda _: effects, peers)
            loop.start()
            self._actors.start()
            self._running_revision = revision
            self._announce("running")
            self._probes.note_start()
            self._watch(loop, lambda: not is_wanted())
            halt, deadline = next(self._commands), time.monotonic() + _HALT_SECONDS
            loop.post(Halt(halt))
            self._watch(loop, lambda: halt in self._answered or self._is_blocked() or time.monotonic() > deadline)
            join_timeout = 2
        finally:
            if self._loop:
                self._loop.end()
            self._loop = None
            self._status.forget_waits()
            auditor.end()
            self._actors.end(join_timeout)
            if config.spark:
                config.open_spark().cancel()

    def _is_blocked(self) -> bool:
        return any(wait.blocked for wait in self._status.status().waiting)

    def _watch(self, loop: EventLoop, is_done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_done():
            try:
                generation, error = self._failures.get(timeout=_CHECK_SECONDS)
            except queue.Empty:
                self._actors.check()
                # A write to a sink that has frozen would wait for ever. One that waits for a lock may wait on.
                is_settled = time.monotonic() - began > _SILENT_SINK_SECONDS
                if is_settled and (silence := self._status.sink_error) and self._status.is_behind():
                    raise TransientError(silence) from None
            else:
                if error and generation == loop.generation:
                    raise error

    def _come_to_rest(self, goal: Goal) -> None:
        self._schema.rest()
        with contextlib.suppress(TransientError):  # a sink that is down holds still too
            if self._reached != "paused" and (recovery := startup.come_to_rest(self._config, self._lease)):
                self._status.reset(self._config.protocol, recovery, keep_errors=True)
        if goal == "stopped":
            with contextlib.suppress(TransientError):
                note_stop(self._store)
        self._note_health()
        self._announce(goal)

    def _note_health(self) -> None:
        self._backoff.reset()
        self._status.set(retrying=None)

    def _perform(self, generation: int, auditor: SinkAuditor, work: Work) -> Checkpointed | None:
        match work:
            case Answer(command):
                self._note_health()
                with self._changed:
                    self._answered.add(command)
                    self._changed.notify_all()
                self._wake()
            case Publish(news):
                self._status.publish(news)
                if isinstance(news, Released):  # a whole checkpoint has gone round
                    self._note_health()
            case StoreCheckpoint(checkpoint):
                failpoint("checkpoint.before_store")
                store_checkpoint(self._store, generation, checkpoint)
                failpoint("checkpoint.stored")
                self._lease.confirm()  # a successor may have started from an earlier one
                self._status.set(checkpoint=CheckpointStatus(checkpoint.id, time.time()))
                auditor.checkpoint, self._probes.cursor = checkpoint, checkpoint.cursor
                return Checkpointed(checkpoint.id, checkpoint.cursor)
        return None

    def _running_tables(self) -> list[TableReport]:
        return self._status.reports() if self._loop else []

    def _say(self, text: str) -> None:
        self._status.publish(Notice(text))

    def _wake(self) -> None:
        self._failures.put((0, None))


def _actor_classes(protocol: ProtocolConfig) -> dict[str, type[Actor]]:
    return {
        ENUMERATOR: EnumeratorActor,
        LOG_READER: LogReaderActor,
        **dict.fromkeys(protocol.writer_names, WriterActor),
    }


@dataclass(frozen=True)
class _CoordinatorEffects:
    perform: Callable[[Work], object]

    def close(self) -> None:
        pass
