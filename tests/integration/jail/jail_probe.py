"""Reports which of the specified files, sockets and loopback ports can be opened. Runs inside or outside a jail."""

import json
import os
import socket
import sys


def is_reachable(kind, address):
    try:
        if kind == "file":
            os.close(os.open(address, os.O_RDONLY))
        else:
            with socket.socket(socket.AF_UNIX if kind == "socket" else socket.AF_INET) as connection:
                connection.connect(address if kind == "socket" else ("127.0.0.1", address))
    except OSError:
        return False
    return True


print(json.dumps([name for name, target in json.loads(sys.argv[1]).items() if is_reachable(*target)]))
