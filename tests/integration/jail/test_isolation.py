"""What a jail cannot reach, for root and for an ordinary user."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.jail.helpers import ECHO_COMMAND, JailInstance, create_instance_as_nobody, make_team_config
from tests.support.instance import find_free_port
from tests.support.programs import require_program

PROBE_SCRIPT = Path(__file__).with_name("jail_probe.py")


@pytest.fixture(scope="module", params=["root", "user"])
def owned(request, tmp_path_factory):
    config = make_team_config(backend=f"127.0.0.1:{find_free_port()}")
    if request.param == "root" and os.geteuid():
        pytest.skip("the tests do not run as root")
    if request.param == "user" and not os.geteuid():
        created = create_instance_as_nobody(config)
    else:
        created = contextlib.closing(JailInstance(tmp_path_factory.mktemp("instance"), **config))
    with created as instance:
        instance.run_lever("up")
        yield instance


def test_the_broker_is_in_reach_and_the_host_is_not(owned):
    owned.run_shell("a", "echo mine > ~/diary")
    (owned.home / "letter").write_text("private")
    shutil.copy(PROBE_SCRIPT, owned.tree)
    abstract = f"\0lever-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as unnamed:
        unnamed.bind(abstract)
        unnamed.listen()
        targets = {
            "state": ["file", str(owned.state)],
            "keys": ["file", str(owned.state / "keys.json")],
            "config": ["file", str(owned.root / "lever.yaml")],
            "owner home": ["file", str(owned.home / "letter")],
            "other home": ["file", str(owned.state / "homes/a/diary")],
            "admin": ["socket", str(owned.state / "admin.sock")],
            "abstract": ["socket", abstract],
            "tool": ["port", int(owned.config["broker"]["tools"][0]["backend"].split(":")[1])],
            "listener": ["port", listener.getsockname()[1]],
        }
        outside = subprocess.run([sys.executable, PROBE_SCRIPT, json.dumps(targets)], capture_output=True, check=True)
        assert json.loads(outside.stdout) == list(targets)

        targets["admin by .."] = ["socket", "/run/lever/broker/../admin.sock"]
        targets["config by .."] = ["file", "/workspace/../lever.yaml"]
        targets["homes by .."] = ["file", "/home/jail/../a/diary"]
        targets["same home"] = ["file", "/home/jail/diary"]
        targets["broker"] = ["socket", "/run/lever/broker/broker.sock"]
        python = owned.program.with_name("python")
        inside = owned.run_shell("manager", f"{ECHO_COMMAND} && {python} jail_probe.py '{json.dumps(targets)}'")

    assert inside.stdout.splitlines() == ["hello", '["broker"]']


def test_it_has_no_privileges_and_nothing_of_the_owners_process(owned):
    require_program("unshare")
    script = """
        grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2 | tr '\n' ' '; echo
        ls /proc/self/fd | tr '\n' ' '; echo
        for place in /proc/sys/kernel/core_pattern /proc/sys/kernel/hostname /usr /etc/passwd / /run/lever/broker; do
            test -w $place && echo writable $place
        done
        unshare --user true && echo a new user namespace
        cat /proc/[0-9]*/environ | grep -ac OWNERS
    """
    status, descriptors, *rest = owned.run_shell("manager", script, check=False).stdout.splitlines()
    assert status.split() == ["0" * 16] * 5 + ["1", "2"]
    assert descriptors.split() == ["0", "1", "2", "3"]  # the last is the folder that `ls` reads
    assert rest == ["0"]


def test_the_manager_reads_a_workers_directory_and_cannot_change_or_move_it(owned):
    assert owned.run_shell("a", "echo work > report; ls -A").stdout == "report\n"
    script = """
        cat team/a/report; touch own team/own || echo cannot write
        for attempt in 'touch team/a/new' 'rm team/a/report' 'ln team/a/report linked' 'rmdir b' \
            'mv -T b c' 'mv -T team/a team/c' 'mv -T team crew'; do
            $attempt 2>/dev/null && echo did $attempt
        done
    """
    assert owned.run_shell("manager", script, check=False).stdout == "work\n"
    assert os.listdir(owned.tree / "team/a") == ["report"]
    assert (owned.tree / "b").is_dir()
