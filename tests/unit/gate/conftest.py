import contextlib

import pytest

from tests.unit.gate.harness import GateHarness


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def broker(tmp_path):
    with contextlib.closing(GateHarness(tmp_path)) as harness:
        yield harness
