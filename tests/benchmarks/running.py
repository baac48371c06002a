"""A pipeline in service: its start, its rest, its delay, its recovery, and snapshots and `verify` beside the stream."""

import contextlib
import fcntl
import statistics
import threading
import time
from pathlib import Path

import psutil

from tests.benchmarks.measuring import HOUR, ROWS, Running, metered, pipeline, servers, timed
from tests.benchmarks.orders import Orders
from tests.benchmarks.races import stocked
from tests.benchmarks.rivals import Subscription
from tests.databases import Database, eventually
from tests.end_to_end.harness import PATIENCE, family, fill, signal_all
from tests.end_to_end.test_kills import ACTORS, Massacre
from tests.end_to_end.workload import Workload
from wakeline.actors.spark.class_archive import archive_folder

_TRANSACTIONS_A_SECOND = 50


def first_use():
    """Lets a new installation compile its decoders and make Spark's class archive, which would slow the others down."""
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        Orders(source, 20_000)
        began = time.monotonic()
        setup.spawn().wait(HOUR)
        yield f"first use, until a table that Spark scans streams: {time.monotonic() - began:.1f} s"
        with contextlib.suppress(FileNotFoundError), open(Path(archive_folder(), "lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # it is held while the archive is made
        yield f"until the class archive is there: {time.monotonic() - began:.1f} s"


def start_and_rest():
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        orders = Orders(source, 1000, "warm_up")
        began = time.monotonic()
        running = Running(setup)
        yield f"first start, until a small table streams: {time.monotonic() - began:.1f} s"
        Orders(source, 20_000)
        running.load("orders")
        yield f"idle, while Spark runs: {_at_rest(setup)}"
        running.job.stop()
        orders.write(100)
        began = time.monotonic()
        job = setup.spawn()
        eventually(lambda: sink.sql("SELECT max(id) FROM warm_up") == [(orders.last,)])
        yield f"resumed, until its first change is applied: {time.monotonic() - began:.1f} s"
        job.wait(HOUR)
        yield f"status: {statistics.median(timed(setup.cli, 'status') for _ in range(3)):.2f} s"
        yield f"idle: {_at_rest(setup)}"


def _at_rest(setup):
    time.sleep(3)
    with metered(setup.process, sampling=False) as cost:
        time.sleep(15)
    return f"{100 * cost.cpu_seconds / cost.seconds:.1f}% of a core, {cost.megabytes:,.0f} MB"


@contextlib.contextmanager
def delays(orders, sink):
    """Writes 5,000 changes a second, and gives a list of the seconds from each commit until the sink shows it."""
    found, commits, done = [], [], threading.Event()

    def paced():
        due = time.monotonic()
        while not done.wait(max((due := due + 1 / _TRANSACTIONS_A_SECOND) - time.monotonic(), 0)):
            yield orders.transaction()
            commits.append((orders.last, time.monotonic()))

    def watch():
        with contextlib.closing(sink.connect()) as connection, connection.cursor() as cursor:
            while writer.is_alive() or len(found) < len(commits):
                time.sleep(0.005)
                cursor.execute(f"SELECT max(id) FROM {orders.name}")
                [highest], now = cursor.fetchone(), time.monotonic()
                found.extend(now - at for last, at in commits[len(found) :] if last <= highest)

    writer, watcher = threading.Thread(target=orders.run, args=(paced(),)), threading.Thread(target=watch)
    writer.start()
    watcher.start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def _percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"p50 {1000 * cuts[49]:.0f} ms, p99 {1000 * cuts[98]:.0f} ms"


def subscription_latency():
    """PostgreSQL's own replication, under the writes of `snapshots`."""
    with stocked("postgres", "postgres") as (orders, sink):
        (rival := Subscription(orders, sink.server)).load()
        with rival.following() as copy, delays(orders, copy) as seconds:
            time.sleep(15)
        yield f"commit to visible through a subscription: {_percentiles(seconds[3 * _TRANSACTIONS_A_SECOND :])}"


def snapshots():
    with stocked("postgres", "postgres") as (orders, sink), pipeline(orders.database, sink) as setup:
        running = Running(setup)
        first = running.load("orders")
        yield f"first load: {first.of(ROWS)}"

        def again():
            cost = running.until_caught_up(lambda: running.job.snapshot("public.orders"))
            return f"{cost.of(ROWS)}; {first.seconds / cost.seconds:.2f} times the first load's rate"

        yield f"snapshot of an equal table: {again()}"
        sink.sql("UPDATE orders SET status = 'damaged'")
        yield f"snapshot of a table in which every row differs: {again()}"
        sink.sql("VACUUM orders")
        seconds = timed(running.require_equal)
        yield f"verify: {seconds:.1f} s; {first.seconds / seconds:.2f} times the first load's rate"

        with delays(orders, sink) as seconds:
            time.sleep(15)
        yield f"commit to visible at 5,000 changes a second: {_percentiles(seconds[3 * _TRANSACTIONS_A_SECOND :])}"
        with delays(orders, sink) as seconds:
            busy = again()
        yield f"snapshot under those writes: {busy}; commit to visible {_percentiles(seconds)}"
        running.require_equal()


def transform_latency():
    """A table with a filter and a projection, and one without SQL, each at 5,000 changes a second."""
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink) as setup:
        shaped, plain = Orders(source, 20_000, "shaped"), Orders(source, 20_000, "plain")
        rule = {"source_table": "*.shaped", "filter": "id > 0", "projection": "*, upper(status) AS shout"}
        setup.spec["transform"] = [rule]
        setup.edit()
        (job := setup.spawn()).wait(HOUR)
        for _ in "warming up", "measuring":
            with delays(shaped, sink) as with_sql, delays(plain, sink) as without:
                time.sleep(15)
        yield f"commit to visible: with SQL {_percentiles(with_sql)}; beside it, without SQL {_percentiles(without)}"
        assert job.verify().equal


def recovery():
    """From the kill until a row that was written after it is in the sink."""
    times = {role: [] for role in ACTORS}
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
        source.sql("CREATE TABLE marks (id int PRIMARY KEY)")
        workload = Workload(source)
        workload.add_table()
        with workload:
            massacre = Massacre(setup, workload)
            for mark, role in enumerate([*ACTORS] * 3):
                victim, restarts, began = massacre.processes(role)[0], massacre.job.status().restarts, time.monotonic()
                victim.kill()
                eventually(lambda restarts=restarts: massacre.job.status().restarts > restarts)
                source.sql(f"INSERT INTO marks VALUES ({mark})")
                eventually(lambda mark=mark: sink.sql(f"SELECT 1 FROM marks WHERE id = {mark}"))
                times[role].append(time.monotonic() - began)
                massacre.job.wait(PATIENCE)
        assert massacre.job.verify().equal
    for role, seconds in times.items():
        yield f"recovery after losing the {role}: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"


def takeover():
    """From the holder's end until a row that was written after it is in the sink."""
    with servers("postgres", "postgres") as (source, sink), pipeline(source, sink, spark=False) as setup:
        fill(source, "t", 1)
        setup.spawn().wait(PATIENCE)
        for mark, (name, action) in enumerate(
            {"killed": psutil.Process.kill, "frozen": psutil.Process.suspend}.items()
        ):
            holder, job = setup.process, setup.spawn("--standby")
            eventually(lambda holder=holder: f"for process {holder.pid}" in setup.log_file.read_text(), "the standby")
            began = time.monotonic()
            signal_all(family(holder), action)
            holder.poll()
            source.sql(f"INSERT INTO t VALUES ({mark + 2})")
            eventually(lambda mark=mark: sink.sql(f"SELECT 1 FROM t WHERE id = {mark + 2}"))
            yield f"takeover from a holder that is {name}: {time.monotonic() - began:.1f} s"
            job.wait(PATIENCE)
        assert job.verify().equal


def many_pipelines(most=20):
    """In one `wakeline run`, each between databases of its own."""
    with servers("postgres", "postgres") as ends:
        peaks = {}
        for count in 1, most:
            with contextlib.ExitStack() as cleanup:
                pairs = [[Database.create(end.server) for end in ends] for _ in range(count)]
                for source, _ in pairs:
                    fill(source, "t", 100)
                first, *others = setups = [cleanup.enter_context(pipeline(*pair)) for pair in pairs]
                began = time.monotonic()
                first.spawn(*(other.file for other in others))
                for job in (setup.pipeline.attach() for setup in setups):
                    eventually(lambda job=job: job.status().state != "new")
                    job.wait(HOUR)
                    assert job.verify().equal
                seconds = time.monotonic() - began
                with metered(first.process, sampling=False) as cost:
                    time.sleep(10)
                peaks[count] = cost.megabytes
                first.process.terminate()
                first.process.wait()
            idle = f"{100 * cost.cpu_seconds / cost.seconds:.0f}% of a core when idle"
            yield f"{count} pipelines: streaming after {seconds:.0f} s, {cost.megabytes:,.0f} MB, {idle}"
        yield f"each further pipeline: {(peaks[most] - peaks[1]) / (most - 1):.0f} MB"
