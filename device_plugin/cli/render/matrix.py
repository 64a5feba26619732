"""The distance between every two cards and NICs, in NCCL's words."""

from collections.abc import Iterator, Sequence

from device_plugin.cli.render import text
from device_plugin.cli.render.layout import ShownDevice, Topology, grouped

MOST_SINGLE = 20  # With more devices, those that sit in one place share a row.
MEANINGS = {
    "NVL": "on one fabric: NVLink, XGMI or a Gaudi island",
    "PIX": "through one PCIe switch",
    "PXB": "through several PCIe switches",
    "PHB": "through one PCIe root complex",
    "NODE": "through two root complexes of one NUMA node",
    "SYS": "between NUMA nodes, or where the firmware names none",
}

Group = Sequence[ShownDevice]


def matrix(host: Topology) -> Iterator[str]:
    cards = grouped(host.devices, lambda device: device.address).values()
    devices = sorted((parts[0] for parts in cards), key=lambda device: device.kind == "nic")
    if not devices:
        yield text.NO_DEVICES
        return
    groups: dict[str, Group]
    if len(devices) <= MOST_SINGLE:
        kinds = grouped(devices, lambda device: "N" if device.kind == "nic" else "A")
        groups = {f"{kind}{n}": [device] for kind, own in kinds.items() for n, device in enumerate(own)}
    else:
        places = grouped(devices, lambda device: (device.numa_node, device.pcie_root, device.pcie_switches))
        groups = {f"P{number}": own for number, own in enumerate(places.values())}
    yield from _blocks(groups, one_node=len(host.numa_nodes) < 2)
    yield from _key(groups)


def distance(one: ShownDevice, other: ShownDevice, *, one_node: bool, fabric: bool = True) -> str:
    linked = other.address in one.links or one.address in other.links
    if fabric and (linked or (one.island and (one.family, one.island) == (other.family, other.island))):
        return "NVL"
    if one.pcie_switches and one.pcie_switches[:1] == other.pcie_switches[:1]:
        return "PIX" if one.pcie_switches == other.pcie_switches else "PXB"
    if one.pcie_root and (one.pcie_root, one.numa_node) == (other.pcie_root, other.numa_node):
        return "PHB"
    return "NODE" if one_node or (one.numa_node is not None and one.numa_node == other.numa_node) else "SYS"


def _blocks(groups: dict[str, Group], one_node: bool) -> Iterator[str]:
    """Columns that do not fit the terminal go on in a further block."""

    def cell(row: Group, column: Group) -> str:
        if row[0] is column[-1]:
            return "X"
        return distance(row[0], column[-1], one_node=one_node, fabric=len(row) == len(column) == 1)

    names, most = list(groups), text.width() // 5 - 1
    for first in range(0, len(names), most):
        columns = names[first : first + most]
        rows = [[name, *(cell(group, groups[each]) for each in columns)] for name, group in groups.items()]
        yield from ("".join(word.ljust(5) for word in row) for row in [["", *columns], *rows])
        yield ""


def _key(groups: dict[str, Group]) -> Iterator[str]:
    for name, group in groups.items():
        node = "no NUMA node" if group[0].numa_node is None else f"NUMA node {group[0].numa_node}"
        members = ", ".join(f"{device.address} {device.name}".strip() for device in group)
        yield from text.wrapped(f"{node}: {members}", name.ljust(5))
    yield ""
    shared = [device for group in groups.values() for device in group if device.island]
    if any(len(group) > 1 for group in groups.values()):  # Its cells can show only the way over PCIe.
        for island, cards in grouped(shared, lambda device: device.island).items():
            yield from text.wrapped(f"{island}: {', '.join(card.address for card in cards)}", "NVL  ")
    yield from (f"{word:<5}{meaning}" for word, meaning in MEANINGS.items())
