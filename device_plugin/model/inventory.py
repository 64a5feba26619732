"""What a host has, and what the config makes of it."""

import functools
from collections.abc import Mapping

import msgspec

from device_plugin.model.cpus import Cpu, NumaNode
from device_plugin.model.device import Device
from device_plugin.model.grant import Grant


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    """A device in its one pool."""

    device: Device
    resource: str
    ids: tuple[str, ...]  # One ID, or one per replica where the pool shares the device.
    grant: Grant
    one_per_container: bool = False  # Refuse a request for more than one replica.
    every_device: bool = False  # Each replica gives all the working devices of the pool.
    hide_topology: bool = False  # Give the kubelet no NUMA hint.
    move_into_pod: bool = False  # A NIC that a claim takes into its pod's network namespace.

    @property
    def shared(self) -> bool:
        return len(self.ids) > 1

    @property
    def numa_hint(self) -> int | None:
        """The NUMA node that the kubelet is told."""
        return None if self.hide_topology else self.device.location.numa_node

    def replica(self, id: str) -> str | None:
        """Return the share that one of its IDs stands for, or None for the whole device."""
        return id if self.shared else None


class Inventory(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    numa_nodes: tuple[NumaNode, ...] = ()
    cpus: tuple[Cpu, ...] = ()
    devices: tuple[Device, ...] = ()  # Offered or not, in order of PCI address.
    offers: tuple[Offer, ...] = ()  # Cordoned devices too: they stay listed.
    not_offered: dict[str, str] = {}  # By device key: why it is in no pool, and what would change that.
    absent: dict[str, str] = {}  # By device key: why a device that was here is gone. It stays listed.
    cordoned: frozenset[str] = frozenset()  # Device keys.
    notices: tuple[str, ...] = ()  # What the operator should know, such as a missing NVML.
    labels: dict[str, str] = {}  # Node labels that a family asks for, such as its NVLink domain.
    imex_major: int | None = None  # Of the IMEX channels, where they are turned on and the driver has them.

    @functools.cached_property
    def devices_by_key(self) -> Mapping[str, Device]:
        return {device.key: device for device in self.devices}

    @functools.cached_property
    def offers_by_key(self) -> Mapping[str, Offer]:
        return {offer.device.key: offer for offer in self.offers}

    @property
    def nodes_with_cpus(self) -> int:
        """How many NUMA nodes a device can report."""
        return sum(bool(node.cpus) for node in self.numa_nodes)
