"""A pipeline as a job on a head and two workers, with its state on MinIO, in a network that has only loopback."""

import pytest

from tests.databases import eventually, new_server
from tests.end_to_end.harness import PATIENCE, Setup, events_in
from tests.end_to_end.workload import Workload
from tests.nodes import offline
from tests.nodes.ray_cluster import ADDRESSES, RayCluster
from wakeline._demo.packages import fetch, provide_java


@pytest.mark.timeout(1300)
@pytest.mark.parametrize("form", ["short", pytest.param("full", marks=pytest.mark.soak)])
def test_the_work_of_a_lost_node_moves_to_the_others(form, request, tmp_path):
    provide_java()
    if not offline.is_inside():
        fetch("minio-server")
        with new_server("postgres"):  # which fetches it
            pass
        return offline.run_inside(request, tmp_path, ADDRESSES)
    offline.raise_loopback()
    source, state = request.getfixturevalue("database")("postgres"), f"s3://{request.getfixturevalue('s3')}"
    settings = {"state": state, "writers": 2, "parallelism": 2, "spark": {"enabled": form == "full"}}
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
            for point in ["split.staged", "stream.before_commit"] if form == "full" else ["split.staged"]:
                if len(cluster.workers) < 2:
                    cluster.add_worker()
                lose_a_node_at(pipeline.failpoints / point, cluster, workload)
                # `wait` alone may return before the loss is noticed, if the node held only idle readers.
                eventually(lambda: len(cluster.roles()) == 7, "the lost actors to be replaced", PATIENCE)
                job.wait(PATIENCE)
        status = job.wait(PATIENCE)
        job.stop()
        if form == "full":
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
