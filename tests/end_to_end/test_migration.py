"""The recipe of docs/migration.md, and what `cutover` refuses."""

import re
import subprocess

import pytest

from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE
from tests.end_to_end.workload import Workload
from wakeline import WakelineError

pytestmark = pytest.mark.usefixtures("shared_ray")

TABLES = "pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"


def run(database, program, *arguments, **options):
    words = [database.server.programs / program, *arguments, database.url]
    return subprocess.run(words, check=True, capture_output=True, text=True, **options).stdout


def contents(database):
    return [database.sql(f"SELECT count(*), md5(string_agg(t::text, '' ORDER BY t::text)) FROM {t} t") for t in TABLES]


@pytest.mark.soak
def test_pgbench_moves_from_postgresql_13_to_17(database, setup):
    old, new = database("postgres@13"), database("postgres")
    run(old, "pgbench", "--initialize", "--foreign-keys")
    old.sql("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY; CREATE INDEX ON pgbench_history (aid)")
    old.sql("CREATE PUBLICATION move FOR ALL TABLES")
    old.sql(f"SELECT pg_create_logical_replication_slot('{old.name}', 'pgoutput')")

    def copy_schema(section):
        dump = [new.server.programs / "pg_dump", f"--section={section}", "--no-publications", "--no-owner", old.url]
        run(new, "psql", "--set=ON_ERROR_STOP=1", input=subprocess.check_output(dump, text=True))

    pipeline = setup(old, new, source={"slot": old.name, "publication": "move"}, sink={"create": "never"})
    bench = [old.server.programs / "pgbench", "--client=2", "--rate=200", "--time=600", "--no-vacuum", old.url]
    with subprocess.Popen(bench, stdout=subprocess.DEVNULL) as application:
        try:
            copy_schema("pre-data")
            job = pipeline.start()
            job.wait(PATIENCE)
            job.pause()
            copy_schema("post-data")
            job.resume()
            eventually(lambda: job.status().tables["public.pgbench_history"].changes_applied > 100)
            assert job.verify().equal
            with pytest.raises(WakelineError, match="still being written"):
                job.cutover(timeout=1)
            assert application.poll() is None
        finally:
            application.kill()
    assert pipeline.cli("cutover").returncode == 0
    assert job.status().state == "stopped"
    assert contents(new) == contents(old)

    report = run(new, "pgbench", "--client=2", "--transactions=200", "--no-vacuum")
    assert re.search(r"processed: 400/400\nnumber of failed transactions: 0", report)
    assert pipeline.cli("drop", "--yes").returncode == 0
    assert old.sql("SELECT pubname FROM pg_publication") == [("move",)]
    assert old.sql(f"SELECT count(*) FROM pg_replication_slots WHERE slot_name = '{old.name}'") == [(1,)]


def test_cutover_advances_auto_increments_past_deleted_rows(database, setup):
    old, new = database("mysql"), database("mysql")
    for end in old, new:
        end.sql("CREATE TABLE tickets (id int AUTO_INCREMENT PRIMARY KEY)")
    old.sql("INSERT INTO tickets VALUES (1), (40); DELETE FROM tickets WHERE id = 40")
    workload = Workload(old)
    workload.add_table()
    job = setup(old, new).start()
    job.wait(PATIENCE)
    new.sql("UPDATE t0 SET v = -1 ORDER BY id LIMIT 1")
    found = job.verify(repair=True).tables[f"{old.name}.t0"]
    assert (found.hashed_on, [row.kind for row in found.differences]) == ("servers", ["different"])

    assert job.cutover().copied == [f"{old.name}.tickets.id"]
    new.sql("INSERT INTO tickets VALUES (NULL)")
    assert new.sql("SELECT id FROM tickets ORDER BY id") == [(1,), (41,)]


def test_cutover_refuses_to_leave_anything_behind(database, setup, monkeypatch):
    monkeypatch.setattr("wakeline._operations.cutover._QUIET_SECONDS", 0)
    old, new = database("postgres"), database("postgres")
    old.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t VALUES (DEFAULT), (DEFAULT); SELECT lo_create(7)")
    pipeline = setup(old, new)
    job = pipeline.start()

    def refused(reason, **options):
        with pytest.raises(WakelineError, match=reason):
            job.cutover(**options)
        assert job.status().state == "running"

    assert job.verify().equal
    new.sql("DELETE FROM t WHERE id = 2")
    refused("large object")  # and not the difference, since the verify still counts
    assert pipeline.cli("resync", "--yes").returncode == 0
    new.sql("DELETE FROM t WHERE id = 2")
    refused("differs from the source in public.t")
    old.sql("SELECT lo_unlink(7)")
    refused("counters would be left behind.*public.t.id", verify=False)
    done = pipeline.cli("cutover", "--no-verify", "--leave-behind")
    assert done.returncode == 0 and "public.t.id" in done.stderr and job.status().state == "stopped"
