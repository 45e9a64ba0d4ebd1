"""The config parser agrees with git, and the allowlist refuses whatever names a program."""

import random
import subprocess

import pytest

from lever.sandbox.workspace.git_config import Key, apply_changes, is_harmless, parse_settings
from tests.support.programs import require_program

FRAGMENTS = [
    *("[core]", '[remote "a\\"b"]', "[Branch.Main]", '[a.b "C"]', "\nname = ", "\npager=", "\nflag", "\n") * 3,
    *("word", " ", '"', '" x;"', "\\\n", "\\n", "\\\\", "\\", "#", ";", "\r\n", "=", "[", "]"),
]


def parse_with_git(content):
    command = [require_program("git"), "config", "--file", "-", "--null", "--list"]
    output = subprocess.run(command, input=content, capture_output=True, check=True, cwd="/").stdout.decode()
    settings = {}
    for entry in output.split("\0")[:-1]:
        key, separator, value = entry.partition("\n")
        settings.setdefault(key, []).append(value if separator else None)
    return settings


def test_accepted_files_read_and_edit_as_git_reads_them():
    generator, accepted_count = random.Random(1), 0
    while accepted_count < 150:
        content = ("[user]" + "".join(generator.choices(FRAGMENTS, k=10))).encode()
        try:
            settings = parse_settings(content)
        except ValueError:
            continue
        accepted_count += 1
        assert {str(key): values for key, values in settings.items()} == parse_with_git(content), content
        changes = {key: [] for key in list(settings)[:1]} | {Key("core", None, "name"): [' a"\\\n#']}
        expected = {str(key): values for key, values in (settings | changes).items() if values}
        assert parse_with_git(apply_changes(content, changes)) == expected, content


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.com/a.git", True),
        ("git@example.com:a.git", True),
        ("ssh://[::1]/a", True),
        ("../a", True),
        ("ext::sh -c id", False),
        ("helper://a", False),
        ("--upload-pack=id", False),
        ("https://example.com/\nhost=other", False),
    ],
)
def test_remote_url_is_harmless_unless_it_selects_a_program(url, expected):
    assert is_harmless(Key("remote", "origin", "url"), url) is expected
