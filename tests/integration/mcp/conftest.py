from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.mcp.peers import SERVERS, make_grants, make_server_config
from tests.support.client import ERAS

OPEN = {"resources/read": {"uri": {"glob": "doc://open/*"}}, "prompts/get": {"name": "open"}}
TOOLS = [
    *(make_server_config(name) for name in SERVERS),
    *(make_server_config(f"{name}-all", relay=["elicitation", "sampling", "roots"]) for name in SERVERS),
    *(make_server_config(f"{name}-none", relay=[]) for name in SERVERS),
    *(make_server_config(f"{name}-shared", shared=True) for name in SERVERS),
]


@pytest.fixture(scope="module")
def instance(make_shared_instance):
    """The manager may do everything. `reader` has rules on `new` and `old`; `helper` has only what it is delegated."""
    ruled = [{"tool": name, "op": op, "where": where} for name in SERVERS for op, where in OPEN.items()]
    calls = [{"tool": name, "op": ["emit", "ask"]} for name in SERVERS]
    return make_shared_instance(
        tools=[tool | {"pin": False} for tool in TOOLS],  # the tests add ops
        manager={"obtain": make_grants(TOOLS), "delegate": [grant | {"to": ["helper"]} for grant in ruled]},
        workers=[
            {"name": "reader", "dir": "reader", "obtain": ruled + calls + make_grants(TOOLS[-2:])},
            {"name": "helper", "dir": "helper", "obtain": calls},
        ],
    ).up()


@pytest.fixture(scope="module")
def manager(instance):
    return instance.boot_gateway("manager", "--harness", "none")


@pytest.fixture(scope="module")
def reader(instance):
    return instance.boot_gateway("reader", "--harness", "none")


@pytest.fixture(scope="module")
def helper(instance):
    return instance.boot_gateway("helper", "--harness", "none")


@pytest.fixture(params=ERAS)
def era(request):
    """The client's."""
    return request.param


@pytest.fixture(params=SERVERS)
def tool(request):
    return request.param


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
