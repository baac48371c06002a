"""Kills real processes under writes: each role, in each phase. The file sink's history goes to the validators."""

import contextlib
import itertools
import re

import psutil
import pytest

from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE, assert_mirrored, events_in, family, kill_family
from tests.end_to_end.workload import Workload

ACTORS = {
    "coordinator": "ray::Coordinator",
    "enumerator": "ray::Enumerator",
    "log reader": "ray::LogReader",
    "writer": "ray::Writer",
}
SPARK = {"spark driver": "ray::SparkDriver", "spark executor": r"\S*java .*DefaultWorker"}
READER = "snapshot reader"  # which lives only while there is something to scan
EVERYTHING = "everything"
PROCESSES = ACTORS | SPARK | {READER: "ray::SnapshotReader"}
FAILPOINTS = {
    "loading": ["split.staged", "split.scanned"],
    "catching up": ["catch_up.before_commit"],
    "streaming": ["stream.before_commit", "commit.landed"],
    "checkpointing": ["checkpoint.before_store", "checkpoint.stored"],
}


class Massacre:
    def __init__(self, pipeline, workload):
        self.pipeline, self.workload, self.kills = pipeline, workload, 0
        self.job = pipeline.spawn()
        self.job.wait(PATIENCE)

    def strike(self, role, phase):
        """Holds the pipeline at a failpoint of the phase, kills the role, and waits for the recovery."""
        points = FAILPOINTS[phase]
        point = self.pipeline.failpoints / points[self.kills // len(FAILPOINTS) % len(points)]
        hit = point.with_name(f"{point.name}.hit")
        if phase in ("loading", "catching up"):
            self.begin_a_load(point)
        else:
            if role in SPARK:  # which starts again only for a load
                self.workload.add_table()
                self.job.wait(PATIENCE)
            point.touch()
        eventually(hit.exists, f"{point.name} to be reached", PATIENCE)
        if role != EVERYTHING:
            eventually(lambda: self.processes(role), f"a {role}", PATIENCE)
        self.workload.advance(3)
        if role == EVERYTHING:
            kill_family(self.pipeline.process)
            self.job = self.pipeline.spawn()
        else:
            victim = self.processes(role)[0]
            victim.kill()
            eventually(lambda: victim not in self.processes(role), "the victim to die")
        self.kills += 1
        hit.unlink()
        self.job.wait(PATIENCE)
        self.workload.advance(10)  # what came before may all be in a new table's snapshot, which proves too little

    def begin_a_load(self, point):
        """Holds its first split until the workload has written to the table, so that there is some catching up."""
        gate = self.pipeline.failpoints / "split.scanned"
        gate.touch()
        self.workload.add_table()
        if point != gate:
            hit = gate.with_name("split.scanned.hit")
            eventually(hit.exists, "a new table to be scanned", PATIENCE)
            self.workload.advance(10)
            point.touch()
            hit.unlink()

    def processes(self, role):
        """The newest first, since Ray can take five seconds to end the actors of a dead coordinator."""
        found = {}
        for process in family(self.pipeline.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                if re.match(PROCESSES[role], " ".join(process.cmdline())):
                    found[process] = process.create_time()
        return sorted(found, key=found.get, reverse=True)


def kill_under_writes(database, setup, tmp_path, kind, sink, strikes, spark=False):
    source = database(kind)
    target = f"file://{tmp_path}/out" if sink == "file" else database(sink)
    settings = {"spark": {"enabled": spark, "min_rows": 0}}
    pipeline = setup(source, target, source={"split_rows": 4}, sink={"commit_interval": 0.1}, pipeline=settings)
    workload = Workload(source, pause=0.02)
    workload.add_table()
    with workload:
        massacre = Massacre(pipeline, workload)
        for role, phase in strikes:
            massacre.strike(role, phase)
    status = massacre.job.wait(PATIENCE)
    massacre.job.stop()
    for table in workload.written:
        if sink == "file":
            workload.validate(table, events_in(tmp_path / "out" / f"{source.schema}.{table}"))
        else:
            assert_mirrored(source, target, table)
    assert massacre.kills == len(strikes)
    return status


def test_each_actor_is_killed_once(database, setup, tmp_path):
    strikes = [*zip(ACTORS, FAILPOINTS, strict=True), (READER, "loading"), ("writer", "catching up")]
    strikes.append((EVERYTHING, "loading"))
    kill_under_writes(database, setup, tmp_path, "mysql", "file", strikes)


def test_the_log_tells_of_a_lost_actor_in_whole_sentences(database, setup, tmp_path):
    source = database("postgres")
    pipeline = setup(source, f"file://{tmp_path}/out", pipeline={"spark": {"enabled": False}})
    workload = Workload(source)
    workload.add_table()
    Massacre(pipeline, workload).processes("enumerator")[0].kill()
    eventually(lambda: "Trying again" in pipeline.log_file.read_text(), "the retry", PATIENCE)
    assert "Lost the actor enumerator. Trying again." in pipeline.log_file.read_text()


def test_spark_is_killed_in_a_load(database, setup, tmp_path):
    status = kill_under_writes(database, setup, tmp_path, "postgres", "postgres", [("spark executor", "loading")], True)
    assert status.rows_on_spark >= sum(table.rows_loaded for table in status.tables.values()) > 12


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "sink", "roles", "rounds"),
    [
        ("mysql", "file", [*ACTORS, EVERYTHING], 1),
        ("mysql-stock", "file", ACTORS, 3),
        ("postgres", "file", ACTORS, 2),
        ("mysql", "postgres", ACTORS, 2),
        ("mariadb", "mysql", ACTORS, 1),
        ("postgres", "postgres", ACTORS, 1),
    ],
)
def test_every_role_is_killed_in_every_phase(database, setup, tmp_path, kind, sink, roles, rounds):
    strikes = [*itertools.product(roles, FAILPOINTS), (READER, "loading"), (READER, "loading")]
    kill_under_writes(database, setup, tmp_path, kind, sink, strikes * rounds)


@pytest.mark.soak
def test_spark_is_killed_in_every_phase(database, setup, tmp_path):
    kill_under_writes(database, setup, tmp_path, "mysql", "file", list(itertools.product(SPARK, FAILPOINTS)), True)
