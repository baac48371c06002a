"""Supervises one run: takes the lease, keeps a coordinator alive, fetches its status and forwards commands to it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec import structs

from wakeline import _ray
from wakeline._config.definition import Definition
from wakeline._config.spec import Spec
from wakeline._control.conversion_notices import ConversionNotices
from wakeline._control.dead_letter_counts import DeadLetterCounter
from wakeline._control.scheduled_verify import ScheduledVerify
from wakeline._control.status_publisher import StatusPublisher
from wakeline._control.wait_notices import WaitNotices
from wakeline._operations.grouping import MOST_LOGGED, grouped_findings, grouped_lines
from wakeline._operations.table_names import matching
from wakeline.actors.state import command_queue
from wakeline.actors.state.command_queue import Command
from wakeline.actors.state.dead_letters import migrate_names
from wakeline.actors.state.lease import Holder, Lease
from wakeline.actors.state.periods import IDLE_AFTER
from wakeline.actors.state.status import LIVE, WAITING_SECONDS, Status, Waiting, read_status
from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import FencedError, PipelineError, SetupError, TransientError, WakelineError
from wakeline.connectors.core.positions import Point

if TYPE_CHECKING:
    from wakeline._control.delivery import Delivery
    from wakeline._web.server import StatusServer
    from wakeline.actors.coordinator import Goal
    from wakeline.actors.host.config import PipelineConfig
    from wakeline.connectors.core.schema import Table

_ANSWER_AGAIN_SECONDS = 1
_STATUS_SECONDS, _IDLE_STATUS_SECONDS = 0.2, 1
_TABLES_A_SECOND = 2000  # a status costs in proportion to its tables, so a long one is fetched less often
_SILENT_SECONDS = 90  # after which a coordinator counts as dead
_AGEING_SECONDS = 2
_MOST_ESTIMATES = 30


def expect_ray(definition: Definition) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Starts Ray for a pipeline, and yields a function that waits for it. See `_ray.connection.expect`."""
    spec = definition.spec
    schemes = {"sources": Address.parse(spec.source.url).scheme, "sinks": Address.parse(spec.sink.url).scheme}
    found = (point for role, scheme in schemes.items() for point in entry_points(group=f"wakeline.{role}", name=scheme))
    modules = [point.module for point in found if point.module.startswith("wakeline.")]  # others may not survive a fork
    processes = max(3 + spec.pipeline.writers, spec.pipeline.spark.executors or 0)  # an executor reserves one
    return _ray.connection.expect(spec.pipeline.ray.address, processes, modules)


def _has_large_table(config: PipelineConfig, tables: Sequence[Table]) -> bool:
    """Whether Spark will load one of the first few tables. If in doubt, it is left to the enumerator to find out."""
    if not config.spark or config.start or not config.protocol.can_scan:
        return False
    with contextlib.suppress(WakelineError), contextlib.closing(config.open_source()) as source:
        return any(source.estimate(table)[0] >= config.spark.min_rows for table in tables[:_MOST_ESTIMATES])
    return False


class Supervisor:
    _config: PipelineConfig  # once the set-up is checked
    _verify: ScheduledVerify  # once the state store is checked

    def __init__(
        self, definition: Definition, until: Point | Literal["loaded"] | None = None, is_paused: bool = False
    ) -> None:
        self._definition, self._store, self._until = definition, definition.open_store(), until
        self._urgent = self._store.urgent()  # for all that the heartbeat's thread does
        self._lease = Lease(self._urgent, Holder.this_process())
        self.status = Status(definition.name)
        self.error: WakelineError | None = None
        self.ended = threading.Event()
        self._checked, self._over, self._ending = threading.Event(), threading.Event(), threading.Event()
        self._goal: Goal = "paused" if is_paused else "running"
        self._log = logging.LoggerAdapter(logging.getLogger("wakeline"), {"pipeline": definition.name})
        self._coordinator: Any = None
        self._needs_spark = False  # by the checks' estimates
        self._delivery: Delivery | None = None
        self._status_server: StatusServer | None = None
        self._status_lock = threading.Lock()
        self._publisher = StatusPublisher(self._urgent, self._lease, lambda: self.status)
        self._dead_letters = DeadLetterCounter(self._store, self._log.warning)
        self._conversions = ConversionNotices(self._store, self._log.warning)
        self._wait_notices = WaitNotices(self._log)
        self._commands: list[threading.Thread] = []
        self._heartbeat = threading.Thread(target=self._heartbeat_loop, daemon=True)

    def start(self, is_standby: bool = False) -> None:
        """Returns once the lease is held and the set-up is checked. The rest goes on in the background."""
        self._store.check()
        last = read_status(self._store, self._definition.name)
        self._verify = ScheduledVerify(
            self._store, lambda: self._config, self._is_running, lambda: self.execute(Command("wait")), self._log
        )
        if predecessor := self._lease.take():  # commands for this run may come from now on, and must stay
            command_queue.discard(self._store, predecessor)
        self.status = structs.replace(last.without_measurements(), state="starting", error=None, restarts=0)
        self.status = structs.replace(self.status, source=Address.parse(self.spec.source.url).scheme)
        self._open_status_server(is_standby)
        try:
            self._publisher.write()
        except WakelineError:
            self._close_status_server()
            with contextlib.suppress(TransientError):
                self._lease.release()
            raise
        self._heartbeat.start()
        threading.Thread(target=self._run, daemon=True).start()
        self._checked.wait()
        if self.error:
            self.ended.wait()
            raise self.error

    @property
    def spec(self) -> Spec:
        return self._definition.spec

    def _is_running(self) -> bool:
        return self._goal == self.status.state == "running" and not self._over.is_set()

    def _open_status_server(self, is_standby: bool) -> None:
        """Starts the status page. It comes after the lease, so that a second run reports the lease and not the port."""
        if self.spec.pipeline.http:
            from wakeline._web.server import StatusServer

            self._status_server = StatusServer(self)
            try:
                self._status_server.open(is_standby=is_standby)
            except SetupError:
                self._lease.release()
                raise

    def _close_status_server(self) -> None:
        if self._status_server:
            self._status_server.close()

    def execute(self, command: Command) -> None:
        """Executes a command, and returns once it has taken effect and the status shows it."""
        from wakeline._control import commands

        self._checked.wait()
        tables = command.tables
        match command.name:
            case "wait":
                deadline = None if command.timeout is None else time.monotonic() + command.timeout
                self._call(lambda c: c.wait.remote(deadline and deadline - time.monotonic()), deadline)
            case "verified":
                with self._status_lock:
                    self._verify.read_last()
                    self.status = structs.replace(self.status, verify=self._verify.last)
            case "reach_end":
                self._call(lambda c: c.reach_end.remote())
            case "resync":
                self._call(lambda c: c.resync.remote(tables))
            case "pause":
                self._goal = "paused"
                self._call(lambda c: c.pause.remote())
                self._require_goal("paused")
            case "resume":
                tables = tuple(matching(tables, self.status.tables))
                self._goal = "running"
                self._call(lambda c: c.resume.remote(tables))
                self._require_goal("running")
            case "stop":
                self._goal = "stopped"
                with contextlib.suppress(command_queue.NotRunningError):
                    self._call(lambda c: c.stop.remote())
            case "snapshot":
                self._definition.require_scans("Reading rows again")
                self._call(lambda c: c.ready.remote())
                requests = commands.snapshot_requests(self._config, self.status, command)
                self._call(lambda c: c.snapshot.remote(requests))
            case "reload":
                self.reload(commands.edited_spec(self._definition, command.checksum))

    def reload(self, edited: Definition) -> None:
        from wakeline._control import commands

        self._call(lambda c: c.ready.remote())
        running, config = self._config, commands.reloaded(self._definition, edited)
        source = replace(config.source, until=running.source.until, uses_log=running.source.uses_log)
        self._definition, self._config = edited, replace(config, source=source, home=running.home)
        self._call(lambda c: c.reload.remote(self._config))

    def _require_goal(self, goal: Goal) -> None:
        if self._goal != goal:
            raise PipelineError(f"A later command has overtaken this one: the pipeline is to be {self._goal}")

    def _call(self, call: Callable[[Any], Any], deadline: float | None = None) -> None:
        """Calls the coordinator, and repeats the call on its successor if it dies."""
        while not self._ending.is_set():
            if deadline and time.monotonic() > deadline + 1:
                raise TransientError("Timed out")
            if coordinator := self._coordinator:
                import ray

                with contextlib.suppress(ray.exceptions.RayError):
                    pending = call(coordinator)
                    while not self._ending.is_set() and not ray.wait([pending], timeout=0.2)[0]:
                        pass
                    error = ray.get(pending, timeout=1)
                    self._refresh(coordinator, after_command=True)
                    if error:
                        raise error
                    return
            time.sleep(0.05)
        raise self.error or command_queue.NotRunningError("The pipeline was stopped")

    # The run, on a thread of its own

    def _run(self) -> None:
        try:
            with expect_ray(self._definition) as connect:
                try:
                    with self._waiting_for("the checks of the source, the sink and the transforms"):
                        self._prepare(connect)
                    self._checked.set()
                    with self._waiting_for("Ray to start"):
                        connect()
                    self._supervise()
                except BaseException as error:
                    self._note_failure(error)
                finally:
                    self._finish()
        except BaseException as error:
            self._note_failure(error)
            self._finish()
        finally:
            self._checked.set()
            self.ended.set()

    @contextlib.contextmanager
    def _waiting_for(self, what: str) -> Iterator[None]:
        """Shows a step in the status if it takes long. It is for the time before there is a coordinator."""
        timer = threading.Timer(WAITING_SECONDS, self._show_waits, [Waiting(what, time.time())])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self._show_waits()

    def _show_waits(self, *waits: Waiting) -> None:
        if waits != self.status.waiting:
            self.status = structs.replace(self.status, waiting=waits)
            self._wait_notices.log(self.status)

    def _prepare(self, connect: Callable[[], None]) -> None:
        from wakeline.actors.host.lazy_pandas import defer_pandas

        defer_pandas()  # before the imports that build arrays
        from wakeline._control.delivery import Delivery
        from wakeline._operations import check
        from wakeline.actors.state import checkpoints
        from wakeline.connectors.middleware.snapshot_only import NO_LOG

        self._store.make_private()
        migrate_names(self._store)
        self._config = self._definition.config()
        self._delivery = Delivery.of(self._definition, self._note_failure)
        self._is_first_run = not self._store.list(checkpoints.FOLDER)
        was_plain_copy = self.status.resolved == NO_LOG.label
        if self._until == "loaded" and (self._is_first_run or was_plain_copy):
            self._config = self._config.without_log()
        elif isinstance(self._until, Point):
            self._config = replace(self._config, source=replace(self._config.source, until=self._until))
        if self._is_first_run and self._config.source.uses_log:
            self._config = replace(self._config, start=self._definition.start())
        if self._config.spark and self._config.rules.uses_spark:  # the checks then share the run's Spark
            check.require_java(self._config)
            connect()
            self._config.open_spark().start()
        if self._is_first_run or was_plain_copy:
            for warning in check.experimental_warnings(self._config):
                self._log.warning("%s", check.describe(warning))
            findings, tables = check.check(self._config)
            check.require_passing(findings)
            for finding in grouped_findings(findings, [table.id for table in tables], MOST_LOGGED):
                self._log.warning("%s", check.describe(finding))
            self._needs_spark = _has_large_table(self._config, tables)
        else:  # a server that is down for a moment is no reason to refuse
            check.require_java(self._config)

    def _supervise(self) -> None:
        """Starts a coordinator and polls its status. Starts another whenever it dies, until the run is over."""
        import ray

        from wakeline.actors.coordinator import CoordinatorActor

        if _ray.connection.folder:
            self._config = replace(self._config, home=os.environ.get("HOME"))
            engines = "Ray's and Spark's" if self._config.spark else "Ray's"
            self._log.info("%s logs are under %s", engines, _ray.connection.folder)
        elif "://" not in self._config.state and sum(node["Alive"] for node in ray.nodes()) > 1:  # type: ignore[no-untyped-call]
            raise SetupError(
                "A cluster of several nodes cannot share a local folder", "Put pipeline.state on s3://, gs:// or az://."
            )
        actor = cast(Any, ray.remote(CoordinatorActor)).options(num_cpus=0, max_concurrency=256)
        if self._delivery:
            self._delivery.start()
        if self._needs_spark:  # a second or two before the enumerator would
            self._config.open_spark().start()
        while not self._over.is_set():
            self._coordinator = coordinator = actor.remote(self._config, self._lease.holder, self.status, self._goal)
            if self._config.spark and not self._config.spark.min_rows:
                self._config.open_spark().start()
            try:
                pause = _STATUS_SECONDS
                while not self._over.is_set():
                    last = self.status
                    self._refresh(coordinator)
                    self._verify.start_if_due(None if self._until else self.spec.pipeline.verify_interval)
                    pause = min(2 * pause, _IDLE_STATUS_SECONDS) if self.status is last else _STATUS_SECONDS
                    self._over.wait(max(pause, min(len(self.status.tables) / _TABLES_A_SECOND, _IDLE_STATUS_SECONDS)))
            except ray.exceptions.RayError:
                if not any(node["Alive"] for node in ray.nodes()):  # type: ignore[no-untyped-call]
                    raise PipelineError("Ray has died", "Run again; it goes on from the last checkpoint.") from None
                self._log.warning("Lost the coordinator. Starting another.")
                self.status = structs.replace(self.status, restarts=self.status.restarts + 1)
                self._coordinator = None
                ray.kill(coordinator)

    def _refresh(self, coordinator: Any, after_command: bool = False) -> None:
        import ray

        with self._status_lock:
            if self._ending.is_set():
                return
            status, notices, error = ray.get(self._await_status(coordinator), timeout=1)
            if self._delivery and (retrying := self._delivery.retrying) and status.state == "running":
                status = structs.replace(status, retrying=retrying)
            status = structs.replace(status, verify=self._verify.last)
            at_once = after_command or status.state != self.status.state
            status = self._dead_letters.counted(status, self._config.dead_letters, at_once)
            self._conversions.log(status, at_once)
            self._wait_notices.log(status)
            for is_warning, alike in itertools.groupby(notices, lambda notice: notice.is_warning):
                for line in grouped_lines([notice.text for notice in alike], status.tables, MOST_LOGGED):
                    self._log.log(logging.WARNING if is_warning else logging.INFO, "%s", line)
            if error:
                self._note_failure(error)
            elif status != self.status:
                self.status = status if status.state in LIVE else status.without_measurements()
                self._publisher.publish(at_once)
                if status.state == "stopped":
                    self._over.set()

    def _await_status(self, coordinator: Any) -> Any:
        """Asks the coordinator for its status, and waits. Meanwhile it adds the time waited to the published lag."""
        import ray

        call, asked_at = coordinator.status.remote(), time.time()
        for _ in range(_SILENT_SECONDS // _AGEING_SECONDS):
            if ray.wait([call], timeout=_AGEING_SECONDS)[0]:
                break
            if Waiting.is_overdue(asked_at):
                self._show_waits(Waiting("the coordinator to answer", asked_at, "One that stays silent is replaced."))
            if self.status.lag_seconds is not None:
                self.status = structs.replace(self.status, lag_seconds=self.status.lag_seconds + _AGEING_SECONDS)
                self._publisher.publish(at_once=False)
        return call

    def _note_failure(self, error: BaseException) -> None:
        if not isinstance(error, WakelineError):
            self._log.debug("Unexpected failure", exc_info=error)
            error = PipelineError(f"The run failed: {type(error).__name__}: {error}", "--debug shows where.")
        self.error = self.error or error
        self._over.set()
        _ray.connection.keep_logs |= not isinstance(error, SetupError)

    def _finish(self) -> None:
        if self._delivery:
            self._delivery.stop(has_failed=self.error is not None)
        with self._status_lock:
            self._ending.set()
            if self.error:
                self.status = structs.replace(self.status.without_measurements(), state="failed", error=str(self.error))
        self._checked.set()
        self._close_status_server()  # before the lease goes, since the next run needs the port
        if coordinator := self._coordinator:
            self._coordinator = None
            sys.modules["ray"].kill(coordinator)  # Ray also kills the actors that it started
        with contextlib.suppress(FencedError, TransientError):
            self._publisher.publish()
            self._heartbeat.join()  # a late renewal would undo the release
            for thread in list(self._commands):
                thread.join(5)
            self._lease.release()

    def _heartbeat_loop(self) -> None:
        """Renews the lease, and starts a thread for each command that arrives through the state store."""
        periods = self._store.periods
        renewed_at = polled_at = commanded_at = time.monotonic()
        while not self._ending.wait(self._store.poll_seconds):
            with contextlib.suppress(TransientError):
                if (now := time.monotonic()) - renewed_at > periods.heartbeat:
                    try:
                        self._publisher.renew_lease()
                    except FencedError as error:
                        self._note_failure(error)
                    renewed_at = now
                if now - commanded_at > IDLE_AFTER and now - polled_at < periods.idle_poll:
                    continue
                polled_at = now
                for ticket, command in command_queue.collect(self._urgent, self._lease.holder):
                    commanded_at = now
                    thread = threading.Thread(target=self._answer_command, args=(ticket, command), daemon=True)
                    thread.start()
                    self._commands = [*(older for older in self._commands if older.is_alive()), thread]

    def _answer_command(self, ticket: str, command: Command) -> None:
        error = None
        try:
            self.execute(command)
        except WakelineError as raised:
            error = raised
        except Exception as raised:
            self._log.debug("Unexpected failure", exc_info=raised)
            error = PipelineError(f"The command failed: {type(raised).__name__}: {raised}")
        while True:  # the sender waits for as long as this run lives
            with contextlib.suppress(TransientError):
                with contextlib.suppress(FencedError):
                    self._publisher.write()  # the sender reads it next
                return command_queue.answer(self._store, self._lease.holder, ticket, error)
            if self._ending.wait(_ANSWER_AGAIN_SECONDS):
                return None
