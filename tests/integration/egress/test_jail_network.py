"""Unmodified clients in a jail. The broker runs in a network namespace whose only neighbour has the "public" hosts."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest

from tests.integration.egress import site_servers
from tests.integration.jail.helpers import JailInstance
from tests.integration.tool_sandbox.test_sandboxed_tools import make_probe_server_config
from tests.support.network import REMOTE_ADDRESS, connected_namespaces
from tests.support.programs import require_program
from tests.support.waiting import wait_until

PUBLIC, PUBLIC_IPV6, OWN = "11.0.0.2", "2a00::2", "11.0.0.1"
HOSTS = f"{PUBLIC} site.test a.cdn.test other.test\n{REMOTE_ADDRESS} private.test\n127.0.0.1 localhost loopback.test\n"
LISTED = ["site.test", "site.test:80", "site.test:22", "site.test:7", "*.cdn.test:80", "private.test:80", "other.test"]
WORKERS = [
    {"name": "listed", "egress": [*LISTED, f"{REMOTE_ADDRESS}:22", f"[{PUBLIC_IPV6}]:80"]},
    {"name": "public", "egress": ["*"], "obtain": [{"tool": "shell", "op": "run"}]},
]
TOOLS = [make_probe_server_config("shell")]  # it has the default egress
WITHOUT_PROXY = "unset HTTPS_PROXY https_proxy NO_PROXY no_proxy; "
JAVA_CLIENT = """class Get { public static void main(String[] arguments) throws Exception {
    System.out.write(java.net.URI.create(arguments[0]).toURL().openStream().readAllBytes()); System.out.flush(); } }"""


@pytest.fixture(scope="module")
def jails(tmp_path_factory):
    root = tmp_path_factory.mktemp("instance")
    certificate, key, hosts = root / "site.crt", root / "site.key", root / "hosts"
    hosts.write_text(HOSTS)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site.test"
    subprocess.run(
        [require_program("openssl"), *request.split(), "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    with contextlib.ExitStack() as stack:
        near, remote, run_ip = stack.enter_context(connected_namespaces())
        for namespace, ipv4, ipv6 in ((near, OWN, "2a00::1"), (remote, PUBLIC, PUBLIC_IPV6)):
            run_ip(f"-n {namespace} address add {ipv4}/24 dev cable")
            run_ip(f"-n {namespace} address add {ipv6}/64 dev cable nodad")
        command = [
            require_program("ip"),
            "netns",
            "exec",
            remote,
            sys.executable,
            site_servers.__file__,
            certificate,
            key,
        ]
        site = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert site.stdout.readline()
        instance = stack.enter_context(contextlib.closing(JailInstance(root, tools=TOOLS, workers=WORKERS)))
        start = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$1" up', hosts, instance.program]
        subprocess.run([require_program("ip"), "netns", "exec", near, *start], cwd=root, env=instance.env, check=True)
        instance.certificate = certificate.read_text()
        yield instance


def run_script(jails, agent, script, **options):
    return jails.run_shell(agent, f"{WITHOUT_PROXY}exec 2>&1; {script}", check=False, **options).stdout


def assert_audited(jails, agent, target, reason):
    def has_record():
        records = jails.read_audit_records()
        return any(
            (r["agent"], r["action"], r["op"], r["reason"]) == (agent, "egress", target, reason) for r in records
        )

    wait_until(has_record)


@pytest.mark.parametrize(
    ("agent", "host"),
    [
        *(("listed", host) for host in ("site.test", "a.cdn.test", f"[{PUBLIC_IPV6}]")),
        *(("public", host) for host in ("other.test", PUBLIC, f"[{PUBLIC_IPV6}]")),
    ],
)
def test_plain_http_reaches_an_allowed_host(jails, agent, host):
    assert run_script(jails, agent, f"curl -gsS http://{host}/path") == f"served {host}/path"
    assert_audited(jails, agent, f"{host}:80", None)


def test_node_fetch_verifies_the_certificate_of_a_listed_host(jails):
    fetch = "fetch('https://site.test/').then(response => response.text()).then(console.log)"
    script = f'cat >/tmp/ca; NODE_EXTRA_CA_CERTS=/tmp/ca {require_program("node")} -e "{fetch}"'
    assert run_script(jails, "listed", script, input=jails.certificate) == "served site.test/\n"


def test_the_jvm_reaches_a_listed_host(jails):
    script = f"cat >/tmp/Get.java; {require_program('java')} /tmp/Get.java http://site.test/"
    assert run_script(jails, "listed", script, input=JAVA_CLIENT) == "served site.test/"


def test_ssh_reads_the_banner_of_a_listed_host(jails):
    assert "remote software version site" in run_script(jails, "listed", f"{require_program('ssh')} -v site.test")


def test_psql_reaches_a_public_host(jails):
    assert "served by the site" in run_script(jails, "public", f"{require_program('psql')} -h site.test")


def test_a_server_at_a_listed_private_address_speaks_first(jails):
    assert site_servers.BANNER in run_script(jails, "listed", f"bash -c 'head -1 </dev/tcp/{REMOTE_ADDRESS}/22'")


def test_a_large_stream_survives_half_close_and_urgent_data(jails):
    program = """
import os, socket, threading
data, connection = os.urandom(16 << 20), socket.create_connection(("site.test", 7), 30)
def send_data():
    connection.sendall(b"start")
    connection.send(b"!", socket.MSG_OOB)
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
threading.Thread(target=send_data).start()
print(connection.makefile("rb").read() == b"start" + data)
"""
    assert run_script(jails, "listed", f"{sys.executable} -", input=program) == "True\n"


@pytest.mark.parametrize(
    ("agent", "arguments", "exit_status", "target", "reason"),
    [
        ("listed", "http://unlisted.test/", 6, "unlisted.test", "no_grant"),
        ("listed", "http://site.test:81/", 7, "site.test:81", "no_grant"),
        ("listed", f"http://{PUBLIC}/", 7, f"{PUBLIC}:80", "no_grant"),
        ("listed", f"http://[{PUBLIC_IPV6}]:22/", 7, f"[{PUBLIC_IPV6}]:22", "no_grant"),
        ("listed", "http://other.test/", None, "other.test:80", "no_grant"),
        ("listed", "http://private.test/", None, "private.test:80", "address_not_allowed"),
        ("listed", "-H Host:other.test http://site.test/", None, "site.test:80", "wrong_host"),
        ("listed", "-k --connect-to ::site.test: https://other.test/", None, "site.test:443", "wrong_host"),
        ("public", f"http://{REMOTE_ADDRESS}/", 7, f"{REMOTE_ADDRESS}:80", "no_grant"),
        ("public", f"http://{OWN}/", None, f"{OWN}:80", "address_not_allowed"),
        ("public", "http://loopback.test/", None, "loopback.test:80", "address_not_allowed"),
    ],
)
def test_a_refused_destination_is_audited_by_name(jails, agent, arguments, exit_status, target, reason):
    status = int(run_script(jails, agent, f"curl -gs {arguments}; echo $?"))
    assert status == exit_status if exit_status else status != 0
    assert_audited(jails, agent, target, reason)


def test_the_proxy_serves_http_urls_of_two_hosts_to_one_client(jails):
    output = jails.run_shell("listed", 'curl -sS -x "$HTTPS_PROXY" "http://site.test/a?b" http://a.cdn.test').stdout
    assert output == "served site.test/a?bserved a.cdn.test/"


def test_the_proxy_serves_connect(jails):
    assert jails.run_shell("listed", "curl -ksS https://site.test/").stdout == "served site.test/"


def test_the_proxy_names_the_cause_of_a_refusal(jails):
    output = jails.run_shell("listed", 'curl -sS -x "$HTTPS_PROXY" http://unlisted.test/').stdout
    assert "unlisted.test:80 is not under `egress`" in json.loads(output)["error"]


def call_sandboxed_shell(jails, line):
    return run_script(jails, "public", f"lever-agent call shell run {shlex.quote(json.dumps({'line': line}))}")


def test_a_sandboxed_server_reaches_a_public_host_by_default(jails):
    assert "served other.test/" in call_sandboxed_shell(jails, "env -i curl -s http://other.test/")


def test_status_names_a_private_host_that_a_sandbox_blocked(jails):
    assert "served" not in call_sandboxed_shell(jails, "env -i curl -s http://private.test/")
    assert "private.test:80, which is at a local or private address" in " ".join(
        jails.run_lever("status").stdout.split()
    )


def test_a_jailed_process_cannot_change_the_routes(jails):
    assert "Operation not permitted" in run_script(jails, "listed", f"{require_program('ip')} route delete default")
