"""A pipeline as a job on a head and two workers, with its state on MinIO, in a network that has only loopback."""

import json
import urllib.request

import psutil
import pytest

from tests.databases import eventually, new_server
from tests.end_to_end.harness import PATIENCE, Setup, events_in, fill, rows
from tests.end_to_end.workload import Workload
from tests.nodes import offline
from tests.nodes.ray_cluster import ADDRESSES, RayCluster
from wakeline._demo.packages import fetch, provide_java

ON_NODE = """
import os
from pyspark.sql.functions import udf

def with_node(rows):
    return rows.withColumn("node", udf(lambda double: os.path.basename(os.environ["HOME"]))("double"))
"""


def run_offline(request, tmp_path):
    provide_java()
    fetch("minio-server")
    with new_server("postgres"):  # which fetches it
        pass
    return offline.run_inside(request, tmp_path, ADDRESSES)


@pytest.mark.soak
@pytest.mark.timeout(1300)
def test_a_load_and_its_sql_run_on_both_worker_nodes(request, tmp_path):
    if not offline.is_inside():
        return run_offline(request, tmp_path)
    offline.raise_loopback()
    source, sink = (request.getfixturevalue("database")("postgres") for _ in range(2))
    spark = {"enabled": True, "min_rows": 0, "executors": 2, "ui": True}
    settings = {"state": f"s3://{request.getfixturevalue('s3')}", "parallelism": 3, "spark": spark}
    pipeline = Setup(tmp_path, source.url, sink.url, source={"split_rows": 2}, pipeline=settings)
    rule = {"source_table": "public.shaped*", "projection": "id, 2 * v AS double", "function": "rules:with_node"}
    pipeline.spec["transform"] = [rule]
    pipeline.edit()
    (tmp_path / "rules.py").write_text(ON_NODE)
    fill(source, "shaped_first", 1)
    with RayCluster() as cluster:
        cluster.start(workers=2)
        cluster.submit(pipeline.file, tmp_path / "rules.py")
        job = pipeline.pipeline.attach()
        eventually(lambda: job.status().state != "new", "the job to start", PATIENCE)
        job.wait(PATIENCE)
        [application] = spark_ui("")
        eventually(lambda: len(spark_ui(f"{application['id']}/executors")) == 3, "both executors", PATIENCE)
        fill(source, "plain", 48)
        fill(source, "shaped", 48)
        assert job.wait(PATIENCE).rows_on_spark == 97

        stages = spark_ui(f"{application['id']}/stages?details=true")
        for table in "plain", "shaped":
            named = [
                stage for stage in stages if stage.get("description") == f"{pipeline.name}: load of public.{table}"
            ]
            assert max(stage["numTasks"] for stage in named) > 1
            assert {task["host"] for stage in named for task in stage["tasks"].values()} == set(ADDRESSES[1:3])
        assert rows(sink, "shaped", "id, double") == rows(source, "shaped", "id, 2 * v")
        assert rows(sink, "shaped", "DISTINCT node") == [("node-2",), ("node-3",)]
        listening = {
            each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == 4040
        }
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        job.stop()
    assert offline.attempts_to_leave() == 0
    return None


def spark_ui(path):
    with urllib.request.urlopen(f"http://127.0.0.1:4040/api/v1/applications/{path}") as answer:
        return json.load(answer)


@pytest.mark.soak
@pytest.mark.timeout(1300)
def test_the_work_of_a_lost_node_moves_to_the_others(request, tmp_path):
    if not offline.is_inside():
        return run_offline(request, tmp_path)
    offline.raise_loopback()
    source, state = request.getfixturevalue("database")("postgres"), f"s3://{request.getfixturevalue('s3')}"
    settings = {"state": state, "writers": 2, "parallelism": 2, "spark": {"enabled": True, "min_rows": 0}}
    pipeline = Setup(tmp_path, source.url, f"file://{tmp_path}/out", source={"split_rows": 4}, pipeline=settings)
    workload, job = Workload(source, pause=0.05), pipeline.pipeline.attach()
    workload.add_table()
    with RayCluster(WAKELINE_FAILPOINTS=str(pipeline.failpoints)) as cluster:
        cluster.start(workers=2)
        with workload:
            name = cluster.submit(pipeline.file)
            eventually(lambda: job.status().state != "new", "the job to start", PATIENCE)
            job.wait(PATIENCE)
            assert pipeline.cli("pause").returncode == 0 and job.status().state == "paused"
            assert pipeline.cli("resume").returncode == 0
            for point in "split.staged", "stream.before_commit":
                if len(cluster.workers) < 2:
                    cluster.add_worker()
                lose_a_node_at(pipeline.failpoints / point, cluster, workload)
                # `wait` alone may return before the loss is noticed, if the node held only idle actors.
                eventually(lambda: len(cluster.roles()) == 5, "the lost actors to be replaced", PATIENCE)
                job.wait(PATIENCE)
        status = job.wait(PATIENCE)
        job.stop()
        assert status.rows_on_spark and "SUCCEEDED" in outcome(cluster, name).upper()
        # Outside the job's working folder: these nodes share one, and each deletes it to unpack it again.
        local = {"state": str(tmp_path / "state"), "name": "other"}
        pipeline.edit(pipeline=local, sink={"url": f"file://{tmp_path}/other"})
        assert "cannot share a local folder" in outcome(cluster, cluster.submit(pipeline.file))
    for table in workload.written:
        workload.validate(table, events_in(tmp_path / "out" / f"public.{table}"))
    assert status.restarts > 0
    assert offline.attempts_to_leave() == 0
    return None


def lose_a_node_at(point, cluster, workload):
    hit = point.with_name(f"{point.name}.hit")
    point.touch()
    if point.name.startswith("split"):
        workload.add_table()
    eventually(hit.exists, f"{point.name} to be reached", PATIENCE)
    workload.advance(5)
    assert cluster.lose_the_busiest_worker()
    hit.unlink()


def outcome(cluster, name):
    return cluster.job("logs", "--follow", name)
