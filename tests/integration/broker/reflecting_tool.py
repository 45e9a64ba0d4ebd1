"""A captool tool without the SDK, so that tests can check the bytes on the link. Its op returns the line it
received.
"""

import json
import os
import socket

from lever.protocol.captool import HELLO, LAUNCH_ENV_VAR, CaptoolLaunch, compute_handshake_hmac

UNUSUAL_JSON = '{"z":1.10,"big":123456789012345678901234567890,"fine":0.1234567890123456789012,"a":[1E2,-0.0,null]}'
OP = f'{{"name":"show","x-vendor":{UNUSUAL_JSON},"inputSchema":{{"type":"object","x-odd":{UNUSUAL_JSON}}}}}'
CACHEABLE = '"ttlMs":60000,"cacheScope":"public"'


def build_result(launch, line, request):
    if request["method"] == HELLO:
        return json.dumps({"proof": compute_handshake_hmac(launch.secret, "tool", request["params"]["nonce"])})
    if request["method"] == "server/discover":
        advertised = '{"tools":{},"experimental":{"shell":{}}}'
        return f'{{"supportedVersions":["2026-07-28"],"capabilities":{advertised},{CACHEABLE}}}'
    if request["method"] == "tools/list":
        return f'{{"tools":[{OP},{{"name":"hidden","inputSchema":{{"type":"object"}}}}],{CACHEABLE}}}'
    content = json.dumps([{"type": "text", "text": line}], separators=(",", ":"))
    return f'{{"x-vendor":{UNUSUAL_JSON},"content":{content},"structuredContent":{UNUSUAL_JSON}}}'


def main():
    launch = CaptoolLaunch.load(os.environ[LAUNCH_ENV_VAR])
    with socket.create_server((launch.host, launch.port)) as listener, listener.accept()[0] as link:
        for line in link.makefile(encoding="utf-8"):
            if "id" in (request := json.loads(line)):
                result = build_result(launch, line, request)
                response = f'{{"jsonrpc":"2.0","id":{json.dumps(request["id"])},"result":{result}}}\n'
                link.sendall(response.encode())


if __name__ == "__main__":
    main()
