"""Joins a Ray cluster, or starts a private one that stays on this machine."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import secrets
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from wakeline._ray import internals, open_files
from wakeline.actors.spark.class_archive import FOLDER_VARIABLE, archive_folder
from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.toolkit.object_store.disk import restrict

_LOOPBACK = "127.0.0.1"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
    "SPARK_LOCAL_IP": _LOOPBACK,
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # their parent may be the fork server
}
_TUNING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_maximum_startup_concurrency": "8",  # a forked worker mostly waits
    "RAY_worker_niceness": "0",  # Ray's 15 would starve the stream on a busy machine
    # The raylet may call its object store before that listens. It waits ten seconds as ever, but in shorter steps.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    # These slow down periodic work that one node hardly needs, and that would use an idle pipeline's CPU.
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
}
_OBJECT_STORE_BYTES = 256 * 2**20  # it carries only batches on their way to a writer
_TOKEN_PATH = "RAY_AUTH_TOKEN_PATH"
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process
_KEEP_LOGS_SECONDS = 3 * 86_400


class _Connection:
    """This process's connection to Ray, which all of its pipelines share."""

    def __init__(self) -> None:
        self.folder: Path | None = None  # of a private Ray
        self.keep_logs = False
        self._lock, self._users = threading.Lock(), 0
        self._cleanup = contextlib.ExitStack()
        self._parent = ThreadPoolExecutor(1)  # Ray's processes die with the thread that started them
        self._connected: Future[None] | None = None

    @contextlib.contextmanager
    def use(self, address: str | None, processes: int, modules: Sequence[str] = ()) -> Iterator[None]:
        """Connects for the length of the block. The caller's own Ray stays running.

        A private Ray expects `processes` actors, and imports `modules` once for all of them.
        """
        with self.expect(address, processes, modules) as connect:
            connect()
            yield

    @contextlib.contextmanager
    def expect(self, address: str | None, processes: int, modules: Sequence[str] = ()) -> Iterator[Callable[[], None]]:
        """Like `use`, but yields a function that returns once connected. A private Ray starts ahead of that call."""
        address = address or os.environ.get("RAY_ADDRESS")
        open_files.require_enough()

        def begin() -> Future[None] | None:
            with self._lock:
                if not self._connected and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
                    if address:
                        self._connected = self._parent.submit(_join, address)
                    else:
                        self._connected = self._start_private(processes, modules)
                return self._connected

        def connect() -> None:
            if connected := begin():
                connected.result()

        with self._lock:
            self._users += 1
        try:
            if not address and internals.is_tested():  # any other changes this process's HOME while it starts
                begin()
            yield connect
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._disconnect()

    def _start_private(self, processes: int, modules: Sequence[str]) -> Future[None]:
        from wakeline._ray import forkserver  # not above: it is also run with `python -m`

        with contextlib.ExitStack() as cleanup:
            self.folder = folder = _new_folder()
            cleanup.callback(self._remove_folder, folder)
            cleanup.enter_context(_environment(_PRIVATE | {k: os.environ.get(k, v) for k, v in _TUNING.items()}))
            token = _write_home(folder)
            cleanup.enter_context(_environment({_TOKEN_PATH: os.environ.get(_TOKEN_PATH, str(token))}))
            short = cleanup.enter_context(_short_path(folder))
            python = cleanup.enter_context(forkserver.running(short, modules))
            importlib.import_module("ray")  # on this thread, since two that import the same packages can deadlock
            internals.skip_pydantic()
            self._cleanup = cleanup.pop_all()
        return self._parent.submit(_init_private, short, python, processes)

    def _disconnect(self) -> None:
        connected, self._connected = self._connected, None
        with self._cleanup:
            if connected and not connected.exception():
                internals.shutdown()

    def _remove_folder(self, folder: Path) -> None:
        self.folder = None
        if not self.keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


connection = _Connection()


def _join(address: str) -> None:
    try:
        internals.init(address)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"Cannot join Ray at {address}: {error}", "Check pipeline.ray.address.") from None


def _write_home(folder: Path) -> Path:
    """Makes the folder a home for Ray's processes, and returns the file of its access token."""
    # With this file in its home folder, Ray does not ask cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    token = folder / ".ray" / "auth_token"  # or Ray makes one, and says so on our terminal
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(_TOKEN)
    return token


def _init_private(folder: Path, python: str, processes: int) -> None:
    (folder / "java").mkdir()
    java = f'"-Djava.io.tmpdir={folder / "java"}" -XX:-UsePerfData {os.environ.get("JAVA_TOOL_OPTIONS", "")}'
    inherited = {"HOME": str(folder), "JAVA_TOOL_OPTIONS": java}  # or Spark's JVMs leave open folders in /tmp
    inherited[FOLDER_VARIABLE] = archive_folder()
    # A tested Ray changes only the environment of its own processes, so checks can go on here with the user's HOME.
    with _environment({} if internals.is_tested() else inherited), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        internals.init_private(
            _LOOPBACK,
            folder / "r",  # Ray makes its own folder readable by all, so it lies inside our private one
            python,
            inherited,
            num_cpus=processes,  # Ray starts that many workers ahead, and our actors reserve no CPU
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
        )


def _new_folder() -> Path:
    """Makes a private folder among the temporary files, and removes old logs of failed runs."""
    root = Path(tempfile.gettempdir())
    for old in root.glob("wl-ray-*"):
        with contextlib.suppress(OSError, ValueError):
            if old.lstat().st_uid != os.getuid():
                continue
            restrict(old)  # the first release left them open
            is_stale = time.time() - old.stat().st_mtime > _KEEP_LOGS_SECONDS
            if is_stale and not psutil.pid_exists(int((old / "pid").read_text())):
                shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix="wl-ray-", dir=root))
    (folder / "pid").write_text(str(os.getpid()))
    return folder


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """Yields a path to the folder that leaves room for Ray's sockets, and that Ray need not quote in its commands."""
    if re.fullmatch(r"[\w/.-]{1,36}", str(folder), re.ASCII):
        yield folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
