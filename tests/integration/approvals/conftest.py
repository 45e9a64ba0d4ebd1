from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def background():
    with ThreadPoolExecutor(50) as pool:
        yield pool.submit
