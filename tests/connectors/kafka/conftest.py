import contextlib

import pytest

from wakeline.testing import Driver, Target


@pytest.fixture
def start():
    with contextlib.ExitStack() as cleanup:

        def begin(cluster, pipeline=None, **options):
            driver = cleanup.enter_context(contextlib.closing(Driver(Target(cluster.address(**options)))))
            driver.start(pipeline=pipeline or cluster.unique)
            return driver

        yield begin
