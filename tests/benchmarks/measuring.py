"""A pipeline with default settings between new servers, and what it costs to run."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.databases import Database, new_server
from tests.end_to_end.harness import WAKELINE, Setup, family


@contextlib.contextmanager
def pipeline(source_kind="postgres", spark=True):
    """Gives the source, a PostgreSQL sink on another server, and the spec."""
    with new_server(source_kind) as one, new_server("postgres") as other, tempfile.TemporaryDirectory() as folder:
        source, sink = Database.create(one), Database.create(other)
        setup = Setup(Path(folder), source.url, sink.url)
        setup.spec["pipeline"] = {}
        setup.edit(pipeline={"spark": {"enabled": spark}})
        with contextlib.redirect_stdout(None):
            try:
                yield source, sink, setup
            finally:
                setup.close()


def catch_up(setup):
    """Runs until caught up. Returns the seconds, and the peak of all processes' proportional memory in MB."""
    began, peak = time.monotonic(), 0
    process = subprocess.Popen([WAKELINE, "run", setup.file, "--until", "caught-up"], stderr=subprocess.DEVNULL)
    while process.poll() is None:
        total = 0
        for member in family(process):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
        peak = max(peak, total)
        time.sleep(0.25)
    assert process.returncode == 0, setup.cli("status").stdout
    return time.monotonic() - began, peak / 1e6


def require_equal(setup):
    """No figure counts unless the copy is right."""
    assert setup.pipeline.attach().verify().equal
