"""The agent's broker client, which keeps its certificate valid.

Expiry is checked against the wall clock before each request, so the first request after a long suspend renews and
succeeds.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Self, TypeVar

import uvloop

from lever.agent.client.connection import BrokerConnection, request_certificate
from lever.agent.state_directory import AgentStateDirectory
from lever.common.errors import LeverError, Reason, Refusal
from lever.common.limits.agent import CERT_RENEWAL_MARGIN_SECONDS
from lever.common.single_flight import SingleFlight
from lever.net.byte_stream import ByteStream
from lever.net.http_client import HttpResponse

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
# The broker sets this header only on a refusal issued before the tool was reached, so a retry is safe.
REFUSED_HEADER = b"lever-refused"


class RenewingBrokerClient:
    def __init__(self, directory: AgentStateDirectory) -> None:
        self._directory = directory
        self._renewals: SingleFlight[Refusal | None] = SingleFlight()
        self._load_identity()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._renewals.cancel_all()
        self._connection.close()

    @property
    def renew_at(self) -> float:
        return self._enrolment.issued.renew_at

    async def send_request(self, method: str, path: str, headers: bytes, body: bytes) -> HttpResponse | Refusal:
        if time.time() >= self._usable_until and (refusal := await self.renew_certificate()) is not None:
            return refusal
        connection = self._connection
        response = await connection.send_request(method, path, headers, body)
        if isinstance(response, Refusal) or response.headers.get(REFUSED_HEADER) != b"not_enrolled":
            return response
        response.close()
        refusal = await self._renew_if_current(connection)
        return await self._connection.send_request(method, path, headers, body) if refusal is None else refusal

    async def call_api(
        self, path: str, body: Mapping[str, object] | None, response_type: type[_T], *, wait: bool = True
    ) -> _T | Refusal:
        return await self._run_with_renewal(
            lambda connection: connection.call_api(path, body, response_type, wait=wait)
        )

    async def open_tunnel(self, target: str) -> ByteStream | Refusal:
        return await self._run_with_renewal(lambda connection: connection.open_tunnel(target))

    async def _run_with_renewal(self, attempt: Callable[[BrokerConnection], Awaitable[_T | Refusal]]) -> _T | Refusal:
        if time.time() >= self._usable_until and (refusal := await self.renew_certificate()) is not None:
            return refusal
        connection = self._connection
        response = await attempt(connection)
        if not isinstance(response, Refusal) or response.reason is not Reason.NOT_ENROLLED:
            return response
        refusal = await self._renew_if_current(connection)
        return await attempt(self._connection) if refusal is None else refusal

    async def renew_certificate(self) -> Refusal | None:
        return await self._renewals.run_once(None, self._request_renewal)

    async def _renew_if_current(self, expired_connection: BrokerConnection) -> Refusal | None:
        """Renew the certificate, unless another request has already replaced `expired_connection`."""
        return await self.renew_certificate() if self._connection is expired_connection else None

    async def _request_renewal(self) -> Refusal | None:
        enrolment = self._enrolment
        issued = await request_certificate(enrolment.broker, enrolment.ca, "/renew", {"csr": enrolment.csr})
        if isinstance(issued, Refusal):
            return issued
        old_connection = self._connection
        try:
            self._directory.save_renewal(enrolment.csr, issued)
            self._load_identity()
        except (OSError, LeverError) as error:
            _log.error("the renewed certificate could not be saved: %s", error)
            return Refusal(
                Reason.UNAVAILABLE,
                "The agent's new certificate could not be saved. Check the free space and permissions of the "
                "agent's directory.",
            )
        _log.info("renewed the certificate of agent %s", issued.agent)
        old_connection.close()  # a connection keeps the certificate that it was opened with
        return None

    def _load_identity(self) -> None:
        self._enrolment, context = self._directory.load_identity()
        self._connection = BrokerConnection(self._enrolment.broker, context)
        issued = self._enrolment.issued
        self._usable_until = issued.expires - min(CERT_RENEWAL_MARGIN_SECONDS, (issued.expires - issued.renew_at) / 2)


def call_api_sync(
    directory: AgentStateDirectory, path: str, body: Mapping[str, object] | None, response_type: type[_T]
) -> _T | Refusal:
    """Run `RenewingBrokerClient.call_api` for a command that has no event loop."""

    async def send_request() -> _T | Refusal:
        async with RenewingBrokerClient(directory) as broker_client:
            return await broker_client.call_api(path, body, response_type)

    return uvloop.run(send_request())
