"""The echo server on standard input and output."""

import os
import sys

from bench.servers.responses import build_response

_READ_BYTES = 1 << 18


def main() -> None:
    """Respond to all the lines of one read with one write."""
    unread = bytearray()
    while chunk := os.read(sys.stdin.fileno(), _READ_BYTES):
        unread += chunk
        if b"\n" in chunk:
            *lines, rest = bytes(unread).split(b"\n")
            unread = bytearray(rest)
            sys.stdout.buffer.write(b"".join(reply + b"\n" for line in lines if (reply := build_response(line))))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
