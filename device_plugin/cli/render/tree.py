"""The host as a tree that fits a terminal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from device_plugin.cli.render import text
from device_plugin.cli.render.layout import ShownDevice, Topology, grouped


class _Branch(NamedTuple):
    label: str
    branches: Sequence["_Branch"] = ()
    device: ShownDevice | None = None


def tree(host: Topology) -> Iterator[str]:
    lines = [line for top in _tops(host) for line in _flattened(top, "", "")]
    rows = [_cells(start + branch.label, branch.device) for start, _, branch in lines if branch.device]
    aligned = iter(_fitted(rows))
    for start, below, branch in lines:
        if branch.device is None:
            yield from text.wrapped(branch.label, start, f"{below}    ")
            continue
        yield next(aligned)
        yield from text.wrapped(branch.device.reason or "", f"{below}  ")
    if lines:
        yield ""
    found = f"{host.summary()}." if host.devices else text.NO_DEVICES
    yield from text.wrapped(found)
    told = tuple(f"{device.address} is not offered" for device in host.devices if device.reason)
    yield from text.notices([notice for notice in host.notices if not notice.startswith(told)])


def _tops(host: Topology) -> Iterator[_Branch]:
    for socket, nodes in host.by_socket().items():
        branches = [
            _Branch(f"NUMA node {node.id}: " + (f"CPUs {node.cpus}" if node.cpus else "no CPUs"), _pci(own))
            for node, own in nodes
        ]
        yield from branches if socket is None else [_Branch(f"Socket {socket}", branches)]
    if homeless := host.homeless():
        yield _Branch("No NUMA node", _pci(homeless))


def _pci(devices: Sequence[ShownDevice], depth: int = 0) -> list[_Branch]:
    branches = []
    for switch, below in grouped(devices, lambda device: device.pcie_switches[depth : depth + 1]).items():
        if switch:
            branches.append(_Branch(f"PCIe switch {switch[0]}", _pci(below, depth + 1)))
    own = [device for device in devices if len(device.pcie_switches) <= depth]
    return branches + [_Branch(device.key, device=device) for device in own]


def _flattened(branch: _Branch, start: str, below: str) -> Iterator[tuple[str, str, _Branch]]:
    """Yield each branch with what starts its line, and what starts the lines below it."""
    yield start, below, branch
    for number, each in enumerate(branch.branches, 1):
        fork, trunk = ("`- ", "   ") if number == len(branch.branches) else ("|- ", "|  ")
        yield from _flattened(each, below + fork, below + trunk)


def _cells(start: str, device: ShownDevice) -> list[str]:
    resource = f"{device.resource}{f' x{device.replicas}' if device.replicas > 1 else ''}"
    module = f" module {device.attributes['module']}" if "module" in device.attributes else ""
    return [start, device.name + module, device.model, resource if device.offered else "not offered"]


def _fitted(rows: list[list[str]]) -> list[str]:
    """The model gives way where the line is too long."""
    excess = max(map(len, text.table(rows)), default=0) - text.width()
    room = max(8, max((len(row[2]) for row in rows), default=0) - excess)
    return text.table([[*row[:2], text.shortened(row[2], room), row[3]] for row in rows])
