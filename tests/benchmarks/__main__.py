"""`make bench`, or `python -m tests.benchmarks NAME...`. docs/performance.md has the figures and the method."""

import sys

from tests.benchmarks import (
    avro,
    clickhouse,
    duckdb_file,
    kafka_sink,
    lake_commits,
    message_sources,
    moves,
    oracle,
    page,
    races,
    running,
    scale,
    shares,
    sorting,
    sqlserver,
    store_requests,
)
from wakeline._demo.packages import provide_java

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        running.first_use,
        *(races.from_postgresql, races.from_mysql, races.lakes, races.transforms),
        *(kafka_sink.kafka_json, kafka_sink.kafka_avro),
        *(running.start_and_rest, running.snapshots, running.recovery, running.takeover, running.many_pipelines),
        *(running.subscription_latency, running.transform_latency),
        moves.moves,
        *(scale.large_table, scale.large_transaction, scale.backlogs, scale.many_tables),
        *(scale.large_cascade, scale.partitions, scale.cost_of_a_batch, scale.wide_rows),
        *(sorting.sorter_speed, sorting.sorter_memory),
        *(oracle.oracle_speed, oracle.oracle_memory),
        *(sqlserver.sqlserver_speed, sqlserver.sqlserver_memory),
        *(races.lake_backlog, lake_commits.lake_commit_cost, lake_commits.lake_scans),
        *(clickhouse.clickhouse_load, clickhouse.clickhouse_backlog, clickhouse.clickhouse_commit_cost),
        lake_commits.lake_scans_by_spark,
        *(duckdb_file.duckdb_load, duckdb_file.duckdb_backlog, duckdb_file.duckdb_commit_cost),
        *(store_requests.commit_requests, store_requests.idle_requests),
        avro.avro_speed,
        *(message_sources.kafka_source_speed, message_sources.file_source_speed),
        page.status_page,
        shares.cpu_shares,
    )
}

if __name__ == "__main__":  # and not in a process that a benchmark spawns
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from {', '.join(BENCHMARKS)}.")
    provide_java()
    for chosen in sys.argv[1:] or BENCHMARKS:
        for line in BENCHMARKS[chosen]():
            print(line, flush=True)
