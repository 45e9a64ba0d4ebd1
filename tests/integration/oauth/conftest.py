import contextlib

import pytest

from tests.integration.oauth.hosted_server import HostedServers


@pytest.fixture
def hosted():
    with contextlib.closing(HostedServers()) as servers:
        yield servers


@pytest.fixture
def instance(make_instance, hosted):
    tool = {"name": "notes", "url": hosted.url, "operations": ["whoami"]}
    return make_instance(tools=[tool], manager={"obtain": [{"tool": "notes", "op": "whoami"}]})


@pytest.fixture
def entry(instance):
    """The tool's entry in the config, to be edited."""
    return instance.config["broker"]["tools"][0]


@pytest.fixture
def anyio_backend():
    return "asyncio"
