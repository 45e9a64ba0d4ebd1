"""The DNS stub of a jail or sandbox (RFC 1035). It never forwards a query: each name gets a synthetic address."""

import struct
import zlib
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from lever.auth.policy.egress_rules import IpAddress
from lever.common.limits.egress import SYNTHETIC_NAMES

PORT, QUERY_BYTES = 53, 512
TYPE_A, TYPE_PTR, TYPE_AAAA = 1, 12, 28
SYNTHETIC_NETWORK = IPv4Network("198.19.0.0/16")  # reserved for benchmarks by RFC 2544, so no public host is in it
_HEADER = struct.Struct("!6H")
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE, _NAME_ERROR = 0x8000, 0x7800, 0x100, 0x80, 3
_CLASS_IN, _QUESTION_POINTER, _TTL_SECONDS, _LABEL_BYTES = 1, 0xC00C, 5, 63


@dataclass(frozen=True, slots=True)
class Query:
    identifier: int
    flags: int
    question: bytes
    name: str  # not validated
    record_type: int


def parse_query(data: bytes) -> Query | None:
    """Parse a standard query with one question, or return None."""
    if len(data) < _HEADER.size:
        return None
    identifier, flags, question_count, *_ = _HEADER.unpack_from(data)
    labels, offset = [], _HEADER.size
    while offset < len(data) and 0 < (length := data[offset]) <= _LABEL_BYTES:
        labels.append(data[offset + 1 : offset + 1 + length].decode("latin-1"))
        offset += 1 + length
    end = offset + 5
    if flags & (_RESPONSE | _OPCODE) or question_count != 1 or end > len(data) or data[offset]:
        return None
    record_type = int.from_bytes(data[offset + 1 : offset + 3])
    return Query(identifier, flags, data[_HEADER.size : end], ".".join(labels), record_type)


def encode_response(query: Query, address: IPv4Address | None) -> bytes:
    """Encode NXDOMAIN if `address` is None. Otherwise only a query of type A gets a record."""
    flags = _RESPONSE | _RECURSION_AVAILABLE | query.flags & _RECURSION_DESIRED | (0 if address else _NAME_ERROR)
    record = b""
    if address and query.record_type == TYPE_A:
        record = struct.pack("!3HIH4s", _QUESTION_POINTER, TYPE_A, _CLASS_IN, _TTL_SECONDS, 4, address.packed)
    return _HEADER.pack(query.identifier, flags, 1, bool(record), 0, 0) + query.question + record


class SyntheticAddresses:
    """Maps the most recently resolved names to addresses in SYNTHETIC_NETWORK."""

    def __init__(self) -> None:
        self._addresses: dict[str, IPv4Address] = {}  # least recently used first
        self._names: dict[IpAddress, str] = {}

    def get_name(self, address: IpAddress) -> str | None:
        return self._names.get(address)

    def assign_address(self, name: str) -> IPv4Address:
        address = self._addresses.pop(name, None) or self._find_free_address(name)
        self._addresses[name], self._names[address] = address, name
        if len(self._addresses) > SYNTHETIC_NAMES:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def _find_free_address(self, name: str) -> IPv4Address:
        """Start from a hash of `name`, so that an address that a client caches survives a restart of the broker."""
        index = zlib.crc32(name.encode())
        while (address := SYNTHETIC_NETWORK[index % SYNTHETIC_NETWORK.num_addresses]) in self._names:
            index += 1
        return address
