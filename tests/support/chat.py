"""A client for the chat admin methods, which calls them as the console page does."""

from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths


class ChatClient:
    """Chat client. `events` holds the events read since the last message was sent."""

    def __init__(self, instance, agent="manager"):
        self.instance, self.agent = instance, agent
        self.last_event_id, self.events = 0, []

    def call_admin(self, admin_method, **arguments):
        return send_request(StatePaths(self.instance.state).admin_socket, admin_method, arguments, 60)

    def send_request(self, admin_method, **arguments):
        return self.call_admin(f"chat_{admin_method}", agent=self.agent, **arguments)

    def send(self, text, *mentions):
        self.read(wait=False)
        self.events = []
        self.send_request("send", text=text, mentions=mentions)
        return self

    def read(self, **options):
        for event in self.send_request("events", after=self.last_event_id, **options)["events"]:
            self.last_event_id = event["id"]
            self.events.append(event)

    def wait_for_event(self, kind):
        while not self.get_events(kind):
            assert not self.get_events("end"), self.events
            self.read()
        return self.get_events(kind)[0]

    def run_turn(self, text, *mentions):
        """Send `text`, wait for the turn to end and return the reply text."""
        self.send(text, *mentions).wait_for_event("end")
        return "".join(event["text"] for event in self.get_events("text"))

    def get_events(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    def get_calls(self):
        """Return the latest `(tool, op, outcome, reason)` of each audit record."""
        records = {event["record"]["id"]: event["record"] for event in self.get_events("call")}
        return [(record["tool"], record["op"], record["outcome"], record["reason"]) for record in records.values()]
