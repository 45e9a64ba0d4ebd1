import contextlib
import shutil

import pytest

from tests.integration.jail.helpers import JailInstance
from tests.integration.workspace.repositories import create_repository
from tests.support.programs import require_program
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    require_program("git")
    with contextlib.closing(
        JailInstance(tmp_path_factory.mktemp("instance"), tools=[], manager={}, workers=[])
    ) as jails:
        yield jails.up()


@pytest.fixture
def repository(instance):
    """Make the manager's workspace a new repository with one commit."""
    # The guard of a run that the previous test killed may still be writing.
    wait_until(lambda: shutil.rmtree(instance.tree, ignore_errors=True) or not instance.tree.exists())
    create_repository(instance.tree)
    return instance.tree
