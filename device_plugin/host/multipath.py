"""Asks the kernel for the next hops of the IPv4 default route, of which procfs shows only the first."""

import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST = 24, 26, 1
_RTA_DST, _RTA_MULTIPATH = 1, 9
_RTM_F_FIB_MATCH = 0x2000  # Answer with the whole route, not the one hop that a packet would take.
_UNROUTED = bytes((240, 0, 0, 1))  # Reserved, so the default route matches it. No packet is sent.
_HEADERS = struct.Struct("=IHHII BB6xI")  # nlmsghdr and rtmsg.


def default_next_hops(root: Path) -> set[str]:
    """Return the interfaces of a multipath default route. A captured or made-up host has no kernel to ask."""
    query = struct.pack("=HH4s", 8, _RTA_DST, _UNROUTED)
    size = _HEADERS.size + len(query)
    headers = _HEADERS.pack(size, _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0, socket.AF_INET, 32, _RTM_F_FIB_MATCH)
    try:
        if not os.path.samefile(root / "proc/self/ns/net", "/proc/self/ns/net"):
            return set()
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
            kernel.send(headers + query)
            reply = kernel.recv(1 << 16, socket.MSG_DONTWAIT)  # The kernel answers within send.
        return {socket.if_indextoname(index) for index in hop_indexes(reply)}
    except OSError:
        return set()


def hop_indexes(reply: bytes) -> list[int]:
    """Return the interface index of each next hop, if the reply is a multipath default route."""
    _, kind, _, _, _, _, prefix_length, _ = _HEADERS.unpack_from(reply)
    if kind != _RTM_NEWROUTE or prefix_length:
        return []
    return [
        struct.unpack_from("=i", hop, 4)[0]
        for attribute in _records(reply[_HEADERS.size :])
        if struct.unpack_from("=H", attribute, 2)[0] == _RTA_MULTIPATH
        for hop in _records(attribute[4:])
    ]


def _records(data: bytes) -> Iterator[bytes]:
    """Attributes and next hops both start with their length, and are padded to four bytes."""
    while len(data) >= 4 and (length := struct.unpack_from("=H", data)[0]):
        yield data[:length]
        data = data[(length + 3) & ~3 :]
