import contextlib
import functools
import os
import secrets
import subprocess
import urllib.request

import pytest
from hypothesis import settings

from tests.databases import Database, eventually, new_server
from wakeline._demo.packages import fetch
from wakeline._demo.servers import HOST, free_port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def server():
    """`server(kind)`: one for the whole run, started at first use."""
    with contextlib.ExitStack() as cleanup:
        yield functools.cache(lambda kind: cleanup.enter_context(new_server(kind)))


@pytest.fixture
def database(server):
    """`database(kind)`: new and empty. A test that changes or restarts the server asks for a `private` one."""
    with contextlib.ExitStack() as cleanup:

        def create(kind, private=False, options=()):
            if private:
                return Database.create(cleanup.enter_context(new_server(kind, options)))
            created = Database.create(server(kind))
            cleanup.callback(created.drop)
            return created

        yield create


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The environment that leads an S3 client to a MinIO with a bucket named `bucket`."""
    folder, endpoint, secret = tmp_path_factory.mktemp("minio"), f"{HOST}:{free_port()}", secrets.token_hex(12)
    (folder / "data" / "bucket").mkdir(parents=True)
    options = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [fetch("minio-server") / "bin" / "minio", "server", "--quiet", "--address", endpoint, folder / "data"]

    def is_ready():
        with contextlib.suppress(OSError):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://{endpoint}/minio/health/cluster").status == 200

    with subprocess.Popen(command, env={**options, "HOME": str(folder)}, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready, "MinIO")
            yield {
                "AWS_ENDPOINT_URL": f"http://{endpoint}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": secret,
            }
        finally:
            process.kill()


@pytest.fixture
def s3(minio, monkeypatch):
    """`bucket/prefix` of an empty place on MinIO, with the environment set to reach it."""
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    return f"bucket/{secrets.token_hex(4)}"
