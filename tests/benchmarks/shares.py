"""How the CPU time of a piece of work divides between the source's server, Wakeline and the sink's server."""

import contextlib

import psutil

from tests.benchmarks.measuring import CHANGES, Running, pipeline
from tests.benchmarks.races import stocked


def _cpu_seconds(database):
    """With the sessions that have ended, whose time passes to the postmaster."""
    postmaster = psutil.Process(int((database.server.data / "postmaster.pid").read_text().split()[0]))
    while True:
        ended = postmaster.cpu_times()[2:4]
        with contextlib.suppress(psutil.NoSuchProcess):
            running = sum(sum(process.cpu_times()[:2]) for process in (postmaster, *postmaster.children()))
            if postmaster.cpu_times()[2:4] == ended:  # or one ended meanwhile, and counts twice or not at all
                return running + sum(ended)


def _divided(name, work, **ends):
    before = {end: _cpu_seconds(database) for end, database in ends.items()}
    cost = work()
    shares = ", ".join(f"{end} {_cpu_seconds(database) - before[end]:.1f}" for end, database in ends.items())
    return f"{name}: {cost.seconds:.1f} s; CPU-seconds: Wakeline {cost.cpu_seconds:.1f}, {shares}"


def cpu_shares():
    with stocked("postgres", "postgres") as (orders, sink):
        source = orders.database
        with pipeline(source, "delta://{}/lake") as setup:
            running = Running(setup)
            yield _divided("load into Delta", lambda: running.load("orders"), source=source)
            running.require_equal()

        with pipeline(source, sink) as setup:
            running, ends = Running(setup), {"source": source, "sink": sink}
            yield _divided("load into PostgreSQL", lambda: running.load("orders"), **ends)

            running.job.pause()
            orders.write(CHANGES)
            yield _divided("backlog into PostgreSQL", lambda: running.until_caught_up(running.job.resume), **ends)
            running.require_equal()

            def snapshot():
                return running.until_caught_up(lambda: running.job.snapshot("public.orders"))

            sink.sql("UPDATE orders SET price = price + 1")
            yield _divided("snapshot of rows that all differ", snapshot, **ends)
            running.require_equal()
