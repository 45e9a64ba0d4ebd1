"""A service host in its own directory, driven through the real `lever` program."""

import json
import os
import re
import subprocess

import yaml

from lever.store.service_host_key import load_link_key
from lever.store.state_paths import StatePaths
from tests.support.instance import SCRIPTS_DIRECTORY, find_free_port, run_program


def extract_fingerprint(text):
    return re.search("sha256:[0-9a-f]{64}", text)[0]


def load_instance_key(root):
    return load_link_key(StatePaths(root / ".lever-state"))


class ServiceHostFixture:
    """`config` is service-host.yaml as a dict. `prefix` goes before the command that serves."""

    def __init__(self, root, tools=(), address="127.0.0.1", prefix=()):
        self.root, self.prefix, self.process = root, prefix, None
        self.at = address, find_free_port()
        self.config = {"listen": "{}:{}".format(*self.at), "brokers": [], "tools": list(tools)}
        self.entry = {
            "name": "far",
            "address": self.config["listen"],
            "fingerprint": load_instance_key(root).fingerprint,
        }

    @property
    def log(self):
        return (self.root / ".lever-state/logs/lever.log").read_text()

    def run_lever(self, *args, **options):
        return run_program("lever", *args, cwd=self.root, home=self.root, **options)

    def write(self):
        (self.root / "service-host.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(self.config))))

    def trust_broker(self, instance):
        self.config["brokers"].append(load_instance_key(instance.root).fingerprint)

    def serve(self, *, write=True):
        if write:
            self.write()
        self.process = subprocess.Popen(
            [*self.prefix, SCRIPTS_DIRECTORY / "lever", "service-host", "serve"],
            cwd=self.root,
            env=os.environ | {"HOME": str(self.root)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        output = ""
        while "Serving" not in output:
            output += (line := self.process.stdout.readline())
            assert line, output
        return self

    def stop(self, signal_number=15):
        """Return the exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(signal_number)
        output = process.communicate(timeout=20)[0]
        assert "Traceback" not in output + self.log, output + self.log
        return process.returncode


def make_hosted_config(service_host, *names, **keys):
    """Return the broker config for these tools of `service_host`, granting all their ops to the manager."""
    return {
        "tools": [{"name": name, "host": "far", "gate": "coarse", **keys} for name in names],
        "broker": {"service_hosts": [service_host.entry]},
        "manager": {"obtain": [{"tool": name, "op": "*"} for name in names]},
    }
