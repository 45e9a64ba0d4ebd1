"""Reading audit outcomes, which are committed shortly after the response is sent."""

from tests.integration.approvals.helpers import call_admin
from tests.support.waiting import wait_until


def wait_for_last_outcome(instance, action="call"):
    """Return the outcome and reason of the newest record of `action`, once it has ended."""

    def get_outcome():
        records = call_admin(instance, "audit", where={"action": action}, limit=1)["records"]
        return records and records[0]["outcome"] != "started" and (records[0]["outcome"], records[0]["reason"])

    return wait_until(get_outcome)
