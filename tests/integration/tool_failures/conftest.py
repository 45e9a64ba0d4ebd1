import contextlib

import pytest

from tests.support.fakes import FakeServerInstance


@pytest.fixture
def fakes(tmp_path_factory):
    with contextlib.closing(FakeServerInstance(tmp_path_factory.mktemp("fakes"))) as instance:
        yield instance


@pytest.fixture(scope="module")
def shared_fakes(tmp_path_factory):
    with contextlib.closing(FakeServerInstance(tmp_path_factory.mktemp("fakes"))) as instance:
        yield instance
