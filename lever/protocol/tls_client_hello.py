"""The host names in a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3), from a peer that is not trusted."""

from lever.common.limits.egress import MAX_CLIENT_HELLO_BYTES

_RECORD_TYPES = range(20, 25)
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_RECORD_HEADER_BYTES, _MESSAGE_HEADER_BYTES, _VERSION_AND_RANDOM_BYTES = 5, 4, 34


class ClientHelloParser:
    """An incremental parser for the first bytes of a connection."""

    def __init__(self) -> None:
        self.received = bytearray()
        self._offset = 0
        self._message = bytearray()

    def feed(self, data: bytes) -> list[str] | None:
        """Consume `data` and return the host names: None if more data is needed, an empty list if this is not TLS.

        Raises:
            ValueError: The data is TLS without a well-formed ClientHello.
        """
        received, message = self.received, self._message
        received += data
        if received[0] not in _RECORD_TYPES or (
            received[0] != _HANDSHAKE and bytes(received[1:2]) not in (b"", b"\x03")
        ):
            return []
        while len(header := received[self._offset : self._offset + _RECORD_HEADER_BYTES]) == _RECORD_HEADER_BYTES:
            start = self._offset + _RECORD_HEADER_BYTES
            end = start + int.from_bytes(header[3:])
            # Servers skip some other records, and a hello could hide behind one.
            if header[0] != _HANDSHAKE or end > MAX_CLIENT_HELLO_BYTES:
                raise ValueError("the stream does not start with a ClientHello within the size limit")
            if len(received) < end:
                break
            message += received[start:end]
            self._offset = end
            if len(message) >= _MESSAGE_HEADER_BYTES + int.from_bytes(message[1:_MESSAGE_HEADER_BYTES]):
                return _parse_server_names(memoryview(bytes(message)))
        return None


def _parse_server_names(message: memoryview) -> list[str]:
    if message[0] != _CLIENT_HELLO:
        raise ValueError("the first handshake message is not a ClientHello")
    rest = _split_length_prefixed(message[1:], 3)[0][_VERSION_AND_RANDOM_BYTES:]
    for width in (1, 2, 1):  # the session id, cipher suites and compression methods
        rest = _split_length_prefixed(rest, width)[1]
    extensions, names = _split_length_prefixed(rest, 2)[0] if rest else rest, []
    while extensions:
        extension_type, (body, extensions) = int.from_bytes(extensions[:2]), _split_length_prefixed(extensions[2:], 2)
        entries = _split_length_prefixed(body, 2)[0] if extension_type == _SERVER_NAME else body[:0]
        while entries:
            name, entries = _split_length_prefixed(entries[1:], 2)
            names.append(bytes(name).lower().decode("latin-1").removesuffix("."))
    return names


def _split_length_prefixed(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    """Split `data` into a field with a `width`-byte length prefix and the remainder."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("the ClientHello is truncated")
    return data[width:end], data[end:]
