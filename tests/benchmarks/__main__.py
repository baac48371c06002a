"""`make bench`, or `python -m tests.benchmarks NAME...`. docs/performance.md has the figures and the method."""

import statistics
import sys
import time

from tests.benchmarks.measuring import catch_up, pipeline, require_equal
from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE
from tests.end_to_end.test_kills import ACTORS, Massacre
from tests.end_to_end.workload import Workload

ORDERS = """
    CREATE TABLE orders (id bigint PRIMARY KEY, customer int, status text, quantity smallint, price numeric(12, 2),
        weight float8, gift bool, day date, changed timestamp, note text)
"""
FILL_ORDERS = """
    INSERT INTO orders SELECT n, n % 99991, 'shipped', n % 20, n % 9973 * 0.37, sqrt(n), n % 7 = 0,
        date '2020-01-01' + n % 1500, timestamp '2024-01-01' + n * interval '1.000003 s', repeat(md5(n::text), 2)
    FROM generate_series(1, {}) n
"""


def load_memory():
    for rows in 200_000, 2_000_000:
        with pipeline() as (source, _, setup):
            source.sql(f"{ORDERS}; {FILL_ORDERS.format(rows)}; ANALYZE orders")
            seconds, peak = catch_up(setup)
            require_equal(setup)
        yield f"load of {rows:,} rows on Spark: {seconds:.1f} s, peak {peak:,.0f} MB"


def transaction_memory():
    for rows in 500_000, 5_000_000:
        with pipeline(spark=False) as (source, _, setup):
            source.sql(ORDERS)
            catch_up(setup)
            source.sql(FILL_ORDERS.format(rows))
            seconds, peak = catch_up(setup)
            require_equal(setup)
        yield f"one transaction of {rows:,} rows: {seconds:.1f} s, peak {peak:,.0f} MB"


def recovery():
    """From the kill until a row that was written after it is in the sink."""
    times = {role: [] for role in ACTORS}
    with pipeline(spark=False) as (source, sink, setup):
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
        require_equal(setup)
    for role, seconds in times.items():
        yield f"recovery after losing the {role}: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"


def wide_rows():
    """Timed in a pipeline that runs already, so without its start."""
    kinds = [("int", "n"), ("text", "md5(n::text)"), ("numeric(12, 2)", "n * 0.37"), ("date", "current_date")] * 50
    document = "(SELECT jsonb_object_agg(k, md5((n * 10000 + k)::text)) FROM generate_series(1, 2300) k)"
    shapes = {"200 mixed columns": (kinds, 50_000), "100 kB JSON documents": ([("jsonb", document)], 1000)}
    for name, (columns, rows) in shapes.items():
        with pipeline(spark=False) as (source, _, setup):
            definition = ", ".join(f"c{at} {kind}" for at, (kind, _) in enumerate(columns))
            values = ", ".join(value for _, value in columns)
            source.sql(f"CREATE TABLE first (id int PRIMARY KEY); CREATE TABLE wide (id int PRIMARY KEY, {definition})")
            source.sql(f"INSERT INTO wide SELECT n, {values} FROM generate_series(1, {rows}) n; ANALYZE wide")
            megabytes = source.sql("SELECT sum(octet_length(wide::text)) FROM wide")[0][0] / 1e6
            setup.edit(source={"exclude": ["public.wide"]})
            job = setup.spawn()
            job.wait(PATIENCE)
            setup.edit(source={"exclude": []})
            loading = seconds_until_caught_up(job, job.reload)
            job.pause()
            source.sql(f"INSERT INTO wide SELECT n + {rows}, {values} FROM generate_series(1, {rows}) n")
            streaming = seconds_until_caught_up(job, job.resume)
            require_equal(setup)
        yield f"{name}, {megabytes:.0f} MB: load {megabytes / loading:.0f} MB/s, log {megabytes / streaming:.0f} MB/s"


def seconds_until_caught_up(job, action):
    began = time.monotonic()
    action()
    job.wait(PATIENCE)
    return time.monotonic() - began


BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (load_memory, transaction_memory, recovery, wide_rows)}

for chosen in sys.argv[1:] or BENCHMARKS:
    for line in BENCHMARKS[chosen]():
        print(line, flush=True)
