import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.service_host.service_host_fixture import ServiceHostFixture


def _yield_host_factory(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            service_host = ServiceHostFixture(tmp_path_factory.mktemp("far"), *args, **options)
            stack.callback(service_host.stop)
            return service_host

        yield make


@pytest.fixture
def make_service_host(tmp_path_factory):
    yield from _yield_host_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def make_shared_service_host(tmp_path_factory):
    yield from _yield_host_factory(tmp_path_factory)


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
