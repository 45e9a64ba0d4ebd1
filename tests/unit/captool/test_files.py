"""A tool gets a private copy of a file that the caller left for it, and of nothing else."""

import os

import pytest

from lever.captool import AgentFiles, Call, Tool
from lever.captool.testing import Client


@pytest.fixture
def client(tmp_path):
    workspace, scratch = tmp_path / "tree", tmp_path / "scratch"
    (workspace / "workers/ann").mkdir(parents=True)
    scratch.mkdir()
    (tmp_path / "link").symlink_to(workspace)  # the owner's own link is trusted
    tool, files = Tool("reader"), AgentFiles(tmp_path / "link", "notes")

    @tool.op()
    def read(call: Call, name: str) -> str:
        with files.copy(call, name, max_bytes=5, scratch=scratch) as copy:
            assert copy.parent == scratch and copy.stat().st_mode & 0o777 == 0o600
            (call.folder / ".lever-files/notes" / name).write_text("later")
            return copy.read_text()

    with Client(tool, folder=workspace / "workers/ann") as client:
        client.file = client.leave("notes", "a", b"hello")
        yield client
    assert not list(scratch.iterdir())


def get_error_code(client, name="a"):
    result = client.call("read", {"name": name})
    assert result.reason == "tool_refused" and str(client.folder) not in result.text
    return result.error.partition(":")[0]


def test_the_copy_does_not_follow_later_changes(client):
    assert client.call("read", {"name": "a"}).text == "hello"


@pytest.mark.parametrize("name", ["", ".", "..", "../notes/a", "/a", "a\0", "a\n", "é" * 128])
def test_only_a_plain_name_is_taken(client, name):
    assert get_error_code(client, name) == "bad_file_name"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: None, "file_missing"),
        (lambda path: path.symlink_to("a"), "file_is_link"),
        (lambda path: path.hardlink_to(path.with_name("a")), "file_is_link"),
        (os.mkfifo, "file_not_regular"),
        (os.mkdir, "file_not_regular"),
        (lambda path: path.write_text("hello!"), "file_too_large"),
    ],
)
def test_only_a_small_regular_file_is_taken(client, make, expected):
    make(client.file.with_name("b"))
    assert get_error_code(client, "b") == expected


@pytest.mark.parametrize("step", range(4))
def test_no_directory_on_the_path_may_be_a_link(client, tmp_path, step):
    directory = client.file.parents[step]
    directory.symlink_to(directory.rename(tmp_path / "moved"))
    assert get_error_code(client) == "bad_folder"


def test_a_directory_outside_the_workspace_is_refused(client, tmp_path):
    client.folder = tmp_path / "other"
    client.leave("notes", "a", b"hello")
    assert get_error_code(client) == "outside_tree"
