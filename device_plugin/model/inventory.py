"""What a host has, and what the config makes of it."""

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


class Inventory(msgspec.Struct, frozen=True, kw_only=True):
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
