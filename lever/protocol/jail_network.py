"""The messages with which `lever run` has the broker serve a jail's network."""

import msgspec


class AttachRequest(msgspec.Struct, frozen=True):
    agent: str
    reserved_ports: list[int]
    # From the first response. It is repeated to a restarted broker, so that a revoked jail stays revoked.
    epoch: int | None = None


class AttachResponse(msgspec.Struct, frozen=True):
    epoch: int
    warning: str
