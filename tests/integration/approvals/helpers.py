"""Owner actions over the admin socket, which is faster than a `lever` command."""

from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from tests.support.waiting import wait_until


def call_admin(instance, name, **body):
    return send_request(StatePaths(instance.state).admin_socket, name, body)


def reload_config(instance):
    instance.write()
    return call_admin(instance, "reload")["changes"]


def wait_for_pending_approvals(instance, count=1):
    """Wait until exactly `count` calls are pending approval, and return them."""
    return wait_until(lambda: len(calls := call_admin(instance, "pending")["pending"]) == count and [calls])[0]


def approve_pending_call(instance):
    call_admin(instance, "allow", id=wait_for_pending_approvals(instance)[0]["id"])
