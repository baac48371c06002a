import contextlib

import pytest

from tests.end_to_end.harness import Setup
from wakeline import _ray
from wakeline._demo.packages import provide_java


@pytest.fixture(scope="session", autouse=True)
def java():
    provide_java()


@pytest.fixture(scope="module")
def shared_ray():
    """Spares the pipelines of one module the start of a Ray each."""
    with _ray.connection.use(None, 5):
        yield


@pytest.fixture
def setup(database, tmp_path):
    """`setup(source, sink, **sections)`; each end is a database or a URL. It is closed before the databases are."""
    with contextlib.ExitStack() as cleanup:

        def create(source, sink, /, **sections):
            created = Setup(tmp_path, getattr(source, "url", source), getattr(sink, "url", sink), **sections)
            cleanup.callback(created.close)
            return created

        yield create
