"""Fixtures and settings for every test. tests/support/instance.py shows how an instance is used."""

import contextlib
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile("lever", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("lever")

INTEGRATION_DIRECTORY = Path(__file__).with_name("integration")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run by `make test-slow` instead of `make test`")


def pytest_collection_modifyitems(items):
    """Mark the tests under each path in integration/slow.txt as slow."""
    lines = (INTEGRATION_DIRECTORY / "slow.txt").read_text().splitlines()
    slow_paths = {INTEGRATION_DIRECTORY / line for line in lines if line and not line.startswith("#")}
    for item in items:
        if {item.path, item.path.parent} & slow_paths:
            item.add_marker(pytest.mark.slow)


def _yield_instance_factory(tmp_path_factory):
    from tests.support.instance import Instance  # after the rewrite hook above

    with contextlib.ExitStack() as stack:
        yield lambda **config: stack.enter_context(
            contextlib.closing(Instance(tmp_path_factory.mktemp("instance"), **config))
        )


@pytest.fixture
def make_instance(tmp_path_factory):
    """Return a factory of instances whose processes are stopped after the test."""
    yield from _yield_instance_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def make_shared_instance(tmp_path_factory):
    """Return a factory of instances that are shared by the tests of a module."""
    yield from _yield_instance_factory(tmp_path_factory)
