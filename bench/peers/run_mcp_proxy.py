"""mcp-proxy's own command, quiet and on uvloop. It keeps one upstream session and responds in JSON by itself.

It turns stdio into HTTP or HTTP into stdio, so in front of an HTTP server it takes two.
"""

import asyncio
import sys

import uvloop
from mcp_proxy.__main__ import main  # type: ignore[import-not-found]

_BRIDGE = "bridge"

if __name__ == "__main__":
    port, *upstream = sys.argv[1:]
    if port == _BRIDGE:
        arguments = ["--transport", "streamablehttp", *upstream]
    elif upstream[0].startswith("http://"):
        arguments = ["--port", port, "--", sys.executable, __file__, _BRIDGE, *upstream]
    else:
        arguments = ["--port", port, "--", *upstream]
    sys.argv[1:] = ["--log-level", "ERROR", *arguments]
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    main()
