import contextlib

import pytest

from lever.store.database import open_database
from lever.store.state_paths import StatePaths


@pytest.fixture
def state_paths(tmp_path):
    return StatePaths(tmp_path / ".lever-state")


@pytest.fixture
def db(state_paths):
    with contextlib.closing(open_database(state_paths)) as connection:
        yield connection


@pytest.fixture
def reader(state_paths, db):
    """A second connection, which sees only what has been committed."""
    with contextlib.closing(open_database(state_paths)) as connection:
        yield connection
