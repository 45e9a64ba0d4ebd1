"""The gateway's HTTPS proxy. It makes no decision: each tunnel goes to the broker, on its own connection."""

import contextlib

from lever.agent.client.renewing_client import RenewingBrokerClient
from lever.agent.gateway.address import GatewayAddress
from lever.common.errors import Refusal
from lever.net import connect_proxy
from lever.net.byte_stream import relay_streams
from lever.net.http_server import HttpExchange, HttpHandler


def wrap_with_proxy(handler: HttpHandler, address: GatewayAddress, broker_client: RenewingBrokerClient) -> HttpHandler:
    """Return a handler that serves proxy requests and passes all others to `handler`."""
    credentials = address.proxy_credentials
    return lambda exchange: (
        _serve_proxy_request(exchange, credentials, broker_client)
        if connect_proxy.is_proxy_request(exchange)
        else handler(exchange)
    )


async def _serve_proxy_request(exchange: HttpExchange, credentials: str, broker_client: RenewingBrokerClient) -> None:
    if exchange.method != "CONNECT":
        connect_proxy.send_refusal(exchange, connect_proxy.PLAIN_HTTP_REFUSAL)
    elif connect_proxy.check_proxy_credentials(exchange, credentials):
        remote_stream = await broker_client.open_tunnel(exchange.path)
        if isinstance(remote_stream, Refusal):
            connect_proxy.send_refusal(exchange, remote_stream)
            return
        with contextlib.suppress(TimeoutError):
            await relay_streams(exchange.open_tunnel(), remote_stream)
