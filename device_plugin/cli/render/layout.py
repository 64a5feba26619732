"""The host as `topology` shows it: its JSON, and the nesting that the tree and the picture share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from device_plugin.model.cpus import format_list
from device_plugin.model.device import Device
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.model.report import Value

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class ShownNode(Value, frozen=True, kw_only=True):
    id: int
    socket: int | None
    cpus: str
    distances: dict[int, int]


class ShownDevice(Value, frozen=True, kw_only=True):
    address: str
    partition: str | None
    id: str
    kind: str
    family: str
    model: str
    pci_id: str | None
    driver: str | None
    numa_node: int | None
    socket: int | None
    pcie_root: str | None
    pcie_switches: tuple[str, ...]  # Outermost first.
    island: str | None
    links: dict[str, int]
    device_nodes: tuple[str, ...]
    attributes: dict[str, int | str | bool]
    offered: bool
    resource: str | None
    replicas: int
    reason: str | None  # Why it is not offered.

    @property
    def key(self) -> str:
        return self.address if self.partition is None else f"{self.address}/{self.partition}"

    @property
    def name(self) -> str:
        """What the vendor's tools call it."""
        name = self.attributes.get("rdmaDevice") or self.attributes.get("ifName")
        node = "".join(self.device_nodes[:1])
        return str(name or node.removeprefix("/dev/").removeprefix("accel/").removeprefix("dri/"))


class Topology(Value, frozen=True, kw_only=True):
    numa_nodes: tuple[ShownNode, ...]
    devices: tuple[ShownDevice, ...]
    notices: tuple[str, ...]

    def summary(self) -> str:
        counts = Counter(device.resource for device in self.devices if device.offered)
        offers = ", ".join(f"{count} {resource}" for resource, count in counts.items())
        return f"Offers {offers or 'no device'}"

    def by_socket(self) -> dict[int | None, list[tuple[ShownNode, list[ShownDevice]]]]:
        devices = grouped(self.devices, lambda device: device.numa_node)
        nodes = [(node, devices.get(node.id, [])) for node in self.numa_nodes]
        nodes.sort(key=lambda pair: (pair[0].socket is None, pair[0].socket, pair[0].id))
        return grouped(nodes, lambda pair: pair[0].socket)

    def homeless(self) -> list[ShownDevice]:
        """Return the devices for which the firmware names no NUMA node."""
        nodes = {node.id for node in self.numa_nodes}
        return [device for device in self.devices if device.numa_node not in nodes]


def topology(inventory: Inventory) -> Topology:
    offers = inventory.offers_by_key
    return Topology(
        numa_nodes=tuple(
            ShownNode(id=node.id, socket=node.socket, cpus=format_list(node.cpus), distances=node.distances)
            for node in inventory.numa_nodes
        ),
        devices=tuple(_shown(device, offers.get(device.key), inventory) for device in inventory.devices),
        notices=inventory.notices,
    )


def grouped(items: Iterable[T], name_of: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(name_of(item), []).append(item)
    return groups


def _shown(device: Device, offer: Offer | None, inventory: Inventory) -> ShownDevice:
    cordoned = device.key in inventory.cordoned
    return ShownDevice(
        address=device.address,
        partition=device.partition,
        id=device.id,
        kind=device.kind,
        family=device.family,
        model=device.model,
        pci_id=device.pci_id,
        driver=device.driver,
        numa_node=device.location.numa_node,
        socket=device.location.socket,
        pcie_root=device.location.root,
        pcie_switches=device.location.switches,
        island=device.island,
        links=device.links,
        device_nodes=device.nodes,
        attributes=device.attributes,
        offered=offer is not None and not cordoned,
        resource=offer.resource if offer else None,
        replicas=len(offer.ids) if offer else 0,
        reason="the config cordons it" if cordoned else inventory.not_offered.get(device.key),
    )
