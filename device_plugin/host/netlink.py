"""Moves a network interface into a pod's namespace, and puts it back as it was. Errors are OSError."""

import contextlib
import errno
import importlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from device_plugin.host import pci, rdma
from device_plugin.host.net import interface_folders
from device_plugin.host.netns import OWN_NETNS, run_in
from device_plugin.model.holds import NicMove

log = logging.getLogger(__name__)

UPLINK = "it carries the node's own traffic, and the uplink is never moved"

_IFF_UP = 1
_IFA_F_PERMANENT = 0x80  # Other addresses are leases, which their DHCP client or the kernel gets anew.
_SCOPE_LINK = 253
_MAIN_TABLE = 254
_CONFIGURED = (3, 4)  # The protocols `boot` and `static`: routes that no daemon or kernel will add again.
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


class HostLink(msgspec.Struct, frozen=True, kw_only=True):
    """An interface as the host has it."""

    key: str  # Its PCI address.
    name: str
    kind: str | None  # Such as veth. None for real hardware.
    mac: str | None
    mtu: int
    up: bool
    addresses: dict[str, str | None]  # Each with its broadcast address.
    routes: tuple[dict[str, str | int], ...]  # The arguments that add each again.
    rdma_device: str | None


def preload() -> None:
    """The import is too slow for a hook, and too large to make on every node."""
    importlib.import_module("pyroute2")


def describe(key: str, interface_name: str, rdma_device: str | None) -> NicMove:
    """Check that an interface can be moved, and say how to find it again."""
    with _netlink() as ip:
        link = _read(ip, _named(ip, interface_name), key, rdma_device)
    return NicMove(
        key=key,
        host_name=link.name,
        mac=link.mac,
        rdma_device=rdma_device,
    )


def read_host_link(root: Path, move: NicMove) -> HostLink:
    with _netlink() as ip:
        link = _of_function(ip, root, move.key, move.host_name, move.mac) or _named(
            ip, move.host_name, move.mac
        )
        return _read(ip, link, move.key, move.rdma_device)


def move_in(root: Path, was: HostLink, move: NicMove, netns: Path) -> None:
    """After an error, `move_back` undoes whatever was done."""
    name = move.name or was.name
    run_in(netns, lambda: _check_unused(name))
    with _netlink() as ip, open(netns, "rb") as target:
        index = _named(ip, was.name)["index"]
        ip.link("set", index=index, state="down")
        ip.link("set", index=index, net_ns_fd=target.fileno(), ifname=name)
        if was.rdma_device and rdma.is_exclusive(root) and not rdma.move(was.rdma_device, target.fileno()):
            raise OSError(f"the host has no RDMA device {was.rdma_device}")

    def configure() -> None:
        with _netlink() as ip:
            _configure(
                ip, _named(ip, name)["index"], move.mtu or was.mtu, dict.fromkeys(move.addresses), up=True
            )

    run_in(netns, configure)


def move_back(root: Path, was: HostLink, netns: Path) -> None:
    """May be repeated, and works from any point of a move, also once the namespace has died."""
    with open(OWN_NETNS, "rb") as host:
        try:
            run_in(netns, lambda: _send_home(root, was, host.fileno()))
        except OSError as error:  # The kernel returns it when the namespace dies, if it has not yet.
            log.debug("Cannot fetch %s from %s: %s", was.name, netns, error)
    with _netlink() as ip:
        link = _of_function(ip, root, was.key, was.name, was.mac) or (was.kind and _lookalike(ip, was))
        if not link:
            raise OSError("it is neither in the pod's network namespace nor on the host")
        index = link["index"]
        if link.get("ifname") != was.name:
            ip.link("set", index=index, state="down")
            ip.link("set", index=index, ifname=was.name)
        if was.mac and link.get("address") != was.mac:
            with contextlib.suppress(_error_type()):  # InfiniBand addresses cannot be set.
                ip.link("set", index=index, address=was.mac)
        _configure(ip, index, was.mtu, was.addresses, was.up)
        for route in was.routes:
            try:
                ip.route("append", oif=index, **route)
            except _error_type() as error:
                if error.code != errno.EEXIST:
                    log.warning("Cannot add the route %s of %s again: %s", route, was.name, error)


def _error_type() -> Any:
    from pyroute2 import NetlinkError

    return NetlinkError


@contextlib.contextmanager
def _netlink(strict_check: bool = False) -> Iterator[Any]:
    """In the calling thread's namespace. Given another, pyroute2 would fork, which grpcio cannot bear."""
    from pyroute2 import IPRoute

    try:
        with IPRoute(groups=0, strict_check=strict_check) as ip:
            yield ip
    except _error_type() as error:
        raise OSError(error.code, os.strerror(error.code)) from error


def _named(ip: Any, name: str, mac: str | None = None) -> Any:
    for link in _links(ip, name):
        if mac in (None, link.get("address")):
            return link
    raise OSError(f"the host has no interface {name}")


def _links(ip: Any, name: str) -> list[Any]:
    """Ask by name, since decoding all of a busy node's interfaces takes most of a second."""
    try:
        return list(ip.link("get", ifname=name))
    except _error_type() as error:
        if error.code != errno.ENODEV:
            raise
        return []


def _check_unused(name: str) -> None:
    with _netlink() as ip:
        if _links(ip, name):
            raise OSError(f"the pod has an interface {name} already. Set another name in the claim's config")


def _kind(link: Any) -> str | None:
    kind: str | None = link.get(("linkinfo", "kind"))
    return None if kind == "ipoib" else kind


def _of_function(ip: Any, root: Path, key: str, name: str, mac: str | None) -> Any:
    """Find a PCI function's interface on the host, under whatever name the kernel or udev gave it."""
    links = [link for each in interface_folders(pci.folder_of(root, key)) for link in _links(ip, each)]
    if len(links) > 1:  # It has several ports, or representors.
        links = [link for link in links if link.get("address") == mac or link.get("ifname") == name]
    return links[0] if links else None


def _lookalike(ip: Any, was: HostLink) -> Any:
    """A VLAN or a bond on top of it has the same address, but is of another kind."""
    links = [link for link in ip.get_links() if _kind(link) == was.kind]
    return next((link for link in links if link.get("IFLA_PARENT_DEV_NAME") == was.key), None) or next(
        (link for link in links if was.mac and link.get("address") == was.mac), None
    )


def _send_home(root: Path, was: HostLink, host_fd: int) -> None:
    with _netlink() as ip:
        if link := _lookalike(ip, was):
            ip.link("set", index=link["index"], state="down")
            ip.link("set", index=link["index"], net_ns_fd=host_fd, ifname=was.name)
    if was.rdma_device and rdma.is_exclusive(root):
        rdma.move(was.rdma_device, host_fd)


def _read(ip: Any, link: Any, key: str, rdma_device: str | None) -> HostLink:
    index, name = link["index"], link.get("ifname")
    if link.get("master"):
        raise OSError(f"{name} is a port of a bond or a bridge, which a move would break")
    with _netlink(strict_check=True) as strict:  # So the kernel filters: pyroute2 is slow on a large table.
        dumps = (strict.route("dump", family=family, oif=index, dump_filter=None) for family in _FAMILIES)
        routes = [route for dump in dumps for route in dump]
    if any(route["dst_len"] == 0 and route.get("table") == _MAIN_TABLE for route in routes):
        raise OSError(UPLINK)
    addresses = {
        f"{each.get('local') or each.get('address')}/{each['prefixlen']}": each.get("broadcast")
        for each in ip.get_addr(index=index)
        if each["flags"] & _IFA_F_PERMANENT
        and (each["family"], each["scope"]) != (socket.AF_INET6, _SCOPE_LINK)
    }
    direct_first = sorted(routes, key=lambda route: bool(route.get("gateway")))
    return HostLink(
        key=key,
        name=name,
        kind=_kind(link),
        mac=link.get("address"),
        mtu=link.get("mtu"),
        up=bool(link["flags"] & _IFF_UP),
        addresses=addresses,
        routes=tuple(_route_arguments(route) for route in direct_first if route["proto"] in _CONFIGURED),
        rdma_device=rdma_device,
    )


def _route_arguments(route: Any) -> dict[str, str | int]:
    names = ("family", "dst", "dst_len", "gateway", "prefsrc", "priority", "table", "scope", "proto")
    return {name: value for name in names if (value := route.get(name)) is not None}


def _configure(ip: Any, index: int, mtu: int, addresses: dict[str, str | None], up: bool) -> None:
    step = f"the MTU {mtu}"
    try:
        ip.link("set", index=index, mtu=mtu)
        for address, broadcast in addresses.items():
            step = f"the address {address}"
            host, length = address.split("/")
            ip.addr("replace", index=index, address=host, prefixlen=int(length), broadcast=broadcast)
        step = "to set the link up or down"
        ip.link("set", index=index, state="up" if up else "down")
    except _error_type() as error:
        raise OSError(f"the kernel refused {step}: {os.strerror(error.code)}") from error
