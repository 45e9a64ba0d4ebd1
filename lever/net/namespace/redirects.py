"""Routes and nftables rules that redirect a private network namespace's TCP connections to the broker's listener.

The rules grant nothing: the namespace has only a loopback interface, and the broker authorizes each connection that it
accepts. They exist so that `connect` succeeds for a listed destination and fails with ECONNREFUSED for any other.
The constants are those of linux/rtnetlink.h, linux/netfilter/nf_tables.h and linux/netfilter/nfnetlink_log.h.
"""

import errno
import socket
import struct
from collections.abc import Collection, Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from lever.auth.policy.egress_rules import ANY_PUBLIC, GLOBAL_IPV6, NOT_PUBLIC, EgressRule, IpAddress
from lever.net.namespace import netlink
from lever.net.namespace.dns import SYNTHETIC_NETWORK
from lever.net.namespace.netlink import encode_attribute, encode_message, encode_nested

Network = IPv4Network | IPv6Network

# Both ports are privileged, so no process in the namespace can bind them.
CLOSED_PORT, LISTENER_PORT = 1, 2
# getaddrinfo with AI_ADDRCONFIG omits an address family that has only a loopback address.
INTERFACE_ADDRESSES = {4: ip_address("198.18.0.1"), 6: ip_address("fd6c:6576:6572::1")}
_INTERNAL_NETWORKS = tuple(map(ip_network, ("127.0.0.0/8", "::1", *INTERFACE_ADDRESSES.values())))
_PUBLIC_NETWORKS = (ip_network("0.0.0.0/0"), GLOBAL_IPV6)
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_DESTINATION_OFFSETS = {4: 16, 6: 24}  # in the IP header

_RTM_NEWADDR, _RTM_NEWROUTE, _IFA_LOCAL, _IFA_F_NODAD, _RTA_OIF = 20, 24, 2, 2, 4
_LOOPBACK_INDEX, _RT_TABLE_MAIN, _RTPROT_BOOT, _RTN_UNICAST, _RTN_LOCAL = 1, 254, 3, 1, 2
_BATCH_BEGIN, _BATCH_END, _SUBSYSTEM_NFTABLES, _NFPROTO_INET = 16, 17, 10, 1
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _DELETE_RULES = 0, 3, 6, 8
_HOOK_OUTPUT, _PRIORITY_DNAT = 3, -100
_META_NFPROTO, _META_L4PROTO, _NETWORK_HEADER, _TRANSPORT_HEADER = 15, 16, 1, 2
_EQUAL, _NOT_EQUAL, _AT_MOST, _AT_LEAST = 0, 1, 3, 5
_VERDICT_REGISTER, _REGISTER, _NF_ACCEPT = 0, 1, 1
_LOG_PACKET, _LOG_CONFIG, _LOG_BIND, _LOG_PAYLOAD, _LOG_GROUP = 0x400, 0x401, b"\x01", 9, 1
_TABLE, _CHAIN = "lever", "output"
_BATCH_MESSAGES = 128  # a batch must fit in the socket's send buffer


def add_default_route(routes_socket: socket.socket, ip_version: int) -> None:
    """Route every destination to loopback. Without a route, `connect` fails before any rule is evaluated."""
    family, address, flags = _FAMILIES[ip_version], INTERFACE_ADDRESSES[ip_version], netlink.CREATE | netlink.REPLACE
    interface = struct.pack("4BI", family, address.max_prefixlen, _IFA_F_NODAD, 0, _LOOPBACK_INDEX)
    route_type = _RTN_UNICAST if ip_version == 4 else _RTN_LOCAL  # IPv6 makes a unicast loopback route unreachable
    route = struct.pack("8BI", family, 0, 0, 0, _RT_TABLE_MAIN, _RTPROT_BOOT, 0, route_type, 0)
    messages = encode_message(_RTM_NEWADDR, flags, interface + encode_attribute(_IFA_LOCAL, address.packed))
    messages += encode_message(
        _RTM_NEWROUTE, flags, route + encode_attribute(_RTA_OIF, struct.pack("I", _LOOPBACK_INDEX))
    )
    netlink.send_request(routes_socket, messages)


def install_rules(rules_socket: socket.socket, routes: Sequence[EgressRule], reserved_ports: Collection[int]) -> None:
    """Replace the namespace's rules. Loopback connections to `reserved_ports` are never redirected."""
    table = encode_attribute(1, _TABLE)
    hook = encode_nested(4, encode_attribute(1, _HOOK_OUTPUT), encode_attribute(2, struct.pack("!i", _PRIORITY_DNAT)))
    chain = table + encode_attribute(2, _CHAIN)
    messages = [
        _encode_command(_NEW_TABLE, netlink.CREATE, table),
        _encode_command(
            _NEW_CHAIN, netlink.CREATE, table + encode_attribute(3, _CHAIN) + hook + encode_attribute(7, "nat")
        ),
        _encode_command(_DELETE_RULES, 0, chain),
    ]
    for rule in dict.fromkeys(_build_rules(routes, reserved_ports)):
        messages.append(_encode_command(_NEW_RULE, netlink.CREATE | netlink.APPEND, chain + encode_nested(4, rule)))
    header = _encode_netfilter_header(0, _SUBSYSTEM_NFTABLES)
    begin, end = encode_message(_BATCH_BEGIN, 0, header), encode_message(_BATCH_END, 0, header)
    for index in range(0, len(messages), _BATCH_MESSAGES):
        netlink.send_request(rules_socket, b"".join((begin, *messages[index : index + _BATCH_MESSAGES], end)))


def subscribe_to_rejections(log_socket: socket.socket) -> None:
    """Have the kernel send the first packet of each rejected connection to `log_socket`."""
    body = _encode_netfilter_header(0, _LOG_GROUP) + encode_attribute(1, _LOG_BIND)
    try:
        netlink.send_request(log_socket, encode_message(_LOG_CONFIG, 0, body))
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOBUFS):  # a previous broker subscribed this socket
            raise


def parse_rejections(data: bytes) -> Iterator[tuple[IpAddress, int]]:
    """Yield the destination address and port of each packet in a datagram from the log socket."""
    for message_type, body in netlink.decode_messages(data):
        if message_type == _LOG_PACKET and (packet := netlink.decode_attributes(body[4:]).get(_LOG_PAYLOAD)):
            ip_version = packet[0] >> 4
            address_bytes, header_bytes = (4, (packet[0] & 15) * 4) if ip_version == 4 else (16, 40)
            address = ip_address(packet[_DESTINATION_OFFSETS[ip_version] :][:address_bytes])
            yield address, int.from_bytes(packet[header_bytes + 2 : header_bytes + 4])


def _build_rules(routes: Sequence[EgressRule], reserved_ports: Collection[int]) -> Iterator[bytes]:
    """Yield each rule's expressions. The first rule that matches a connection decides."""
    accept = _encode_expression("immediate", _VERDICT_REGISTER, encode_nested(2, encode_attribute(1, _NF_ACCEPT)))
    log = encode_attribute(1, _LOG_GROUP.to_bytes(2)) + encode_attribute(4, (1).to_bytes(2))  # 4: packets per datagram
    redirect, reject = _redirect_to(LISTENER_PORT), _wrap_expression("log", log) + _redirect_to(CLOSED_PORT)
    yield _load_metadata(_META_L4PROTO) + _compare(_NOT_EQUAL, bytes([socket.IPPROTO_TCP])) + accept
    for target in (route.target for route in routes if route.target != ANY_PUBLIC):
        for address in target.addresses:
            if not (address.is_loopback and target.port in reserved_ports):
                yield _match_network(ip_network(address)) + _match_port(target.port) + redirect
    yield from (_match_network(network) + accept for network in _INTERNAL_NETWORKS)
    if any(route.target == ANY_PUBLIC for route in routes):
        yield _match_network(SYNTHETIC_NETWORK) + redirect
        yield from (_match_network(network) + reject for network in NOT_PUBLIC)
        yield from (_match_network(network) + redirect for network in _PUBLIC_NETWORKS)
    else:
        for port in {route.target.port for route in routes if not route.target.addresses}:
            yield _match_network(SYNTHETIC_NETWORK) + _match_port(port) + redirect
    yield reject


def _match_network(network: Network) -> bytes:
    first, last = network.network_address.packed, network.broadcast_address.packed
    family = _load_metadata(_META_NFPROTO) + _compare(_EQUAL, bytes([_FAMILIES[network.version]]))
    load = _encode_expression("payload", _REGISTER, _NETWORK_HEADER, _DESTINATION_OFFSETS[network.version], len(first))
    return family + load + _compare(_AT_LEAST, first) + _compare(_AT_MOST, last)


def _match_port(port: int) -> bytes:
    return _encode_expression("payload", _REGISTER, _TRANSPORT_HEADER, 2, 2) + _compare(_EQUAL, port.to_bytes(2))


def _redirect_to(port: int) -> bytes:
    load = _encode_expression("immediate", _REGISTER, encode_attribute(1, port.to_bytes(2)))
    return load + _encode_expression("redir", _REGISTER)


def _load_metadata(key: int) -> bytes:
    return _encode_expression("meta", _REGISTER, key)


def _compare(operator: int, value: bytes) -> bytes:
    return _encode_expression("cmp", _REGISTER, operator, encode_attribute(1, value))


def _encode_expression(name: str, *operands: int | bytes) -> bytes:
    """Encode an expression whose attributes are numbered from 1. A bytes operand holds nested attributes."""
    attributes = (
        encode_attribute(index, operand) if isinstance(operand, int) else encode_nested(index, operand)
        for index, operand in enumerate(operands, 1)
    )
    return _wrap_expression(name, b"".join(attributes))


def _wrap_expression(name: str, attributes: bytes) -> bytes:
    return encode_nested(1, encode_attribute(1, name), encode_nested(2, attributes))


def _encode_command(command: int, flags: int, attributes: bytes) -> bytes:
    body = _encode_netfilter_header(_NFPROTO_INET, 0) + attributes
    return encode_message(_SUBSYSTEM_NFTABLES << 8 | command, flags, body)


def _encode_netfilter_header(family: int, resource_id: int) -> bytes:
    return struct.pack("!BBH", family, 0, resource_id)
