"""Runs under the conditions of a locked-down server."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.databases import eventually
from tests.end_to_end.harness import PATIENCE, WAKELINE, assert_mirrored, family, fill, is_gone
from wakeline._demo.packages import fetch

ROOT = Path(__file__).parents[2]
LONG_NAME = "a long folder with spaces " * 5
# Other tests leave /tmp/ray to root, so this user gets one of its own, as under systemd's PrivateTmp.
_MOUNT = "mkdir -pm 700 /tmp/ray && mount -t tmpfs -o uid=65534,mode=700 tmpfs /tmp/ray"
AS_NOBODY = (
    "unshare",
    "-m",
    "sh",
    "-c",
    f'{_MOUNT} && exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"',
    "-",
)
DOUBLED = {"source_table": "public.t", "projection": "*, v * 2 AS w"}


def test_too_few_open_files_are_explained(database, setup):
    fill(source := database("postgres"), "t", 1)
    pipeline = setup(source, database("postgres"))
    done = pipeline.cli("run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 100)))
    assert done.returncode == 2 and "only 100 open files here, and a run needs 1024. Raise the limit" in done.stderr


@pytest.mark.soak
def test_a_run_under_a_long_tmpdir_takes_its_processes_along_when_killed(database, setup, tmp_path, monkeypatch):
    source, sink = database("postgres"), database("postgres")
    fill(source, "t", 3)
    (temporary := tmp_path / LONG_NAME).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    pipeline = setup(source, sink, pipeline={"spark": {"enabled": True}}, transform=[DOUBLED])
    pipeline.spawn().wait(PATIENCE)
    assert sorted(sink.sql("SELECT w FROM t")) == [(2,), (4,), (6,)]
    assert list(temporary.glob("wl-ray-*/r/session_2*/sockets/raylet"))
    processes = family(pipeline.process)
    assert {"raylet", "gcs_server", "java"} <= {process.name() for process in processes}
    pipeline.process.kill()
    eventually(lambda: all(map(is_gone, processes)), "the run's processes to end", 45)  # Ray alone would wait a minute


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.soak
@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to install as one user and run as another")
@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_an_ordinary_user_runs_a_read_only_installation(database, open_folder, version):
    checkout, installed, home, own = (open_folder / name for name in ("checkout", "installed", "home", LONG_NAME))
    for folder in checkout, home, own:
        folder.mkdir()
    shutil.chown(own, "nobody")
    for name in "actors", "connectors", "runtime":
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "constraints.txt", "README.md", "LICENSE":
        shutil.copy(ROOT / name, checkout)
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "-q", "-p", fetch(f"python {version}.*") / "bin/python", installed], check=True)
    install = [uv, "pip", "install", "-q", "-p", installed, "--compile-bytecode", "-c", "constraints.txt", "."]
    subprocess.run(install, cwd=checkout, check=True)
    assert not list(installed.glob("lib/*/site-packages/rattler"))

    source, sink = database("mysql"), database("postgres")
    for table in "t", "u":
        fill(source, table, 3)
    (own / "shop.yaml").write_text(
        f"source: {{url: '{source.url}'}}\nsink: {{url: '{sink.url}'}}\n"
        "transform: [{source_table: '*.u', projection: '*, v * 2 AS w'}]\n"
    )
    environment = {name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ}
    environment |= {"HOME": str(home), "TMPDIR": str(own)}

    def wakeline(*words):
        program = installed / "bin" / WAKELINE.name
        done = subprocess.run([*AS_NOBODY, program, *words], cwd=own, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    wakeline("run", "shop.yaml", "--until", "caught-up")
    source.sql("UPDATE t SET v = 7; UPDATE u SET v = 7")
    wakeline("run", "shop.yaml", "--until", "caught-up")
    wakeline("verify", "shop.yaml")
    assert_mirrored(source, sink, "t", "u")
    assert sink.sql(f"SELECT DISTINCT w FROM {source.schema}.u") == [(14,)]
