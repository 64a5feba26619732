"""Finds the PCI functions that carry the node's own traffic."""

import contextlib
import ipaddress
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from device_plugin.host.files import link_name, list_names, list_numbers, read_text
from device_plugin.host.multipath import default_next_hops
from device_plugin.model.host import PciFunction

# Open vSwitch makes this one device the master of every port, and sysfs does not tell its bridges apart.
_OVS = "ovs-system"


def interface_folders(folder: Path | str) -> dict[str, str]:
    """Return the folders of a PCI function's interfaces, by name. One that is inside a pod is not shown."""
    places = [f"{folder}/net"]
    if not list_names(places[0]):
        places = [f"{folder}/virtio{number}/net" for number in list_numbers(folder, "virtio")]
    return {name: f"{place}/{name}" for place in places for name in list_names(place)}


def read_uplinks(root: Path, functions: Iterable[PciFunction], addresses: Collection[str]) -> frozenset[str]:
    routes = _ipv4_routes(root)
    names = {name for name, network, _ in routes if network.prefixlen == 0} | default_next_hops(root)
    for fields in _table(root, "ipv6_route"):  # It lists every next hop, and `lo` for unreachable.
        if len(fields) == 10 and fields[1] == "00":
            names.add(fields[9])
    for text in addresses:
        with contextlib.suppress(ValueError):  # A node's addresses include its host name.
            names |= _holders(root, ipaddress.ip_address(text), routes, names)
    names = _with_lower_interfaces(root, names - {"lo"})
    return frozenset(
        function.address for function in functions if names & interface_folders(function.path).keys()
    )


def _table(root: Path, name: str) -> list[list[str]]:
    return [line.split() for line in (read_text(f"{root}/proc/net/{name}") or "").splitlines()]


def _ipv4_routes(root: Path) -> list[tuple[str, ipaddress.IPv4Network, bool]]:
    """Return the default and the connected routes: the interface, the network, and whether it is direct."""
    routes = []
    for fields in _table(root, "route"):
        with contextlib.suppress(ValueError, IndexError, OverflowError):
            direct, mask = int(fields[2], 16) == 0, int(fields[7], 16)
            if direct or not mask:
                start = int(fields[1], 16).to_bytes(4, sys.byteorder)
                routes.append((fields[0], ipaddress.IPv4Network((start, mask.bit_count())), direct))
    return routes


def _holders(
    root: Path,
    address: ipaddress.IPv4Address | ipaddress.IPv6Address,
    routes: list[tuple[str, ipaddress.IPv4Network, bool]],
    defaults: set[str],
) -> set[str]:
    if address.version == 6:
        return {fields[-1] for fields in _table(root, "if_inet6") if fields[:1] == [address.packed.hex()]}
    # procfs does not name an IPv4 address's interface, but its connected route does.
    lengths = [(network.prefixlen, name) for name, network, direct in routes if direct and address in network]
    names = {name for length, name in lengths if length == max(lengths)[0]}
    return names & defaults or names  # Several NICs may be on one subnet.


def _with_lower_interfaces(root: Path, names: set[str]) -> set[str]:
    base = f"{root}/sys/class/net"
    masters = {name: link_name(f"{base}/{name}/master") for name in list_names(base)} if names else {}
    found: set[str] = set()
    todo = [*names, *(_OVS for name in names if masters.get(name) == _OVS)]
    while todo:
        name = todo.pop()
        if name not in found:
            found.add(name)
            todo += [other for other, master in masters.items() if master == name]
            entries = list_names(f"{base}/{name}")
            todo += [entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")]
    return found
