"""FastMCP's proxy, quiet and on uvloop, with JSON responses, and with its update check and telemetry off."""

import os
import sys

import uvloop

# Read when fastmcp is imported.
_SETTINGS = {"CHECK_FOR_UPDATES": "off", "TELEMETRY_MODE": "off", "LOG_LEVEL": "ERROR", "ENV_FILE": os.devnull}


async def _serve(port: str, target: str, *arguments: str) -> None:
    from fastmcp import Client  # type: ignore[import-not-found]
    from fastmcp.client.transports import StdioTransport  # type: ignore[import-not-found]
    from fastmcp.server import create_proxy  # type: ignore[import-not-found]

    transport = target if target.startswith("http://") else StdioTransport(target, list(arguments))
    async with Client(transport) as client:  # given a connected client, the proxy keeps its one session
        await create_proxy(client).run_http_async(
            show_banner=False, host="127.0.0.1", port=int(port), log_level="error", json_response=True
        )


if __name__ == "__main__":
    os.environ.update({f"FASTMCP_{name}": value for name, value in _SETTINGS.items()})
    uvloop.run(_serve(*sys.argv[1:]))
