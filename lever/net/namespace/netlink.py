"""Encodes and decodes netlink messages (netlink(7))."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

REPLACE, CREATE, APPEND = 0x100, 0x400, 0x800
RECEIVE_BYTES = 65536
_REQUEST, _ERROR_TYPE, _NESTED = 1, 2, 0x8000
_MESSAGE_HEADER, _ATTRIBUTE_HEADER = struct.Struct("IHHII"), struct.Struct("HH")
_KERNEL_ADDRESS = (0, 0)


def encode_message(message_type: int, flags: int, body: bytes) -> bytes:
    return _MESSAGE_HEADER.pack(_MESSAGE_HEADER.size + len(body), message_type, _REQUEST | flags, 0, 0) + body


def encode_attribute(attribute_type: int, value: bytes | str | int) -> bytes:
    """Encode one attribute. An int becomes 32 bits in network byte order, as netfilter expects."""
    data = value.to_bytes(4) if isinstance(value, int) else f"{value}\0".encode() if isinstance(value, str) else value
    return _ATTRIBUTE_HEADER.pack(_ATTRIBUTE_HEADER.size + len(data), attribute_type) + data + bytes(-len(data) % 4)


def encode_nested(attribute_type: int, *attributes: bytes) -> bytes:
    return encode_attribute(attribute_type | _NESTED, b"".join(attributes))


def decode_messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and body of each message."""
    return _decode_records(data, _MESSAGE_HEADER)


def decode_attributes(data: bytes) -> dict[int, bytes]:
    return dict(_decode_records(data, _ATTRIBUTE_HEADER))


def _decode_records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + header.size <= len(data):
        length, record_type, *_ = header.unpack_from(data, offset)
        if length < header.size:
            return
        yield record_type, data[offset + header.size : offset + length]
        offset += length + -length % 4


def send_request(netlink: socket.socket, messages: bytes) -> None:
    """Send `messages` on a non-blocking socket, and raise OSError for the first one that the kernel rejects."""
    # With an explicit address the kernel checks only the sender's capabilities, not those of the socket's creator.
    netlink.sendto(messages, _KERNEL_ADDRESS)
    codes: list[int] = []
    with contextlib.suppress(BlockingIOError):  # the kernel replies before sendto returns
        while True:
            replies = decode_messages(netlink.recv(RECEIVE_BYTES))
            codes += (-struct.unpack_from("i", body)[0] for kind, body in replies if kind == _ERROR_TYPE)
    if code := next(filter(None, codes), 0):
        raise OSError(code, os.strerror(code))
