"""Moves an RDMA device between network namespaces. pyroute2 does not speak this netlink family."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from device_plugin.host.files import read_text

# From the kernel's rdma/rdma_netlink.h and linux/netlink.h.
_NETLINK_RDMA = 20
_GET, _SET = (5 << 10) + 1, (5 << 10) + 2  # Commands of the client RDMA_NL_NLDEV.
_INDEX, _NAME, _NET_NS_FD = 1, 2, 68
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_MESSAGE = struct.Struct("=IHHII")  # Length, type, flags, sequence, port.
_ATTRIBUTE = struct.Struct("=HH")  # Length, type.


def is_exclusive(root: Path) -> bool:
    """In the default, shared mode every namespace sees every RDMA device, and none can move."""
    return read_text(root / "sys/module/ib_core/parameters/netns_mode") == "N"


def move(name: str, target_fd: int) -> bool:
    """Move a device out of the calling thread's namespace. Return False if it is not there."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as link:
        for body in _ask(link, _GET, _DUMP):
            attributes = dict(_records(body, _ATTRIBUTE))
            if attributes.get(_NAME) == name.encode() + b"\0":
                target = target_fd.to_bytes(4, sys.byteorder)
                _ask(link, _SET, _ACK, (_INDEX, attributes[_INDEX]), (_NET_NS_FD, target))
                return True
    return False


def _ask(link: socket.socket, command: int, flags: int, *numbers: tuple[int, bytes]) -> list[bytes]:
    body = b"".join(_ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value for kind, value in numbers)
    link.send(_MESSAGE.pack(_MESSAGE.size + len(body), command, _REQUEST | flags, 1, 0) + body)
    replies: list[bytes] = []
    while True:
        for kind, reply in _records(link.recv(1 << 16), _MESSAGE):
            if kind in (_ERROR, _DONE):
                if code := -int.from_bytes(reply[:4], sys.byteorder, signed=True):
                    raise OSError(code, os.strerror(code))
                return replies
            replies.append(reply)


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes both start with a length and a type, and are padded to four bytes."""
    start = 0
    while start + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += (max(length, header.size) + 3) & ~3
